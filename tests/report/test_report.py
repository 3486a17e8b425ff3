"""The report of one run on a table: what it says, its redacted copy, and how a real browser shows it."""

import base64
import hashlib
import html
import json
import re
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedsim.cli import main
from fedsim.config import Goal
from fedsim.core.gallery import load_gallery
from fedsim.core.results import AuditedApp, Membership, Results
from fedsim.experiment.run_folder import load_results
from fedsim.report import headlines, steward, words
from fedsim.report.assurance import assurance
from fedsim.report.comparison import compare
from fedsim.report.page import render
from fedsim.report.redaction import redacted
from fedsim.scoring.goal import shortfall

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
STORED = Path(__file__).parents[1] / "stored"
HOSTILE = "<img src=x onerror=alert(1)>"
PLACES = ["Zanzibar", "<script>alert('Timbuktu')</script>"]
EXPERIMENT = f"""
[data]
source = "ward7.csv"
label = "outcome"
site = "site"
id = "mrn"
sensitive = ["<i>place"]
holdout = 0.6
relabel = {{ Perished = "Deceased" }}

[model]
args = {{ hidden = [128] }}

[federation]
rounds = 2
algorithm = "fedsgd"
batch_size = 4

[adversary]
attacks = [{{ name = "exact", steps = 10 }}]
rounds = [1]
canaries = 40
released = false
transcript = false

[scoring]
metric = "auc"

[policies]
"{HOSTILE}" = {{ dp_sgd = {{ sigma = 8, accountant = "rdp" }} }}
_pruned = {{ client = [{{ name = "prune", keep = [0.9] }}] }}

[goal]
max_epsilon = 2
"""


@pytest.fixture(scope="module")
def table():
    random, rows = np.random.default_rng(0), 900
    frame = pd.DataFrame(random.integers(710_000, 990_000, (rows, 12)), columns=list("abcdefghijkl"))
    frame["<i>place"], frame["site"] = random.choice(PLACES, rows), random.choice(["<b>Narvik", "Samarkand"], rows)
    frame["mrn"] = [f"QX{number:05d}" for number in range(rows)]
    frame["outcome"] = random.choice(["Perished", "Convalescent"], rows)
    return frame


@pytest.fixture(scope="module")
def folder(tmp_path_factory, table):
    base = tmp_path_factory.mktemp("report")
    table.to_csv(base / "ward7.csv", index=False)
    (base / "audit.toml").write_text(EXPERIMENT)
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(base / "audit.toml"), "--out", str(base / "out"), "--jobs", "1", "--redact"])
    return base / "out"


@pytest.fixture
def results(folder):
    return load_results(folder)


def text_of(page, start="<body>", end="</body>"):
    part = page[page.index(start) : page.index(end)]
    return " ".join(html.unescape(re.sub(r"<[^>]*>|^[^<]*>|<[^>]*$", " ", part)).split())


def first_screen(page):
    return text_of(page, end="<nav")


def test_the_first_screen_answers_in_plain_words_and_the_terminal_says_the_same(folder, results, fedsim):
    screen, printed = first_screen((folder / "report.html").read_text()), fedsim("report", folder).out
    sure, terminal = assurance(results), " ".join(printed.split())
    shared = [*headlines.exposure(results), *headlines.advice(results), headlines.cost(results), sure.limits]
    for sentence in (" ".join(own.split()) for own in (*shared, *sure.guaranteed, *sure.untested)):
        assert (sentence in screen, sentence in terminal) == (True, True), sentence
    for finding in ("8 of 8 records recovered exactly", "adds random noise", "ε is at most 2", "0.500 for a constant"):
        assert finding in screen
    assert not re.search(r"decoy|outsider|control|transcript|client|canar|gradient|false positive|epoch", screen)
    assert len(terminal) < len(screen)


def test_a_bound_from_few_updates_is_never_given_as_a_share_recovered(folder, results):
    view = results.policies[results.recommended]
    assert (view.recovered, view.interval[1] > 0.5) == (0, True)
    screen = first_screen((folder / "report.html").read_text())
    assert (words.percent(view.interval[1]) in screen, "Trying only 2 updates" in screen) == (False, True)


def test_every_policy_says_why_and_no_sentence_names_a_setting_to_change(results):
    advice = ["Up to 9 updates are too few to support 5%: raise adversary.max_updates."]
    advice += ["That does not support 5%: for a closer bound, raise adversary.targets or data.holdout."]
    advice += ["Too few to prove a leak. Raise adversary.targets or data.holdout."]
    for policy, reason in zip(results.policies.values(), advice, strict=True):
        policy.goal_reason = policy.real_updates.reason = reason
    page = render(results, None)
    table = text_of(page, 'id="policies"', 'id="decision"')
    assert (table.count("Not recommended."), table.count("Recommended:")) == (2, 1)
    assert all(kept in table for kept in ("too few to support 5%.", "does not support 5%.", "to prove a leak."))
    assert not re.search(r"[Rr]aise|adversary\.", text_of(page))


