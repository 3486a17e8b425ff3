"""Top-k pruning."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from pydantic.dataclasses import dataclass

from fedsim.core.plugins import SETTINGS
from fedsim.core.tensors import Tensors, floating


@dataclass(frozen=True, kw_only=True, config=SETTINGS)
class Prune:
    """Keep the share `keep` of the entries, the largest by magnitude in the whole update, and zero the rest."""

    keep: Annotated[float, Field(gt=0, le=1)]

    def apply(self, update: Tensors) -> Tensors:
        values = floating(update)
        if not values:
            return update
        sizes = torch.cat([value.flatten() for value in values.values()]).abs().numpy()
        sizes[np.isnan(sizes)] = np.inf  # a broken update must stay visibly broken
        count = max(1, round(self.keep * len(sizes)))
        threshold = np.partition(sizes, -count)[-count]
        kept = sizes > threshold
        kept[np.flatnonzero(sizes == threshold)[: count - kept.sum()]] = True  # ties go to the earlier entry
        masks = torch.from_numpy(kept).split([value.numel() for value in values.values()])
        pairs = zip(values.items(), masks, strict=True)
        return update | {key: value * mask.view(value.shape) for (key, value), mask in pairs}
