"""A new defense in one file: ``client = [{ name = "random_mask.py:RandomMask", keep = 0.2 }]``."""

import torch


class RandomMask:
    """Sends a random share of the entries, scaled up so that the update is right on average."""

    def __init__(self, keep: float):
        """The keys beside the defense's name arrive here. Each client gets a copy, which may keep state."""
        if not 0 < keep <= 1:
            raise ValueError("keep must be above 0 and at most 1")
        self.keep = keep

    def apply(self, update: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """fedsim seeds torch's global generator with the client's own seed."""
        return {key: value * (torch.rand_like(value) < self.keep) / self.keep for key, value in update.items()}
