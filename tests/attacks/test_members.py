"""Inference on real records: members are found in every kind of model and update, and strangers are not."""

import copy
import dataclasses
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedsim.attacks.inference.members import (
    AloneAttack,
    AttributeAttack,
    Budget,
    Cosine,
    FedMIA,
    FinalModelAttack,
    ListAttack,
    loss_threshold,
)
from fedsim.attacks.inference.members.tracer import Tracer
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.clients.training import local_update, plan_batches
from fedsim.config import Federation
from fedsim.core.columns import Category, LabelSet, Number
from fedsim.core.errors import AttackError, InputError
from fedsim.core.local_training import LocalTraining
from fedsim.core.observation import Observation, UpdateMetadata
from fedsim.core.seeds import seeded
from fedsim.core.spaces import GraphSpace, ImageSpace, SequenceSpace, TableSpace, TextSpace, examples
from fedsim.core.tasks import make_task
from fedsim.core.tensors import changed_by, separate
from fedsim.core.transcript import Reference, Transcript
from fedsim.defenses import Clip, Noise, Prune, Quantise, Withhold, defend, effect_of
from fedsim.models import build_model
from fedsim.models.exported import GraphModel, capture

CLASSES = Category(name="outcome", values=("a", "b", "c"))
WARD = Category(name="ward", values=tuple("ABCD"))
TABLE = TableSpace(columns=(*(Number(name=f"x{n}") for n in range(12)), WARD), target=CLASSES)
IMAGES = ImageSpace(shape=(2, 8, 8), mean=(0.5,), std=(0.25,), target=CLASSES)
TEXT = TextSpace(shape=(6,), tokens=("", *map(str, range(200))), pad=0, target=CLASSES)
SEQUENCES = SequenceSpace(shape=(5, 4), target=CLASSES)
GRAPHS = GraphSpace(nodes=6, types=tuple("CNOSPF"), target=CLASSES)


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head = nn.Linear(4, 48).requires_grad_(False), nn.Linear(48, 3).requires_grad_(False)
        self.frozen = nn.Linear(48, 48).requires_grad_(False)
        self.down, self.up = nn.Linear(48, 8, bias=False), nn.Linear(8, 48, bias=False)

    def forward(self, steps):
        hidden = self.base(steps).relu()
        return self.head((self.frozen(hidden) + self.up(self.down(hidden))).relu().mean(1))


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(201, 8, padding_idx=0), nn.Linear(8, 3).requires_grad_(False)

    def forward(self, ids):
        return self.head(self.words(ids).tanh().mean(1))


