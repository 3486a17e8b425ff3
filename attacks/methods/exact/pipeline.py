"""Leads from a layer's hull to the samples in it: which searches run, in which order, and when to stop.

The order and the repairs are fedsim's own. The package's docstring gives the identity, and its relation to SPEAR.
"""

from dataclasses import replace

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch.nn import functional as F

from fedsim.attacks.analysis.estimate import GradientEstimate, Rounds, is_centred
from fedsim.attacks.analysis.label_recovery import output_layer
from fedsim.attacks.analysis.targets import guess_targets
from fedsim.attacks.candidate import Candidate
from fedsim.attacks.matching.loop import Matching
from fedsim.attacks.matching.objectives.distance import Misfit
from fedsim.attacks.matching.objectives.trajectory import has_trajectory
from fedsim.attacks.method import Method, Share, tunable
from fedsim.attacks.methods.exact.batch_norm import CentredUnmixing
from fedsim.attacks.methods.exact.certificate import certify
from fedsim.attacks.methods.exact.coordinate_matching import CoordinateMatching
from fedsim.attacks.methods.exact.factorization import LayerFactorization, factorize_first_linear
from fedsim.attacks.methods.exact.feature_inversion import FeatureInversion, features_too_deep, is_invertible
from fedsim.attacks.methods.exact.ica import Ica
from fedsim.attacks.methods.exact.lengths import fit_lengths
from fedsim.attacks.methods.exact.lone_head import LoneHead
from fedsim.attacks.methods.exact.unmixing import SOLVED, Unmixed, Unmixer, Unmixing, error_of
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.optimize import minimise
from fedsim.attacks.tracing.linear_layers import with_bias_column
from fedsim.core.errors import AttackError

MAX_POLISHES = 4
"""The most times that the exact step for ReLUs is taken in a row."""
LABEL_STEPS = 150
"""The steps in which the labels of known inputs are fitted."""


