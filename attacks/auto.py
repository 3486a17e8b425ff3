"""The one place where methods are chosen: the registry, the order in which ``auto`` tries them, and the fallbacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fedsim.attacks.analysis.estimate import GradientEstimate, Noise, Rounds
from fedsim.attacks.analysis.targets import SoftLabels, target_model
from fedsim.attacks.candidate import Candidate
from fedsim.attacks.inference.residual import MAX_RESIDUAL, measured
from fedsim.attacks.matching.objectives.trajectory import has_trajectory
from fedsim.attacks.method import Method, tunable, tuned
from fedsim.attacks.methods.closed_form import Analytic
from fedsim.attacks.methods.combinations import Combinations
from fedsim.attacks.methods.conv_span import ConvSpan
from fedsim.attacks.methods.epochs.pipeline import Epochs
from fedsim.attacks.methods.exact.pipeline import Exact
from fedsim.attacks.methods.gradient_matching import L2, Cosine, Hybrid
from fedsim.attacks.methods.graph.annealing import GraphAnnealing
from fedsim.attacks.methods.layerwise.pipeline import Layerwise
from fedsim.attacks.methods.recurrent.levenberg_marquardt import Recurrent
from fedsim.attacks.methods.split_inversion import UnSplit
from fedsim.attacks.methods.subspace_matching import Affine, Linear
from fedsim.attacks.methods.tabular.tableak import TabLeak
from fedsim.attacks.methods.text.dager import Dager
from fedsim.attacks.methods.text.decoding import Decode
from fedsim.attacks.methods.text.tag import Tag
from fedsim.attacks.methods.vit_april import April
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.stages import OutOfTime, attempt
from fedsim.core.errors import AttackError, InputError, suggest

MAX_PLAIN_RESIDUAL = 0.1
"""The most that a final result may leave of one undefended gradient, without dropout or batch statistics."""
BETTER = 0.7
"""The share of a converged result's residual that gradient matching must get below, since it minimises just that."""
MAX_UNROLLED = 4
"""The most local steps that are worth replaying. Each costs as much as a whole search at the midpoint, or more."""
DROWNED_STEPS = 100
"""The most steps where noise hides every direction of the gradient. A longer search only fits the noise better."""


@dataclass(frozen=True)
class Turn:
    """A method's place in a plan."""

    method: Method
    when: Callable[[GradientEstimate], object] = lambda estimate: True
    """The test of whether the method is worth its time, where it applies."""
    unless: tuple[str, ...] = ()
    """The methods whose result, if they gave one, makes this turn needless."""
    time: float | None = 1.0
    """The share of the time that is left. Turns with None divide it equally."""
    reserved: float = 0.0
    """The share of the whole time that the turns before must leave."""
    steps: float = 1.0
    """The factor on the steps."""
    specialist: bool = False
    """Whether the method is made for this kind of data or model, so that a rougher result of its is final too."""
    improves: bool = False
    """Whether the method starts from the best result so far, and itself returns the better of the two."""
    max_residual: float = MAX_RESIDUAL
    """The largest residual with which a result that is not a specialist's can be final."""
    least_cost: float = 0.0
    """The turn is needless once a result costs less than this, since its own would cost more."""
    variant: str = ""
    """The words that tell this turn from others of the same method."""

    @property
    def title(self) -> str:
        return f"{self.method.title} {self.variant}".strip()


def _worth_replaying(estimate: GradientEstimate) -> bool:
    known = estimate.protocol.lr and 1 < (estimate.protocol.steps or 0) <= MAX_UNROLLED
    clear = estimate.noise_regime <= Noise.MODERATE and target_model(estimate) is SoftLabels
    return bool(known) and clear and not has_trajectory(estimate)


def _one_sample_under_convolutions(estimate: GradientEstimate) -> bool:
    return estimate.samples == 1 and any(layer.convolution for layer in estimate.structure.layers)


_MATCHING = Cosine(partial_samples=128)
_SPLIT = Turn(UnSplit(), specialist=True)
_TEXT = Turn(Dager(), time=0.7, specialist=True), Turn(Tag(), improves=True), Turn(Decode(), improves=True)

