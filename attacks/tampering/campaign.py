"""The whole attack on one federation: it prepares once, and then hunts each target over the rounds."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from fedsim.attacks.tampering.ground import Client, Ground
from fedsim.attacks.tampering.hunter import Hunter, Quarry
from fedsim.attacks.tampering.rehearsal import Rehearsed, rehearse
from fedsim.attacks.tampering.wiring import Design, silenced
from fedsim.core.observation import Observation, Reconstruction
from fedsim.core.seeds import seeded
from fedsim.core.tensors import Tensors
from fedsim.core.transcript import Reference

PATIENCE = 2
"""After so many rounds in a row with no clean catch, the next design is tried. After a refusal it is at once."""


@dataclass
class _Hunt:
    hunter: Hunter
    designs: list[Rehearsed]
    place: int = 0
    barren: int = 0
    answered: bool = True
    used: Counter[Design] = field(default_factory=Counter)

    @property
    def current(self) -> Rehearsed:
        return self.designs[self.place % len(self.designs)]


class Campaign:
    """A campaign raises `AttackError` when it is made, if the model has no place for traps.

    `known` has the model that an honest server would send first, and `client` plays a client's round.
    """

    def __init__(self, known: Observation, reference: Reference | None, client: Client, seed: int) -> None:
        self._client, self._seed, self._hunts = client, seed, dict[Hashable, _Hunt]()
        self._rehearsed: dict[tuple[int, bool], list[Rehearsed]] = {}
        with seeded(seed, "ground"):
            self.ground = Ground.prepare(known, reference, client)

    def weights(self, target: Hashable, quarry: Quarry) -> Tensors:
        """Return the weights with this round's traps for a `target`, which is a client or a secure sum."""
        if target not in self._hunts:
            kind = (quarry.samples // quarry.clients).bit_length(), quarry.steps == 1
            with seeded(self._seed, "rehearsal"):
                self._rehearsed[kind] = self._rehearsed.get(kind) or rehearse(self.ground, quarry, self._client)
            tried = self._rehearsed[kind]
            self._hunts[target] = _Hunt(Hunter(self.ground, quarry), [own for own in tried if not own.refused] or tried)
        hunt = self._hunts[target]
        hunt.barren += not hunt.answered  # a client may have dropped out, but one with a guard has refused
        if hunt.barren >= PATIENCE or (not hunt.answered and any(own.refused for own in self._tried(hunt))):
            hunt.place, hunt.barren = hunt.place + 1, 0
        with seeded(self._seed, "traps", repr(target), hunt.used.total()):
            weights = hunt.hunter.aim(hunt.current.design)
        hunt.used[hunt.current.design] += 1
        hunt.answered = False
        return weights

    def _tried(self, hunt: _Hunt) -> list[Rehearsed]:
        return next(own for own in self._rehearsed.values() if hunt.designs[0] in own)

    def silence(self) -> Tensors:
        """Return the weights for the clients that are to add nothing to a secure sum."""
        return silenced(self.ground.anatomy, self.ground.base)

    def read(self, target: Hashable, update: Tensors) -> None:
        """Take the records out of the update that a `target` made from its last weights."""
        hunt = self._hunts[target]
        promising = hunt.current.found >= 1
        caught = hunt.hunter.read(update) or (promising and not len(hunt.hunter.clean) and hunt.used.total() % 4)
        hunt.barren, hunt.answered = 0 if caught else hunt.barren + 1, True

    def result(self, target: Hashable) -> Reconstruction:
        """Return the clean records, and then the doubtful ones, up to as many as the `target` holds."""
        hunt, ground = self._hunts[target], self.ground
        hunter = hunt.hunter
        catch = (hunter.clean + hunter.doubtful)[: max(len(hunter.clean), hunter.quarry.rows)]
        inputs = ground.front.decode(catch.features) if len(catch) else ground.records.inputs[:1]
        labels = catch.labels if len(catch) else ground.records.labels[:1]
        designs = Counter[str]()
        for design, rounds in hunt.used.items():
            designs[str(design)] += rounds
        notes = [
            f"Set {name} in {ground.anatomy.trapped.name} for {rounds} round(s)." for name, rounds in designs.items()
        ]
        tried = self._tried(hunt)
        if refused := sum(own.refused for own in tried):
            notes.append(f"In rehearsal, the guard refused {refused} of {len(tried)} designs.")
        return Reconstruction(
            inputs=inputs,
            labels=ground.known.task.targets_for(inputs, labels),
            sure=(torch.arange(len(inputs)) < len(hunter.clean)) & (catch.sharp if len(catch) else False),
            notes=tuple(notes),
            cut_short="it has no stealthier traps for text" if ground.in_a_block and refused == len(tried) else None,
        )
