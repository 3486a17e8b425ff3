"""Whole epochs give their records away, in the user's own model and under each way of training."""

import copy
import dataclasses
import functools

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn import functional as F

from fedsim.attacks import attack_transcript, build_attack, reads_transcripts, run_attack, why_not_transcript
from fedsim.attacks.feasible_set import FeasibleSet
from fedsim.attacks.methods.epochs import plan
from fedsim.attacks.methods.epochs.pipeline import Epochs
from fedsim.attacks.methods.epochs.problem import Problem
from fedsim.core.columns import Category, Number
from fedsim.core.errors import AttackError
from fedsim.core.local_training import LocalTraining
from fedsim.core.observation import Observation, UpdateMetadata
from fedsim.core.seeds import seeded
from fedsim.core.spaces import TableSpace
from fedsim.core.tensors import floating
from fedsim.core.transcript import Reference, Transcript
from fedsim.defenses import Clip, Noise, Prune, Quantise, defend, effect_of
from helpers import PHOTOS, psnr

CATEGORIES = [
    Category(name=name, values=tuple("abcdef"[:width]))
    for name, width in zip("pqrstu", (6, 5, 4, 6, 3, 5), strict=True)
]
TABLE = TableSpace(columns=(Number(name="x"), Number(name="y"), *CATEGORIES))
SGD, ADAM = {"lr": 0.05}, {"optimizer": "adam", "lr": 1e-3}


def mlp(activation=nn.ReLU, outputs=2, extra=lambda: (), widths=(64, 64)):
    blocks = zip((TABLE.shape[0], *widths), widths, strict=False)
    layers = [part for a, b in blocks for part in (nn.Linear(a, b), *extra(), activation())]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


