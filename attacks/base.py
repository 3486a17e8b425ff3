"""Makes an attack of a method: it examines the update, sets the budget, runs the method and checks the result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from pydantic import AfterValidator, InstanceOf, PositiveFloat, PositiveInt

from fedsim.attacks.analysis.estimate import MAX_SAMPLES, GradientEstimate, Rounds
from fedsim.attacks.analysis.pipeline import estimate_gradient
from fedsim.attacks.auto import Auto, dispatch, transcript_method
from fedsim.attacks.candidate import Candidate
from fedsim.attacks.ids import MAX_VALUES, OneHotIds
from fedsim.attacks.inference.matched_filter import find_templates
from fedsim.attacks.inference.residual import MAX_RESIDUAL, measured
from fedsim.attacks.matching.batch_size_search import raise_count
from fedsim.attacks.method import Method, tunable
from fedsim.attacks.numerics.arithmetic import arithmetic
from fedsim.attacks.numerics.deadline import Deadline, Journal
from fedsim.attacks.stages import attempt
from fedsim.config.base import DeviceName
from fedsim.core.devices import find_device
from fedsim.core.errors import InputError
from fedsim.core.observation import Observation, Reconstruction
from fedsim.core.spaces import examples
from fedsim.core.transcript import Transcript

NOMINAL_SECONDS = 60.0
"""The time on two cores that the default number of steps aims at. A formula turns it into steps, never a clock."""
MAX_STEPS = 1500
MIN_STEPS = 200
SPLIT_STEPS = 600
"""The default steps under split learning."""
STRETCH = 10
"""The factor on the default steps under a time limit."""
SEARCH_SHARE = 0.9
"""The searches' share of a time limit. The rest is for the check of the result and the matched filter."""
GRACE = 0.1
"""The share of the time limit by which a stage may overrun it, to hand in its best so far."""
MIN_GRACE = 2.0
"""The seconds by which a stage may always overrun the limit, however small the share `GRACE` is."""
EXPLAINED = 0.01
"""A guess with a smaller misfit or residual has left nothing for the matched filter to find."""
TOO_COSTLY = "there are too many records for a search on this model"


def _present(name: str) -> str:
    try:
        find_device(name)
    except InputError as error:
        raise ValueError(str(error)) from error
    return name


def _too_few(estimate: GradientEstimate, found: Candidate) -> str | None:
    """Return a reason if a cap held the search below the samples that are known to be behind the update.

    Fewer guesses alone do not show that: a search for all of them returns equal samples only once.
    """
    protocol, guesses = estimate.protocol, len(found.inputs)
    if not (protocol.samples or protocol.held) and estimate.samples == MAX_SAMPLES:
        return f"it searched for only {MAX_SAMPLES} samples, and there may be more"
    known = protocol.samples or (protocol.held if estimate.exceeds_max_batch else estimate.samples) or 0
    if found.capped and found.sure is not None and guesses >= known:  # `epochs` had a guess for each, but no search
        return TOO_COSTLY
    capped = estimate.exceeds_max_batch or found.capped
    return f"it searched for only {guesses:,} of the {known:,} samples" if capped and guesses < known else None


def _interruption(journal: Journal) -> str | None:
    """Return what cut the attack short, if anything, without an exception's text, which might show private data."""
    if journal.crashed:
        return f"{journal.crashed[0]} crashed"
    return "the time limit ended the search early" if journal.hurried else None


def _no_guess(observation: Observation) -> Reconstruction:
    """Return one arbitrary sample, for when the time ran out before any search had a result."""
    inputs = observation.space.snap(examples(observation.space, 1))
    labels = torch.zeros(1, *observation.task.target_shape, dtype=torch.long)
    return Reconstruction(inputs=inputs, labels=labels, residual=1.0)


