"""The ClientApp: train on the node's own rows, defend the update, reply."""

import copy
import functools
from collections.abc import Callable

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from fedsim.clients.node import Node
from fedsim.clients.private import PrivateModel
from fedsim.clients.secure import secure_mod
from fedsim.clients.training import local_update
from fedsim.config import Federation
from fedsim.core import wire
from fedsim.core.losses import Loss
from fedsim.core.seeds import seeded
from fedsim.defenses import defend
from fedsim.defenses.budget import Budget

_SPENT = "dp-sgd"


def client_app(model: nn.Module, loss: Loss, settings: Federation, node_of: Callable[[Context], Node]) -> ClientApp:
    app, scratch = ClientApp(), copy.deepcopy(model)
    private = functools.cache(lambda: PrivateModel(model, loss))

    @app.train(mods=[secure_mod(node_of)])
    def train(message: Message, context: Context) -> Message:
        node = node_of(context)
        server_round = int(str(message.content.config_records[wire.CONFIG][wire.ROUND]))
        weights = message.content.array_records[wire.WEIGHTS].to_torch_state_dict()
        plan = node.batches(settings, server_round)
        batches = (node.examples(rows, server_round) for rows in plan)
        with seeded(node.seed, "training", server_round):
            if node.budget:
                _spend(node.budget, context)
                backward = private().backward(node.budget, node.entropy)
                update = local_update(private().model, weights, batches, settings, loss, backward)
            else:
                update = local_update(scratch, weights, batches, settings, loss)
            update = defend(update, node.defenses)
        # No count depends on what the rows hold, or on a Poisson draw.
        samples = node.budget.expected_samples if node.budget else len(torch.cat(plan).unique())
        counts = {wire.HELD: len(node.rows), wire.SAMPLES: samples, wire.STEPS: len(plan)}
        content = RecordDict({wire.UPDATE: ArrayRecord(update), wire.METRICS: MetricRecord(dict(counts))})
        return Message(content, reply_to=message)

    return app


def spent_steps(context: Context) -> int:
    """The client's accountant. Its σ and sampling rate never change, so their count is its whole history."""
    return int(str(context.state.metric_records[_SPENT][wire.STEPS])) if _SPENT in context.state else 0


def _spend(budget: Budget, context: Context) -> None:
    steps = spent_steps(context) + budget.steps
    if steps > budget.steps * budget.rounds:
        raise PermissionError(f"its privacy budget covers {budget.rounds} rounds, and is spent")
    context.state[_SPENT] = MetricRecord({wire.STEPS: steps})
