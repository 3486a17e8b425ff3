"""Gives separated samples their lengths. A linear hull, as under a layer with no bias, leaves them open."""

from dataclasses import replace

import torch

from fedsim.attacks.analysis.targets import FreeDeltas, guess_targets
from fedsim.attacks.candidate import Candidate
from fedsim.attacks.matching.objectives.distance import Misfit
from fedsim.attacks.methods.exact.factorization import LayerFactorization
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.optimize import Variable, minimise, minimise_lbfgs

STEPS = 150


def fit_lengths(factors: LayerFactorization, found: Candidate, deadline: Deadline) -> Candidate:
    """Return the samples stretched to the lengths that match the gradient best.

    Without biases only the softmax shows their common length, and faintly. So L-BFGS ends, with fixed labels.
    """
    assert factors.scaling
    (factor, shift), estimate, samples = factors.scaling, factors.estimate, len(found.inputs)
    features, network = found.inputs.flatten(1) * factor + shift, estimate.network(samples)
    targets, misfit = guess_targets(estimate, network, samples, 0.02, start=found), Misfit(estimate, network)
    logarithms = features.new_zeros(samples, 1, requires_grad=True)

    def inputs() -> torch.Tensor:
        return ((features * logarithms.exp() - shift) / factor).view_as(found.inputs)

    def objective(_: float) -> tuple[torch.Tensor, torch.Tensor]:
        return (value := misfit(network.forward(inputs()), targets)), value

    network.forward(inputs())  # makes the masks
    lengths = Variable(logarithms, 0.1, lambda values: values.clamp_(-3, 3))
    minimise(objective, [lengths, *targets.variables, *network.mask_variables()], STEPS, deadline.share(0.5))
    found = replace(found, labels=targets.decode(network.forward(inputs())))
    if not isinstance(targets, FreeDeltas):
        targets = guess_targets(estimate, network, samples, 0.0, start=found)
    minimise_lbfgs(objective, [lengths], STEPS, deadline)
    return replace(found, inputs=inputs().detach().nan_to_num())
