"""One round of a transcript, ready to be matched: its update, the model of its clients, and the metric."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.attacks.analysis.compression import find_intervals
from fedsim.attacks.methods.epochs.clients import Clients, SgdClients, norms
from fedsim.attacks.methods.epochs.passes import Factors
from fedsim.attacks.methods.epochs.settings import Missing, Search
from fedsim.attacks.methods.epochs.staged import AdamClients
from fedsim.attacks.methods.epochs.whitening import Covariance, Kronecker, completed, noise_variance, orthogonalised
from fedsim.core.observation import UpdateMetadata
from fedsim.core.tensors import Tensors


@dataclass
class _Matched:
    """One layer's ``[U, u]``, with the metric that was last fitted to it."""

    update: Tensor
    bounds: tuple[Tensor, Tensor] | None
    """The least and the most that each entry can have been, where some were dropped."""
    whiten: Kronecker | None = None
    covariance: Kronecker | None = None
    noise: float = 0.0
    signal: float = 1.0
    """The variance that the records give an entry, as `noise` is that which they do not."""

    def residual(self, predicted: Tensor) -> Tensor:
        return predicted - (predicted.clamp(*self.bounds) if self.bounds else self.update)

    def energy(self, matrix: Tensor) -> float:
        assert self.whiten
        return self.whiten(matrix).square().sum().item()


class Round:
    def __init__(
        self,
        sent: Tensors,
        update: Tensors,
        protocol: UpdateMetadata,
        clients: Clients,
        rows: Tensor,
        search: Search,
        missing: Missing,
    ) -> None:
        """`rows` are the numbers of the guesses that belong to the round's `clients`."""
        self.sent, self.clients, self.rows, self.search, self.missing = sent, clients, rows, search, missing
        self.change = update if protocol.sends == "difference" else {}
        effects, private = protocol.effects, any(own.in_optimizer for own in protocol.effects or ())
        self.clips_records = private and isinstance(clients, SgdClients)
        """Whether each record's gradient is clipped in the model of the clients, to a norm that is fitted."""
        told = protocol.lr or protocol.sends == "gradient"
        keeps_scale = effects is not None and all(own.preserves_scale or own.in_optimizer for own in effects)
        self.scale_known = bool(told and keeps_scale and private == self.clips_records)
        self.shrunk = bool(told) and not keeps_scale
        """Whether a defense may have scaled the update after training, so that the client went further than it says."""
        self.scale = 1.0
        """The update's size over that which the clients' training gives."""
        keys = [key for layer in clients.layers for key in (layer.weight, layer.bias) if key]
        intervals = find_intervals({key: update[key] for key in keys})
        sides = (intervals.low, intervals.high) if intervals and intervals.pruned else None
        self.layers = [
            _Matched(layer.augmented(update), sides and (layer.augmented(sides[0]), layer.augmented(sides[1])))
            for layer in clients.layers
        ]
        if isinstance(clients, SgdClients) and self.clips_records:
            clients.spread += 1 / clients.work[0].passes  # records are drawn independently
        clients.follow(sent, self.change)

    def fit_metric(self, sample: Sequence[Factors]) -> None:
        """Fit the whitening to the factors of a `sample` of records like the clients'."""
        self.clients.calibrate(sample)
        if isinstance(self.clients, SgdClients) and self.clients.bound < math.inf:
            clipped = (self.clients.bound / norms(sample)).clamp(max=1)
            sample = [own.weighted(clipped) for own in sample]
        for layer, traced, factors in zip(self.layers, self.clients.layers, sample, strict=True):
            layer.signal = self.scale**2 * self.clients.entry_variance(traced, factors) + 1e-60
            sides = [Covariance.of(rows) for rows in self.clients.scaled(factors)]
            if isinstance(self.clients, AdamClients):
                damping = self.clients.settings.damping
            elif layer.bounds:
                damping = self.missing.damping
            else:
                layer.noise = noise_variance(layer.update, *sides)
                damping = max(self.search.damping, min(10.0, math.sqrt(layer.noise / layer.signal)))
            layer.whiten = Kronecker.of(sides[0], sides[1], -0.5, damping)
            layer.covariance = Kronecker.of(sides[0], sides[1], 1.0, damping) if layer.bounds else None

    def fit_scale(self, records: Callable[[], Sequence[Sequence[Factors]]]) -> None:
        """Fit what is unknown of the update's size, so that the guesses' update has the same energy.

        A least-squares fit would shrink toward zero while the guesses are wrong. The energy is right from the start.
        """
        clients = self.clients
        if self.clips_records and isinstance(clients, SgdClients) and self.scale_known:
            factors = records()
            sizes = norms(factors[0])
            clients.bound = min(clients.bound, sizes.median().item())
            for _ in range(6):
                clients.bound = min(clients.bound * self._energy_ratio(factors), 2 * sizes.max().item())
        elif not self.scale_known:
            factors = records()
            for _ in range(4 if self.layers[0].bounds else 1):
                self.scale *= self._energy_ratio(factors)
        noise = sum(layer.noise * layer.update.numel() for layer in self.layers)
        clean = max(0.0, 1 - noise / (sum(layer.update.square().sum().item() for layer in self.layers) + 1e-300))
        length = (1.0 if self.clips_records else clean) / (min(1.0, self.scale) if self.shrunk else 1.0)
        clients.follow(self.sent, {key: length * value for key, value in self.change.items()})

    def _energy_ratio(self, factors: Sequence[Sequence[Factors]]) -> float:
        """Return the root of the update's whitened energy, less its noise, over that of the guesses' update."""
        logs, entries = 0.0, 0
        for layer, predicted in zip(self.layers, self.predict(factors, 1.0), strict=True):
            if not (seen := layer.energy(layer.update)):
                continue
            signal = max(0.05 * seen, seen - layer.noise * layer.energy(torch.randn_like(layer.update)))
            if layer.bounds:  # the prediction is pruned alike
                predicted = predicted * ((layer.update != 0) | (predicted != predicted.clamp(*layer.bounds)))
            logs += layer.update.numel() * math.log(signal / (layer.energy(predicted) + 1e-60))
            entries += layer.update.numel()
        return math.exp(logs / (2 * entries or 1))

    def predict(self, factors: Sequence[Sequence[Factors]], progress: float) -> list[Tensor]:
        predicted = self.clients.predict(factors, progress)
        return predicted if self.scale == 1 else [self.scale * own for own in predicted]

    def residuals(self, predicted: Sequence[Tensor]) -> list[Tensor]:
        return [layer.residual(own.detach()) for layer, own in zip(self.layers, predicted, strict=True)]

    def slopes(self, residuals: Sequence[Tensor]) -> list[Tensor]:
        """Return the misfit's gradient for each layer's predicted update. Its size is the same for any residual."""
        slopes: list[Tensor] = []
        for layer, residual in zip(self.layers, residuals, strict=True):
            assert layer.whiten
            residual = residual / residual.norm().clamp(min=1e-30)
            if layer.covariance:
                known = ((layer.update != 0) | (residual != 0)).to(residual)
                residual = completed(residual, known, layer.covariance, self.missing.ridge, self.missing.iterations)
            slope = layer.whiten(orthogonalised(layer.whiten(residual), self.search.orthogonalising))
            slopes.append(slope * ((1.0 if slopes else self.search.first_weight) / math.sqrt(layer.signal)))
        return slopes

    def misfit(self, residuals: Sequence[Tensor]) -> Tensor:
        """Return each layer's whitened residual energy."""
        return torch.tensor([layer.energy(own) for layer, own in zip(self.layers, residuals, strict=True)])
