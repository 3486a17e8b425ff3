"""Exact recovery of a whole batch. See ``docs/exact.md``."""

from fedsim.attacks.base import BuiltinAttack
from fedsim.attacks.engine import Candidate, Recipe, match
from fedsim.attacks.evidence import Evidence
from fedsim.attacks.search import Deadline
from fedsim.attacks.separation import find_samples, separate_and_repair
from fedsim.core.errors import AttackError


class Exact(BuiltinAttack):
    """Unmixes the first linear layer's gradient and proves the result. Without a hull it falls back to matching."""

    def search(self, rounds: list[Evidence], deadline: Deadline) -> Candidate:
        recipe = Recipe(steps=self.budget(rounds))
        try:
            return find_samples(rounds, recipe, deadline, affine=True, method=separate_and_repair)
        except AttackError as reason:
            rounds[0].notes.append(f"Exact recovery does not apply ({reason}), so gradients were matched instead.")
            return match(rounds, recipe, deadline)
