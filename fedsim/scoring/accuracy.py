"""Accuracy on rows that no client trained on."""

import copy

import torch
from torch import nn

from fedsim.data.dataset import Rows

_CHUNK = 256


def accuracies(model: nn.Module, sets: list[Rows]) -> list[float]:
    """A prediction that is not finite counts as wrong."""
    model = copy.deepcopy(model).eval()
    shares = []
    with torch.no_grad():
        for rows in sets:
            outputs = torch.cat([model(chunk.clone()) for chunk in rows.inputs.split(_CHUNK)])
            shares.append(((outputs.argmax(1) == rows.labels) & outputs.isfinite().all(1)).double().mean().item())
    return shares
