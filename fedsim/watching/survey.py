"""The survey gathers what all the runs of one app show of it."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from flwr.app import Array
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedsim.config import Experiment
from fedsim.core import wire
from fedsim.core.errors import InputError, abridge
from fedsim.core.losses import Loss
from fedsim.core.observation import UpdateMetadata
from fedsim.core.results import AuditedApp
from fedsim.core.seeds import generator
from fedsim.core.tensors import Tensors
from fedsim.flower_compat.apps import common_mods, legacy_functions
from fedsim.watching.arrays import Names
from fedsim.watching.hooks import Visit, Watcher
from fedsim.watching.learner import Learner
from fedsim.watching.ledger import Ledger
from fedsim.watching.mods import Trace, written
from fedsim.watching.project import Project
from fedsim.watching.tape import WatchedRound
from fedsim.watching.updates import Declared


class Survey:
    """The first run is of the app as it stands, and describes it. The later ones add only records."""

    learner: Learner
    ledger: Ledger
    names: Names

    def __init__(self, project: Project, settings: Experiment, log: Path, loss: Loss | None, tokenizer: object) -> None:
        self.project, self.settings, self.log, self.watcher = project, settings, log, Watcher()
        self.app = AuditedApp(server=project.server, client=project.client)
        self.describing = True
        """Whether the run at hand is the first."""
        self.errors: dict[tuple[str, str], int] = {}
        """A partition that failed, for each type of message and reason."""
        self.doubts: dict[str, None] = {}
        """Why the failure of an attack on this app would show nothing."""
        self.defenses: dict[str, bool] = {}
        """The app's own defenses on the client, and whether each may hide anything from the server."""
        self.protocol = UpdateMetadata()
        """How the client with the most rows trained in its first round."""
        self.reported: dict[int, float] = {}
        self.rounds, self.masked = 0, False
        self.uncovered: str | None = None
        """What the clients send that the noise of DP-SGD would not cover."""
        self.unsent: list[str] = []
        """The tensors that clients train and keep."""
        self.private_start = False
        """Whether the clients draw some of their first weights themselves."""
        self._loss, self._tokenizer, self._studies = loss, tokenizer, 0

    @property
    def studied(self) -> bool:
        return self._studies > 0

    @property
    def curious(self) -> bool:
        """Whether the next step is to be watched closely: the first shows the model, and the second what varies."""
        return self._studies < 2

    def weights(self) -> tuple[float, float]:
        """Return the largest weight of a client, and the weight of a whole round."""
        weights = self.reported.values()
        return max(weights), sum(weights) * self.app.asked / len(weights)

    def note_style(self, server: ServerApp, client: ClientApp) -> None:
        if self.describing:
            modules = [sys.modules[own[0]] for own in (self.project.server, self.project.client)]
            functions = legacy_functions(server, client)
            self.app.server_fn, self.app.client_fn = (
                None if function is None else next((k for k, v in vars(module).items() if v is function), "...")
                for module, function in zip(modules, functions, strict=True)
            )
            self.app.mods = [written(mod, modules[1]) for mod in common_mods(client)]

    def study(self, visit: Visit, sent: Mapping[str, Array], replied: Mapping[str, Array]) -> None:
        """Learn the model and the names of its arrays from the first step that is seen."""
        if self.studied:
            return
        self.learner = Learner.study(visit, self._tokenizer or self.watcher.tokenizer, self._loss)
        self.ledger, self.names = Ledger(self.learner), Names(self.learner.model)
        trained, names = next(own for own in visit.passes if own.learned).model.state_dict(), self.names
        arrays, given = wire.unpack(replied), wire.unpack(sent)
        if list(arrays) != list(given):  # otherwise the trained values tell more, since none of them is still zero
            names.keys(given)
        self.app.arrays = names.keys(arrays, trained)
        if not set(self.app.arrays.values()) & set(names.changing):
            raise InputError(
                f"None of the {len(arrays)} array(s) that a client sends is a tensor that it trained in "
                f"{type(self.learner.model).__name__}. fedsim reads weights, their changes or gradients, "
                "tensor by tensor."
            )
        names.learn(names.named(replied), names.named(sent), trained)
        changing = {names.state[key].data_ptr() for key in names.changing}
        self.app.frozen = [
            key
            for key, own in names.keys(given).items()
            if given[key].is_floating_point() and names.state[own].data_ptr() not in changing
        ]
        sent_back, parameters = set(self.app.arrays.values()), dict(self.learner.model.named_parameters())
        self.unsent = [key for key in names.changing if key not in sent_back]
        self._unseen = [key for key in names.state if key not in names.keys(given).values()]
        buffers = (key for key in names.changing if key in sent_back and key not in parameters)
        if any(not trained[key].cpu().float().equal(names.state[key].float()) for key in buffers):
            self.uncovered = "running statistics"
        self.doubts |= dict.fromkeys(self.learner.doubts)

    def compare(self, visit: Visit, replied: Mapping[str, Array], named: Tensors, sent: Tensors) -> None:
        """Look for what one client's round has that the attacks will not be shown."""
        if len({id(own.model) for own in visit.passes if own.learned}) > 1:
            self.doubts["Clients train more than one module, and the attacks know only the first"] = None
        if len(named) < len(replied):
            others = replied.keys() - self.names.keys(wire.unpack(replied)).keys()
            self.doubts[f"Clients also send arrays that no attack reads: {abridge(sorted(others))}"] = None
            self.uncovered = self.uncovered or "other arrays"
        followed = {self.names.state[key].data_ptr() for key in self.names.changing}
        rest = (key for key in named.keys() & sent.keys() if self.names.state[key].data_ptr() not in followed)
        if self.names.holds == "weights" and any(_moved(named[key], sent[key]) for key in rest):
            self.doubts["Clients train layers that the first did not, and no attack reads those"] = None
        if odd := next((own for own in visit.passes if own.start and not self.learner.explains(own)), None):
            self.doubts["Clients differ in their loss, so the attacks use the task's plain one"] = None
            self.learner = self.learner.with_plain_loss(odd)
        start = next((own.start for own in visit.passes if own.start and own.learned), None)
        if start and self._studies == 1:
            self._hide_private(start.state_dict())
        self._studies += bool(start)

    def check_encoding(self, replied: Mapping[str, Array]) -> None:
        """Look for arrays that a mod has encoded. The server decodes them, so they hide nothing from it."""
        arrays = wire.unpack(replied)
        keys = self.names.keys(arrays)
        codes = any(own in self.names.changing and not arrays[key].is_floating_point() for key, own in keys.items())
        if codes or len(keys) < len(arrays):
            self.doubts["Clients send their update in an encoding that no attack decodes"] = None

    def _hide_private(self, other: Tensors) -> None:
        """Shuffle each tensor that the server cannot know: it never sends it, and two clients' copies differ."""
        with torch.no_grad():
            for key in self._unseen:
                own = self.names.state[key]
                if key in other and own.ndim and not own.equal(other[key]):
                    own.copy_(own.flatten()[torch.randperm(own.numel(), generator=generator(0, key))].view_as(own))
                    self.private_start = True

    def note_defenses(self, visit: Visit, trace: Trace, defenses: Sequence[Declared]) -> None:
        if not self.describing:
            return
        if noising := next(iter(visit.noisings), None):
            self.defenses["DP-SGD by Opacus"] = self.defenses.get("DP-SGD by Opacus") or noising.sigma > 0
        if trace.local:
            self.defenses["LocalDpMod"] = True
        elif trace.clip:
            self.defenses.setdefault("Flower's clipping mod", False)
        self.defenses |= {f"changes by {name['name']}": True for name, effect in defenses if effect.unknown}
        if trace.masked:
            self.defenses["SecAgg+"] = self.masked = True

    def note_round(self, done: WatchedRound) -> None:
        if not self.describing:
            return
        self.rounds, self.app.asked = done.number, max(self.app.asked, len(done.asked))
        for entry in done.entries.values():
            self.reported[entry.client] = max(entry.weight, self.reported.get(entry.client, 0))
            if entry.used.held > (self.protocol.held or 0):
                self.protocol = entry.protocol
        self.app.weights = [self.reported[client] for client in sorted(self.reported)]


def _moved(now: torch.Tensor, before: torch.Tensor) -> bool:
    return now.is_floating_point() and not torch.allclose(now, before.to(now))
