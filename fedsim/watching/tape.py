"""The tape keeps what the server of one watched run received, until all the runs' records are known.

It picks its targets as the listener does, and writes their updates to a folder. Beside them it keeps, in memory, the
rows behind each, which no attack is given.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import safetensors.torch
import torch
from torch import nn

from fedsim.config import Adversary
from fedsim.core.files import write_whole
from fedsim.core.observation import UpdateMetadata
from fedsim.core.seeds import derive
from fedsim.core.tensors import Tensors, fault, norm, separate
from fedsim.experiment.storage.ground_truth import MAX_LOOK_VALUES, MAX_LOOKS
from fedsim.server.follower import MAX_BYTES, Follower
from fedsim.server.transcript_files import FOLDER, RELEASED, SUM
from fedsim.watching.ledger import Used
from fedsim.watching.updates import Declared, Entry, defended, of_mean, unknown

AVERAGED = 0.01
"""The relative error within which the model's step is the weighted mean of the updates."""


@dataclass
class WatchedRound:
    number: int
    sent: Tensors = field(default_factory=dict)
    entries: dict[int, Entry] = field(default_factory=dict)
    """The update of each partition that trained."""
    asked: list[int] = field(default_factory=list)
    refused: dict[int, str] = field(default_factory=dict)
    sums: list[tuple[list[int], Tensors]] = field(default_factory=list)
    """The partitions behind each mean that secure aggregation shows the server, and that mean."""
    masked: bool = False
    later: list[Declared] = field(default_factory=list)
    """What the server does to the mean."""

    @property
    def accepted(self) -> list[Entry]:
        halted = self.masked and not self.sums
        return [entry for own, entry in self.entries.items() if own not in self.refused and not halted]


@dataclass(frozen=True)
class Taped:
    """One update that is to be attacked."""

    view: Literal["received", "released"]
    round: int
    weights: Mapping[int, float]
    """The weight of each client behind it."""
    protocol: UpdateMetadata
    file: Path
    part: int | None = None

    def read(self) -> tuple[Tensors, Tensors]:
        """Return the weights that were sent, and the update."""
        tensors = safetensors.torch.load(self.file.read_bytes())
        sent, update = ({k[1:]: v for k, v in tensors.items() if k[0] == side} for side in "wu")
        return sent, update


@dataclass
class Summary:
    """What remains of a round."""

    number: int
    accepted: list[int]
    refused: dict[int, str]
    bytes_sent: float
    model: Path | None = None
    masked: bool = False