@tunable
class BuiltinAttack:
    """A method, with the settings that all methods share."""

    method: InstanceOf[Method]
    steps: PositiveInt | None = None
    """The number of steps of gradient matching. The default follows from the size of the model and of the batch."""
    seconds: PositiveFloat | None = None
    """The time after which the attack stops with its best so far. The result then depends on the machine's speed."""
    device: Annotated[DeviceName, AfterValidator(_present)] = "auto"
    """The device that the attack runs on. By default it is a GPU if there is one."""

    def reconstruct(self, observation: Observation) -> Reconstruction:
        protocol = observation.protocol
        if ids := OneHotIds.of([observation, *observation.earlier], protocol.samples or protocol.held):
            return ids.restored(self.reconstruct(ids.observation(observation)))
        return self._checked(observation, partial(self._reconstruct, observation))

    def reconstruct_transcript(self, transcript: Transcript) -> Reconstruction:
        """Return a guess at each record behind all rounds of the `transcript`."""
        if ids := OneHotIds.of(transcript, sum(size or MAX_VALUES for size in transcript.sizes.values())):
            return ids.restored(self.reconstruct_transcript(ids.transcript(transcript)))
        return self._checked(transcript[0], partial(self._reconstruct_transcript, transcript))

    def _checked(self, observation: Observation, search: Callable[[Deadline], Reconstruction | None]) -> Reconstruction:
        """Run the `search` under the time limit, and add to its result what a reader must know of it."""
        deadline = Deadline.after(self.seconds)
        journal = deadline.journal
        if self.seconds:
            journal.hard_stop = Deadline(deadline.at + max(MIN_GRACE, GRACE * self.seconds))
        with arithmetic(self._device(), observation.model):
            result = search(deadline) or _no_guess(observation)
        explains = result.residual is not None and result.residual <= MAX_RESIDUAL
        cut_short = result.cut_short or (None if explains else _interruption(journal))
        result = replace(result, explains=explains, cut_short=cut_short)
        notes = filter(None, [*journal.notes, result.failure()])
        return replace(result, notes=tuple(dict.fromkeys(notes)))

    def _reconstruct(self, observation: Observation, deadline: Deadline) -> Reconstruction | None:
        """Return the method's guess, or None if the time ran out before there was one."""
        rounds = attempt("the examination", deadline, partial(self._examine, observation, deadline), vital=True)
        if not rounds:
            return None
        searching = self._budget(rounds, deadline.share(SEARCH_SHARE))
        if rounds[0].saturated and not observation.space.discrete:
            sizing = partial(raise_count, rounds, searching.share(0.25))
            count = attempt("the search for the batch size", deadline, sizing)
            if count and count > rounds[0].samples:
                deadline.note(f"Raised the batch size to {count}, which explains the update far better.")
                rounds = [estimate.with_samples(count) for estimate in rounds]
                searching = self._budget(rounds, searching)
        search = partial(dispatch, self.method, rounds, searching)
        if not (found := attempt("the search", deadline, search, vital=True)):
            return None
        found, templates = measured(rounds[0], found, deadline), None
        explained = any(value is not None and value < EXPLAINED for value in (found.misfit, found.residual))
        if isinstance(self.method, Auto) and observation.space.target and rounds[0].gradient and not explained:
            templates = attempt("the matched filter", deadline, partial(find_templates, rounds, deadline))
        inputs = found.inputs.cpu() if found.already_valid else observation.space.snap(found.inputs.cpu())
        return Reconstruction(
            inputs=inputs,
            labels=observation.task.targets_for(inputs, found.labels),
            certified=found.certified,
            sure=found.sure,
            confidence=found.confidence,
            templates=templates,
            features=None if found.features is None else found.features.cpu(),
            residual=found.residual,
            cut_short=_too_few(rounds[0], found),
        )

    def _reconstruct_transcript(self, transcript: Transcript, deadline: Deadline) -> Reconstruction | None:
        method = transcript_method(self.method)
        assert method
        search = partial(method.run_transcript, transcript, self._device(), deadline.share(SEARCH_SHARE), self.steps)
        if not (found := attempt(method.title, deadline, search, vital=True)):
            return None
        inputs = (first := transcript[0]).space.snap(found.inputs.cpu())
        return Reconstruction(
            inputs=inputs,
            labels=first.task.targets_for(inputs, found.labels),
            sure=found.sure,
            residual=found.residual,
            cut_short=TOO_COSTLY if found.capped else None,
        )

    def _device(self) -> torch.device:
        return find_device(self.device)

    def _examine(self, observation: Observation, deadline: Deadline) -> Rounds:
        device = self._device()
        first = estimate_gradient(observation, device, deadline.note)
        return [first, *(estimate_gradient(earlier, device) for earlier in observation.earlier)]

    def _budget(self, rounds: Rounds, deadline: Deadline) -> Deadline:
        """Return `deadline` with the steps of gradient matching. Given `seconds`, there are enough to fill the time."""
        estimate, structure, journal = rounds[0], rounds[0].structure, deadline.journal
        calls = len(structure.layers) + len(structure.others) + 4
        a_step = len(rounds) * (1e-3 * calls + 2e-10 * structure.cost * (estimate.samples + 4))
        most = MIN_STEPS if estimate.exceeds_max_batch else MAX_STEPS
        default = min(max(int(NOMINAL_SECONDS / a_step), MIN_STEPS), most) if estimate.gradient else SPLIT_STEPS
        journal.usual_steps = self.steps or default
        journal.stretch = STRETCH if self.seconds and not self.steps else 1
        return deadline.with_steps(journal.usual_steps * journal.stretch)