PLAN = (
    _SPLIT,
    *_TEXT,
    Turn(Epochs(), lambda estimate: estimate.exceeds_max_batch, time=0.8, specialist=True),
    Turn(Combinations(), time=0.3, specialist=True),
    Turn(TabLeak(), lambda estimate: not estimate.intervals, specialist=True),
    Turn(Recurrent(), specialist=True),
    Turn(April(), specialist=True),
    Turn(GraphAnnealing(), specialist=True),
    Turn(Analytic(), _one_sample_under_convolutions, time=0.2),
    Turn(Exact(matching=_MATCHING), lambda estimate: not estimate.drowned, time=0.7),
    Turn(Layerwise(), time=0.6, max_residual=MAX_PLAIN_RESIDUAL),
    Turn(ConvSpan(), unless=("exact",), time=0.7),
    Turn(replace(_MATCHING, hull="auto"), time=None),
    Turn(
        replace(_MATCHING, masked=False),
        lambda estimate: estimate.intervals,
        time=None,
        variant="without intervals",
        least_cost=0.01,
    ),
    Turn(replace(_MATCHING, local_steps="unroll"), _worth_replaying, time=None, steps=0.5, variant="with a replay"),
    Turn(TabLeak(), lambda estimate: estimate.intervals, reserved=0.6, specialist=True, improves=True),
)
"""The turns of ``auto``, from the most special method to the most general. A method listed here is registered."""

FALLBACKS = {
    **dict.fromkeys(("cosine", "l2", "hybrid"), (_SPLIT, Turn(Tag()), Turn(Decode()))),
    **dict.fromkeys(("affine", "linear", "analytic"), (_SPLIT, *_TEXT)),
    "exact": (_SPLIT, *_TEXT, Turn(ConvSpan()), Turn(Cosine(hull="auto"), unless=("conv_span",))),
}
"""The turns that follow where a named method gives no result."""


@tunable
class Auto(Method):
    """Runs whichever methods apply, and keeps the result that explains the update best."""

    name = "auto"
    obstacles = ()

    without: tuple[str, ...] = ()
    """The names of methods to leave out."""
    tune: Mapping[str, Mapping[str, Any]] | None = None
    """The settings of methods, under their names."""

    def __post_init__(self) -> None:
        names = {turn.method.name for turn in PLAN}
        for name in (*self.without, *(self.tune or ())):
            if name not in names:
                raise InputError(f"The attack 'auto' has no method {name!r}. {suggest(name, sorted(names))}")
        self.plan()  # A wrong setting shows now, and not after training.

    def plan(self) -> list[Turn]:
        turns, tune = [(turn, turn.method.name) for turn in PLAN], self.tune or {}
        return [
            replace(turn, method=tuned(f"method {name!r}", turn.method, tune.get(name, {})))
            for turn, name in turns
            if name not in self.without
        ]

    def run(self, rounds: Rounds, deadline: Deadline, start: Candidate | None = None) -> Candidate:
        return _follow(self.plan(), rounds, deadline)


_NAMED: tuple[type[Method], ...] = (Auto, Cosine, L2, Hybrid, Affine, Linear)
METHODS = {kind.name: kind for kind in (*_NAMED, *(type(turn.method) for turn in PLAN))}
"""Every built-in method, under the name that an experiment gives it."""


def transcript_method(method: Method) -> Epochs | None:
    """Return the method that attacks whole transcripts for this one, if any does."""
    choices = [turn.method for turn in method.plan()] if isinstance(method, Auto) else [method]
    return next((own for own in choices if isinstance(own, Epochs)), None)


def dispatch(method: Method, rounds: Rounds, deadline: Deadline) -> Candidate:
    """Run a named method, or its fallbacks where it does not apply. Raise an `AttackError` if there is no result."""
    fallbacks = [turn for turn in FALLBACKS.get(method.name, ()) if _applies(turn, rounds[0])]
    try:
        if refusal := method.why_not(rounds[0]):
            raise AttackError(refusal)
        run = partial(method.run, rounds, deadline)
        if found := attempt(method.title, deadline, run, vital=not fallbacks, quiet=isinstance(method, Auto)):
            return found
    except AttackError as reason:
        if not fallbacks:
            raise
        deadline.note(f"The attack {method.name!r} does not apply: {reason}.")
    return _follow(fallbacks, rounds, deadline)


