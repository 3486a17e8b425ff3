"""A `Grid` applies the server's defenses and secure aggregation in an app that knows nothing else of fedsim."""

import functools
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedsim.config import Policy
from fedsim.core import wire
from fedsim.core.errors import InputError, RunError, validating
from fedsim.core.tensors import Tensors, changed_by, fault, floating
from fedsim.defenses import Defenses, build_defenses, check_withheld
from fedsim.flower_compat.messages import SUPERLINK_NODE_ID, error_reply, is_legacy, kind_of
from fedsim.flower_compat.secagg import RECORD_KEY_CONFIGS
from fedsim.server.grids import Relay, Send
from fedsim.server.replies import read_counts
from fedsim.server.secagg import COST, SecureSum, Sharing
from fedsim.server.strategy import server_defended


def defense_grid(
    grid: Grid,
    defenses: Sequence[Mapping[str, Any]] = (),
    *,
    max_weight: float | None = None,
    round_weight: float | None = None,
    shares: int | None = None,
    threshold: int | None = None,
) -> Grid:
    """Wrap `grid` so that each train reply holds the round's defended mean, and an averaging strategy arrives at it.

    `defenses` is a policy's ``server`` list. A client's weight is its ``num-examples``, up to `max_weight`. Noise needs
    that, and divides the sum by the fixed `round_weight`, by default `max_weight` for each client that is asked. With
    `shares`, the sum is taken by SecAgg+, and clients need ``defense_mod(..., secure_aggregation=True)``.
    """
    secure = None if shares is None and threshold is None else {"shares": shares, "threshold": threshold}
    with validating():
        policy = Policy.model_validate({"server": list(map(dict, defenses)), "secure_aggregation": secure})
    built, settings = build_defenses(policy, {}, entropy=True), policy.secure_aggregation
    if settings and not settings.shares:
        raise InputError("threshold goes with shares.")
    if any(weight is not None and not weight > 0 for weight in (max_weight, round_weight)):
        raise InputError("max_weight and round_weight must be above 0.")
    if built.central and not max_weight:
        raise InputError("Noise on the server is scaled to the largest weight that a client can have. Give max_weight.")
    sharing = Sharing.plan(settings, settings.shares) if settings and settings.shares else None
    return Defended(grid, built, sharing, max_weight, round_weight).wrap()


@dataclass(frozen=True)
class Defended:
    """The fields are the arguments of `defense_grid`, checked and built."""

    grid: Grid
    defenses: Defenses
    sharing: Sharing | None
    max_weight: float | None
    round_weight: float | None
    draw_seed: Callable[[], int] = field(default=functools.partial(secrets.randbits, 64))
    """This gives the seed of each round's ring of neighbours."""
    thread: threading.Thread = field(default_factory=threading.current_thread)

    def wrap(self) -> Grid:
        return Relay(self.grid, self.exchange)

    def exchange(self, sent: list[Message], send: Send) -> Iterable[Message]:
        if not sent or kind_of(sent[0]) != MessageType.TRAIN:
            return send(sent)
        if len(sent) == 1 and is_legacy(sent[0]) and threading.current_thread() is not self.thread:
            raise RunError(
                "Flower's legacy Server asks each client apart, so defense_grid cannot take their mean. "
                "Run the strategy with DefaultWorkflow instead."
            )
        before = wire.only_arrays(sent[0].content.array_records)[1]
        check_withheld([*self.defenses.server_each, *self.defenses.server_mean], before)
        replies = list(send(sent))
        failed = [reply for reply in replies if reply.has_error()]
        ready = {reply.metadata.src_node_id: reply for reply in replies if reply.has_content()}
        weights = {node: self._weight(reply) for node, reply in ready.items()}
        if self.sharing:
            total, reasons = self._secure_sum(self.sharing, before, ready, weights, sent[0].metadata.group_id, send)
        else:
            total, reasons = self._plain_sum(before, ready, weights)
        asked = {message.metadata.dst_node_id: message for message in sent}
        failed += [error_reply(asked[node], why) for node, why in reasons.items()]
        if not (left := [node for node in ready if node not in reasons]):
            return failed
        heaviest, whole = self.max_weight or max(weights.values()), sum(weights[node] for node in left)
        if self.defenses.central:  # if it followed who took part, one client would move every other's term
            whole = self.round_weight or heaviest * len(sent)
        mean = {key: value / whole for key, value in total.items()}
        step = server_defended(mean, self.defenses.server_mean, before, share=heaviest / whole)
        after = ArrayRecord(changed_by(before, step))
        for node in left:  # a legacy strategy empties each record that it reads
            ready[node].content[next(iter(ready[node].content.array_records))] = ArrayRecord(dict(after))
        return [*failed, *(ready[node] for node in left)]

    def _weight(self, reply: Message) -> float:
        count = read_counts(reply, own=False).held or 1
        return min(count, self.max_weight or count)

    def _plain_sum(
        self, before: Tensors, ready: Mapping[int, Message], weights: Mapping[int, float]
    ) -> tuple[Tensors, dict[int, str]]:
        """Return the weighted sum of the changes, and why each client that is left out of it is."""
        total, reasons = Tensors(), dict[int, str]()
        for node, reply in ready.items():
            if wire.SECURE in reply.content.config_records:
                raise RunError("The clients send their updates only to secure aggregation. Give defense_grid shares.")
            after = wire.only_arrays(reply.content.array_records)[1]
            if reason := fault(after, before):
                reasons[node] = reason
                continue
            change = {key: value - before[key] for key, value in floating(before | after).items()}
            for key, value in server_defended(change, self.defenses.server_each, before).items():
                total[key] = total.get(key, 0) + weights[node] * value
        return total, reasons

    def _secure_sum(
        self,
        sharing: Sharing,
        before: Tensors,
        ready: Mapping[int, Message],
        weights: Mapping[int, float],
        group: str,
        send: Send,
    ) -> tuple[Tensors, dict[int, str]]:
        """Return what `_plain_sum` does, by way of SecAgg+.

        Each survivor's reply is left with one empty `ArrayRecord`, and none of the protocol's records.
        """
        if not all(wire.SECURE in reply.content.config_records for reply in ready.values()):
            raise RunError("A client sent its update in the clear. Give its defense_mod secure_aggregation=True.")
        context = Context(self.grid.run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), {})
        timed = Relay(self.grid, lambda messages, _: send(messages))  # with the strategy's timeout
        reasons = SecureSum(sharing, weights, before, self.draw_seed()).add_up(timed, context, group, ready)
        if not (left := [node for node in ready if node not in reasons]):
            return {}, reasons
        mean, whole = wire.unpack(ready[left[0]].content.array_records[wire.MEAN]), sum(weights[n] for n in left)
        for node in left:
            content = ready[node].content
            del content[wire.MEAN], content[wire.SECURE], content[COST], content[RECORD_KEY_CONFIGS]
            if not content.array_records:
                content[wire.WEIGHTS] = ArrayRecord()
        return {key: value * whole for key, value in mean.items()}, reasons
