"""Builds and checks everything that an experiment names, so that bad input is found before training."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from fedsim.attacks import Attack, build_attack
from fedsim.clients.training import plan_batches
from fedsim.config import Experiment
from fedsim.core.errors import InputError, users_code
from fedsim.core.plugins import anchor
from fedsim.core.seeds import derive, seeded
from fedsim.core.tensors import fault, floating
from fedsim.data import load_data
from fedsim.data.dataset import FederatedData
from fedsim.defenses import Defenses, build_defenses, defend
from fedsim.models import build_model, check_classifier


@dataclass(frozen=True)
class Setup:
    experiment: Experiment
    data: FederatedData
    model: nn.Module
    """The initial model. Every policy starts from it."""
    policies: dict[str, Defenses]
    attacks: dict[str, Attack]

    def client_seed(self, client: int) -> int:
        return derive(self.experiment.seed, "client", client)

    def batch(self, client: int, server_round: int) -> torch.Tensor:
        """The rows behind a client's update. The auditor can tell, because it holds the client's seed."""
        rows = len(self.data.clients[client].train)
        plan = plan_batches(rows, self.experiment.federation, self.client_seed(client), server_round)
        return torch.cat(plan).bincount().nonzero()[:, 0]


def prepare(experiment: Experiment, folder: Path) -> Setup:
    """Paths in the experiment are relative to `folder`."""
    attacks = {str(a): build_attack(anchor(a.name, folder), a.settings) for a in experiment.adversary.attacks}
    policies = {name: _defenses(experiment, name, folder) for name in experiment.policies}
    data = load_data(experiment, folder)
    with seeded(experiment.seed, "model"):
        name = anchor(experiment.model.name, folder)
        model = build_model(name, experiment.model.args, shape=data.space.shape, classes=len(data.classes))
        sizes = {min(len(client.train), experiment.federation.batch_size) for client in data.clients}
        for size in {min(sizes), max(sizes)}:
            rows = next(client.train for client in data.clients if len(client.train) >= size)
            check_classifier(model, rows.inputs[:size], len(data.classes))
        for name in policies:
            _try_defenses(name, _defenses(experiment, name, folder), model)
    return Setup(experiment, data, model, policies, attacks)


def _defenses(experiment: Experiment, name: str, folder: Path) -> Defenses:
    try:
        return build_defenses(experiment.policies[name], folder)
    except InputError as error:
        raise InputError(f"policies.{name}: {error}") from error


def _try_defenses(name: str, defenses: Defenses, model: nn.Module) -> None:
    state = floating(model.state_dict())
    with users_code(f"policies.{name}: a defense failed"):
        chain = [*defenses.client, *defenses.server_each, *defenses.server_mean]
        update = defend({key: torch.randn_like(value) for key, value in state.items()}, chain)
        if not isinstance(update, dict):
            raise InputError(f"policies.{name}: apply() must return a dict of tensors, not {type(update).__name__}.")
        if reason := fault(update, state):
            raise InputError(f"policies.{name}: the defended update is unusable: {reason}.")
