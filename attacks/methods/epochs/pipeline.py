"""Reconstructs the records behind whole epochs. The method is fedsim's own, and ``docs/epochs.md`` describes it.

A client that trains on the same rows in every round gives new equations for the same unknowns each time, so R rounds
act like a layer R times as wide. It needs real-valued inputs and a fully connected layer near them. The nearest work is
SME (Zhu et al., 2023), which matches one FedAvg update at one point on the client's way, and Dimitrov et al. (2022),
who replay the local steps. Both attack single updates of tens of samples.
"""

import math
from dataclasses import replace

import torch

from fedsim.attacks.analysis.estimate import GradientEstimate, Obstacle, Rounds
from fedsim.attacks.candidate import Candidate
from fedsim.attacks.method import Method, tunable
from fedsim.attacks.methods.epochs import plan
from fedsim.attacks.methods.epochs.certainty import found_twice
from fedsim.attacks.methods.epochs.problem import CHUNK, Problem
from fedsim.attacks.methods.epochs.settings import Settings
from fedsim.attacks.numerics.deadline import Deadline, Journal
from fedsim.attacks.tracing.linear_layers import find_structure
from fedsim.core.spaces import TableSpace
from fedsim.core.transcript import Transcript

MAX_RESIDUAL_WHEN_SURE = 0.6
"""No guess is sure where the guesses leave more than this of the misfit. They may then have settled on the prior."""


def why_not_transcript(transcript: Transcript) -> str | None:
    """Return None if all rounds can be attacked together, or else the reason, as a clause."""
    first = transcript[0]
    if first.protocol.sends == "activations":
        return Obstacle.ACTIVATIONS.value
    if reason := plan.why_not_model(first, find_structure(first.model, first.update, first.space, CHUNK)):
        return reason
    sizes = plan.sizes_of(transcript, first.protocol)
    if not all(sizes.values()):
        return "the server does not know how many rows there are"
    if max(own.passes for own in plan.work_of(first.protocol, sizes, transcript.shares[0])) < plan.MIN_PASSES:
        return "each round uses only a small part of the rows"
    return None


@tunable
class Epochs(Settings, Method):
    """Fits one set of guesses to every round of whole epochs, of one client or of a secure sum."""

    name = "epochs"

    @property
    def title(self) -> str:
        return "the search over whole epochs"

    def why_not(self, estimate: GradientEstimate) -> str | None:
        return Method.why_not(self, estimate) or plan.why_not_model(estimate.observation, estimate.structure)

    def run(self, rounds: Rounds, deadline: Deadline, start: Candidate | None = None) -> Candidate:
        first, *earlier = rounds
        told = first.protocol.samples or (first.protocol.held if first.exceeds_max_batch else None)
        transcript = Transcript.of(*(own.observation for own in (*earlier, first)))
        transcript = replace(transcript, sizes={0: told or first.samples})
        return replace(self.run_transcript(transcript, first.device, deadline, deadline.steps), residual=None)

    def run_transcript(
        self, transcript: Transcript, device: torch.device, deadline: Deadline, steps: int | None = None
    ) -> Candidate:
        """Return a guess for each record behind the `transcript`. By default the `steps` follow from its size."""
        problem = Problem(self, transcript, device)
        cost, fit = problem.cost, problem.fit()
        steps, residual = steps or problem.default_steps, 1.0
        steps = min(steps, plan.MIN_STEPS) if problem.drowned else steps
        searching, sure = deadline.share(0.6 if problem.under_convolutions else 0.95), torch.zeros(cost.records).bool()
        if cost.affords():
            fit.run(steps, searching.share(1 / (1 + self.second_search)))
            residual = min(1.0, fit.residual())
            numbers = ", ".join(str(transcript.rounds[place]) for place in problem.places)
            deadline.note(f"Fitted {cost.records:,} guesses to round(s) {numbers} together, in {steps:,} steps.")
        else:
            deadline.note("The model is too costly for a search over this many records.")
        inverting = deadline.with_steps(min(steps, self.inversion_steps))
        # Under convolutions it would confirm the features only, and say nothing of their inversion.
        confirmable = residual <= MAX_RESIDUAL_WHEN_SURE and not problem.under_convolutions
        if confirmable and self.second_search and searching.left:
            second, table = problem.fit(), problem.space if isinstance(problem.space, TableSpace) else None
            second.run(
                max(math.ceil(self.second_search * steps), min(steps, plan.MIN_STEPS)),
                replace(searching, journal=Journal()),
            )
            found, again = (
                problem.inputs_of(own.inputs.values, inverting) if table else own.inputs.values for own in (fit, second)
            )
            sure = found_twice(found, again, table).cpu()
        return Candidate(
            problem.inputs_of(fit.inputs.values, inverting),
            fit.targets.decode(),
            residual=residual,
            converged=cost.affords(),
            capped=problem.thinned < 1 or not cost.affords(),
            sure=sure,
        )
