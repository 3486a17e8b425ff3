"""Gradient matching under subspace constraints, after arXiv 2611.13976."""

import dataclasses
from typing import Annotated, ClassVar, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from fedsim.attacks.engine import Candidate, match
from fedsim.attacks.evidence import Evidence
from fedsim.attacks.inversion import is_buried
from fedsim.attacks.matching import Matching
from fedsim.attacks.search import Deadline
from fedsim.attacks.separation import find_samples, match_in_hull, separate
from fedsim.attacks.subspace import find_cut, hull_layers
from fedsim.core.errors import AttackError
from fedsim.core.plugins import SETTINGS


@dataclass(frozen=True, kw_only=True, config=SETTINGS)
class Affine(Matching):
    """Confines the batch to the affine hull that a linear layer's weight and bias gradients give away."""

    uses_spans: ClassVar[bool] = True
    hull: ClassVar[Literal["affine", "linear"]] = "affine"

    mode: Literal["hard", "soft"] = "hard"
    """Search inside the first layer's hull, or penalise the distance from every hull."""
    unmix: bool = True
    """In hard mode, solve for the deltas and the inputs together. Without it, the coordinates alone are matched."""
    overestimate: Annotated[float, Field(ge=1, le=8)] = 1.0
    """Search for this many times the batch. The surplus dummies help the others out of local minima."""

    def search(self, rounds: list[Evidence], deadline: Deadline) -> Candidate:
        evidence, affine = rounds[0], self.hull == "affine"
        samples = round(evidence.samples * self.overestimate)
        recipe = dataclasses.replace(self.recipe(rounds), hull=self.hull, samples=samples)
        if self.mode == "soft" or is_buried(evidence):
            if not hull_layers(evidence):
                raise AttackError(f"no linear layer is wide enough to hold the hull of {evidence.samples} samples")
            return match(rounds, recipe, deadline)
        if self.unmix and samples == evidence.samples:
            return find_samples(rounds, recipe, deadline, affine=affine, method=separate)
        return match_in_hull(rounds, find_cut(evidence, deadline.share(0.2), affine=affine), recipe, deadline)


class Linear(Affine):
    """The same with the linear span of the weight gradient alone, which needs no bias."""

    hull = "linear"
