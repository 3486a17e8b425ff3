"""Trains the federation under one policy, with the adversary listening."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from fedsim.clients.app import Node, client_app
from fedsim.core.observation import Observation, Protocol
from fedsim.core.results import Round
from fedsim.core.seeds import derive
from fedsim.defenses import Defenses, describe
from fedsim.experiment.setup import Setup
from fedsim.runtimes.local import PARTITION, partition_of, run_local
from fedsim.scoring.accuracy import accuracies
from fedsim.server.adversary import Adversary, Capture
from fedsim.server.app import server_app
from fedsim.server.strategy import Averaging, RoundLog

MAX_EVALUATIONS = 50


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    rounds: list[Round]
    captures: list[Capture]


def federate(setup: Setup, defenses: Defenses, on_round: Callable[[], None] = lambda: None) -> Trained:
    experiment, clients = setup.experiment, setup.data.clients
    settings, server_seed = experiment.federation, derive(experiment.seed, "server")
    rounds: list[Round] = []

    def log(entry: RoundLog) -> None:
        due = (settings.rounds - entry.round) % math.ceil(settings.rounds / MAX_EVALUATIONS) == 0
        rounds.append(
            Round(
                round=entry.round,
                clients=[clients[partition_of(node)].name for node in entry.accepted],
                refused={clients[partition_of(node)].name: reason for node, reason in entry.refused.items()},
                accuracy=accuracies(entry.model, [setup.data.test])[0] if due else None,
            )
        )
        on_round()

    # Each node has its own copy of the defenses, which may keep state between rounds.
    nodes = [Node(c.train, setup.client_seed(i), copy.deepcopy(defenses.client)) for i, c in enumerate(clients)]
    strategy = Averaging(setup.model, settings, defenses, server_seed, log)
    adversary = Adversary(
        _known(setup, defenses),
        rounds=experiment.attacked_rounds,
        targets=experiment.adversary.targets,
        seed=server_seed,
    )
    client = client_app(
        copy.deepcopy(setup.model), settings, lambda context: nodes[int(context.node_config[PARTITION])]
    )
    run_local(server_app(strategy, adversary), client, len(nodes))
    return Trained(strategy.model, rounds, adversary.captures)


def _known(setup: Setup, defenses: Defenses) -> Observation:
    """What the server knows before the first message."""
    settings = setup.experiment.federation
    protocol = Protocol(batch_size=settings.batch_size, defenses=tuple(map(describe, defenses.client)))
    if settings.algorithm == "fedavg":
        local = settings.model_dump(include={"lr", "momentum", "weight_decay"})
        protocol = protocol.model_copy(update={"sends": "difference", **local})
    return Observation(model=setup.model, update={}, space=setup.data.space, protocol=protocol)
