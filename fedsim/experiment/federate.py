"""Trains the federation under one policy, with the adversary listening."""

import copy
import dataclasses
import math
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from flwr.app import Context
from torch import Tensor, nn

from fedsim.clients.app import client_app, spent_steps
from fedsim.clients.node import Node
from fedsim.core.observation import Observation, Protocol
from fedsim.core.results import Guarantee, Round
from fedsim.core.seeds import derive
from fedsim.data.dataset import Rows
from fedsim.defenses import Noise, describe
from fedsim.defenses.accounting import client_guarantees
from fedsim.experiment.plan import Plan
from fedsim.experiment.setup import Setup
from fedsim.runtimes.local import node_of, run_local
from fedsim.scoring.accuracy import accuracies
from fedsim.server.adversary import Adversary, Capture
from fedsim.server.app import server_app
from fedsim.server.secure import SecureSum
from fedsim.server.strategy import Averaging, RoundLog

MAX_EVALUATIONS = 50


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    rounds: list[Round]
    guarantees: list[Guarantee]
    bytes_sent: int
    """By one client in one round, on average."""


class Cohort:
    """One federation, of all the clients or of some. It holds their seeds for the auditor. The server gets none."""

    def __init__(self, setup: Setup, plan: Plan, seed: int, clients: Sequence[int] | None = None) -> None:
        self.setup, self.plan, self.seed, entropy = setup, plan, seed, setup.experiment.entropy
        self.clients = {node_of(place): index for place, index in enumerate(clients or range(len(setup.sizes)))}
        self.nodes: dict[int, Node] = {}
        for node, index in self.clients.items():
            rows, augment = setup.data.clients[index].train, setup.data.clients[index].augment
            own_seed = secrets.randbits(63) if entropy else derive(seed, "client", index)
            defenses = copy.deepcopy(plan.defenses.client)  # they may keep state between rounds
            budget, masking = plan.budget(len(rows)), plan.masking(index)
            self.nodes[node] = Node(rows, own_seed, defenses, budget, masking, entropy, augment)
        self.weights = {node: plan.weight(len(own.rows)) for node, own in self.nodes.items()}

    def plant(self, node: int, canaries: Rows) -> None:
        """The client's weight, sampling rate and noise stay as they were, since they count as public."""
        rows = Rows.join([self.nodes[node].rows, canaries])
        self.nodes[node] = dataclasses.replace(self.nodes[node], rows=rows, planted=len(canaries))

    def looks(self, capture: Capture) -> dict[int, int]:
        """The seeds of the augmentation behind an update."""
        return {self.clients[n]: self.nodes[n].look(capture.round) for n in capture.nodes if self.nodes[n].augment}

    def truth(self, capture: Capture) -> dict[int, Tensor]:
        """The rows behind an update, for each client that has any in it."""
        batches = {node: self.nodes[node].batches(self.plan.federation, capture.round) for node in capture.nodes}
        return {self.clients[node]: rows for node, plan in batches.items() if len(rows := torch.cat(plan).unique())}

    def run(
        self,
        model: nn.Module,
        keep: Callable[[Capture], None],
        *,
        attacked: Collection[int],
        only: int | None = None,
        evaluate: bool = False,
    ) -> Trained:
        settings, defenses, seed = self.plan.federation, self.plan.defenses, derive(self.seed, "server")
        adversary = Adversary(
            known=self._known(model),
            weights=self.weights,
            keep=keep,
            rounds=attacked,
            targets=self.setup.targets,
            seed=seed,
            only=only,
            same_inputs=not self.setup.experiment.data.augment,
            private_noise={node: own.budget.update_noise(settings) for node, own in self.nodes.items() if own.budget},
        )
        logs: list[RoundLog] = []
        rounds: list[Round] = []

        def log(entry: RoundLog) -> None:
            later = [dataclasses.replace(d, multiplier=d.multiplier * entry.share) if isinstance(d, Noise) else d
                     for d in defenses.server_mean]  # fmt: skip
            adversary.see_release(entry, [describe(defense) for defense in (*defenses.server_each, *later)])
            due = evaluate and (settings.rounds - entry.round) % math.ceil(settings.rounds / MAX_EVALUATIONS) == 0
            rounds.append(
                self._round(entry, accuracies(entry.model, self.setup.loss, [self.setup.data.test])[0] if due else None)
            )
            logs.append(dataclasses.replace(entry, step={}))

        strategy = Averaging(model, settings, defenses, weights=self.weights, seed=seed, log=log)
        secure = SecureSum(self.plan.sharing, self.weights, model.state_dict(), seed) if self.plan.sharing else None
        client = client_app(model, self.setup.loss, settings, lambda context: self.nodes[context.node_id])
        contexts = run_local(server_app(strategy, adversary, secure), client, len(self.nodes))
        sizes = [entry.bytes_sent for entry in logs if entry.accepted]
        guarantees = self._guarantees(logs, contexts) if evaluate else []
        return Trained(strategy.model, rounds, guarantees, round(sum(sizes) / max(1, len(sizes))))

    def _round(self, entry: RoundLog, accuracy: float | None) -> Round:
        names = {node: self.setup.data.clients[self.clients[node]].name for node in (*entry.accepted, *entry.refused)}
        return Round(
            round=entry.round,
            clients=[names[node] for node in entry.accepted],
            refused={names[node]: reason for node, reason in entry.refused.items()},
            accuracy=accuracy,
            rounding=entry.rounding,
        )

    def _guarantees(self, logs: Sequence[RoundLog], contexts: Sequence[Context]) -> list[Guarantee]:
        """Each for the client that has spent most."""
        budgets = ((self.nodes[context.node_id].budget, spent_steps(context)) for context in contexts)
        records = [found for budget, steps in budgets if budget and (found := budget.guarantee(steps))]
        colluders = {node for node, own in self.nodes.items() if own.masking and own.masking.colludes}
        return sorted(records, key=lambda found: found.epsilon)[-1:] + client_guarantees(
            self.plan.defenses,
            self.plan.policy.delta,
            weights=self.weights,
            asked=[[*entry.accepted, *entry.refused] for entry in logs],
            summed=[set(entry.accepted) - colluders for entry in logs],
        )

    def _known(self, model: nn.Module) -> Observation:
        """What the server knows before the first message."""
        settings = self.plan.federation
        protocol = Protocol(batch_size=settings.batch_size, defenses=tuple(map(describe, self.plan.defenses.client)))
        if settings.algorithm == "fedavg":
            local = settings.optimizing()
            protocol = protocol.model_copy(update={"sends": "difference", **local})
        return Observation(model=model, update={}, space=self.setup.data.space, protocol=protocol, loss=self.setup.loss)
