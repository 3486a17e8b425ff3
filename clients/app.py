"""The ClientApp: train on the node's own rows, defend the update, reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from fedsim.clients.training import local_update, plan_batches
from fedsim.config import Federation
from fedsim.core import wire
from fedsim.core.seeds import seeded
from fedsim.data.dataset import Rows
from fedsim.defenses import Defense, defend


@dataclass(frozen=True)
class Node:
    """A client's own settings. None of them comes from the server, which could subtract noise whose seed it knew."""

    rows: Rows
    seed: int
    defenses: Sequence[Defense]


def client_app(model: nn.Module, settings: Federation, node_of: Callable[[Context], Node]) -> ClientApp:
    """`model` is scratch space: every message overwrites its weights."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        node = node_of(context)
        server_round = int(str(message.content.config_records[wire.CONFIG][wire.ROUND]))
        weights = message.content.array_records[wire.WEIGHTS].to_torch_state_dict()
        plan = plan_batches(len(node.rows), settings, node.seed, server_round)
        with seeded(node.seed, "training", server_round):
            update = local_update(model, weights, [(node.rows.inputs[i], node.rows.labels[i]) for i in plan], settings)
            update = defend(update, node.defenses)
        counts = {wire.HELD: len(node.rows), wire.SAMPLES: len(torch.cat(plan).unique()), wire.STEPS: len(plan)}
        content = RecordDict({wire.UPDATE: ArrayRecord(update), wire.METRICS: MetricRecord(dict(counts))})
        return Message(content, reply_to=message)

    return app
