"""The ClientApp trains on the node's own rows, defends the update and replies."""

import copy
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import cloudpickle
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor, nn

from fedsim.clients.node import Node
from fedsim.clients.same_model import remember
from fedsim.clients.secagg import secure_mod
from fedsim.clients.split import activate, defended, front_update
from fedsim.clients.trainer import Trainer
from fedsim.config import Federation
from fedsim.core import wire
from fedsim.core.errors import blame
from fedsim.core.frozen import fingerprint, frozen_state
from fedsim.core.seeds import seeded
from fedsim.core.tasks import Task
from fedsim.core.tensors import Tensors
from fedsim.defenses import Defense, defend, keeps_state
from fedsim.defenses.budget import Budget
from fedsim.flower_compat.messages import ClientAppCallable, error_reply, pack

_SPENT = "dp-sgd"
_DEFENSES = "defenses"


def client_app(
    model: nn.Module,
    task: Task,
    settings: Federation,
    node_of: Callable[[Context], Node],
    *,
    roaming: bool = False,
    trainer: Trainer | None = None,
) -> ClientApp:
    """Build the ClientApp, which finds each node's own settings with `node_of`.

    A `roaming` node may get another process for each message, so all that it remembers goes into its context.
    """
    frozen = fingerprint(frozen_state(model))

    def checked(message: Message, context: Context, handle: ClientAppCallable) -> Message:
        try:
            if any(config.get(wire.FROZEN, frozen) != frozen for config in message.content.config_records.values()):
                raise ValueError("its frozen weights are not the server's. Draw them from torch's generator, or a file")
            with _within(settings.timeout):
                return handle(message, context)
        except Exception as error:  # in the same words on every runtime
            return error_reply(message, blame(error), raised=True)

    app, trainer = ClientApp(mods=[checked]), trainer or Trainer(model, task, settings)

    @app.query()
    def introduce(message: Message, context: Context) -> Message:
        return Message(RecordDict({wire.CONFIG: ConfigRecord({wire.INDEX: node_of(context).index})}), reply_to=message)

    @app.query(wire.START)
    def give_start(message: Message, context: Context) -> Message:
        return Message(RecordDict({wire.WEIGHTS: ArrayRecord(model.state_dict())}), reply_to=message)

    @app.train(mods=[secure_mod(node_of)])
    def train(message: Message, context: Context) -> Message:
        node = node_of(context)
        if settings.algorithm == "split":
            raise PermissionError("under split learning it sends no whole update")
        server_round = _round(message)
        row_numbers = node.batches(settings, server_round)
        if node.masking and node.guard and node.guard.same_model:
            remember(context, _read(message)[1])
        with seeded(node.seed, "training", server_round):
            if node.budget:
                _spend(node.budget, context)
            update = trainer.prepared(node) or trainer.update(node, _read(message)[1], server_round, _mu(message))
            with _remembered(node.defenses, context if roaming else None) as defenses:
                update = defend(update, defenses)
        # No count depends on what the rows hold, or on a Poisson draw.
        distinct = min(len(node.rows), sum(own.shape[0] for own in row_numbers))
        samples = node.budget.expected_samples if node.budget else distinct
        counts = {wire.HELD: len(node.rows), wire.SAMPLES: samples, wire.STEPS: len(row_numbers)}
        return _reply(message, update, counts)

    def activations(message: Message, node: Node) -> tuple[Tensor, Tensor, Tensors]:
        """Return the activations, the labels and the weights, which are the same for both messages of a round."""
        if not isinstance(settings.cut, str):
            raise PermissionError("it sends activations only under split learning")
        server_round, weights = _read(message)
        inputs, labels = node.examples(node.batches(settings, server_round)[0], server_round)
        with seeded(node.seed, "training", server_round):
            return activate(trainer.scratch, settings.cut, weights, inputs), labels, weights

    @app.train(wire.FORWARD)
    def forward(message: Message, context: Context) -> Message:
        node = node_of(context)
        own, labels, _ = activations(message, node)
        with (
            seeded(node.seed, "defenses", _round(message)),
            _remembered(node.defenses, context if roaming else None) as defenses,
        ):
            record = ArrayRecord({wire.ACTIVATIONS: defended(own, defenses), wire.LABELS: labels})
        return Message(RecordDict({wire.SPLIT: record}), reply_to=message)

    @app.train(wire.BACKWARD)
    def backward(message: Message, context: Context) -> Message:
        node, gradient = node_of(context), wire.unpack(message.content.array_records[wire.SPLIT])[wire.ACTIVATIONS]
        own, labels, weights = activations(message, node)
        counts = {wire.HELD: len(node.rows), wire.SAMPLES: len(labels), wire.STEPS: 1}
        return _reply(message, front_update(trainer.scratch, weights, own, gradient), counts)

    return app


def foresee(trainer: Trainer, sent: Sequence[tuple[Message, Node]]) -> None:
    """Let the `trainer` prepare the updates of the nodes that are about to be sent the same request as the last."""
    last = sent[-1][0] if sent else None
    if last and last.metadata.message_type == MessageType.TRAIN and wire.WEIGHTS in last.content and len(sent) > 1:
        nodes = [node for message, node in sent if message.content is last.content]
        trainer.prepare(nodes, _read(last)[1], _round(last), _mu(last))
    else:
        trainer.prepare([], {}, 0, 0.0)


def _round(message: Message) -> int:
    return int(str(message.content.config_records[wire.CONFIG][wire.ROUND]))


def _mu(message: Message) -> float:
    return float(str(message.content.config_records[wire.CONFIG].get(wire.PROXIMAL_MU, 0.0)))


def _read(message: Message) -> tuple[int, Tensors]:
    """Return the round and the weights that a message holds."""
    return _round(message), wire.unpack(message.content.array_records[wire.WEIGHTS])


def _reply(message: Message, update: Tensors, counts: dict[str, int]) -> Message:
    content = RecordDict({wire.UPDATE: pack(update), wire.METRICS: MetricRecord(dict(counts))})
    return Message(content, reply_to=message)


def _spend(budget: Budget, context: Context) -> None:
    """Charge one round to the client's privacy budget, and refuse if that is spent.

    Its σ and sampling rate never change, so the count of steps is its accountant's whole history.
    """
    steps = budget.steps + (int(str(context.state[_SPENT][wire.STEPS])) if _SPENT in context.state else 0)
    if steps > budget.steps * budget.rounds:
        raise PermissionError(f"its privacy budget covers {budget.rounds} rounds, and is spent")
    context.state[_SPENT] = MetricRecord({wire.STEPS: steps})


@contextmanager
def _remembered(defenses: Sequence[Defense], context: Context | None) -> Iterator[Sequence[Defense]]:
    """Yield the defenses as the node's last round left them.

    A context is the node's own memory: no one else writes to it.
    """
    if context is None or not any(map(keeps_state, defenses)):
        yield defenses
        return
    kept = context.state.config_records.get(_DEFENSES)
    own = cloudpickle.loads(kept[_DEFENSES]) if kept else copy.deepcopy(defenses)
    yield own
    context.state[_DEFENSES] = ConfigRecord({_DEFENSES: cloudpickle.dumps(own)})


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` in a block that takes more than `seconds`, where signals allow it.

    Elsewhere the server stops waiting, and the client goes on.
    """
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def give_up(*_: object) -> None:
        raise TimeoutError(f"it took more than federation.timeout, {seconds:g} s")

    handler, timer = signal.signal(signal.SIGALRM, give_up), signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