def test_a_model_no_better_than_a_constant_guess_is_called_useless(results):
    control, chosen = results.policies["none"].utility, results.policies[results.recommended].utility
    for before, after, useless, unknown in (
        (0.9, 0.8, False, False),
        (0.9, 0.505, True, False),
        (0.5, 0.6, False, True),
    ):
        control.value, chosen.value = before, after
        assert ("useless" in headlines.advice(results)[0], "unknown" in headlines.cost(results)) == (useless, unknown)
        assert ('class="verdict useless"' in render(results, None)) == (useless or unknown)


def test_where_the_plain_control_is_useless_a_policy_is_held_against_its_own(results):
    plain, chosen = results.policies["none"], results.policies[results.recommended]
    own = results.policies["none (GroupNorm)"] = plain.model_copy(deep=True)
    chosen.control = "none (GroupNorm)"
    for policy, value in ((plain, 0.5), (own, 0.9), (chosen, 0.7)):
        policy.accuracy = policy.utility.value = value
    assert "under “none (GroupNorm)”" in headlines.cost(results)
    assert "loses 20.0 points" in shortfall(results.recommended, results.policies, Goal(max_accuracy_loss=0.1))
    plain.accuracy = plain.utility.value = 0.75
    assert "GroupNorm" not in headlines.cost(results)
    assert "loses" not in (shortfall(results.recommended, results.policies, Goal(max_accuracy_loss=0.1)) or "")


def test_detected_canaries_are_on_the_first_screen(results):
    policy = results.policies[results.recommended]
    assert "planted" not in first_screen(render(results, None))
    found = dict(policy.membership["received"]) | {"epsilon_lower": 3.0, "true_positive_rate": 1.0}
    policy.membership["received"] = Membership(**found)
    assert "detected 100% of the records planted" in first_screen(render(results, None))


def test_members_that_stand_out_among_too_few_outsiders_are_on_the_first_screen(results):
    control = results.policies["none"]
    control.real_updates.verdict, control.attributes = "inconclusive", {}
    few = {"verdict": "inconclusive", "true_positive_rate": None, "roc": [(0.1, 1.0)], "above_chance": True}
    control.members = control.members.model_copy(update=few | {"tested_alone": None, "released": None})
    lead, *evidence = headlines.exposure(results)
    assert ("can probably tell" in lead, "picked 100% of" in " ".join(evidence)) == (True, True)


def test_every_recovered_record_is_shown_under_its_own_name(folder, results, table):
    names = json.loads((folder / "recovered.json").read_text())["policies"]["none"]
    cells = results.data.space.decode(load_gallery(folder / "recovered.npz")["none"].truth)
    rows = table.set_index("mrn").loc[[record["id"] for record in names]]
    assert [int(row[0]) for row in cells] == rows["a"].tolist()
    assert (len(names), [record["site"] for record in names]) == (8, rows["site"].tolist())
    part = text_of((folder / "report.html").read_text(), 'id="recovered-1"', 'id="recovered-3"')
    assert all(str(cell) in part for cell in (*rows.index, *rows["a"], *rows["l"]))


def test_the_steward_gets_rankings_above_chance_with_the_label_among_the_columns(results):
    rankings = {own.title: own.ranked for own in steward.rankings(results, results.policies["none"])}
    columns = rankings["Values right in the reconstructions, by column"]
    assert [own.name for own in columns if own.is_label] == ["outcome"]
    assert ({(own.hits, own.total) for own in columns}, len(columns)) == ({(8, 8)}, 14)
    assert [own.chance for own in columns] == sorted(own.chance for own in columns)
    assert {own.name for own in rankings["Members found, by <i>place"]} == set(PLACES)
    assert {(own.name, own.hits) for own in rankings["Records recovered, by site"]} == {
        ("<b>Narvik", 4),
        ("Samarkand", 4),
    }


def test_the_reviewer_gets_the_origin_the_settings_and_the_scope(folder, results):
    part = text_of((folder / "report.html").read_text(), 'id="reviewer"', 'id="details"')
    source = hashlib.sha256((folder.parent / "ward7.csv").read_bytes()).hexdigest()
    known = (source, results.provenance.data_sha256, results.provenance.model_sha256, "audit.toml --out")
    assert all(text in part for text in (*known, *map(metadata.version, ("flwr", "torch", "opacus"))))
    assert re.search(r"Date \d{4}-\d\d-\d\d", part)
    federation = results.experiment["federation"]
    assert all(f"{key} {json.dumps(value)}" in part for key, value in federation.items() if value is not None)
    scope = dict(re.findall(r"(\w+(?: inference| inversion)?) (Tested|Not tested)", part))
    assert [attack for attack, state in scope.items() if state == "Tested"] == [
        "Membership inference",
        "Attribute inference",
        "Reconstruction",
    ]
    assert len(scope) == 6


