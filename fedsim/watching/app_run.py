"""Runs the app once, under one policy, on a grid in this process, and watches every message."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Message, MessageType
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedsim.clients.secagg import is_stage
from fedsim.core import wire
from fedsim.core.errors import InputError, RunError, blame
from fedsim.core.seeds import seeded, seeded_libraries
from fedsim.core.tensors import Tensors, separate
from fedsim.defenses import Clip, Noise
from fedsim.experiment.spec.auditor import TARGETS
from fedsim.experiment.spec.policy import ResolvedPolicy
from fedsim.flower_compat import apps
from fedsim.flower_compat.messages import configured, kind_of
from fedsim.runtimes.local import node_of, partition_of, quiet_flower
from fedsim.server.replies import read_counts
from fedsim.watching.arrays import arrays_in, contents
from fedsim.watching.grids import PolicyGrid, WatchedGrid
from fedsim.watching.hooks import Visit
from fedsim.watching.mods import Mods, Trace
from fedsim.watching.privacy import Account
from fedsim.watching.project import Copy
from fedsim.watching.survey import Survey
from fedsim.watching.tape import Tape, WatchedRound
from fedsim.watching.updates import Entry, declared, defended, describe_training, unknown


class _Halt(BaseException):
    """This ends the ServerApp from inside the grid, past any handler of its own."""


@dataclass
class AppRun:
    survey: Survey
    folder: Path
    seed: int
    policy: ResolvedPolicy | None = None
    undefended: bool = False
    """Whether the app's noise is switched off, and each update is read before any mod or masking."""
    until: int | None = None
    """The round after which to stop, if any. Only that round is then taped, with all its clients."""
    account: Account = field(default_factory=Account)
    private: dict[int, Tensors] = field(default_factory=dict)
    """The tensors that each client has trained and does not send."""
    weights: dict[int, float] = field(default_factory=dict)
    asked: list[list[int]] = field(default_factory=list)
    """The clients that trained in each round."""
    summed: list[list[int]] = field(default_factory=list)
    """The clients behind each sum that the server could unmask."""
    tape: Tape | None = None

    def run(self) -> Tape:
        """Run the app, and return what its server received."""
        self.watch()
        if not self.tape:
            raise RunError(self._first_error() or "No client trained a PyTorch model in answer to a train message.")
        if self._defending and not self._defending.rounds:
            raise RunError("the app does not send with send_and_receive, which is where the server's defenses act")
        return self.tape

    def watch(self) -> None:
        """Run the app. Whatever goes wrong in it is a `RunError`, unless it cannot be imported or followed."""
        survey, self._mods = self.survey, Mods(self.policy, self.seed, silenced=self.undefended)
        self._round, self._label, self._sent = WatchedRound(0), object(), list[bytes]()
        self._lock, self._turns, self._fault = threading.RLock(), Counter[int](), list[Exception]()
        self._final: dict[str, Array] = {}
        self._request: Message | None = None
        self._stopped, self._defending = False, None
        if (policy := self.policy) and (policy.sharing or policy.policy.server):
            self._defending = PolicyGrid(policy, survey, self.seed, lambda: self._round, self._fail)
        survey.watcher.silenced, survey.watcher.visit = self.undefended, Visit()
        with self._surroundings() as copy:
            try:
                self._serve(copy)
            except (InputError, RunError) as error:
                raise type(error)(copy.as_written(str(error))) from error.__cause__

    @contextlib.contextmanager
    def _surroundings(self) -> Iterator[Copy]:
        survey, watcher = self.survey, self.survey.watcher
        with (
            _settings_restored(),
            survey.log.open("a") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
            quiet_flower(),
            survey.project.copied(self.folder / "copy") as copy,
            seeded(self.seed, "server"),
            seeded_libraries(self.seed, "server"),
            watcher.watching(),
        ):
            watcher.patches.add([*apps.on_mods(self._mods.arrange), *apps.on_legacy_rounds()])
            watcher.patches.add([*apps.on_waiting(self._too_few), *apps.on_secure_mean(self._note_mean)])
            watcher.patches.add(
                [*apps.on_central_dp(self.account.strategies.append), *apps.on_final_arrays(self._note_final)]
            )
            self._copy = copy
            yield copy

    def _serve(self, copy: Copy) -> None:
        survey, project = self.survey, self.survey.project
        before = torch.initial_seed()
        client = copy.load(project.client, ClientApp)
        self._imported = survey.watcher.visit.seeds | (
            {"torch": torch.initial_seed()} if torch.initial_seed() != before else {}
        )
        self._states = torch.get_rng_state(), np.random.get_state()
        server = copy.load(project.server, ServerApp)
        survey.watcher.follow(list(copy.modules().values()))
        survey.note_style(server, client)
        grid = WatchedGrid(client, project, self.deliver, self._too_few)
        try:
            server(self._defending.wrap(grid) if self._defending else grid, grid.server_context)
        except _Halt:
            pass
        except (Exception, SystemExit) as error:
            self._fault.append(RunError(self._first_error() or f"The ServerApp failed: {blame(error)}"))
            raise self._fault[0] from error
        finally:
            grid.closed = True
        if self._fault:
            raise self._fault[0]
        with survey.watcher.patches.lifted():
            self._finish(apps.workflow_arrays(grid.server_context))
        if self._request and self.tape and not (self.policy or self.undefended or self.until):
            with contextlib.suppress(_Halt):
                self._ask_for_evaluation(grid, self._request)
        if self._fault:
            raise self._fault[0]

    def _finish(self, left: ArrayRecord | None) -> None:
        self._enter_server()
        if not self._stopped:
            final = self._final or dict(left or {})
            self._close(self.survey.names.named(final) if final and self.survey.studied else None, last=True)

    def _ask_for_evaluation(self, grid: WatchedGrid, request: Message) -> None:
        """Ask each client that has evaluated nothing to do so, since its held-out records are the decoys."""
        ledger, content = self.survey.ledger, request.content
        for partition in [own for own in ledger.indices if own not in ledger.evaluated]:
            asking = Message(content, node_of(partition), request.metadata.message_type)
            grid.send_and_receive([asking if kind_of(request) == MessageType.EVALUATE else apps.as_evaluation(asking)])

    def _first_error(self) -> str | None:
        """Return why a round in which every client failed did so, or None if this one is not such."""
        refused = self._round.refused
        if any(wire.REFUSED in why for why in refused.values()):
            return None
        if refused and not self._round.entries and len(refused) == len(self._round.asked):
            return f"Every client failed in round {self._round.number}: {next(iter(refused.values()))}"
        return None

    def halt(self, error: Exception | None) -> None:
        self._fault += [error] if error else []
        raise _Halt

    def _fail(self, error: Exception) -> None:
        self.halt(RunError(self._first_error() or str(error)))

    def _too_few(self, wanted: int | None = None) -> None:
        nodes = self.survey.project.nodes
        self.halt(
            InputError(f"The ServerApp waits for {wanted or 'more'} nodes, and there are {nodes}. Raise --nodes.")
        )

    def deliver(self, message: Message, send: Callable[[Message], Message]) -> Message:
        """Have `send` deliver one message, and enter what the client did."""
        watcher, partition = self.survey.watcher, partition_of(message.metadata.dst_node_id)
        with self._lock:
            if self._fault or self._stopped:
                raise _Halt
            asks = kind_of(message) == MessageType.TRAIN and (bool(arrays_in(message)) or not is_stage(message))
            with self._own_work():
                self._enter_server()
                self._note_request(message, partition) if asks else self._note_other(message)
            self._turns[partition] += 1
            purpose = self.seed, "client", partition, self._turns[partition]
            visit = watcher.visit = Visit(closely=asks and self.survey.curious, seeds=dict(self._imported))
            trace = self._mods.trace = Trace(self._round.number)
            with seeded(*purpose), seeded_libraries(*purpose):
                self._as_after_import()
                before = torch.initial_seed()
                reply: Message = send(message)
            if trace.torch_seed not in (None, before):
                visit.seeds["torch"] = trace.torch_seed or 0
            watcher.visit = Visit()
            with self._own_work():
                if reply.has_error():
                    self._note_error(message, partition, self._copy.as_written(str(reply.error.reason)), asks)
                elif asks:
                    self._note_training(message, reply, partition, visit, trace)
                if self.survey.studied:
                    self.survey.ledger.add_evaluation(partition, visit)
            watcher.follow_tokenizers()
            return reply

    def _as_after_import(self) -> None:
        """Put back each generator that the app seeds on import. A deployed node imports it anew for every message."""
        if "torch" in self._imported:
            torch.set_rng_state(self._states[0])
        if "NumPy" in self._imported:
            np.random.set_state(self._states[1])

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """Run a block of fedsim's own, unwatched. Its failure ends the run, and is no failure of a client."""
        try:
            with self.survey.watcher.patches.lifted():
                yield
        except Exception as error:
            self.halt(error)

    def _enter_server(self) -> None:
        watcher = self.survey.watcher
        if watcher.visit.passes and self.survey.studied:
            self.survey.ledger.add_evaluation(None, watcher.visit)
        self.account.server_seeds += [seed for name, seed in watcher.visit.seeds.items() if name == "NumPy"]
        watcher.visit = Visit()

    def _note_request(self, message: Message, partition: int) -> None:
        """Begin a new round if this request is of one."""
        label = configured(message).get(wire.ROUND) or message.metadata.group_id or None
        arrays = arrays_in(message)
        if label != self._label or partition in self._round.asked or (not label and contents(arrays) != self._sent):
            if failure := self._first_error():
                raise RunError(failure)
            self._close(self.survey.names.named(arrays) if self.survey.studied else None, last=False)
            if self._round.number == self.until:
                self._stopped = True
                raise _Halt
            self._round, self._label, self._sent = WatchedRound(self._round.number + 1), label, contents(arrays)
            self._final = {}
            self.account.begin_round()
        self._round.asked.append(partition)
        self._request = self._request if self._request and kind_of(self._request) == MessageType.EVALUATE else message

    def _note_other(self, message: Message) -> None:
        if kind_of(message) == MessageType.EVALUATE and self._round.number:
            self._request, self._final = message, self._final or arrays_in(message)

    def _note_final(self, arrays: ArrayRecord) -> None:
        self._final = {key: own for key, own in arrays.items() if own.data} or self._final

    def _note_error(self, message: Message, partition: int, reason: str, asks: bool) -> None:
        if kind_of(message) == MessageType.TRAIN:
            self._round.refused[partition] = reason
        if not (self.policy or self.undefended) and "No evaluate function" not in reason:
            self.survey.errors.setdefault((kind_of(message), reason), partition)

    def _note_training(self, message: Message, reply: Message, partition: int, visit: Visit, trace: Trace) -> None:
        survey, done, learned = self.survey, self._round, [own for own in visit.passes if own.learned]
        if not learned:
            done.refused[partition] = "it trained no PyTorch model"
            return
        trained = learned[-1].model.state_dict()
        survey.study(visit, arrays_in(message), trace.raw)
        names, arrays = survey.names, arrays_in(message)
        if not done.sent and contents(arrays) == self._sent:
            done.sent = names.named(arrays)
        sent = done.sent if contents(arrays) == self._sent else names.named(arrays)
        reported = read_counts(reply, own=False).held
        used = survey.ledger.add_training(partition, visit, reported)
        if used is None:
            raise InputError("The records of a client's step did not show, or their labels did not.")
        raw = names.named(trace.raw, trained)
        survey.compare(visit, trace.raw, raw, sent)
        config = survey.project.run_config | configured(message)
        protocol = describe_training(visit, used, survey.learner.scale, config).model_copy(
            update={"round": done.number}
        )
        if names.holds == "gradient":
            protocol = protocol.model_copy(update={"sends": "gradient", "steps": 1, "batch_size": len(used.rows)})
        true = {key: trained[key].detach().cpu().float() for key in names.changing if key in raw and key in trained}
        if self.undefended and names.holds != "gradient":
            update = {key: value - sent.get(key, names.state[key]) for key, value in true.items()}
        else:
            change = names.update(raw, sent)
            honest = names.holds == "weights" and all(raw[key].equal(value) for key, value in true.items())
            honest |= names.holds == "gradient" or (
                names.holds == "difference" and _near(change, true, names.state | sent)
            )
            honest &= not visit.changed_after_training()
            theirs = [unknown("the client's own code")] * (not honest) + trace.defenses
            ours = self.policy.defenses.client if self.policy else ()
            protocol = defended(protocol, [*theirs, *map(declared, ours)])
            out = arrays_in(reply)
            if contents(out) != contents(trace.raw) and not (trace.masked or (self.policy and self.policy.sharing)):
                survey.check_encoding(out)
            update = change if contents(out) == contents(trace.raw) else names.update(names.named(out), sent)
            update = {key: value for key, value in update.items() if value.any()} if ours else update
            done.masked |= trace.masked or bool(self.policy and self.policy.sharing)
            survey.note_defenses(visit, trace, theirs)
        client = survey.ledger.indices[partition]
        size = sum(map(len, contents(arrays_in(reply) or trace.raw)))
        done.entries[partition] = Entry(client, sent, update, protocol, reported or 1, used, size)
        if kept := {key: trained[key].detach().cpu() for key in names.changing if key not in raw and key in trained}:
            self.private[client] = separate(kept)
        self.account.uncovered, self.account.untraced = survey.uncovered, survey.ledger.untraced
        self.account.add(visit, trace, done.entries[partition], reply)

    def _note_mean(self, mean: ArrayRecord) -> None:
        """Keep the mean that the app's own secure aggregation has unmasked. `PolicyGrid` keeps a policy's."""
        done, names, ours = self._round, self.survey.names, self.policy and self.policy.sharing
        if done.masked and not ours and (behind := [own for own in done.entries if own not in done.refused]):
            done.sums.append((behind, names.update(names.named(mean), self._sent_to(behind))))

    def _sent_to(self, partitions: list[int]) -> Tensors:
        """Return the weights from which the mean of these clients has moved."""
        return self._round.sent

    def _close(self, after: Tensors | None, *, last: bool) -> None:
        done, survey = self._round, self.survey
        if not (done.number and survey.studied):
            return
        if not self.tape:
            adversary = survey.settings.adversary
            if self.until:
                only = {"rounds": [self.until], "transcript": False, "members": False, "released": False}
                adversary = adversary.model_copy(update=only | {"targets": survey.project.nodes})
            self.tape = Tape(
                self.folder / "tape", survey.learner.model, adversary, adversary.targets or TARGETS, self.seed
            )
        done.sent = done.sent or next((entry.sent for entry in done.entries.values()), {})
        moved = after is None or any(
            not value.equal(done.sent[key]) for key, value in after.items() if key in done.sent
        )
        if central := self.account.end_round(done, moved=moved):
            done.later += [declared(Clip(max_norm=central[0])), declared(Noise(multiplier=central[1], scale=1.0))]
        self.weights |= {entry.client: entry.weight for entry in done.entries.values()}
        self.asked.append([entry.client for entry in done.entries.values()])
        self.summed += [[done.entries[own].client for own in behind] for behind, _ in done.sums]
        self.tape.add(done, after, last=last)
        survey.note_round(done)


@contextlib.contextmanager
def _settings_restored() -> Iterator[None]:
    """Put back what apps often set for the whole process."""
    root = logging.getLogger()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        stack.callback(root.setLevel, root.level)
        stack.callback(setattr, root, "handlers", list(root.handlers))
        yield


def _near(change: Tensors, trained: Tensors, sent: Tensors) -> bool:
    return all(torch.allclose(change[key], own - sent[key], rtol=1e-3, atol=1e-7) for key, own in trained.items())
