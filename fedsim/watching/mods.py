"""Observes an app's own mods, and puts a policy's mod among them where the report's lines would."""

import copy
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from flwr.app import Array, Context, Message

from fedsim.clients.mod import chain_mod
from fedsim.clients.node import Masking
from fedsim.clients.secagg import play_stage
from fedsim.core.seeds import derive
from fedsim.defenses import Clip, Defense, Defenses, Noise, Withhold
from fedsim.experiment.spec.policy import ResolvedPolicy
from fedsim.flower_compat.apps import CLIPPING_MODS, KEY_CLIPPING_NORM, LOCAL_DP_MODS, SECURE_MODS
from fedsim.flower_compat.messages import ClientAppCallable, Mod, configured
from fedsim.report.adoption import withheld_arrays
from fedsim.runtimes.local import partition_of
from fedsim.watching.arrays import arrays_in, contents
from fedsim.watching.updates import Declared, declared, unknown


@dataclass
class Trace:
    """What the mods did to one reply."""

    round: int = 0
    raw: dict[str, Array] = field(default_factory=dict)
    """The arrays as the handler gave them."""
    torch_seed: int | None = None
    """The seed that torch's generator had when the handler was done."""
    defenses: list[Declared] = field(default_factory=list)
    clip: float | None = None
    """The norm to which the app's last mod that changed the update has clipped it."""
    local: Any = None
    """The app's ``LocalDpMod``."""
    masked: bool = False
    """Whether the app's own secure aggregation took the update."""
    unmasked: dict[str, Array] = field(default_factory=dict)
    """The arrays that it took."""


def local_noise(mod: Any) -> Noise:
    return Noise(multiplier=mod.sensitivity * math.sqrt(2 * math.log(1.25 / mod.delta)) / mod.epsilon, scale=1.0)


def written(mod: Any, module: ModuleType) -> str:
    """Return a mod as the app's `module` would write it, or else an ellipsis."""
    if name := next((key for key, own in vars(module).items() if own is mod and key.isidentifier()), None):
        return name
    if isinstance(mod, LOCAL_DP_MODS):
        settings = (mod.clipping_norm, mod.sensitivity, mod.epsilon, mod.delta)
        return f"LocalDpMod({', '.join(repr(float(own)) for own in settings)})"
    return "..."


def for_app(resolved: ResolvedPolicy, arrays: Mapping[str, str], frozen: Sequence[str]) -> ResolvedPolicy:
    """Return the policy as it acts on an app's `arrays`, of which the `frozen` ones are to get no noise."""

    def renamed(chain: Sequence[Defense]) -> list[Defense]:
        return [Withhold(layers=withheld_arrays(d.layers, arrays)) if isinstance(d, Withhold) else d for d in chain]

    given = resolved.defenses
    client, each, mean = map(renamed, (given.client, given.server_each, given.server_mean))
    untrained: list[Defense] = [Withhold(layers=list(frozen))] if frozen else []
    withheld = [own for own in client if isinstance(own, Withhold)]
    each = [*untrained, *withheld, *each] if each or mean else []
    return dataclasses.replace(
        resolved, defenses=Defenses([*untrained, *client] if client else [], each, mean, given.guard)
    )


class Mods:
    """This arranges the mods of one run. Whoever delivers a message sets a new `trace` first."""

    def __init__(self, policy: ResolvedPolicy | None, seed: int, *, silenced: bool) -> None:
        self.trace = Trace()
        self._policy, self._seed, self._silenced = policy, seed, silenced
        self._of_node = functools.cache(self._policy_mod)

    def arrange(self, own: Sequence[Mod]) -> list[Mod]:
        """Put the policy's mod outermost, but inside any secure aggregation, which leaves nothing to defend."""
        place = max((at + 1 for at, mod in enumerate(own) if mod in SECURE_MODS), default=0)
        observed = [self._observed(mod) for mod in own]
        acts = self._policy and (self._policy.defenses.client or self._policy.defenses.guard or self._policy.sharing)
        return [*observed[:place], *[self._defend] * bool(acts), *observed[place:], self._innermost]

    def _innermost(self, message: Message, context: Context, handle: ClientAppCallable) -> Message:
        reply = handle(message, context)
        self.trace.raw, self.trace.torch_seed = arrays_in(reply), torch.initial_seed()
        return reply

    def _observed(self, mod: Mod) -> Mod:
        acting: Any = mod
        if self._silenced and isinstance(mod, LOCAL_DP_MODS):
            acting = copy.copy(mod)
            acting.sensitivity = 0.0

        def observed(message: Message, context: Context, handle: ClientAppCallable) -> Message:
            inner: list[list[bytes]] = []
            bound = configured(message).get(KEY_CLIPPING_NORM)

            def noted(message: Message, context: Context) -> Message:
                inner.append(contents(arrays := arrays_in(reply := handle(message, context))))
                self.trace.unmasked = arrays if mod in SECURE_MODS else self.trace.unmasked
                return reply

            reply: Message = acting(message, context, noted)
            if any(inner) and reply.has_content():
                self._note(acting, bound, changed=inner[-1] != contents(arrays_in(reply)))
            return reply

        return observed

    def _note(self, mod: Any, bound: Any, *, changed: bool) -> None:
        trace = self.trace
        if mod in SECURE_MODS:
            trace.masked = True
        elif mod in CLIPPING_MODS:
            trace.clip = float(bound)
            trace.defenses.append(declared(Clip(max_norm=trace.clip)))
        elif isinstance(mod, LOCAL_DP_MODS):
            trace.defenses += [declared(Clip(max_norm=float(mod.clipping_norm))), declared(local_noise(mod))]
            trace.local, trace.clip = mod, None
        elif changed:
            trace.defenses.append(unknown(getattr(mod, "__name__", type(mod).__name__)))
            trace.clip = None

    def _defend(self, message: Message, context: Context, handle: ClientAppCallable) -> Message:
        partition = partition_of(context.node_id)

        def reseeding(message: Message, context: Context) -> Message:
            reply = handle(message, context)
            torch.default_generator.manual_seed(derive(self._seed, "defenses", partition, self.trace.round))
            return reply

        return self._of_node(partition)(message, context, reseeding)

    def _policy_mod(self, partition: int) -> Mod:
        assert self._policy
        masking: Masking | None = self._policy.masking(partition)

        def answer(message: Message, context: Context) -> Message:
            assert masking
            return play_stage(message, context, masking, derive(self._seed, partition), str(self.trace.round))

        return chain_mod(copy.deepcopy(self._policy.defenses), secure_aggregation=bool(masking), answer=answer)
