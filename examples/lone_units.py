"""A new attack in one file: ``attacks = ["lone_units.py:LoneUnits"]``.

A linear layer's gradient is ``[G, g] = Δᵀ[X, 1]``. Where one sample alone switches a unit on, that unit's row of ``G``,
divided by its entry of ``g``, is the sample.
"""

import math

import torch
from torch.nn import functional as F

from fedsim import Observation, Reconstruction


class LoneUnits:
    def __init__(self, agreement: float = 0.9999):
        """The keys beside the attack's name arrive here. Rows with this cosine count as one sample."""
        self.agreement = agreement

    def reconstruct(self, observation: Observation) -> Reconstruction:
        """An exception counts as "no result", and never as safety."""
        shape, update = observation.space.shape, observation.update
        key = next(key for key, value in update.items() if value.shape[1:] == (math.prod(shape),))
        weight, bias = update[key], update[key.removesuffix("weight") + "bias"]
        rows = weight[bias != 0] / bias[bias != 0, None]

        # Mixtures all differ, but a lone sample comes out the same at several units.
        same = F.normalize(rows) @ F.normalize(rows).T > self.agreement
        votes = same.sum(1) * ~same.tril(-1).any(1)
        chosen = votes.argsort(descending=True, stable=True)[: observation.protocol.samples or 1]
        inputs = rows[chosen].view(-1, *shape)
        with torch.no_grad():
            return Reconstruction(inputs=inputs, labels=observation.model(inputs).argmax(1))
