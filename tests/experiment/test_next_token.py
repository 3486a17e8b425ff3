"""Language models: the task, its data, its models, and the attacks on it."""

import copy
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fedsim.attacks.inference.members import ListAttack
from fedsim.attacks.inference.members.equations import Reading
from fedsim.clients.dp_sgd import PrivateModel
from fedsim.clients.training import local_update
from fedsim.config import Federation
from fedsim.core.errors import InputError
from fedsim.core.frozen import changing_state
from fedsim.core.observation import Observation, UpdateMetadata
from fedsim.core.spaces import TextSpace
from fedsim.core.tasks import make_task
from fedsim.core.tasks.next_token import NextToken
from fedsim.core.tensors import separate, trainable
from fedsim.core.transcript import Transcript
from fedsim.defenses import Prune
from fedsim.experiment.federation import SimulatedFederation
from fedsim.scoring.utility import utilities
from helpers import attack, make
from kinds import sentences

TEXTS = [text for text, _ in sentences()]
DATA = 'data={source="notes.txt", task="next_token"}'
BUILT_IN = 'model={name="transformer", args={width=64, layers=2}}'


@pytest.fixture(autouse=True)
def notes(tmp_path):
    (tmp_path / "notes.txt").write_text("\n\n".join(TEXTS))


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Returns the ``[model]`` table of a GPT-2, or a BERT, with random weights and these `args`."""
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("models")
    from tokenizers import Tokenizer, models, pre_tokenizers

    split = pre_tokenizers.Whitespace()
    words = sorted({word for text in TEXTS for word, _ in split.pre_tokenize_str(text)})
    vocabulary = {word: n for n, word in enumerate(["[UNK]", "[END]", *words, *map(str, range(100))])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = split
    sizes = {"vocab_size": len(vocabulary), "hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
    for name, own in (("gpt2", {"bos_token_id": 1, "eos_token_id": 1}), ("bert", {"intermediate_size": 8})):
        wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]", eos_token="[END]")
        wrapped.save_pretrained(folder / name)
        config = transformers.AutoConfig.for_model(
            name, initializer_range=0.05, max_position_embeddings=32, **sizes, **own
        )
        make(lambda config=config: transformers.AutoModel.from_config(config)).save_pretrained(folder / name)
    return lambda args="", name="gpt2": f'model={{name="hf:{folder / name}", args={{{args}}}}}'


def gradient(made, model, rows):
    parts = torch.autograd.grad(made.public.task.loss(model(rows.inputs), rows.labels), [*trainable(model).values()])
    return dict(zip(trainable(model), parts, strict=True))


def read(made, model, rows, name):
    protocol = UpdateMetadata(samples=len(rows))
    seen = Observation(model=model, update=gradient(made, model, rows), space=made.space, protocol=protocol)
    return sorted(made.space.decode(attack(name, seen).inputs)), sorted(made.space.decode(rows.inputs))


@given(st.lists(st.lists(st.integers(2, 6), min_size=1, max_size=5), min_size=1, max_size=4), st.booleans())
def test_the_loss_is_a_mean_over_the_tokens_and_the_ends_of_the_texts(texts, marked):
    space = TextSpace(shape=(7,), tokens=("", "", *"abcde"), pad=0, end=(1,) * marked)
    task, outputs = make_task(NextToken.describe(space)), make(lambda: torch.randn(len(texts), 6, 7))
    targets = task.targets_of(space.frame(texts))
    each = [
        F.cross_entropy(own[: len(text)], torch.tensor([*text[1:], int(marked)]), reduction="none")
        for own, text in zip(outputs, texts, strict=True)
    ]
    torch.testing.assert_close(task.loss(outputs, targets), torch.cat(each).mean())
    torch.testing.assert_close(task.loss(outputs, targets, per_sample=True), torch.stack([x.mean() for x in each]))
    assert task.utility(outputs, targets) == pytest.approx(math.exp(-torch.cat(each).mean()), rel=1e-4)
    assert task.shown(task.utility(torch.zeros_like(outputs), targets)) == "7.0"


def test_perplexity_is_measured_in_chunks_of_bounded_size(setup, monkeypatch):
    made, sizes = setup(DATA, BUILT_IN), []
    model, task, rows = made.model(), made.public.task, made.data.test
    whole = task.utility(model(rows.inputs).detach(), rows.labels)
    monkeypatch.setattr("fedsim.core.tasks.next_token.MAX_SCORES", 3000)
    model.register_forward_hook(lambda _, inputs, outputs: sizes.append(outputs.numel()))
    assert utilities(model, task, [rows]) == [pytest.approx(whole, rel=1e-4)]
    assert max(sizes) <= 3000


@pytest.mark.parametrize(
    ("name", "lines", "setting"),
    [
        ("a.jsonl", [json.dumps({"text": text, "n": 1}) for text in TEXTS], ""),
        ("a.jsonl", [json.dumps({"chat": [{"content": text}]}) for text in TEXTS], ', text="chat"'),
        ("a.csv", ["note", *(f'"{text}"' for text in TEXTS)], ', text="note"'),
        ("a.tsv", ["n\tnote", *(f"1\t{text}" for text in TEXTS)], ', text="note"'),
    ],
)
def test_texts_are_the_same_in_every_form_of_file(setup, tmp_path, name, lines, setting):
    (tmp_path / name).write_text("\n".join(lines))
    found = setup(f'data={{source="{name}", task="next_token"{setting}}}', BUILT_IN)
    assert torch.equal(found.rows(20).inputs, setup(DATA, BUILT_IN).rows(20).inputs)


@pytest.mark.parametrize(
    ("text", "error"),
    [('{"text": "a"}\n{', "line 2 is not JSON"), ("[1]", "neither an object"), ('{"a": 1, "b": 2}', "Set data.text")],
)
def test_faulty_json_lines_are_refused(setup, tmp_path, text, error):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(InputError, match=error):
        setup('data={source="a.jsonl", task="next_token"}', BUILT_IN)


@pytest.mark.parametrize(
    ("args", "name", "error"),
    [
        ("", "bert", "sees the tokens that follow"),
        ('lora=2, target_modules=["c_attn", "c_prj"]', "gpt2", "no 'c_prj'.*c_proj"),
        ('target_modules=["c_attn"]', "gpt2", "Set lora"),
    ],
)
def test_a_model_that_cannot_be_trained_so_is_refused(setup, hub, args, name, error):
    with pytest.raises(InputError, match=error):
        setup(DATA, hub(args, name))


@pytest.mark.parametrize(("budget", "measured"), [(2e12, [1, 2, 3, 4, 5, 6]), (1.0, [3, 6])])
def test_a_costly_model_is_measured_in_fewer_rounds_and_always_in_the_last(setup, monkeypatch, budget, measured):
    monkeypatch.setattr("fedsim.experiment.spec.auditor.MAX_EVALUATION_PRODUCTS", budget)
    made = setup(DATA, BUILT_IN, "federation.rounds=6")
    federation = SimulatedFederation(made, made.public.policy("none"), 0)
    rounds = federation.run(made.model(), lambda _: None, attacked=[], evaluate=True).rounds
    assert [own.round for own in rounds if own.accuracy is not None] == measured


def test_lora_trains_only_its_target_modules(setup, hub):
    keys = trainable(setup(DATA, hub('lora=2, target_modules=["c_fc"]')).model())
    assert (len(keys), all(".c_fc.lora_" in key for key in keys)) == (6, True)


def test_the_librarys_defaults_are_its_last_layer_and_its_dropout(setup, hub, tmp_path):
    (tmp_path / "a.tsv").write_text("note\ttone\n" + "".join(f"{text}\t{tone}\n" for text, tone in sentences()))
    for args, spread, dropout in (("", 0.001, False), ("library_defaults=true", 0.05, True)):
        model = setup('data={source="a.tsv", label="tone", text="note"}', hub(args)).model()
        assert (model.score.weight.std().item(), model.training) == (pytest.approx(spread, rel=0.3), dropout)


def test_dp_sgd_clips_each_text(setup, hub):
    made = setup(DATA, hub(), "policies.p.dp_sgd={sigma=1}")
    model, rows = made.model(), made.rows(3)
    each = [torch.cat([x.flatten() for x in gradient(made, model, rows[n : n + 1]).values()]) for n in range(3)]
    found = PrivateModel(model, made.public.task).clipped_sum(rows.inputs, rows.labels, 0.01)
    expected = 0.01 * F.normalize(torch.stack(each)).sum(0)
    torch.testing.assert_close(torch.cat([x.flatten() for x in found]), expected, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(("args", "size", "name"), [("", 3, "dager"), ("lora=6", 1, "auto")])
def test_a_gradient_gives_its_texts_away(setup, hub, args, size, name):
    made = setup(DATA, hub(args))
    guessed, true = read(made, made.model(), made.rows(size), name)
    assert guessed == true


def test_a_pruned_gradient_of_lora_is_searched(setup, hub):
    made = setup(DATA, hub("lora=6"))
    model, rows = made.model(), made.rows(1)
    update = Prune(keep=0.2).apply(gradient(made, model, rows))
    seen = Observation(model=model, update=update, space=made.space, protocol=UpdateMetadata(samples=1))
    assert attack("decode", seen, beams=[2]).residual < 0.9


def test_a_text_that_a_classifier_is_sure_of_is_read_too(setup, hub, tmp_path):
    (tmp_path / "a.tsv").write_text("note\ttone\n" + "".join(f"{text}\t{tone}\n" for text, tone in sentences()))
    made = setup('data={source="a.tsv", label="tone", text="note"}', hub(), 'model.freeze=["*.wte", "*.wpe"]')
    model, rows = made.model(), made.rows(3)
    rows.labels[:] = torch.tensor([0, 1, 1])
    model.register_forward_hook(lambda _, inputs, outputs: outputs + torch.tensor([0, 10.0]))
    guessed, true = read(made, model, rows, "dager")
    assert guessed == true


def test_a_frugal_reading_finds_the_members_under_adamw(setup, hub):
    made, training = setup(DATA, hub("lora=8"), "federation.clients=1"), Federation(optimizer="adamw", lr=2e-4)
    model, rows = made.model(), made.rows(80)
    batches = zip(rows.inputs[:40].split(10), rows.labels[:40].split(10), strict=True)
    update = local_update(
        copy.deepcopy(model), separate(changing_state(model)), batches, training, made.public.task.loss
    )
    protocol = UpdateMetadata(sends="difference", samples=40, steps=4, epochs=1, batch_size=10, **training.optimizing())
    transcript = Transcript.of(Observation(model=model, update=update, space=made.space, protocol=protocol))
    found = ListAttack(reading=Reading(dear=1.0)).run(transcript, rows.inputs, rows.labels)
    assert (found.scores[:40, None] > found.scores[40:]).float().mean() > 0.9
    assert "batches" in found.cut_short


@pytest.mark.slow
def test_a_run_tests_every_threat_to_a_language_model(run, tmp_path):
    (tmp_path / "notes.txt").write_text("\n".join(text for text, _ in sentences(700)))
    results = run(
        'data={source="notes.txt", task="next_token", holdout=0.5}',
        'model={name="transformer", args={width=48, layers=2}}',
        'federation={clients=2, rounds=4, algorithm="fedsgd", batch_size=3, optimizer="adamw"}',
        "adversary={rounds=[1], targets=1, canaries=20, released=false, members_effort=0.01}",
        "adversary.attacks=[{name='auto', steps=3}]",
        "policies.private.dp_sgd={epsilon=1.0}",
    )
    control, private = results["policies"]["none"], results["policies"]["private"]
    assert (control["verdict"], control["recovered"], private["recovered"]) == ("leaks", 1, 0)
    assert not any(policy["failures"] for policy in (control, private))
    assert (control["members"]["verdict"], bool(control["final_model"])) == ("leaks", True)
    assert "received" in private["membership"]
    assert "Perplexity" in (tmp_path / "out/report.html").read_text()