class Residual(nn.Module):
    """It has a skip connection, LayerNorm and operations in place, and one output for a sigmoid and `BCELoss`."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(TABLE.shape[0], 64), nn.Linear(64, 64), nn.Linear(64, 1)
        self.norm = nn.LayerNorm(64)

    def forward(self, x):
        x = F.relu(self.first(x), inplace=True)
        block = self.second(self.norm(x)).relu_()
        return self.last(x + block).sigmoid()


@dataclasses.dataclass
class Federation:
    build: object = mlp
    sizes: tuple = (48,)
    rounds: int = 4
    batch: int = 12
    epochs: int = 1
    training: dict = dataclasses.field(default_factory=lambda: SGD)
    defenses: tuple = ()
    loss: object = F.cross_entropy
    drawn: object = None
    """A function from the round's number to the clients that take part."""
    reference: bool = True
    told: dict = dataclasses.field(default_factory=dict)
    space: object = TABLE

    def records(self, count):
        inputs = TABLE.snap(torch.randn(count, *TABLE.shape))
        score = inputs[:, 0] + torch.randn(count)
        return inputs, score / 2 if self.loss is F.mse_loss else (score > 0).long()

    @functools.cached_property
    def transcript(self):
        with seeded(1, "federation"):
            model, self.held = self.build(), [self.records(size) for size in self.sizes]
            reference, self.others = Reference(*self.records(300)), self.records(sum(self.sizes))[0]
            seen, shares = [], []
            for number in range(self.rounds):
                clients = self.drawn(number) if self.drawn else range(len(self.sizes))
                shares.append({own: self.sizes[own] / sum(self.sizes[c] for c in clients) for own in clients})
                updates = {own: self.train(model, *self.held[own]) for own in clients}
                mean = {key: sum(shares[-1][own] * updates[own][key] for own in clients) for key in updates[clients[0]]}
                seen.append(
                    Observation(
                        model=model, update=mean, space=self.space, loss=self.loss, protocol=self.told_of(clients)
                    )
                )
                model = copy.deepcopy(model)
                model.load_state_dict({key: model.state_dict()[key] + mean[key] for key in mean}, strict=False)
        transcript = Transcript.of(*seen, reference=reference if self.reference else None)
        return dataclasses.replace(transcript, sizes=dict(enumerate(self.sizes)), shares=shares)

    def told_of(self, clients):
        steps = self.epochs * -(-max(self.sizes[own] for own in clients) // self.batch)
        known = {"steps": steps, "epochs": self.epochs, "batch_size": self.batch, "optimizer": "sgd", **self.training}
        effects = tuple(map(effect_of, self.defenses))
        return UpdateMetadata(**{"sends": "difference", "effects": effects, **known, **self.told})

    def train(self, model, inputs, labels):
        local, task = copy.deepcopy(model), Observation(model=model, update={}, space=TABLE, loss=self.loss).task
        optimizer = LocalTraining(**self.training).make_optimizer(local.parameters())
        for _ in range(self.epochs):
            for rows in torch.randperm(len(labels)).split(self.batch):
                optimizer.zero_grad()
                task.loss(local(inputs[rows]), labels[rows]).backward()
                optimizer.step()
        change = {key: value - model.state_dict()[key] for key, value in floating(local.state_dict()).items()}
        return defend(change, copy.deepcopy(self.defenses))

    def attack(self, steps=150, **settings):
        self.result = attack_transcript(build_attack("auto", {"steps": steps, **settings}), self.transcript)
        return self

    def right(self, truth=None):
        """Returns whether each guess has every cell of the record that it is paired with."""
        truth = torch.cat([inputs for inputs, _ in self.held]) if truth is None else truth
        cells = sum(own.float() for own in TABLE.agree(self.result.inputs[:, None], truth[None]))
        self.pairs = linear_sum_assignment(cells, maximize=True)
        return cells[self.pairs] == len(TABLE.columns)

    def recovered(self):
        return self.right().float().mean().item()


def test_a_secure_sum_gives_its_records_and_their_labels_and_the_sure_ones_are_right():
    federation = Federation(sizes=(30, 30, 30), batch=10).attack(250)
    result, right = federation.result, federation.right()
    labels = torch.cat([labels for _, labels in federation.held])[federation.pairs[1]]
    assert right.float().mean() >= 0.9
    assert (result.labels == labels)[right].float().mean() >= 0.95
    assert right[result.sure].float().mean() >= 0.95
    assert result.sure.sum() >= right.sum() / 2
    assert result.explains
    assert not result.cut_short
    assert federation.right(federation.others).float().mean() <= 0.03


WAYS = {
    "no reference": {"reference": False},
    "momentum and weight decay": {"training": {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.01}},
    "momentum in a pruned update": {"training": {"lr": 0.01, "momentum": 0.9}, "defenses": (Prune(keep=0.5),)},
    "momentum in a secure sum": {"training": {"lr": 0.01, "momentum": 0.9}, "sizes": (24, 36)},
    "a small last batch": {"batch": 22},
    "one step a round": {"batch": 48, "training": {"lr": 0.5}},
    "three epochs": {"epochs": 3},
    "Adam": {"training": ADAM},
    "AdamW": {"training": ADAM | {"optimizer": "adamw", "weight_decay": 0.01}},
    "Adam in a secure sum": {"training": ADAM, "sizes": (24, 24)},
    "one hidden layer": {"build": lambda: mlp(widths=(128,))},
    "three hidden layers of GELU": {"build": lambda: mlp(nn.GELU, widths=(64, 64, 64))},
    "BatchNorm": {"build": lambda: mlp(extra=lambda: [nn.BatchNorm1d(64)]), "batch": 24},
    "dropout": {"build": lambda: mlp(extra=lambda: [nn.Dropout(0.1)])},
    "a model of its own": {"build": Residual, "loss": F.binary_cross_entropy},
    "regression": {"build": lambda: mlp(outputs=1), "loss": F.mse_loss},
    "clipping": {"defenses": (Clip(max_norm=0.001),)},
    "pruning": {"defenses": (Prune(keep=0.3),)},
    "quantisation": {"defenses": (Quantise(bits=6),)},
    "slight noise": {"defenses": (Noise(multiplier=2e-5),)},
    "nothing told": {"told": dict.fromkeys(("lr", "steps", "epochs", "batch_size", "optimizer", "effects"))},
    "unequal clients drawn in turn": {"sizes": (12, 24, 36), "rounds": 6, "drawn": lambda n: [n % 3, (n + 1) % 3]},
}


HARD = {"Adam in a secure sum", "dropout", "pruning"}
QUICK = {"Adam", "a model of its own", "clipping", "unequal clients drawn in turn"}


@pytest.mark.parametrize("way", [way if way in QUICK else pytest.param(way, marks=pytest.mark.slow) for way in WAYS])
def test_records_come_out_however_the_clients_train(way):
    federation = Federation(**WAYS[way]).attack(tune={"epochs": {"second_search": 0}})
    assert federation.recovered() >= (0.25 if way in HARD else 0.6)
    assert federation.right(federation.others).float().mean() <= 0.05


def test_under_momentum_stages_find_records_that_one_weight_each_does_not():
    federation = Federation(training={"lr": 0.3, "momentum": 0.9, "weight_decay": 0.01}, batch=8)
    one, four = (
        federation.attack(tune={"epochs": {"second_search": 0, "momentum": {"stages": stages}}}).recovered()
        for stages in (1, 4)
    )
    assert four >= max(0.3, 2 * one)


@pytest.mark.parametrize(
    ("changes", "stages"),
    [({}, 4), ({"batch": 24}, 2), ({"batch": 48}, 1), ({"epochs": 3}, 1), ({"training": SGD | {"momentum": 0.1}}, 1)],
)
def test_momentum_gets_stages_only_where_the_order_of_the_batches_matters(changes, stages):
    federation = Federation(**{"training": SGD | {"momentum": 0.9}, "rounds": 1} | changes)
    assert Problem(Epochs(), federation.transcript, torch.device("cpu")).cost.stages == stages


@pytest.mark.parametrize("convolutions", [0, 1])
def test_images_come_out_of_the_span_and_from_under_a_convolution(convolutions):
    def build():
        body = [nn.Conv2d(3, 12, 3, padding=1), nn.ReLU()] * convolutions
        head = nn.Linear(144 * (12 if convolutions else 3), 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()
        return nn.Sequential(*body, nn.Flatten(), *head, nn.Linear(64, 10))

    class Photographs(Federation):
        def records(self, count):
            return FeasibleSet(PHOTOS, torch.device("cpu")).typical(count), torch.randint(10, (count,))

    federation = Photographs(build=build, sizes=(24,), rounds=2, space=PHOTOS, training={"lr": 0.01}).attack(120)
    assert psnr(federation.result.inputs, federation.held[0][0]).mean() >= 24
    assert psnr(federation.result.inputs, federation.others).mean() <= 18


def test_heavy_noise_gives_chance_and_no_guess_is_sure():
    federation = Federation(defenses=(Noise(multiplier=0.05),)).attack(60)
    assert federation.recovered() <= 0.05
    assert not federation.result.sure.any()
    assert not federation.result.explains


def test_one_update_of_more_than_512_records_is_searched_for_all_of_them():
    federation = Federation(sizes=(520,), rounds=1, batch=130, told={"samples": 520})
    result = run_attack(build_attack("auto", {"steps": 3}), federation.transcript[0])
    assert len(result.inputs) == 520
    assert not result.cut_short


def test_a_search_that_cannot_be_afforded_is_cut_short_for_a_transcript_and_for_one_update(monkeypatch):
    monkeypatch.setattr(plan, "NOMINAL_SECONDS", 0.0)
    federation = Federation(told={"samples": 48}).attack(3)
    alone = run_attack(build_attack("epochs", {"steps": 3}), federation.transcript[0])
    assert "too many records" in federation.result.cut_short
    assert "too many records" in alone.cut_short


def test_beyond_the_limit_the_search_is_cut_short(monkeypatch):
    monkeypatch.setattr(plan, "MAX_RECORDS", 20)
    result = Federation().attack(3).result
    assert len(result.inputs) == 20
    assert "too many records" in result.cut_short


def test_rounds_that_use_few_of_the_rows_are_refused_with_the_reason():
    transcript = Federation(told={"steps": 1, "epochs": None}).transcript
    assert why_not_transcript(transcript) == "each round uses only a small part of the rows"
    with pytest.raises(AttackError, match="small part of the rows"):
        attack_transcript(build_attack("auto", {}), transcript)


def test_only_attacks_with_the_method_read_transcripts():
    attacks = [("auto", {}), ("epochs", {}), ("cosine", {}), ("auto", {"without": ["epochs"]})]
    assert [reads_transcripts(build_attack(*attack)) for attack in attacks] == [True, True, False, False]


@pytest.mark.parametrize("seed", range(5))
def test_of_hundreds_of_rounds_a_few_early_ones_are_chosen_for_each_client(seed):
    with seeded(seed, "draws"):
        shares = [dict.fromkeys(torch.randperm(10)[:3].tolist(), 1 / 3) for _ in range(300)]
    transcript = Transcript(readers=[None] * 300, rounds=range(300), sizes=dict.fromkeys(range(10), 5), shares=shares)
    chosen = plan.choose_rounds(transcript, 32, early=False)
    assert 0 in chosen
    assert 24 <= len(chosen) <= 48
    assert min(sum(client in shares[place] for place in chosen) for client in range(10)) >= 6


@pytest.mark.parametrize(("multiplier", "drowned"), [(0.0003, False), (1.0, True)])
@pytest.mark.parametrize("training", [SGD, ADAM], ids=["sgd", "adam"])
def test_a_search_is_brief_only_where_noise_hides_every_direction(training, multiplier, drowned):
    transcript = Federation(training=training, defenses=(Noise(multiplier=multiplier),)).transcript
    assert Problem(Epochs(), transcript, torch.device("cpu")).drowned == drowned
