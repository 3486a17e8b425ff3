"""The examples in the manual run as they are written."""

import re
import tomllib
from pathlib import Path

import pytest

from fedsim.config import Experiment, load_experiment
from fedsim.core.spaces import TableSpace

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/experiment.md", "docs/defenses.md"])
def test_the_experiments_are_valid(page):
    (text,) = blocks(page, "toml")
    assert len(Experiment.model_validate(tomllib.loads(text)).policies) > 1


def test_the_demo_is_valid():
    assert load_experiment(ROOT / "fedsim/demo.toml").data.source == "mnist"


def test_the_schema_is_valid():
    assert TableSpace.model_validate_json(blocks("docs/formats.md", "json")[1]).shape == (3,)


def test_the_plugins_work(run, tmp_path):
    (tmp_path / "plugins.py").write_text(*blocks("docs/architecture.md", "python"))
    sign = 'policies.sign.client=[{ name = "plugins.py:Sign", size = 0.01 }]'
    policies = run('adversary.attacks=["plugins.py:StrongestRow"]', "federation.batch_size=1", sign)["policies"]
    assert (policies["none"]["recovered"], policies["sign"]["recovered"]) == (1, 0)


def test_the_mod_is_accepted_by_flower():
    names = {}
    exec(*blocks("docs/defenses.md", "python"), names)
    assert callable(names["app"])


def test_every_link_leads_somewhere():
    links = [
        (page, link)
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        for link in re.findall(r"\]\((?!https:)([^)#]+)[^)]*\)", page.read_text())
    ]
    assert len(links) > 10
    assert [link for page, link in links if not (page.parent / link).exists()] == []