def test_the_redacted_copy_answers_the_same_and_holds_nothing_of_the_data(folder, table):
    full, shared = ((folder / name).read_text() for name in ("report.html", "report-redacted.html"))
    charts = [base64.b64decode(data).decode() for data in re.findall(r"base64,([^\"]+)", shared)]
    private = set(re.findall(r"\w{6,}", table.to_csv(index=False, header=False))) - {"script"} | {"Deceased", "ward7"}
    in_full, in_shared = (set(re.findall(r"(?<![\w.])\w+", text)) for text in (full, " ".join([shared, *charts])))
    assert (len(private & in_full) > 100, private & in_shared) == (True, set())
    assert (len(charts), re.search("Original|image/png", shared)) == (3, None)
    for start, end in (('id="recommended"', "<nav"), ('id="policies"', 'id="steward"')):
        assert text_of(full, start, end) == text_of(shared, start, end)
    assert all(text in shared for text in ("8 of 8 records recovered exactly", "site 2", "canaries", "δ = 1e-05"))


def test_a_site_whose_name_is_a_word_is_redacted_without_garbling(results):
    document = results.model_dump_json().replace("Samarkand", "A").replace("<b>Narvik", "8")
    copy = redacted(Results.model_validate_json(document))
    control = copy.policies["none"]
    assert list(copy.data.sites) == list(control.site_accuracy) == control.rounds[0].clients == ["site 1", "site 2"]
    assert control.reason.startswith("8 of 8 samples")
    assert re.search("members of site [12] ", control.members.reason)


def test_a_redacted_report_on_text_holds_no_word_of_it():
    results = load_results(STORED / "format-1-kinds/text")
    tokens = [f" zq{number}x" if token else "" for number, token in enumerate(results.data.space.tokens)]
    results.data.space = results.data.space.model_copy(update={"tokens": tuple(tokens)})
    assert "zq" not in text_of(render(redacted(results), None))


def test_a_redacted_report_on_images_has_no_picture_of_one(run, fedsim, tmp_path):
    run()
    assert fedsim("report", tmp_path / "out", "--redact").status == 0
    assert "image/png" in (tmp_path / "out/report.html").read_text()
    assert "image/png" not in (tmp_path / "out/report-redacted.html").read_text()


def test_an_audited_app_is_not_called_undefended_and_its_warnings_stay_private(results):
    results.app = AuditedApp(warnings=["It failed on Zanzibar."], not_tested=["Its own server."])
    full, shared = (first_screen(render(own, None)) for own in (results, redacted(results)))
    assert all(text in full for text in ("As the app stands", "Zanzibar", "Its own server."))
    assert ("no defense" in full, "Zanzibar" in shared, "Warnings about this app" in shared) == (False, False, True)


def test_with_no_recommendation_the_reader_is_sent_to_dp_sgd_only_if_it_was_not_tried(results):
    private, results.recommended = results.recommended, None
    assert "was not tried" not in " ".join(headlines.advice(results))
    del results.policies[private]
    assert headlines.advice(results)[-1].endswith("add it as a policy.")
    results.app = AuditedApp()
    assert "add Opacus to the app's training" in headlines.advice(results)[-1]


def test_compare_shows_only_what_changed(folder, results, fedsim):
    assert not any(compare(results, results).values())
    other = load_results(folder)
    other.experiment["federation"]["lr"], other.data.rows, other.policies["none"].recovered = 0.5, 7, 0.25
    changes = {title: rows for title, rows in compare(results, other).items() if rows}
    assert changes == {
        "Settings": [("federation.lr", "0.05", "0.5")],
        "Data": [("training records", str(results.data.rows), "7")],
        "Results of “none”": [("reconstruction", "leaks, 100% (chance 0%)", "leaks, 25.0% (chance 0%)")],
    }
    outcome = fedsim("compare", STORED / "format-1/run", folder)
    assert (outcome.status, "Results of “clipped”" in outcome.out, "scoring.metric" in outcome.out) == (0, True, True)
    assert fedsim("compare", folder, folder.parent).status == 2


BROKEN_WORDS = """() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
    for (const range = document.createRange(); walker.nextNode(); ) {
        for (const word of walker.currentNode.data.matchAll(/[A-Za-z0-9]+/g)) {
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            if (range.getClientRects().length !== 1) broken.push(word[0]);
        }
    }
    return broken;
}"""
"""Returns the words that are split over two lines, or not shown at all."""
RIGHT_EDGE = "parts => Math.max(...parts.map(part => part.getBoundingClientRect().right))"


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
def test_in_a_browser(folder):
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page, events = browser.new_page(), []
        page.on("request", lambda request: events.append(request.url))
        for kind in ("dialog", "console", "pageerror"):
            page.on(kind, lambda event: events.append(event))
        page.goto((folder / "report.html").as_uri())
        assert events == [(folder / "report.html").as_uri()]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
        assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
        assert f"Recommended: “{HOSTILE}”" in page.locator(".summary").inner_text()
        assert page.evaluate(BROKEN_WORDS)  # on a screen, some parts are folded away
        for width, height, media in ((1280, 720, "screen"), (375, 667, "screen"), (688, 1010, "print")):
            page.set_viewport_size({"width": width, "height": height})
            page.emulate_media(media=media)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator(".threats *, .figures *").evaluate_all(RIGHT_EDGE) <= width
            cost = page.locator(".cost").bounding_box()
            assert cost["y"] + cost["height"] < height
        assert page.evaluate(BROKEN_WORDS) == []
        assert page.pdf().startswith(b"%PDF")
        browser.close()
