"""What only the auditor knows of an experiment. It is built and checked so that bad input is found before training."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from fedsim.clients.dp_sgd import check_private
from fedsim.config import CONTROL, Experiment
from fedsim.core.errors import InputError
from fedsim.core.frozen import changing_state
from fedsim.core.plugins import anchor, is_plugin, resolve
from fedsim.core.seeds import derive, seeded
from fedsim.core.spaces import ArraySpace, Space, TextSpace
from fedsim.core.transcript import Reference
from fedsim.data import load_data
from fedsim.data.dataset import FederatedData, Rows
from fedsim.experiment.spec.public import Overrides, PublicSpec, about
from fedsim.models import Blueprint, adopt, check_training
from fedsim.models.arguments import has_embeddings, with_ids
from fedsim.server.app import MAX_EVALUATIONS
from fedsim.server.flower_strategy import check_strategy

TARGETS = 3
MAX_SITES_ATTACKED = 10
MAX_EVALUATION_PRODUCTS = 2e12
"""About the most multiplications for a learning curve. A language model's would cost ten times its training."""


@dataclass(frozen=True)
class AuditorSpec:
    public: PublicSpec
    experiment: Experiment
    """All the settings, with those that `public` leaves out."""
    data: FederatedData
    folder: Path
    """The folder in which the experiment's files were found."""
    secret: int | None
    """The random number that the clients' seeds come from, if the experiment sets `entropy`."""

    @classmethod
    def load(
        cls, experiment: Experiment, folder: Path, given: Overrides, data: FederatedData | None = None
    ) -> "AuditorSpec":
        data = data or _load_for_model(experiment, folder, given)
        sizes = [len(client.train) for client in data.clients]
        reference = Reference(data.reference.inputs, data.reference.labels) if data.reference else None
        public = PublicSpec.of(experiment, folder, data.space, sizes, given, reference)
        secret = secrets.randbits(128) if experiment.entropy else None
        return cls(public, experiment, data, folder.resolve(), secret)

    @property
    def space(self) -> Space:
        return self.data.space

    @property
    def sizes(self) -> Sequence[int]:
        return self.public.sizes

    @property
    def targets(self) -> int:
        """The number of clients to attack in a round. By default it covers every site, where there are few."""
        sites = len(self.sizes) if self.data.by_site else 0
        return self.experiment.adversary.targets or max(TARGETS, sites if sites <= MAX_SITES_ATTACKED else 0)

    def seed(self, repeat: int) -> int:
        return derive(self.experiment.seed, "repeat", repeat) if repeat else self.experiment.seed

    def client_seed(self, seed: int, client: int) -> int:
        """Return a client's seed in a federation with this `seed`. The server is given neither."""
        return derive(seed if self.secret is None else derive(self.secret, seed), "client", client)

    def model(self, repeat: int = 0, policy: str = CONTROL) -> nn.Module:
        """Return the initial model. All policies with the same control start from the same one."""
        return self.public.build(derive(self.seed(repeat), "model"), policy)[0]

    def evaluations(self, model: nn.Module) -> int:
        """Return the most rounds in which the `model`'s utility is measured."""
        positions = self.space.shape[0] if isinstance(self.space, TextSpace) else 1
        products = sum(map(torch.numel, model.parameters())) * positions * len(self.data.test)
        return max(2, min(MAX_EVALUATIONS, int(MAX_EVALUATION_PRODUCTS / max(1, products))))

    def model_changes(self) -> list[str]:
        """Return what fedsim changed in the user's model, under any policy."""
        builds = (self.public.build(0, control) for control in dict.fromkeys(self.public.controls.values()))
        return list(dict.fromkeys(change for _, changes in builds for change in changes))

    def rows(self, count: int) -> Rows:
        """Return up to `count` training rows of the largest client, to try a model on."""
        return max(self.data.clients, key=lambda client: len(client.train)).train[:count]


def _load_for_model(experiment: Experiment, folder: Path, given: Overrides) -> FederatedData:
    """Load the data. Of data from Python, only the user's own model can tell which numbers are ids."""
    settings, source, model = experiment.model, experiment.data.source, None
    from_python = given.data is not None or (isinstance(source, str) and is_plugin(source))
    if from_python and (given.model or is_plugin(settings.name)):
        factory = given.model or resolve("model", anchor(settings.name, folder), {})
        with seeded(0, "ids"):
            model = Blueprint(settings.name, factory, settings.args, ArraySpace(shape=(1,))).construct()
    has_ids = model is not None and has_embeddings(model)
    data = load_data(experiment, folder, given.data, has_ids=has_ids)
    if model is None or not has_ids:
        return data
    inputs = torch.cat([rows.inputs for client in data.clients for rows in (client.train, client.held_out)])
    return data.with_space(with_ids(data.space, adopt(model, data.space), torch.cat([inputs, data.test.inputs])))


def prepare(experiment: Experiment, folder: Path, given: Overrides | None = None) -> AuditorSpec:
    spec = AuditorSpec.load(experiment, folder, given or Overrides())
    sizes, tried = spec.sizes, set[tuple[str, int]]()
    models = {control: spec.model(policy=control) for control in dict.fromkeys(spec.public.controls.values())}
    with seeded(experiment.seed, "checks"):
        for name, policy in experiment.policies.items():
            batch, control = policy.applied_to(experiment.federation).batch_size, spec.public.controls[name]
            for size in sorted({min(batch, min(sizes)), min(batch, max(sizes))}):
                if (control, size) not in tried:
                    rows = spec.rows(size)
                    check_training(models[control], spec.public.task, rows.inputs, rows.labels)
                    tried.add((control, size))
            with about(name):
                if spec.space.discrete and policy.applied_to(experiment.federation).algorithm == "split":
                    raise InputError("split learning is for images, tables and sequences, and not for text or graphs.")
                (resolved := spec.public.policy(name)).check(models[control], sizes)
                if make := spec.public.strategies.get(str(resolved.federation.strategy)):
                    state, asked = changing_state(models[control]), resolved.federation.asked(len(sizes))
                    check_strategy(make, policy, resolved.defenses, state, resolved.federation.lr, asked)
        for control in {spec.public.controls[name] for name, policy in experiment.policies.items() if policy.dp_sgd}:
            check_private(models[control], spec.rows(3).inputs, spec.rows(3).labels, spec.public.task)
    return spec
