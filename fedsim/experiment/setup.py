"""Builds and checks everything that an experiment names, so that bad input is found before training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from fedsim.attacks import Attack, build_attack
from fedsim.clients.private import check_private, without_batch_norm
from fedsim.config import Experiment
from fedsim.core.errors import InputError
from fedsim.core.losses import Loss, build_loss, recognise
from fedsim.core.plugins import anchor
from fedsim.core.seeds import derive, seeded
from fedsim.core.tensors import read_tensors
from fedsim.data import load_data
from fedsim.data.dataset import FederatedData, Rows
from fedsim.defenses import find_defenses
from fedsim.experiment.plan import Plan
from fedsim.models import Blueprint, check_training, find_factory

TARGETS = 3
MAX_SITES_ATTACKED = 10


@dataclass(frozen=True)
class Given:
    """Objects in memory, which stand in for what the experiment names."""

    data: Any = None
    model: Callable[..., Any] | None = None
    loss: Loss | None = None
    plugins: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """What builds each attack and defense, by name."""


@dataclass(frozen=True)
class Setup:
    """It refers to no file, so a copy of it is all that a worker needs."""

    experiment: Experiment
    data: FederatedData
    blueprint: Blueprint
    loss: Loss
    attacks: dict[str, Attack]
    defenses: dict[str, Callable[..., Any]]

    @classmethod
    def load(cls, experiment: Experiment, folder: Path, given: Given) -> "Setup":
        """Paths in the experiment are relative to `folder`."""
        return cls.of(experiment, folder, load_data(experiment, folder, given.data), given)

    @classmethod
    def of(cls, experiment: Experiment, folder: Path, data: FederatedData, given: Given) -> "Setup":
        settings, defenses = experiment.model, dict(given.plugins)
        attacks = {
            str(a): build_attack(anchor(a.name, folder), a.settings, given.plugins)
            for a in experiment.adversary.attacks
        }
        for name, policy in experiment.policies.items():
            with _about(name):
                defenses |= find_defenses(policy, folder, defenses)
        weights = None
        if settings.weights:
            weights = settings.weights, read_tensors(folder / Path(settings.weights).expanduser())
        usual = "cross_entropy" if data.classes else "mse"
        loss = recognise(given.loss) if given.loss else build_loss(anchor(settings.loss or usual, folder))
        if not data.classes and loss in (nn.functional.cross_entropy, nn.functional.nll_loss):
            raise InputError('That loss is for classes, but the labels are amounts. Set data.task = "classification".')
        outputs = 1 if not data.classes or (settings.loss, len(data.classes)) == ("bce", 2) else len(data.classes)
        factory = given.model or find_factory(anchor(settings.name, folder), data.space.shape, outputs)
        blueprint = Blueprint(settings.name, factory, settings.args, weights, settings.freeze)
        return cls(experiment, data, blueprint, loss, attacks, defenses)

    @property
    def sizes(self) -> list[int]:
        return [len(client.train) for client in self.data.clients]

    @property
    def targets(self) -> int:
        """By default every site, where there are few."""
        sites = len(self.data.clients) if self.data.by_site else 0
        return self.experiment.adversary.targets or max(TARGETS, sites if sites <= MAX_SITES_ATTACKED else 0)

    def seed(self, repeat: int) -> int:
        return derive(self.experiment.seed, "repeat", repeat) if repeat else self.experiment.seed

    def model(self, repeat: int = 0) -> nn.Module:
        """The initial model. Every policy starts from it."""
        return self.build(repeat)[0]

    def build(self, repeat: int = 0) -> tuple[nn.Module, list[str]]:
        """The initial model, and what fedsim changed in it."""
        with seeded(self.seed(repeat), "model"):
            model, changes = self.blueprint.build(self.rows(2).inputs)
        if any(policy.dp_sgd for policy in self.experiment.policies.values()) and (count := without_batch_norm(model)):
            changes.append(f"For DP-SGD, {count} BatchNorm layer(s) became GroupNorm, under every policy.")
        return model, changes

    def plan(self, name: str) -> Plan:
        """With defenses of its own, since they may keep state."""
        return Plan.of(self.experiment, name, self.defenses, len(self.data.clients))

    def rows(self, count: int) -> Rows:
        """Some training rows, to try a model on."""
        return max(self.data.clients, key=lambda client: len(client.train)).train[:count]


def prepare(experiment: Experiment, folder: Path, given: Given | None = None) -> Setup:
    setup = Setup.load(experiment, folder, given or Given())
    model, sizes, tried = setup.model(), setup.sizes, set[int]()
    with seeded(experiment.seed, "checks"):
        for name, policy in experiment.policies.items():
            batch = policy.applied_to(experiment.federation).batch_size
            for size in sorted({min(batch, min(sizes)), min(batch, max(sizes))} - tried):
                rows = setup.rows(size)
                check_training(model, setup.loss, rows.inputs, rows.labels, len(setup.data.classes))
                tried.add(size)
            with _about(name):
                setup.plan(name).check(model, sizes)
        if any(policy.dp_sgd for policy in experiment.policies.values()):
            check_private(model, setup.rows(3).inputs, setup.rows(3).labels, setup.loss)
    return setup


@contextmanager
def _about(policy: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"policies.{policy}: {error}") from error