def _applies(turn: Turn, estimate: GradientEstimate) -> bool:
    return bool(turn.when(estimate)) and not turn.method.why_not(estimate)


def _follow(plan: Sequence[Turn], rounds: Rounds, deadline: Deadline) -> Candidate:
    """Take the turns that apply until a result is final, and otherwise return the best."""
    estimate, results = rounds[0], dict[str, Candidate]()
    turns = [turn for turn in plan if attempt(turn.title, deadline, partial(_applies, turn, estimate), quiet=True)]
    early, answered = deadline.share(1 - sum(turn.reserved for turn in turns)), set[str]()
    steps = min(deadline.steps, DROWNED_STEPS) if estimate.drowned else deadline.steps
    for index, turn in enumerate(turns):
        if answered.intersection(turn.unless) or any(0 < own.cost < turn.least_cost for own in results.values()):
            continue
        time = turn.time or 1 / sum(later.time is None for later in turns[index:])
        share = (deadline if turn.reserved else early).share(time).with_steps(turn.steps * steps)
        start = results[_best(results, estimate, deadline)] if turn.improves and results else None
        try:
            found = attempt(turn.title, deadline, partial(turn.method.run, rounds, share, start))
        except AttackError as reason:
            deadline.note(f"Tried {turn.title}, but {reason}.")
            continue
        if not found or found is start:
            continue
        answered.add(turn.method.name)
        if found.converged and _is_final(found := measured(estimate, found, deadline), turn, estimate):
            deadline.note(f"Chose {turn.title}: other searches could add nothing to it.")
            return found
        results = ({} if start else results) | {turn.title: found}
    if not results:
        if deadline.journal.hurried:
            raise OutOfTime
        raise AttackError(" ".join(["no search gave a result.", *deadline.journal.notes]).removesuffix("."))
    best = _best(results, estimate, deadline)
    figures = [f"{_figure(found)} for {title}" for title, found in results.items() if title != best]
    deadline.note(f"Chose {best}, with {_figure(results[best])}{', against ' * bool(figures)}{', '.join(figures)}.")
    return results[best]


def _is_final(found: Candidate, turn: Turn, estimate: GradientEstimate) -> bool:
    """Return whether a converged result is certified, or leaves so little that no other search need run.

    Less is allowed where the true samples would leave nothing. A specialist is not held to the misfit that noise leaves
    to the truth itself, since others could only fit the noise. Among tokens or graphs it has no rival.
    """
    assert found.residual is not None
    if found.certified is not None and found.certified.all():
        return True
    if turn.specialist:
        return estimate.space.discrete or found.residual <= MAX_RESIDUAL + estimate.true_misfit
    erratic = estimate.structure.batch_statistics or any(layer.kept < 1 for layer in estimate.structure.layers)
    plain = estimate.one_step and estimate.is_intact() and not erratic
    return found.residual <= (MAX_PLAIN_RESIDUAL if plain else turn.max_residual)


def _best(results: Mapping[str, Candidate], estimate: GradientEstimate, deadline: Deadline) -> str:
    """Return the title of the result with the lowest residual, where converged ones have the benefit of the doubt.

    Of the matched results only the one with the lowest cost competes: under noise, the best fit is not the likeliest.
    """
    rivals = {title: BETTER * (found.residual or 0.0) for title, found in results.items() if found.converged}
    matched = min((title for title in results if title not in rivals), key=lambda own: results[own].cost, default=None)
    if matched:
        rivals[matched] = (measured(estimate, results[matched], deadline).residual or 0.0) if rivals else 0.0
    return min(rivals, key=rivals.__getitem__)


def _figure(found: Candidate) -> str:
    return f"a residual of {found.residual:.2f}" if found.converged else f"a cost of {found.cost:.3g}"
