"""Builds and checks everything that an experiment names, so that bad input is found before training."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from fedsim.attacks import Attack, build_attack
from fedsim.clients.private import check_private, without_batch_norm
from fedsim.config import Experiment
from fedsim.core.errors import InputError
from fedsim.core.plugins import anchor
from fedsim.core.seeds import derive, seeded
from fedsim.data import load_data
from fedsim.data.dataset import FederatedData, Rows
from fedsim.experiment.plan import Plan
from fedsim.models import build_model, check_classifier, try_model

TARGETS = 3
MAX_SITES_ATTACKED = 10


@dataclass(frozen=True)
class Setup:
    experiment: Experiment
    folder: Path
    """Paths in the experiment are relative to it."""
    data: FederatedData
    attacks: dict[str, Attack]

    @classmethod
    def load(cls, experiment: Experiment, folder: Path) -> "Setup":
        attacks = {str(a): build_attack(anchor(a.name, folder), a.settings) for a in experiment.adversary.attacks}
        return cls(experiment, folder, load_data(experiment, folder), attacks)

    @property
    def sizes(self) -> list[int]:
        return [len(client.train) for client in self.data.clients]

    @property
    def targets(self) -> int:
        """By default every site, where there are few."""
        sites = len(self.sizes) if self.experiment.data.site and len(self.sizes) <= MAX_SITES_ATTACKED else 0
        return self.experiment.adversary.targets or max(TARGETS, sites)

    @property
    def model_changes(self) -> list[str]:
        replaced = self._build(0)[1]
        return [f"For DP-SGD, {replaced} BatchNorm layer(s) became GroupNorm, under every policy."] if replaced else []

    def seed(self, repeat: int) -> int:
        return derive(self.experiment.seed, "repeat", repeat) if repeat else self.experiment.seed

    def model(self, repeat: int = 0) -> nn.Module:
        """The initial model. Every policy starts from it."""
        return self._build(repeat)[0]

    def plan(self, name: str) -> Plan:
        """With defenses of its own, since they may keep state."""
        return Plan.of(self.experiment, name, self.folder, len(self.data.clients))

    def rows(self, count: int) -> Rows:
        """Some training rows, to try a model on."""
        return max(self.data.clients, key=lambda client: len(client.train)).train[:count]

    def _build(self, repeat: int) -> tuple[nn.Module, int]:
        settings, private = self.experiment.model, any(p.dp_sgd for p in self.experiment.policies.values())
        with seeded(self.seed(repeat), "model"):
            name = anchor(settings.name, self.folder)
            model = build_model(name, settings.args, shape=self.data.space.shape, classes=len(self.data.classes))
            if any(map(nn.parameter.is_lazy, model.parameters())):
                try_model(model, self.rows(2).inputs)
        return model, without_batch_norm(model) if private else 0


def prepare(experiment: Experiment, folder: Path) -> Setup:
    setup = Setup.load(experiment, folder)
    model, classes, tried = setup.model(), len(setup.data.classes), set[int]()
    with seeded(experiment.seed, "checks"):
        for name, policy in experiment.policies.items():
            batch = policy.applied_to(experiment.federation).batch_size
            for size in sorted({min(batch, min(setup.sizes)), min(batch, max(setup.sizes))} - tried):
                check_classifier(model, setup.rows(size).inputs, classes)
                tried.add(size)
            try:
                setup.plan(name).check(model, setup.sizes)
            except InputError as error:
                raise InputError(f"policies.{name}: {error}") from error
        if any(policy.dp_sgd for policy in experiment.policies.values()):
            check_private(model, setup.rows(3).inputs, setup.rows(3).labels)
    return setup
