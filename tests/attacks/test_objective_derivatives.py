"""The derivatives that are written by hand are those of the plain formulas."""

from types import SimpleNamespace

import pytest
import torch

from fedsim.attacks.analysis.compression import Intervals
from fedsim.attacks.matching.objectives.interval import PULL, _Block, _Outside
from fedsim.attacks.matching.objectives.whitened import Whitener, _Cosine
from fedsim.attacks.methods.epochs.passes import _shares, _Standardised
from fedsim.attacks.tracing.linear_layers import Layer

POWERS = (0.35, 0.5)


def factors(seed, size=1.0):
    torch.manual_seed(seed)
    gradient = size * (torch.randn(40, 6) * torch.logspace(0, -2, 6)) @ torch.randn(6, 25)
    return gradient, torch.randn(3, 6, 40, requires_grad=True), torch.randn(3, 6, 25, requires_grad=True)


def assert_alike(found, expected, unknowns):
    weights = torch.tensor([1.0, -2.0, 0.5])
    torch.testing.assert_close(found, expected.float(), rtol=1e-3, atol=1e-5)
    slopes = (torch.autograd.grad(own.float() @ weights, unknowns) for own in (found, expected))
    for own, plain in zip(*slopes, strict=True):
        assert (own - plain).norm() < 1e-3 * plain.norm()


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e8])
def test_the_whitened_cosine(size):
    gradient, deltas, rows = factors(0, size)
    whitener = Whitener(gradient)
    outputs, inputs, target = whitener.sides(0.01, POWERS)
    guess = (outputs @ deltas.mT.double() @ rows.double() @ inputs).flatten(1)
    expected = guess @ target.flatten() / guess.norm(dim=1)
    assert_alike(_Cosine.apply(deltas, rows, whitener.metric(0.01, POWERS)), expected, [deltas, rows])


@pytest.mark.parametrize("seed", range(3))
def test_the_misfit_within_intervals(seed):
    gradient, deltas, rows = factors(seed)
    bound = gradient.abs().quantile(0.7)
    pruned = gradient * (gradient.abs() > bound)
    low, high = (pruned.where(pruned != 0, side) for side in (-bound, bound))
    estimate = SimpleNamespace(gradient={"w": pruned}, intervals=Intervals({"w": low}, {"w": high}, True, ""))
    block, size = _Block(estimate, Layer("w", None, 1, 1.0), POWERS), pruned.norm()

    guess = deltas.mT @ rows
    guess = guess / (guess * (pruned != 0)).norm(dim=(1, 2), keepdim=True)
    errors = guess - guess.detach().clamp(low / size, high / size).lerp(pruned / size, PULL)
    left, right = ((1 + (block.values / (0.3 * block.values[0])).square()) ** (-power / 2) for power in POWERS)
    errors = errors + block.left * (left - 1) @ block.left.T @ errors
    errors = errors + errors @ block.basis.T * (right - 1) @ block.basis
    whole = 1 - (block.values.square() * (1 - (left * right).square())).sum()
    expected = errors.square().sum((1, 2)) / (2 * whole)
    assert_alike(_Outside.apply(deltas, rows, block, 0.3), expected, [deltas, rows])


@pytest.mark.parametrize("shape", [(6, 3), (4, 2, 3)])
def test_batch_norm_with_weighted_records(shape):
    torch.manual_seed(0)
    inputs, weights = (
        torch.randn(shape).double().requires_grad_(),
        torch.tensor([2.0, 1, 1, 0, 3, 1]).double()[: shape[0]],
    )

    def standardised(values):
        return _Standardised.apply(values, _shares(weights[:, None], values), 1e-5)[0]

    counts = weights.long()
    expected = torch.nn.functional.batch_norm(inputs.repeat_interleave(counts, 0), None, None, training=True)
    torch.testing.assert_close(standardised(inputs).repeat_interleave(counts, 0), expected)
    assert torch.autograd.gradcheck(standardised, inputs)
    assert torch.autograd.gradgradcheck(standardised, inputs)
