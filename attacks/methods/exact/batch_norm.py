"""Separates the samples at a first linear layer that BatchNorm in training mode and a ReLU follow. It is fedsim's own.

The layer's gradient spans only the centred inputs, and its deltas ``Δ`` are dense. But BatchNorm can be undone. With
``ẑ`` the normalised outputs and ``σ`` their deviation, the deltas behind it are ``σΔ/γ + (∇β + ẑ∇γ) / B``. Those are
zero wherever the ReLU is off, whatever dropout and the later layers do. So we move the mixing matrix until they are.

The gradient says nothing of the batch's mean or of its scale. Those come from the running statistics where they were
sent, and otherwise from the one-hot columns and the bounds of the inputs.
"""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from fedsim.attacks.method import Schedule, Share, tunable
from fedsim.attacks.methods.exact.factorization import LayerFactorization
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.optimize import Variable, anneal, minimise
from fedsim.attacks.tracing.intercept import Call, intercept, without_dropout
from fedsim.attacks.tracing.linear_layers import normalise_batch


@dataclass(frozen=True)
class _Normalisation:
    """The BatchNorm after the layer: its weights, their gradients, and the batch's statistics if those were sent."""

    gamma: Tensor
    beta: Tensor
    gamma_gradient: Tensor
    beta_gradient: Tensor
    mean: Tensor | None
    variance: Tensor | None

    @classmethod
    def after(cls, factors: LayerFactorization) -> "_Normalisation | None":
        """Return None unless a trained BatchNorm takes the layer's outputs, and a ReLU takes its own."""
        estimate, network, calls = factors.estimate, factors.network, list[tuple[Call, object]]()
        names, weight = (
            {id(value): key for key, value in network.tensors.items()},
            network.tensors[factors.layer.weight],
        )

        def watch(call: Call) -> object:
            training = call.normalises_batch
            calls.append((call, normalise_batch(call) if training else without_dropout(call)))
            return calls[-1][1]

        def taking(tensor: object, *kinds: str) -> tuple[Call, object] | None:
            return next((own for own in calls if own[0].name in kinds and own[0].input is tensor), None)

        with torch.no_grad():
            intercept(network.model, estimate.feasible.typical(3), watch)
        outputs = next(out for call, out in calls if call.name == "linear" and call.arguments()["weight"] is weight)
        if not (found := taking(outputs, "batch_norm")) or not taking(found[1], "relu", "relu6"):
            return None
        given, sent = found[0].arguments(), estimate.observation.model.state_dict()
        gamma, beta, *running = (names.get(id(given[k]), "") for k in ("weight", "bias", "running_mean", "running_var"))
        if gamma not in estimate.gradient or beta not in estimate.gradient:
            return None
        share = 1 - (1 - given["momentum"]) ** (estimate.protocol.steps or 1)
        mean, variance = (
            sent[key].to(weight) + estimate.buffers[key] / share if key in estimate.buffers else None for key in running
        )
        of_gamma, of_beta = (estimate.gradient[key].float() for key in (gamma, beta))
        return cls(given["weight"].detach(), given["bias"].detach(), of_gamma, of_beta, mean, variance)


