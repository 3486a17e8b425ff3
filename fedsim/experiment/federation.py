"""Trains the federation under one policy, with the adversary listening."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsim.clients.app import client_app
from fedsim.clients.cohort import cohort_size
from fedsim.clients.trainer import Trainer
from fedsim.core.results import Guarantee, Round
from fedsim.core.seeds import derive
from fedsim.data.dataset import Rows
from fedsim.defenses.accounting import client_guarantees
from fedsim.experiment.spec.auditor import AuditorSpec
from fedsim.experiment.spec.policy import ResolvedPolicy
from fedsim.experiment.spec.tampering import tampering
from fedsim.experiment.storage.transcript_records import Behind
from fedsim.runtimes.local import MakeClient, run_local
from fedsim.runtimes.ray_simulation import run_on_ray
from fedsim.scoring.utility import utilities
from fedsim.server.app import ServerConfig, server_app
from fedsim.server.listener import Capture
from fedsim.server.strategy import RoundLog
from fedsim.server.tampering import Hunted, Ploy
from fedsim.server.transcript_files import Write

Keep = Callable[[Capture], None]
Log = Callable[[RoundLog], None]
Launch = Callable[["SimulatedFederation", ServerConfig, Keep, Log], None]
"""A function that runs the server's and the clients' apps somewhere, and passes on what the server records."""


def launch_here(federation: "SimulatedFederation", config: ServerConfig, keep: Keep, log: Log) -> None:
    model, settings = config.known.model, config.settings
    server = server_app(dataclasses.replace(config, at_once=cohort_size(model, settings)), keep, log)
    trainer = Trainer(model, config.known.task, settings)
    run_local(server, functools.partial(_client(config), trainer=trainer), federation.nodes, trainer)


def launch_on_ray(federation: "SimulatedFederation", config: ServerConfig, keep: Keep, log: Log) -> None:
    run_on_ray(server_app(config, keep, log), _client(config), federation.nodes)


def _client(config: ServerConfig) -> MakeClient:
    return functools.partial(client_app, config.known.model, config.known.task, config.settings)


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    rounds: list[Round]
    guarantees: list[Guarantee]
    bytes_sent: int
    """The mean number of bytes that one client sent in one round."""


class SimulatedFederation:
    """A federation of all the clients, or of some, as the auditor trains it under one policy.

    It holds the clients' seeds, from which the auditor works out the rows behind an update. The server gets none.
    """

    def __init__(
        self, spec: AuditorSpec, resolved: ResolvedPolicy, seed: int, clients: Sequence[int] | None = None
    ) -> None:
        self.spec, self.resolved, self.seed, self.clients = spec, resolved, seed, clients or range(len(spec.sizes))
        self.nodes = [
            spec.public.node(resolved, client, spec.data.clients[client].train, spec.client_seed(seed, client), index)
            for index, client in enumerate(self.clients)
        ]

    def plant(self, index: int, canaries: Rows) -> None:
        """Add `canaries` to the rows of the client whose index in this federation is `index`.

        The client's weight, sampling rate and noise stay as they were, since they count as public.
        """
        rows = Rows.join([self.nodes[index].rows, canaries])
        self.nodes[index] = dataclasses.replace(self.nodes[index], rows=rows, planted=len(canaries))

    def augmentation_seeds(self, capture: Capture) -> dict[int, int]:
        """Return the augmentation seed of each client behind an update, where the clients augment."""
        return {
            self.clients[n]: self.nodes[n].augmentation_seed(capture.round)
            for n in capture.nodes
            if self.nodes[n].augment
        }

    def weights(self, capture: Capture) -> dict[int, float]:
        """Return the agreed weight of each client behind an update."""
        clients = (self.clients[index] for index in capture.nodes)
        return {client: self.resolved.weight(self.spec.sizes[client]) for client in clients}

    def truth(self, capture: Capture) -> dict[int, Tensor]:
        """Return the numbers of the rows behind an update, for each client that has any in it."""
        batches = {index: self.nodes[index].batches(self.resolved.federation, capture.round) for index in capture.nodes}
        return {self.clients[index]: rows for index, own in batches.items() if len(rows := torch.cat(own).unique())}

    def behind(self, turns: Sequence[tuple[int, int]]) -> Behind:
        """Return the rows behind the updates of these rounds and client indices."""
        seeds: dict[int, list[int]] = defaultdict(list)
        for number, index in turns:
            if (node := self.nodes[index]).augment:
                seeds[self.clients[index]].append(node.augmentation_seed(number))
        return Behind(rows=self._rows(turns), augmentation_seeds=seeds)

    def rows_trained(self, rounds: Sequence[Round]) -> dict[int, list[int]]:
        """Return the numbers of the rows that reached the model in these rounds, for each client that has any."""
        indices = {self.spec.data.clients[client].name: index for index, client in enumerate(self.clients)}
        return self._rows((entry.round, indices[name]) for entry in rounds for name in entry.clients)

    def _rows(self, turns: Iterable[tuple[int, int]]) -> dict[int, list[int]]:
        used: dict[int, set[int]] = defaultdict(set)
        for number, index in turns:
            if len(used[index]) < len((node := self.nodes[index]).rows):
                used[index].update(torch.cat(node.batches(self.resolved.federation, number)).tolist())
        return {self.clients[index]: sorted(rows) for index, rows in sorted(used.items()) if rows}

    def run(
        self,
        model: nn.Module,
        keep: Keep,
        *,
        attacked: Collection[int],
        only: int | None = None,
        evaluate: bool = False,
        launch: Launch = launch_here,
        transcripts: Write | None = None,
    ) -> Trained:
        spec, seed = self.spec, derive(self.seed, "server")
        sizes = [spec.sizes[client] for client in self.clients]
        config = spec.public.server_config(
            self.resolved,
            model,
            sizes,
            seed=seed,
            attacked=attacked,
            targets=spec.targets,
            only=only,
            transcripts=transcripts,
        )
        config = dataclasses.replace(config, evaluations=spec.evaluations(model))
        logs, rounds = list[RoundLog](), list[Round]()

        def log(entry: RoundLog) -> None:
            accuracy = None
            if evaluate and entry.model:
                (accuracy,) = utilities(entry.model, spec.public.task, [spec.data.test], device=config.settings.device)
            rounds.append(self._round(entry, accuracy))
            logs.append(entry)

        launch(self, config, keep, log)
        sent, final = [entry.bytes_sent for entry in logs if entry.accepted], logs[-1].model
        assert final is not None
        guarantees = self._guarantees(logs, config.weights) if evaluate and not config.settings.cut else []
        return Trained(final, rounds, guarantees, round(sum(sent) / max(1, len(sent))))

    def run_tampered(self, model: nn.Module, ploy: Ploy, launch: Launch) -> list[Hunted]:
        """Run the federation with a server that cheats, and return what that server found."""
        public, seed, targets = self.spec.public, derive(self.seed, "server"), self.spec.targets
        config = public.server_config(self.resolved, model, public.sizes, seed=seed, attacked=(), targets=targets)
        threat = tampering(public, self.resolved, config.known, ploy, targets=targets, seed=seed)
        launch(self, config.with_tampering(threat), threat.keep, lambda _: None)
        return threat.hunted()

    def _round(self, entry: RoundLog, accuracy: float | None) -> Round:
        clients = self.spec.data.clients
        return Round(
            round=entry.round,
            clients=[clients[self.clients[index]].name for index in entry.accepted],
            refused={clients[self.clients[index]].name: reason for index, reason in entry.refused.items()},
            accuracy=accuracy,
            rounding=entry.rounding,
            masked=entry.masked,
        )

    def _guarantees(self, logs: Sequence[RoundLog], weights: Sequence[float]) -> list[Guarantee]:
        """Return each mechanism's guarantee for the client that has spent most.

        A client that was asked counts as having trained.
        """
        asked = [[*entry.accepted, *entry.refused] for entry in logs]
        turns = Counter(index for indices in asked for index in indices)
        spent = {(node.budget, node.budget.steps * turns[node.index]) for node in self.nodes if node.budget}
        records = [found for budget, steps in spent if (found := budget.guarantee(steps))]
        weakest = sorted(records, key=lambda found: (found.epsilon, str(found)))[-1:]
        for found in weakest:  # clients with the same ε have different curves
            found.ceiling = max(own.ceiling or 1.0 for own in records)
        return weakest + client_guarantees(
            self.resolved.defenses,
            self.resolved.policy.delta,
            weights=dict(enumerate(weights)),
            asked=asked,
            summed=[part for entry in logs for part in entry.parts],
        )
