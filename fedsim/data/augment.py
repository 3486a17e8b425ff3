"""Random changes to training images. Each follows from a seed and a row number, so the auditor can repeat it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.config import Augmentation
from fedsim.core.spaces import ImageSpace


@dataclass(frozen=True)
class Augmenter:
    settings: Augmentation
    space: ImageSpace

    def __call__(self, inputs: Tensor, rows: Tensor, seed: int) -> Tensor:
        if not len(rows):
            return inputs
        settings, (_, height, width) = self.settings, self.space.shape
        draws = np.random.default_rng(seed).uniform(-1, 1, (int(rows.max()) + 1, 6))
        flip, across, down, turn, zoom, light = torch.from_numpy(draws)[rows].float().T
        mirror = torch.where(settings.flip & (flip < 0), -1.0, 1.0)
        angle, scale = turn * math.radians(settings.rotate), 1 + zoom * settings.zoom
        cos, sin = angle.cos() / scale, angle.sin() / scale
        x, y = ((draw * (settings.shift + 0.499)).round() * 2 for draw in (across, down))  # whole pixels
        affine = [mirror * cos, -sin * height / width, x / width, mirror * sin * width / height, cos, y / height]
        grid = F.affine_grid(torch.stack(affine, 1).view(-1, 2, 3), list(inputs.shape), align_corners=False)
        pixels = F.grid_sample(self.space.decode(inputs), grid, align_corners=False)
        return self.space.encode((pixels * (1 + light * settings.brightness).view(-1, 1, 1, 1)).clamp(0, 1))