@dataclass
class Tape:
    folder: Path
    model: nn.Module
    adversary: Adversary
    targets: int
    seed: int
    taped: list[Taped] = field(default_factory=list)
    rounds: list[Summary] = field(default_factory=list)
    used: dict[tuple[int, int], Used] = field(default_factory=dict)
    """The rows behind the update of each round and client."""

    def __post_init__(self) -> None:
        (self.folder / FOLDER).mkdir(parents=True)
        self._follower: Follower | None = None
        self._looks, self._room, self._disk = dict[int, int](), MAX_LOOK_VALUES, MAX_BYTES

    def marks(self) -> set[int]:
        """Return a mark for each update that is to be attacked. Runs that share one are not independent."""
        return {hash(own.file.read_bytes()) for own in self.taped}

    def add(self, done: WatchedRound, after: Tensors | None, *, last: bool) -> None:
        """Keep what is wanted of a round. `after` is the model that came of it, if that was seen."""
        attacked = done.number in self.adversary.rounds or (last and "last" in self.adversary.rounds)
        attacked |= last and any(isinstance(own, int) and own > done.number for own in self.adversary.rounds)
        accepted, state = done.accepted, self.model.state_dict()
        if self.adversary.keeps_transcripts and not self._follower:
            released = self.adversary.released
            self._follower = Follower(
                self._write, self.model, clients=self.targets, released=released, secure=done.masked
            )
        shown = set[int]()
        for part, (partitions, mean) in enumerate(done.sums, 1):
            if not fault(mean, state):
                behind = [done.entries[own] for own in partitions]
                self._keep(SUM, behind, mean, of_mean(behind), attacked, part if len(done.sums) > 1 else None)
                shown |= {entry.client for entry in behind}
        if not done.masked:
            shown |= self._keep_clients([entry for entry in accepted if not fault(entry.update, state)], attacked)
        sizes = [entry.size for entry in accepted]
        summary = Summary(done.number, [e.client for e in accepted], done.refused, sum(sizes) / max(1, len(sizes)))
        if after is not None:
            self._keep_release(done, after, summary, attacked, last=last)
        self.rounds.append(summary)
        for entry in done.entries.values():
            self.used[done.number, entry.client] = entry.used
            self._thin(entry, entry.client in shown, attacked)

    def _keep_clients(self, entries: Sequence[Entry], attacked: bool) -> set[int]:
        """Keep the updates of the clients with the fewest rows, and return those clients."""
        ranked = sorted(entries, key=lambda own: (own.used.held, derive(self.seed, "targets", own.client)))
        followed = self._follower.choose({own.client: own.used.held for own in ranked}) if self._follower else []
        kept = set[int]()
        for place, entry in enumerate(ranked):
            if self._follower and entry.client in followed:
                self._follower.follow(entry.client, entry.used.held)
            target, single = f"client{entry.client}" * (entry.client in followed), attacked and place < self.targets
            self._keep(target, [entry], entry.update, entry.protocol, single)
            kept |= {entry.client} if target or single else set()
        return kept

    def _keep_release(
        self, done: WatchedRound, after: Tensors, summary: Summary, attacked: bool, *, last: bool
    ) -> None:
        self._disk -= sum(value.nbytes for value in after.values())
        if last or self._disk > 0:
            summary.model = self.folder / f"model-{done.number}.safetensors"
            safetensors.torch.save_file(separate(after), summary.model)
        behind = done.accepted
        if not (self.adversary.released and behind):
            return
        keys = done.sums[0][1] if done.sums else {key: None for entry in behind for key in entry.update}
        step = {k: change for k in keys if k in after and k in done.sent and (change := after[k] - done.sent[k]).any()}
        if fault(step, done.sent):
            return
        later = done.later
        if not (later or _is_mean(step, done)):
            later, summary.masked = [unknown("the strategy")], True
        protocol = defended(of_mean(behind), later).model_copy(update={"sends": "difference"})
        rounded = (
            own.model_copy(update={"in_optimizer": True}) if own.norm_bound else own for own in protocol.effects or ()
        )
        self._keep(RELEASED, behind, step, protocol.model_copy(update={"effects": tuple(rounded)}), attacked)

    def _keep(
        self,
        target: str,
        behind: Sequence[Entry],
        update: Tensors,
        protocol: UpdateMetadata,
        attacked: bool,
        part: int | None = None,
    ) -> None:
        """Add an update to the transcript of the `target`, if there is one, and store it apart if it is `attacked`."""
        sent = behind[0].sent
        if target and self._follower and self._follower.takes(target):
            self._follower.keep(target, sent, update, protocol, [(e.client, e.weight, e.used.held) for e in behind])
        if attacked:
            file = self.folder / f"update-{len(self.taped)}.safetensors"
            tensors = {f"w{key}": own for key, own in sent.items()} | {f"u{key}": own for key, own in update.items()}
            safetensors.torch.save_file(separate(tensors), file)
            weights = {entry.client: entry.weight for entry in behind}
            view: Literal["received", "released"] = "released" if target == RELEASED else "received"
            self.taped.append(Taped(view, protocol.round or 0, weights, protocol, file, part))

    def _thin(self, entry: Entry, shown: bool, attacked: bool) -> None:
        """Drop the forms of augmented rows that no guess will be held against, or that there is no room for."""
        forms, kept = entry.used.forms, self._looks.get(entry.client, 0)
        del forms[max(attacked, MAX_LOOKS - 1 - kept) * shown :]
        for count, form in enumerate(forms):
            self._room -= sum(row.numel() for row in form.values())
            if self._room < 0:
                del forms[max(count, attacked) :]
                break
        self._looks[entry.client] = kept + len(forms)

    def _write(self, name: str, content: bytes) -> None:
        write_whole(self.folder / FOLDER / name, content)


def _is_mean(step: Tensors, done: WatchedRound) -> bool:
    parts = [(sum(done.entries[own].weight for own in behind), mean) for behind, mean in done.sums]
    parts = parts or [(entry.weight, entry.update) for entry in done.accepted]
    whole, error = sum(weight for weight, _ in parts), dict(step)
    for weight, update in parts:
        error = {key: torch.sub(own, update.get(key, 0.0), alpha=weight / whole) for key, own in error.items()}
    return norm(error) <= AVERAGED * norm(step)