@tunable
class Exact(Method):
    """Unmixes the first linear layer's gradient into its samples, and proves the result."""

    name = "exact"

    crowded: NonNegativeFloat = 0.22
    """Beyond this many samples a live unit, unmixing from a random start finds nothing, and matching must lead."""
    sparse: NonNegativeFloat = 0.1
    """Up to this many samples a live unit, a quarter of the steps usually separates them all, and is tried first."""
    roomy: NonNegativeFloat = 0.25
    """Up to this many samples a live unit, unmixing alone usually finds every row of a table."""
    hopeless: NonNegativeFloat = 0.7
    """Beyond this many samples a live unit, even matching in the hull finds nothing that plain matching would not."""
    repairs: NonNegativeInt = 12
    """The most times that the good samples are held fixed and the rest sought again."""
    patience: NonNegativeInt = 4
    """The most repairs in a row that may fail to improve the result."""
    nearly_exact: NonNegativeFloat = 0.08
    """With a smaller error the samples are apart. Matching then polishes them under noise, and else only blurs them."""
    ica_lr_scale: Share = 0.5
    """The factor on matching's learning rate, when it goes on from images that only their sparse edges told apart."""
    lengths_lr_scale: Share = 0.01
    """The factor on matching's learning rate, once the directions of a linear hull have been given their lengths."""
    lr_scale_per_error: NonNegativeFloat = 0.3
    """The factor on matching's learning rate for each unit of a separation's error, so a good one barely moves."""
    unmixing: Unmixing = Unmixing()
    """The search for the mixing matrix."""
    coordinates: CoordinateMatching = CoordinateMatching()
    """The matching in the hull, which leads where the layer is crowded."""
    inversion: FeatureInversion = FeatureInversion()
    """The inversion of the layers below."""
    head: LoneHead = LoneHead()
    """The separation where the output layer is the first that is trained."""
    centred: CentredUnmixing = CentredUnmixing()
    """The separation through BatchNorm."""
    ica: Ica = Ica()
    """The separation after several steps of Adam."""
    matching: Matching = Matching()
    """The gradient matching that finishes a result which is not exact."""

    def why_not(self, estimate: GradientEstimate) -> str | None:
        if not (reason := super().why_not(estimate)) and features_too_deep(estimate):
            return "too little of the inputs reaches the first fully connected layer"
        return reason

    def run(self, rounds: Rounds, deadline: Deadline, start: Candidate | None = None) -> Candidate:
        """Separate the samples at the first linear layer, lift them to inputs, and finish by matching if need be."""
        estimate, matching = rounds[0], self.matching
        factors = factorize_first_linear(estimate, deadline.share(0.2), affine=matching.hull != "linear")
        crowded = factors.rank > max(self.hopeless * int(factors.live.sum()), 96)
        if crowded or estimate.samples > factors.rank > 0.6 * len(factors.basis.T):
            raise AttackError(f"{factors.layer.weight} is too small to keep {estimate.samples} samples apart")
        if factors.layer is output_layer(estimate) and estimate.samples > 1:  # no activation follows to unmix by
            if (coordinates := self.head.separate(factors, deadline.share(0.4))) is None:
                return self.match_in_hull(rounds, factors, deadline)
            deadline.note(
                f"Recovered the features of all {factors.rank} samples under {factors.layer.weight}. Whoever has a "
                "record can recognise it by them, however little of it their inversion shows."
            )
            return self.inversion.lift(factors, coordinates, deadline).solved()
        if estimate.multi_step_adam and (coordinates := self.ica.separate(factors, deadline.share(0.4))) is not None:
            deadline.note(f"Adam hides the gradient, so the {factors.name} was separated by its samples' sparsity.")
            found = self.inversion.lift(factors, coordinates, deadline)
            if has_trajectory(estimate):
                return matching.refine(rounds, deadline, found, self.ica_lr_scale)
            return found.solved()
        if factors.scaling and not estimate.intervals and is_centred(estimate, factors.layer):
            if (inputs := self.centred.separate(factors, deadline.share(0.4))) is not None:
                inputs = estimate.space.snap(inputs.view(-1, *estimate.space.shape).cpu())
                return _with_labels(estimate, inputs.to(estimate.device), deadline).solved()
            # No delta is sparse, and the hull leaves the batch's mean and scale open, so matching needs its full pace.
            hull = "auto" if matching.hull == "none" else matching.hull
            freer = replace(self, matching=replace(matching, labels="joint", hull=hull))
            return freer.match_in_hull(rounds, factors, deadline, 1.0)
        transparent, invertible, clean = bool(factors.scaling), is_invertible(factors), factors.spectrum.clean
        unmixed = self._separate(factors, deadline.share(0.9 if transparent and clean else 0.4))
        solved = int((unmixed.errors < SOLVED).sum()) if clean else 0
        outcome = f" and separated {solved} of {factors.rank} samples" if clean else ", which is known only roughly"
        deadline.note(f"Searched the {factors.name}{outcome}.")
        whole = factors.rank >= 0.9 * estimate.samples
        exact = invertible and factors.last is not None and solved >= factors.rank * (0.75 if whole else 1)
        apart = invertible and factors.last is not None and whole and unmixed.error < self.nearly_exact
        converged = exact or (apart and clean)
        found = self.inversion.lift(
            factors, unmixed.coordinates, deadline.share(0.95 if converged else 0.3), exact=exact
        )
        if converged:
            return _certified(factors, unmixed, found, deadline)
        lr_scale = min(0.1, self.lr_scale_per_error * unmixed.errors.median().item()) if invertible else 0.5
        if factors.last is None:  # the samples' lengths are still unknown, and only real labels pin them down
            lr_scale, matching = 0.5, replace(matching, labels="joint", hull_weight=0.0)
            if transparent and solved == factors.rank:
                lr_scale, found = self.lengths_lr_scale, fit_lengths(factors, found, deadline.share(0.2))
        if apart and unmixed.errors.mean() < self.nearly_exact and len(rounds) == 1 and not estimate.intervals:
            # No sample is left mixed, so a freer search would lower the cost only by fitting the noise.
            return replace(matching.refine(rounds, deadline, found, lr_scale), converged=True)
        # Matching in the hull finds more under heavy noise, and finds the lengths that a linear hull leaves open.
        second = transparent and not estimate.intervals and (not solved or factors.last is None)
        results = [matching.refine(rounds, deadline.share(0.4 if second else 1), found, lr_scale)]
        if second:
            results.append(replace(self, matching=matching).match_in_hull(rounds, factors, deadline))
        return min(results, key=lambda candidate: candidate.cost)

    def find_all(
        self, estimate: GradientEstimate, deadline: Deadline, near: Candidate | None = None
    ) -> Candidate | None:
        """Return every sample or None. Start from scratch, or take the exact step from inputs `near` the truth."""
        try:
            factors = factorize_first_linear(estimate, deadline, affine=True) if not estimate.intervals else None
        except AttackError:
            return None
        whole = factors and factors.spectrum.clean and factors.rank == estimate.samples
        if not (factors and whole and factors.scaling and factors.last is not None):
            return None
        unmixer = Unmixer(self.unmixing, factors)
        if near:
            features = with_bias_column(near.inputs.flatten(1) * factors.scaling[0] + factors.scaling[1])
            mixing = factors.right @ torch.linalg.pinv(features.double() @ factors.basis.T)
            start = unmixer.separate(
                F.normalize(mixing, dim=0), 1, deadline, warm=True, frozen=factors.live.new_ones(1)
            )
            found = _finish(unmixer, start, deadline)
        elif factors.rank <= self.roomy * unmixer.units or factors.rank == 1:
            found = self._separate(factors, deadline)
        else:
            return None
        if not (found.errors < SOLVED).all() or (factors.layer is output_layer(estimate) and factors.rank > 1):
            return None
        deadline.note(f"Searched the {factors.name} and separated {factors.rank} of {factors.rank} samples.")
        return _certified(factors, found, self.inversion.lift(factors, found.coordinates, deadline), deadline)

    def match_in_hull(
        self, rounds: Rounds, factors: LayerFactorization, deadline: Deadline, lr_scale: float | None = None
    ) -> Candidate:
        """Match the hull's coordinates and then the inputs, without unmixing."""
        deadline.note(f"Matched coordinates in the {factors.name}.")
        matched = self.coordinates.match(factors, self.matching.dummies(rounds[0]), deadline.steps, deadline.share(0.4))
        found = self.inversion.lift(factors, matched.coordinates, deadline.share(0.5))
        return self.matching.refine(rounds, deadline, found, lr_scale or (0.3 if factors.spectrum.clean else 0.1))

    def _separate(self, factors: LayerFactorization, deadline: Deadline) -> Unmixed:
        """Search, then hold the good samples fixed and search again for the rest, for as long as that helps."""
        unmixer = Unmixer(self.unmixing, factors)
        crowded, failures = factors.rank > max(self.crowded * unmixer.units, 48) or factors.gate is None, 0
        best, *matched = self._from_scratch(unmixer, deadline.share(0.8 if self.repairs else 1), by_matching=crowded)
        for attempt in range(self.repairs if factors.spectrum.clean else min(self.repairs, 1)):
            good = best.errors < SOLVED
            patience = 0 if factors.rank > 128 and not good.any() else self.patience  # a fresh start would fail too
            if good.all() or failures >= patience or not deadline.left:
                break
            if factors.spectrum.clean and not good.any() and attempt % 2 == 0:  # start afresh, the other way first
                by_matching = crowded == (attempt % 4 == 2)
                fresh, *others = self._from_scratch(unmixer, deadline.share(0.6), by_matching=by_matching)
                matched += others
            else:
                keep = good if good.sum() >= factors.rank / 2 else best.errors <= best.errors.median()
                released = torch.rand(factors.rank) < 0.1 * failures  # a wrong sample may be hiding among the good
                keep = keep & ~released.to(keep.device)
                start = torch.where(keep, best.mixing.float(), unmixer.random())
                share, agreement = deadline.share(0.5), failures % 2 == 1
                fresh = unmixer.separate(start, _steps(factors), share, agreement=agreement, frozen=keep)
                fresh = _finish(unmixer, fresh, deadline)
            failures = 0 if fresh.error < 0.9 * best.error else failures + 1
            best = min(best, fresh, key=error_of)
        return min([best, *matched], key=error_of)

    def _from_scratch(self, unmixer: Unmixer, deadline: Deadline, *, by_matching: bool) -> list[Unmixed]:
        """Return the separation, and then what matching found on the way, which is better near the capacity."""
        factors = unmixer.factors
        if not by_matching or factors.rank == 1:
            if factors.spectrum.clean and factors.sharp and factors.rank <= self.sparse * unmixer.units:
                quick = unmixer.separate(unmixer.random(), _steps(factors) // 4, deadline.share(0.2))
                if ((quick := _finish(unmixer, quick, deadline)).errors < SOLVED).all():
                    return [quick]
            rough = unmixer.separate(unmixer.random(), _steps(factors), deadline.share(0.7))
            return [_finish(unmixer, rough, deadline)]
        matched = unmixer.adopt(
            self.coordinates.match(factors, factors.rank, 400 + 3 * factors.rank, deadline.share(0.7))
        )
        rough = unmixer.separate(matched.mixing, _steps(factors) // 2, deadline.share(0.6), warm=True)
        return [_finish(unmixer, rough, deadline), *([matched] if factors.spectrum.clean else [])]


def _certified(factors: LayerFactorization, unmixed: Unmixed, found: Candidate, deadline: Deadline) -> Candidate:
    certified = certify(factors, unmixed) if factors.scaling else None
    if certified is not None and certified.any():
        deadline.note(f"The update itself proves {int(certified.sum())} of them exact.")
    return replace(found.solved(), certified=certified)


def _with_labels(estimate: GradientEstimate, inputs: torch.Tensor, deadline: Deadline) -> Candidate:
    """Return the `inputs` with the labels that match the gradient best, where dropout's masks are unknown too."""
    network = estimate.network(len(inputs))
    targets, misfit = guess_targets(estimate, network, len(inputs), 0.1), Misfit(estimate, network)
    targets.doubt()
    seen = network.forward(inputs := inputs.detach().requires_grad_())  # makes the masks

    def objective(_: float) -> tuple[torch.Tensor, torch.Tensor]:
        return (value := misfit(network.forward(inputs), targets)), value

    minimise(objective, [*targets.variables, *network.mask_variables()], LABEL_STEPS, deadline, replay=True)
    return Candidate(inputs.detach(), targets.decode(seen))


def _steps(factors: LayerFactorization) -> int:
    return 1 if factors.rank == 1 else min(200 + 8 * factors.rank, 1000)


def _finish(unmixer: Unmixer, rough: Unmixed, deadline: Deadline) -> Unmixed:
    """Take the exact local step, and keep it only if the attacker's own error falls.

    Under noise it is skipped, since it would fit the noise.
    """
    factors = unmixer.factors
    if not factors.spectrum.clean or factors.rank == 1:
        return rough
    if not factors.sharp:
        refined = unmixer.refine(rough, 400, deadline.share(0.7))
        best = min(rough, unmixer.align(refined, deadline.share(0.5)), key=error_of)
        return best if (best.errors < SOLVED).all() else min(best, unmixer.follow_slopes(best, deadline), key=error_of)
    for _ in range(MAX_POLISHES):  # each renews the masks
        fine = unmixer.polish(rough, deadline)
        if fine.error > rough.error / 2 or (fine.errors < SOLVED).all():
            return min(rough, fine, key=error_of)
        rough = fine
    return rough