@tunable
class CentredUnmixing:
    """The settings of the separation through BatchNorm."""

    restarts: PositiveInt = 8
    """The most searches that run side by side."""
    steps: PositiveInt = 400
    """The steps of a search for up to 16 samples. For more they grow in proportion."""
    lr: NonNegativeFloat = 0.05
    """The learning rate of the mixing matrix."""
    off_width: Schedule = (0.3, 0.02)
    """The width over which a unit comes to count as off, from the first step to the last."""
    off_caution: float = 0.7
    """The shift of that threshold, in widths."""
    max_crowding: PositiveFloat = 0.5
    """The most samples a unit for which the search is tried."""
    attempts: PositiveInt = 4
    """The most times that the searches are run, until one is exact."""
    exact_error: Share = 0.01
    """With a smaller share of the deltas on off units, every sample has been found."""
    max_error: Share = 0.1
    """With a larger share, the result is left to gradient matching."""
    tie: PositiveFloat = 0.01
    """Inputs that differ by less than this count as equal."""

    def separate(self, factors: LayerFactorization, deadline: Deadline) -> Tensor | None:
        """Return the inputs, flattened, or None if this does not apply or did not find them."""
        samples, units = factors.rank + 1, int(factors.live.sum())
        if not factors.estimate.one_step or not 2 < samples <= self.max_crowding * units or not factors.scaling:
            return None
        if not (norm := _Normalisation.after(factors)):
            return None
        centring = torch.linalg.svd(factors.planes.new_ones(1, samples))[2][1:].T.float()
        right, rows = factors.right.float(), factors.rows.float() * factors.live
        planes, left = right @ factors.planes.float().T, (factors.left / factors.rows[:, None]).T.float()
        restarts = max(2, min(self.restarts, self.restarts * 32 // samples))
        mixing = right.new_empty(restarts, factors.rank, factors.rank)

        def undone() -> tuple[Tensor, Tensor]:
            """Return the sizes of the deltas behind BatchNorm, and its outputs, as restarts × B × units."""
            z = centring @ mixing @ planes
            deviation = (z.square().mean(1, keepdim=True) + 1e-30).sqrt()
            z, deltas = z / deviation, centring @ torch.linalg.inv_ex(mixing)[0].mT @ left
            behind = deltas * deviation / norm.gamma + (norm.beta_gradient + z * norm.gamma_gradient) / samples
            return (behind * norm.gamma).abs() * rows, (z * norm.gamma + norm.beta) / norm.gamma.abs()

        def objective(progress: float) -> tuple[Tensor, Tensor]:
            sizes, margins = undone()
            off = torch.sigmoid(-margins.detach() / anneal(self.off_width, progress) - self.off_caution)
            return ((sizes * off).sum((1, 2)) / off.sum((1, 2))).log(), torch.ones(1)

        def rescale(value: Tensor) -> None:
            value.div_(value.norm(dim=(1, 2), keepdim=True) / factors.rank**0.5)

        error, best = 1.0, mixing[0]
        for _ in deadline.over(range(self.attempts)):
            mixing.data.copy_(torch.linalg.qr(torch.randn(mixing.shape))[0])
            steps = self.steps * max(16, samples) // 16
            minimise(objective, [Variable(mixing, self.lr, rescale)], steps, deadline, replay=True)
            sizes, margins = (own.detach() for own in undone())
            errors = ((sizes * (margins < 0)).sum((1, 2)) / sizes.sum((1, 2))).nan_to_num(1.0)
            if errors.min() < error:
                error, best = errors.min().item(), mixing[errors.argmin()].detach().clone()
            if not self.exact_error < error < 2 * self.max_error:
                break
        if error > self.max_error:
            return None
        deadline.note(f"Undid the BatchNorm after {factors.layer.weight}, and separated {samples} samples.")
        centred = centring @ best @ right @ factors.basis.float()
        return self._placed(factors, norm, centred / factors.scaling[0], deadline)

    def _placed(self, factors: LayerFactorization, norm: _Normalisation, centred: Tensor, deadline: Deadline) -> Tensor:
        """Return the inputs, given that they are some multiple of `centred` plus their mean."""
        assert factors.scaling
        (factor, shift), feasible, tensors = factors.scaling, factors.estimate.feasible, factors.network.tensors
        low, high = (bound.expand(feasible.shape).flatten() for bound in (feasible.low, feasible.high))
        weight = tensors[factors.layer.weight].detach()
        one_hot = feasible.one_hot.any(1) if feasible.one_hot is not None else torch.zeros_like(low, dtype=torch.bool)
        ranges = centred.amax(0) - centred.amin(0)
        trusted = factors.estimate.scaled or not factors.estimate.protocol.effects
        if ranges[one_hot].any():
            centred = centred / ranges[one_hot & (ranges > ranges[one_hot].max() / 2)].median()
        elif norm.variance is not None and trusted:
            centred = centred * (norm.variance / (centred * factor @ weight.T).var(0)).nanmedian().sqrt()
        else:
            centred = centred * torch.minimum(1 / centred.std(), ((high - low) / ranges).nan_to_num(torch.inf).min())
        least, most = low - centred.amin(0), high - centred.amax(0)
        tied = (centred < centred.amin(0) + self.tie).sum(0) > len(centred) / 2  # as in a column that is mostly zero
        mean = torch.where(one_hot | (tied & low.isfinite()), least, torch.zeros_like(low).clamp(least, most))
        if norm.mean is None or not trusted:
            deadline.note("No running mean shows the batch's mean, so each number is known only up to a shift.")
            return centred + mean
        free = torch.ones_like(one_hot)
        if feasible.one_hot is not None:  # a categorical column is known already, unless all samples agree in it
            free = feasible.one_hot @ (centred.abs().amax(0) @ feasible.one_hot) < 0.5
        missing = norm.mean - factors.offset - weight @ (mean * factor + shift)
        mean[free] += torch.linalg.pinv(weight[:, free] * factor[free]) @ missing
        return centred + mean
