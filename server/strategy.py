"""FedSGD and FedAvg are one Flower strategy. It adds the replies up as they come, and holds none.

Only ``federation.strategy`` may need each update, as for a median.
"""

import copy
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn

from fedsim.config import Federation
from fedsim.core import wire
from fedsim.core.errors import InputError, RunError, blame
from fedsim.core.frozen import changing_state, fingerprint, frozen_state
from fedsim.core.local_training import LocalTraining
from fedsim.core.seeds import derive, seeded
from fedsim.core.tensors import Tensors, fault, is_finite, padded, rounded, trainable, variances
from fedsim.defenses import Defense, Defenses, defend, encoded_size, may_add_noise
from fedsim.flower_compat.messages import pack
from fedsim.server.flower_strategy import OF_THE_MEAN, FlowerStrategy, Weighted
from fedsim.server.replies import read_update
from fedsim.server.secagg import BYTES, COST, ROUNDING, is_dropout


@dataclass(frozen=True)
class RoundLog:
    round: int
    model: nn.Module | None
    """The model is the released one, and changes in the next round."""
    accepted: list[int]
    refused: dict[int, str]
    share: float
    """The share is the largest weight that a client can have in that mean."""
    bytes_sent: int
    """One client sent this many bytes, on average."""
    rounding: float | None
    """Under secure aggregation, at most this share of the sum is rounding."""
    parts: Sequence[Sequence[int]] = ()
    """Under secure aggregation, each part lists the honest clients behind a sum that the server can unmask."""
    mean: Tensors | None = None
    """Under ``federation.strategy``, this is the defended mean of the updates. It stays on the server."""
    masked: bool = False
    """Whether the strategy's step could not be worked back to that mean from the released models."""