class Nodes(nn.Module):
    """A graph network whose layers take the nodes of all graphs as one list, and whose weights meet no known call."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(12, 32) / 3), nn.Parameter(torch.randn(32, 3) / 5)

    def forward(self, graphs):
        return torch.einsum("nd,dh->nh", graphs.flatten(0, 1), self.first).relu().view(-1, 6, 32).mean(1) @ self.second


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, outputs))


def transformer():
    return build_model("transformer", {"width": 16, "layers": 1}, shape=TEXT, classes=3)


def lstm():
    return build_model("lstm", {"hidden": 16}, shape=SEQUENCES, classes=3)


def convolutions():
    """Only the convolutions are trained."""
    body = nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(8, 12, 3, stride=2), nn.ReLU()
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(108, 3).requires_grad_(False))


def frozen_backbone():
    backbone = nn.Sequential(nn.Conv2d(2, 64, 5, stride=3), nn.BatchNorm2d(64), nn.ReLU(inplace=True))
    backbone.extend([nn.Conv2d(64, 64, 2), nn.BatchNorm2d(64), nn.ReLU(), nn.Flatten()]).requires_grad_(False)
    return nn.Sequential(backbone, nn.Linear(64, 3))


def draw(space, count):
    with seeded(1):
        inputs = space.random(count) if space.discrete else space.snap(torch.randn(count, *space.shape))
        return Reference(inputs, make_task(space.target).random_targets(count))


def federate(build=mlp, space=TABLE, *, rows=48, clients=1, rounds=2, defenses=(), reference=150, **settings):
    """Each client's transcript, and candidates of whom the first half are the first client's."""
    federation, task = Federation(**{"batch_size": 16} | settings), make_task(space.target)
    every = draw(space, (clients + 1) * rows + reference)
    held = [
        Reference(every.inputs[n * rows : (n + 1) * rows], every.labels[n * rows : (n + 1) * rows])
        for n in range(clients + 1)
    ]
    known = Reference(every.inputs[-reference:], every.labels[-reference:]) if reference else None
    seen, used = [[] for _ in range(clients)], torch.zeros(2 * rows, dtype=torch.bool)
    with seeded(2):
        model = build()
        for number in range(rounds):
            for client, own in enumerate(held[:clients]):
                plan = plan_batches(rows, federation, client, number)
                used[torch.cat(plan)] |= client == 0
                batches = [(own.inputs[batch], own.labels[batch]) for batch in plan]
                update = local_update(
                    copy.deepcopy(model), separate(model.state_dict()), batches, federation, task.loss
                )
                told = {} if federation.one_batch else {"sends": "difference", **federation.optimizing()}
                protocol = UpdateMetadata(
                    held=rows,
                    samples=len(torch.cat(plan).unique()),
                    steps=len(plan),
                    batch_size=federation.batch_size,
                    effects=tuple(map(effect_of, defenses)),
                    **told,
                )
                sent = defend(update, defenses)
                seen[client].append(
                    Observation(model=model, update=sent, space=space, protocol=protocol, loss=task.criterion)
                )
            model = copy.deepcopy(model)
            if not federation.one_batch:
                model.load_state_dict(changed_by(model.state_dict(), update))
    transcript, *others = (Transcript.of(*own, reference=known) for own in seen)
    inputs, labels = torch.cat([held[0].inputs, held[-1].inputs]), torch.cat([held[0].labels, held[-1].labels])
    return SimpleNamespace(transcript=transcript, others=others, inputs=inputs, labels=labels, used=used, held=held)


@functools.cache
def plain():
    return federate(clients=4)


def auc(scores, members):
    assert scores.dtype == torch.float64
    assert scores.isfinite().all()
    difference = scores[members][:, None] - scores[~members]
    return ((difference > 0).double().mean() + (difference == 0).double().mean() / 2).item()


def found(run, attack=None):
    return auc((attack or ListAttack()).run(run.transcript, run.inputs, run.labels).scores, run.used)


CASES = {
    "momentum": {"momentum": 0.9, "lr": 0.01, "weight_decay": 0.01},
    "adam": {"optimizer": "adam"},
    "adam for two steps, with decay": {"optimizer": "adamw", "local_steps": 2, "batch_size": 8, "weight_decay": 0.1},
    "adam for two epochs, clipped": {
        "optimizer": "adam",
        "local_epochs": 2,
        "rounds": 1,
        "defenses": [Clip(max_norm=0.01)],
    },
    "adam on words": {"build": transformer, "space": TEXT, "optimizer": "adam", "rows": 32, "rounds": 1},
    "one gradient a round": {"algorithm": "fedsgd", "batch_size": 8, "rounds": 3},
    "two steps a round": {"local_steps": 2, "batch_size": 8},
    "no reference": {"reference": 0},
    "clipped": {"defenses": [Clip(max_norm=1e-3)]},
    "pruned": {"defenses": [Prune(keep=0.2)]},
    "signs": {"defenses": [Quantise(bits=1)]},
    "faint noise": {"defenses": [Noise(multiplier=1e-4)]},
    "withheld": {"defenses": [Withhold(layers=["0"])]},
    "regression": {"build": lambda: mlp(1), "space": TABLE.model_copy(update={"target": Number(name="cost")})},
    "several labels": {
        "space": TABLE.model_copy(update={"target": LabelSet(name="codes", values=tuple("abc"), shares=(0.5,) * 3)})
    },
    "convolutions": {"build": convolutions, "space": IMAGES},
    "embeddings": {"build": Bag, "space": TEXT},
    "lora": {"build": LoRA, "space": SEQUENCES},
    "lstm": {"build": lstm, "space": SEQUENCES},
    "no factors": {"build": Nodes, "space": GRAPHS, "rows": 16, "rounds": 1, "reference": 0},
    "frozen backbone": {"build": frozen_backbone, "space": IMAGES, "rows": 32},
    "statistics alone": {"build": frozen_backbone, "space": IMAGES, "rows": 32, "defenses": [Withhold(layers=["1"])]},
}


@pytest.mark.parametrize("case", CASES)
def test_the_members_of_a_list_are_found(case):
    assert found(federate(**CASES[case])) > 0.95


def test_the_attacks_rank_as_their_grants_do():
    run = plain()
    fedmia = auc(FedMIA().run(run.transcript, run.others, run.inputs, run.labels).scores, run.used)
    assert found(run) == 1
    assert found(run, AloneAttack()) > 0.95 > fedmia


def test_the_baselines_see_a_small_batch():
    run = federate(clients=6, rows=16, rounds=4, algorithm="fedsgd", batch_size=4)
    assert auc(FedMIA().run(run.transcript, run.others, run.inputs, run.labels).scores, run.used) > 0.7
    assert found(run, Cosine()) > 0.7
    with pytest.raises(AttackError, match="two other clients"):
        FedMIA().run(run.transcript, run.others[:1], run.inputs, run.labels)


def test_a_list_may_hold_few_of_the_members():
    run, listed = plain(), torch.arange(36, 96)
    assert auc(ListAttack().run(run.transcript, run.inputs[listed], run.labels[listed]).scores, run.used[listed]) > 0.95


def test_a_secure_sum_of_unequal_clients():
    run, shares = plain(), {0: 0.3, 1: 0.7}
    first, second = run.transcript[0], run.others[0][0]
    mean = {key: shares[0] * value + shares[1] * second.update[key] for key, value in first.update.items()}
    seen = dataclasses.replace(first, update=mean, protocol=first.protocol.model_copy(update={"samples": 96}))
    summed = dataclasses.replace(Transcript.of(seen), sizes={0: 48, 1: 48}, shares=[shares])
    inputs, labels = torch.cat([run.held[1].inputs, run.inputs]), torch.cat([run.held[1].labels, run.labels])
    assert auc(ListAttack().run(summed, inputs, labels).scores, torch.arange(144) < 96) > 0.99
    with pytest.raises(AttackError, match="only their sum"):
        FedMIA().run(summed, run.others, inputs, labels)


@pytest.mark.parametrize("attack", [ListAttack(), AloneAttack(), Cosine()], ids=lambda own: type(own).__name__)
def test_updates_that_never_saw_the_candidates_give_chance(attack):
    with seeded(3):
        inputs, labels = TABLE.snap(torch.randn(600, 16)), torch.randint(3, (600,))
    scores = attack.run(plain().transcript, inputs, labels).scores
    assert auc(scores, torch.arange(600) < 300) == pytest.approx(0.5, abs=0.07)  # three standard errors


def test_a_record_that_is_tested_alone_has_the_same_score_in_any_company():
    run = federate(frozen_backbone, IMAGES, rows=32)
    together, alone = (AloneAttack().run(run.transcript, run.inputs[:n], run.labels[:n]).scores for n in (64, 1))
    assert alone[0].item() == pytest.approx(together[0].item(), abs=0.01 * together.std().item())


def test_a_frozen_backbone_is_run_once_for_each_record():
    with seeded(0):
        model = frozen_backbone().eval()
    tracer = Tracer(Observation(model=model, update={}, space=IMAGES), ["1.weight", "1.bias"])
    inputs, labels = examples(IMAGES, 3), torch.arange(3)
    tracer.prefix.renew("first")
    (first,) = tracer.trace(inputs, labels, "these").values()
    (again,) = tracer.trace(0 * inputs, labels, "these").values()
    tracer.prefix.renew("second")
    (blank,) = tracer.trace(0 * inputs, labels, "these").values()
    assert torch.equal(first.inputs, again.inputs)
    assert not torch.equal(first.inputs, blank.inputs)


def test_alone_with_no_reference():
    run = federate(reference=0)
    result = AloneAttack().run(run.transcript, run.inputs, run.labels)
    assert auc(result.scores, run.used) > 0.9
    assert "no reference" in result.notes[0]


def test_the_factors_give_each_record_its_own_gradient():
    with seeded(0):
        encoder = nn.TransformerEncoderLayer(4, 2, 32, batch_first=True)
        body = nn.Conv1d(5, 7, 2, padding="same", dilation=2), encoder, nn.Flatten(), nn.Linear(28, 3)
        model = nn.Sequential(*body).eval()
    tracer = Tracer(Observation(model=model, update={}, space=SEQUENCES), dict(model.named_parameters()))
    inputs, labels = examples(SEQUENCES, 3), torch.arange(3)
    F.cross_entropy(model(inputs[2:]), labels[2:]).backward()
    gradient = {key: value.grad for key, value in model.named_parameters()}
    traced = tracer.trace(inputs, labels)
    assert {site.weight for site in traced} == {"0.weight", "1.linear1.weight", "1.linear2.weight", "3.weight"}
    for site, factors in traced.items():
        torch.testing.assert_close(factors.deltas[2].T @ factors.inputs[2], site.matrix(gradient))


@pytest.mark.parametrize(("build", "space"), [(Bag, TEXT), (lstm, SEQUENCES), (frozen_backbone, IMAGES)])
def test_a_model_that_was_stored_as_a_graph_gives_the_same_scores(build, space):
    run = federate(build, space, rows=32, rounds=1)
    seen = run.transcript[0]
    graph, constants = capture(seen.model, examples(space, 2))
    stored = GraphModel(graph, separate(seen.model.state_dict()) | constants)
    transcript = Transcript.of(dataclasses.replace(seen, model=stored), reference=run.transcript.reference)
    scores = [ListAttack().run(own, run.inputs, run.labels).scores for own in (run.transcript, transcript)]
    assert torch.corrcoef(torch.stack(scores))[0, 1] > 0.95


def test_a_budget_or_a_deadline_cuts_an_attack_short():
    run = federate(rounds=6, defenses=[Noise(multiplier=0.1)])
    given = run.transcript, run.inputs, run.labels
    assert AloneAttack().run(*given).cut_short is None
    chosen = AloneAttack(budget=Budget(passes=3, under_noise=1)).run(*given)
    assert (chosen.rounds, chosen.cut_short, chosen.notes) == ((1, 2, 4), None, ("3 of the 6 rounds were read.",))
    assert "budget covers" in ListAttack(budget=Budget(work=2e9)).run(*given).cut_short
    late = AloneAttack().run(*given, Deadline.after(0))
    assert (late.rounds, late.cut_short) == ((1,), "the time ran out after 1 of 6 rounds")
    with pytest.raises(AttackError, match="budget"):
        ListAttack(budget=Budget(work=1.0)).run(*given)


def test_rounds_that_diverged_are_passed_over():
    run = plain()
    good = run.transcript[0]
    broken = dataclasses.replace(good, update={key: value * torch.nan for key, value in good.update.items()})
    assert ListAttack().run(Transcript.of(broken, good), run.inputs, run.labels).rounds == (2,)
    split = dataclasses.replace(good, protocol=UpdateMetadata(sends="activations"))
    for seen, reason in ((broken, "not finite"), (split, "split learning")):
        for attack in (ListAttack(), AloneAttack(), Cosine()):
            with pytest.raises(AttackError, match=reason):
                attack.run(Transcript.of(seen), run.inputs, run.labels)


@pytest.mark.parametrize(("column", "cells"), [("ward", slice(12, 16)), ("x3", slice(3, 4)), (None, slice(0))])
def test_a_hidden_cell_is_inferred_for_members_only(column, cells):
    run = plain()
    inputs, labels = run.inputs.clone(), run.labels if column else torch.zeros_like(run.labels)
    inputs[:, cells] = torch.nan
    result = AttributeAttack().run(run.transcript, inputs, labels, column)

    def right(guess):
        return (torch.stack([*TABLE.agree(guess.inputs, run.inputs)]).all(0) & (guess.labels == run.labels)).double()

    assert right(result.guessed)[run.used].mean() > 0.8
    assert right(result.guessed)[~run.used].mean() < 0.55 > right(result.imputed).mean()


@pytest.mark.parametrize(
    "attack", [ListAttack(), AloneAttack(), Cosine(), AttributeAttack()], ids=lambda own: type(own).__name__
)
def test_an_empty_list_is_refused(attack):
    run = plain()
    with pytest.raises(AttackError, match="no candidates"):
        attack.run(run.transcript, run.inputs[:0], run.labels[:0])


def test_a_misspelt_column_is_named():
    run = plain()
    with pytest.raises(InputError, match="Did you mean 'ward'"):
        AttributeAttack().run(run.transcript, run.inputs, run.labels, "wart")


def test_reference_models_beat_the_loss_of_an_overfitted_model():
    every, task = draw(TABLE, 500), make_task(CLASSES)
    labels = torch.where(torch.arange(500) % 3 == 0, every.labels, every.inputs[:, :3].argmax(1))
    training = LocalTraining(optimizer="adam", lr=0.02, batch_size=150, steps=40)
    with seeded(4):
        start, model = mlp(), mlp()
    optimizer = training.make_optimizer(model.parameters())
    for _ in range(training.steps):
        optimizer.zero_grad()
        task.loss(model(every.inputs[:150]), labels[:150]).backward()
        optimizer.step()
    given, members = (model, task, every.inputs[:300], labels[:300]), torch.arange(300) < 150
    granted = {
        "start": start,
        "training": training,
        "rows": 150,
        "reference": Reference(every.inputs[300:], labels[300:]),
    }
    result = FinalModelAttack().run(*given, **granted)
    assert auc(result.scores, members) > auc(loss_threshold(*given).scores, members) + 0.03 > 0.65
    assert result.cut_short is None
    assert "steps" in FinalModelAttack(work=1e8).run(*given, **granted).cut_short


@pytest.mark.parametrize("clients", [1, 2])
def test_a_sum_under_adam_can_show_a_leak_but_not_its_absence(clients):
    run = federate(rows=16, rounds=1, optimizer="adam")
    sizes, shares = dict.fromkeys(range(clients), 16 // clients), [dict.fromkeys(range(clients), 1 / clients)]
    run.transcript = dataclasses.replace(run.transcript, sizes=sizes, shares=shares)
    brief = ListAttack(batches=dataclasses.replace(ListAttack().batches, stages=2, steps=2))
    assert bool(brief.run(run.transcript, run.inputs, run.labels).cut_short) == (clients > 1)
