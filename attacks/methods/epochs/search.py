"""Fits one set of guesses to all rounds. Each step matches one round, so its cost does not grow with the rounds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedsim.attacks.methods.epochs.passes import Factors, OutputDeltas, Probe
from fedsim.attacks.methods.epochs.rounds import Round
from fedsim.attacks.methods.epochs.settings import Search
from fedsim.attacks.methods.epochs.unknowns import Targets, Unknowns
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.optimize import anneal
from fedsim.attacks.tracing.surrogate_gradients import Softness

SAMPLE = 2000
"""The most records from which a covariance is estimated."""
AVERAGED = 0.1
"""The last share of the steps, over which the guesses are averaged."""


@dataclass
class Fit:
    probe: Probe
    rounds: Sequence[Round]
    inputs: Unknowns
    targets: Targets
    search: Search
    prior: float = 1.0
    """The factor on the priors."""
    early_bias: float = 0.0
    """The round at place k is matched as often as k to minus this power."""
    has_reference: bool = True
    """Whether the reference records are real ones. Made-up ones give way to the guesses."""
    sample: int = SAMPLE
    """The most records from which a covariance is estimated."""
    own_targets: Callable[[Tensor], Tensor] | None = None
    """The function from the guesses' values to their targets, where those follow from them as in an autoencoder."""

    def run(self, steps: int, deadline: Deadline) -> None:
        """Search in place, and leave the guesses at their mean over the last steps."""
        search, refits, averaged, mean = self.search, 0, 0, torch.zeros_like(self.inputs.values)
        for (_, progress), own in zip(deadline.progress(steps), self._turns(), strict=False):
            if progress * (search.refits + 1) >= refits + 1:
                refits += 1
                self.calibrate(on_guesses=True)
            self.step(own, progress)
            if progress >= 1 - AVERAGED:
                averaged += 1
                mean.lerp_(self.inputs.values, 1 / averaged)
        if averaged:
            self.inputs.values = mean

    def calibrate(self, *, on_guesses: bool = False) -> None:
        """Fit each round's whitening and scale, to the reference records or mostly to the guesses."""
        inputs, targets = self.inputs.reference, self.targets.reference
        if on_guesses:
            kept, chosen = (
                SAMPLE // 4 if self.has_reference else SAMPLE // 16,
                torch.randperm(len(self.inputs.values))[:SAMPLE],
            )
            guesses = self.inputs.valid(self.inputs.values[chosen])
            inputs, targets = (
                torch.cat([guesses, inputs[:kept]]),
                torch.cat([self.targets.values[chosen], targets[:kept]]),
            )
            if not self.has_reference:
                self.inputs.learn_prior(guesses)
        sample = self.inputs.records(inputs[: self.sample])
        at_outputs = self._at_outputs(inputs[: self.sample], targets[: self.sample])
        for own in self.rounds:
            for _ in range(1 if own.scale_known and not own.clips_records else 2):
                path = own.clients.path
                own.fit_metric(self.probe.factors(sample, path[len(path) // 3], at_outputs))
                if not on_guesses or not own.scale_known or own.clips_records:
                    with torch.no_grad():
                        own.fit_scale(partial(self._plain_factors, own, on_guesses))

    def _plain_factors(self, own: Round, guesses: bool) -> list[list[Factors]]:
        """Return the factors of valid records for the round's clients: the guesses, or reference records."""
        both = self.inputs, self.targets
        if guesses:
            inputs, targets = (unknowns.valid(unknowns.values[own.rows]) for unknowns in both)
        else:
            inputs, targets = (unknowns.reference[own.rows % len(unknowns.reference)] for unknowns in both)
        return self._factors(own, inputs, targets)

    @torch.no_grad()
    def residual(self) -> float:
        """Return the whitened misfit of the guesses over that of reference records, as a mean over the rounds."""
        ratios = []
        for own in self.rounds:
            found, usual = (
                own.misfit(own.residuals(own.predict(self._plain_factors(own, guesses), 1.0)))
                for guesses in (True, False)
            )
            sizes = torch.tensor([float(layer.update.numel()) for layer in own.layers])
            ratios.append((found / usual).nan_to_num(1.0, 1.0) @ sizes / sizes.sum())
        return torch.stack(ratios).mean().item()

    def _turns(self) -> Iterator[Round]:
        """Yield the rounds in random order, each as often as its place calls for."""
        count = len(self.rounds)
        repeats = (count / torch.arange(1, count + 1)) ** self.early_bias
        while True:
            places = torch.arange(count).repeat_interleave((repeats + torch.rand(count)).long())
            yield from (self.rounds[place] for place in places[torch.randperm(len(places))].tolist())

    def _at_outputs(self, inputs: Tensor, targets: Tensor) -> OutputDeltas:
        if self.own_targets:
            return partial(self.targets.loss_gradient, targets=self.own_targets(inputs))
        return partial(self.targets.deltas, values=targets)

    def _factors(
        self, own: Round, inputs: Tensor, targets: Tensor, softness: Softness | None = None
    ) -> list[list[Factors]]:
        at_outputs = self._at_outputs(inputs, targets)
        records = self.inputs.records(inputs)
        points = zip(own.clients.path, own.clients.batches(), strict=True)
        return [self.probe.factors(records, weights, at_outputs, batches, softness) for weights, batches in points]

    def step(self, own: Round, progress: float) -> None:
        """Move the guesses toward the update of one round."""
        search, clients = self.search, own.clients
        rows = slice(None) if len(own.rows) == len(self.inputs.values) else own.rows
        inputs, targets = (unknowns.values[rows].detach().requires_grad_() for unknowns in (self.inputs, self.targets))
        softness = Softness(anneal(search.mask_width, progress), search.mask_gain, search.mask_blur)
        clients.usage.requires_grad_()
        predicted = own.predict(self._factors(own, inputs, targets, softness), progress)
        residuals = own.residuals(predicted)
        unknowns = [inputs, targets, clients.usage]
        gradients = torch.autograd.grad(predicted, unknowns, own.slopes(residuals), materialize_grads=True)
        clients.usage.requires_grad_(False)
        lr = search.lr[0] + progress * (search.lr[1] - search.lr[0])
        self.inputs.step(rows, gradients[0], lr, progress, self.prior)
        self.targets.step(rows, gradients[1], lr, progress, self.prior)
        clients.learn(
            gradients[2].nan_to_num(0.0, 0.0, 0.0), [residual / own.scale for residual in residuals], progress
        )