class Averaging(Strategy):
    """This strategy takes the weighted mean of the updates.

    `weights` are agreed before training, from each client's number of rows. Their order is that of the sum. With a
    `flower` strategy, that makes the next model from the mean or from the updates.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Federation,
        defenses: Defenses,
        *,
        weights: Mapping[int, float],
        seed: int,
        log: Callable[[RoundLog], None],
        flower: FlowerStrategy | None = None,
    ) -> None:
        self.flower = flower
        self.model, self.settings, self.defenses = copy.deepcopy(model), settings, defenses
        self.weights, self.seed, self.log = weights, seed, log
        self._heaviest, self._whole = max(weights.values()), sum(weights.values())
        self._diverged, self._frozen = False, fingerprint(frozen_state(model))
        self.optimizer = LocalTraining(**settings.optimizing()).make_optimizer(self.model.parameters())

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = list(self.weights)
        count = self.settings.asked(len(nodes))
        chosen = random.Random(derive(self.seed, "sampling", server_round)).sample(range(len(nodes)), count)
        config = ConfigRecord({wire.ROUND: server_round, wire.FROZEN: self._frozen})
        if self.flower:
            with _in_a_run():
                once = {key for key, _ in (*self.model.named_parameters(), *self.model.named_buffers())}  # if tied
                state = {key: value for key, value in changing_state(self.model).items() if key in once}
                asked = [nodes[index] for index in chosen]
                config[wire.PROXIMAL_MU] = self.flower.configure(server_round, state, asked)
        if self.settings.precision != "float32":
            arrays = ArrayRecord(rounded(wire.unpack(arrays), self.settings.precision))
        content = RecordDict({wire.WEIGHTS: arrays, wire.CONFIG: config})
        return [
            Message(content, nodes[index], MessageType.TRAIN, group_id=str(server_round)) for index in sorted(chosen)
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        state = changing_state(self.model)
        total: Tensors = {}
        sizes: dict[int, int] = {}
        refused: dict[int, str] = {}
        rounding, errors = None, list[str]()
        each: list[Weighted] = []
        robust = self.flower and type(self.flower.inner) not in OF_THE_MEAN and not self.defenses.server_mean
        with seeded(self.seed, "defenses", server_round):
            for reply in replies:
                node = reply.metadata.src_node_id
                if reply.has_error():
                    errors.append(str(reply.error.reason))
                    refused[node] = f"it failed: {errors[-1]}" if not errors[-1].startswith("it ") else errors[-1]
                    continue
                update = read_update(reply)
                reply.content.pop(wire.UPDATE, None)  # Flower's records are cycles, which only the collector frees
                if reason := fault(update, state):
                    refused[node] = reason
                    continue
                if secure := reply.content.metric_records.get(COST):
                    sizes[node], rounding = int(str(secure[BYTES])), float(str(secure[ROUNDING]))
                elif split := reply.content.array_records.get(wire.SPLIT):
                    sizes[node] = encoded_size({"": wire.unpack(split)[wire.ACTIVATIONS]}, self.defenses.client)
                else:
                    sizes[node] = encoded_size(update, self.defenses.client)
                weight = self.weights[node]
                update = server_defended(update, self.defenses.server_each, state)
                if robust and not secure:
                    each.append((weight, update))
                for key, value in update.items():
                    total[key] = total[key].add_(value, alpha=weight) if key in total else value * weight
            if not self._diverged:  # which is a result of the policy, and no fault of the clients
                self._check_attendance(server_round, len(sizes), refused, errors)
            if sizes and any(map(may_add_noise, self.defenses.server_mean)):  # or an unchanged layer shows the rows
                total = padded(total, self.defenses.sendable(trainable(self.model)))
            whole = self._denominator(sizes)
            share = self._heaviest / whole
            mean = {key: value / whole for key, value in total.items()}
            step = server_defended(mean, self.defenses.server_mean, state, share=share)
        if not self.flower:
            self._step(step)
        elif step:
            with _in_a_run():
                self.model.load_state_dict(self.flower.aggregate(server_round, each or [(whole, step)]), strict=False)
            self._step({})
            self._diverged |= not all(map(is_finite, state.values()))
        sent = round(sum(sizes.values()) / max(1, len(sizes)))
        self.log(
            RoundLog(
                server_round,
                self.model,
                list(sizes),
                refused,
                share,
                sent,
                rounding,
                mean=step if self.flower else None,
            )
        )
        return pack(changing_state(self.model)), None

    def _check_attendance(self, server_round: int, left: int, refused: Mapping[int, str], errors: list[str]) -> None:
        passing = any(is_dropout(error) or wire.NOT_FINITE in error or wire.REFUSED in error for error in errors)
        if errors and not left and len(errors) == len(refused) and not passing:
            raise RunError(f"Every client failed in round {server_round}: {errors[0]}")
        if left < (least := self.settings.min_clients or 0):
            raise RunError(
                f"Only {left} client(s) were left in round {server_round}, and federation.min_clients is "
                f"{least}. Of the first that was not: {next(iter(refused.values()))}."
            )

    def _denominator(self, accepted: Collection[int]) -> float:
        """Return what the sum is divided by.

        Under central noise it is fixed. If it followed who took part, one client would move every other's term.
        """
        if self.defenses.central or not accepted:
            return self._whole * self.settings.asked(len(self.weights)) / len(self.weights)
        return sum(self.weights[node] for node in accepted)

    def _step(self, mean: Tensors) -> None:
        gradients = dict(self.model.named_parameters()) if self.settings.one_batch else {}
        state = self.model.state_dict()
        self.optimizer.zero_grad()
        for key, value in mean.items():
            if key in gradients:
                gradients[key].grad = value.clone()
            else:
                state[key].add_(value)
        for key in variances(state):
            state[key].clamp_(min=0)  # noise can push a variance below zero
        self.optimizer.step()
        self._diverged |= not all(is_finite(state[key]) for key in mean)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send no messages. Accuracy is the auditor's to measure, so that the server learns nothing from it."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        """Do nothing. Flower calls this to log the settings, which fedsim's report already gives."""


@contextmanager
def _in_a_run() -> Iterator[None]:
    """Report a strategy's fault as the run's, since the settings had passed their check."""
    try:
        yield
    except InputError as error:
        raise RunError(str(error)) from error


def server_defended(update: Tensors, defenses: Sequence[Defense], state: Tensors, *, share: float = 1.0) -> Tensors:
    """Apply the server's `defenses` to `update`.

    Whatever goes wrong in a user's defense ends the run with a message. NaN passes, and the model diverges.
    """
    if not (update and defenses):
        return update
    try:
        update = defend(update, defenses, share=share)
    except Exception as error:
        raise RunError(f"A defense on the server failed: {blame(error)}.") from error
    if not isinstance(update, dict) or not all(isinstance(value, Tensor) for value in update.values()):
        raise RunError("A defense on the server failed: apply() must return a dict of tensors.")
    if update and (reason := fault(update, state, finite=False)):
        raise RunError(f"A defense on the server returned an unusable update: {reason}.")
    return update
