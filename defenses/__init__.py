"""Defenses change an update before it is sent, or before the server releases a model."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from fedsim.config import Component, Policy
from fedsim.core.plugins import anchor, create
from fedsim.core.tensors import Tensors
from fedsim.defenses.clip import Clip
from fedsim.defenses.noise import Noise
from fedsim.defenses.prune import Prune

BUILTINS = {"clip": Clip, "noise": Noise, "prune": Prune}


class Defense(Protocol):
    def apply(self, update: Tensors) -> Tensors:
        """Return the defended update. Randomness comes from torch's global generator, which the caller seeds."""


@dataclasses.dataclass(frozen=True)
class Defenses:
    """One policy, sorted by where each defense acts."""

    client: Sequence[Defense] = ()
    server_each: Sequence[Defense] = ()
    """The server's defenses up to its last clip. They act on each update as it arrives."""
    server_mean: Sequence[Defense] = ()
    """The rest of the server's. They act on the weighted mean."""


def build_defenses(policy: Policy, folder: Path) -> Defenses:
    """Build a policy's defenses, and scale each noise by the last clip before it, on either side."""
    chain: list[Defense] = []
    bound = 1.0
    for component in (*policy.client, *policy.server):
        defense = _build(component, folder)
        if isinstance(defense, Clip):
            bound = defense.max_norm
        elif isinstance(defense, Noise) and defense.scale is None:
            defense = dataclasses.replace(defense, scale=bound)
        chain.append(defense)
    client, server = chain[: len(policy.client)], chain[len(policy.client) :]
    cut = max((index + 1 for index, defense in enumerate(server) if isinstance(defense, Clip)), default=0)
    return Defenses(client, server[:cut], server[cut:])


def defend(update: Tensors, defenses: Sequence[Defense], *, share: float = 1.0) -> Tensors:
    """Apply `defenses` in order.

    For a mean of updates, `share` is the largest weight in it. One clipped update moves the mean by
    at most that share of the clip, so noise shrinks by the same factor.
    """
    for defense in defenses:
        if isinstance(defense, Noise):
            defense = dataclasses.replace(defense, multiplier=defense.multiplier * share)
        update = defense.apply(update)
    return update


def describe(defense: Defense) -> dict[str, object]:
    """What the server may know of a defense: its name and, for a built-in one, its settings."""
    for name, kind in BUILTINS.items():
        if type(defense) is kind:
            return {"name": name, **vars(defense)}
    return {"name": type(defense).__name__}


def _build(component: Component, folder: Path) -> Defense:
    defense: Defense = create("defense", anchor(component.name, folder), component.settings, BUILTINS, method="apply")
    return defense
