"""The content of ``results.json``. It holds no samples and no timings."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

from fedsim.core.spaces import Space

Verdict = Literal["leaks", "inconclusive", "resisted"]
"""The verdicts, from the worst to the best."""
Evidence = Literal["received", "stress", "further", "members", "attributes", "final_model"]
"""What a policy's verdict rests on: the reconstructions from three sets of updates, and the tests on real records."""
ALL_ROUNDS = 0
"""The round of an attack on a whole transcript."""
ON_TRANSCRIPT = " on the transcript"
"""The end of such an attack's name."""
FAINT = 0.05
"""The limit where no goal sets one. A leak of no larger share of the records, or gain in a guess, is a partial one."""
MEANINGFUL_EPSILON = 10.0
"""The largest ε that counts as evidence where the attacks give none."""
FALSE_POSITIVES = 0.01
"""The share of outsiders that a test of membership may take for members."""
LEARNED = 0.01
"""The margin by which a model must beat a constant guess. It is at most a fifth of a small baseline."""
PERPLEXITY = "perplexity"
"""The one utility of a task that is stored in `accuracy` as its inverse, so that higher is better."""
METRIC_NAMES = {"balanced_accuracy": "balanced accuracy", "auc": "AUC", "f1": "F1", "r2": "R²", "rmse": "RMSE"}


class Failure(BaseModel):
    """A part of a run that raised an exception. The rest of the run went on."""

    stage: str
    error: str


class Round(BaseModel):
    round: int
    clients: list[str]
    """The clients whose updates were aggregated."""
    refused: dict[str, str]
    """The other clients that were asked, each with the reason why it was left out."""
    accuracy: float | None = None
    rounding: float | None = None
    """The most that rounding makes up of the sum, as a share, under secure aggregation."""
    masked: bool = False
    """Whether the strategy's step could not be worked back to the mean update from the released models."""


class Measure(BaseModel):
    name: str
    unit: str
    rule: str
    """The threshold for "good enough to read", in words."""


class PartScore(BaseModel):
    """How near the guesses came to one further part of the samples, such as their masks or a second input."""

    measure: Measure
    recovered: int
    chance: float | None
    quality: float
    decoy_quality: float


class Score(BaseModel):
    """How near one reconstruction came. Quality is in the unit of `Measure`."""

    recovered: int
    exact: int
    quality: float
    most_exposed: float
    decoy_quality: float
    labels_right: float
    chance: float | None = None
    """The share of the decoys that the same guesses recover, by the same rule."""
    exact_chance: float = 0.0
    """The share of the decoys that they recover exactly."""
    decoys: int = 0
    """How many different decoys those two shares were measured on."""
    twins: int = 0
    """The number of right guesses whose sample has an identical decoy.

    They are in `recovered` only where luck is ruled out.
    """
    sure: int | None = None
    """The number of guesses that the attacker is sure of, with no truth. It is None where the attack does not say."""
    sure_right: int | None = None
    """How many of those are good enough to read."""
    parts: dict[str, PartScore] = {}
    """The scores of further parts. `recovered` and `chance` are of whichever part beats chance by the most."""
    ssim: float | None = None
    rouge2: float | None = None
    node_types: float | None = None
    columns: dict[str, float] | None = None
    decoy_columns: dict[str, float] | None = None


class Attempt(BaseModel):
    """One attack on one update, or on one transcript. It has either a score or a failure."""

    attack: str
    round: int
    client: str
    samples: int
    observation: str | None = None
    reconstruction: str | None = None
    score: Score | None = None
    failure: str | None = None
    cut_short: str | None = None
    """Why the attack did not run in full on all the samples, if it did not."""
    notes: list[str] = []
    repeat: int = 0
    sites: dict[str, tuple[int, int]] = {}
    """The number of samples recovered, and of all samples, for each client behind the update."""
    exposed_site: str | None = None
    """The client whose sample came out best."""
    rounds: list[int] = []
    """The rounds of a transcript that the attack was given. For a single update there are none."""
    guesses: int | None = None
    covered: bool = False
    """Whether the update was too large for this attack, and the one on the transcript stands in for it."""


class View(BaseModel):
    """What the attacks made of one set of updates."""

    recovered: float | None = None
    """The share of the samples that the best attack recovered in the worst round, or from the transcripts.

    It is None where no attack gave a result.
    """
    chance: float | None = None
    """What the guesses behind `recovered` earn on records that were never trained on."""
    above_chance: bool = False
    """Whether more was recovered than luck explains."""
    verdict: Verdict
    reason: str
    unfair: str | None = None
    """Why a failure of these attacks would show nothing. It does not depend on what they found."""
    failures: list[Failure] = []
    stress_samples: int | None = None
    """The samples behind a client's update in a stress test. It is None for updates of the real size."""
    p_value: float | None = None
    best_attack: str | None = None
    worst_round: int | None = None
    updates: int = 0
    """The number of updates behind `interval`, where that is of single updates."""
    records: int = 0
    """The number of records behind `interval`, where that is of transcripts."""
    no_transcript: str | None = None
    """Why the attack on whole transcripts is not for these, if it is not."""
    interval: tuple[float, float] | None = None
    """The interval for the share recovered beyond chance. Each end holds with 95% confidence."""
    attempts: list[Attempt] = []

    @property
    def beyond_chance(self) -> float:
        """The share that was recovered beyond chance, or 0 where that is no proven leak."""
        return (self.recovered or 0.0) - (self.chance or 0.0) if self.verdict == "leaks" and self.above_chance else 0.0

    def worst_attempts(self) -> list[Attempt]:
        """Return the attempts behind `recovered`: those of the best attack in the worst round."""
        return [a for a in self.attempts if a.score and (a.attack, a.round) == (self.best_attack, self.worst_round)]


class Guarantee(BaseModel):
    mechanism: str
    epsilon: float
    delta: float
    unit: Literal["record", "client"]
    against: Literal["server", "released"]
    """Whom the guarantee holds against: the server itself, or only those who see the released models."""
    relation: str
    conditions: list[str] = []
    accounting: dict[str, str | int | float] = {}
    """What DP-SGD's accountant was given, for the client with the largest ε."""
    void: str | None = None
    """Why this ε does not hold after all."""
    flawed: bool = False
    """Whether it is void by the way that its mechanism ran, whatever the attacks find."""
    too_weak: str | None = None
    """Why this ε, though true, meets no goal."""
    ceiling: float | None = None
    """The largest share of members that any attack can find at `FALSE_POSITIVES`, by the trade-off curve."""


class Membership(BaseModel):
    """How well the canaries that a client trained on were told from those that it did not."""

    canaries: int
    site: str
    true_positive_rate: float
    false_positive_rate: float
    auc: float
    epsilon_lower: float
    delta: float
    confidence: float


class Inference(BaseModel):
    """What one attack on a list of real records shows."""

    verdict: Verdict = "inconclusive"
    reason: str = ""
    significant: bool = False
    """Whether luck is ruled out."""
    above_chance: bool = False
    """Whether the attack also found more than a faint trace."""
    p_value: float | None = None
    """The p-value, multiplied by the number of the policy's tests."""
    unfair: str | None = None
    """Why a failure of this attack would show nothing."""
    interval: tuple[float, float] | None = None
    """The 95% interval for the share of members found, or for an attribute's gain over its baseline."""
    target: str | None = None
    """The client or the clients whom the figures are of."""
    members: int = 0
    outsiders: int = 0
    rounds: list[int] = []
    """The rounds that the attack read."""
    notes: list[str] = []
    cut_short: str | None = None
    failure: str | None = None


class Found(BaseModel):
    """The counts of one site or group, at the threshold that holds for its whole list."""

    members: int = 0
    found: int = 0
    outsiders: int = 0
    mistaken: int = 0
    """The number of its outsiders that were taken for members."""


class Members(Inference):
    """How well one attacker told the records that were trained on from outsiders."""

    method: str
    true_positive_rate: float | None = None
    """The share of members found. It is None where the attack gave no result, or there are too few outsiders."""
    false_positive_rate: float = FALSE_POSITIVES
    scarce: str | None = None
    """The sentence that says which target has too few outsiders, if any has."""
    too_few_outsiders: bool = False
    auc: float | None = None
    roc: list[tuple[float, float]] = []
    """Points of the ROC curve, each as its false and its true positives."""
    alone: float | None = None
    """The share found by the attacker with no list, of whom `tested_alone` has the rest."""
    tested_alone: "Members | None" = None
    released: "Members | None" = None
    sites: dict[str, Found] = {}
    groups: dict[str, dict[str, Found]] = {}
    """The counts for each value, or each quarter of the values, of each sensitive column."""


class Attribute(Inference):
    """How often a hidden column or label of the members was guessed right."""

    accuracy: float | None = None
    baseline: float | None = None
    """The higher of `imputation` and `on_outsiders`."""
    imputation: float | None = None
    """The accuracy of a guess from the reference alone, if there is a reference."""
    on_outsiders: float | None = None

    @property
    def gain(self) -> float | None:
        return None if self.accuracy is None or self.baseline is None else self.accuracy - self.baseline


@dataclass(slots=True)
class ExposedRecord:
    """How exposed one training record is. It names a person, and so is kept apart from ``results.json``."""

    id: str
    row: str
    site: str
    listed: float | None = None
    """The least rate of false positives at which the attacker with a list finds it. The next two are the others'."""
    alone: float | None = None
    final_model: float | None = None
    guessed: dict[str, bool] = field(default_factory=dict)
    """Whether each attribute was guessed right."""


class Split(BaseModel):
    cut: str
    depth: int
    """The number of layers with weights that the clients run."""
    knows_front: bool


class Utility(BaseModel):
    """How good a policy's final model is on the held-out rows, by the metric that ranks the policies."""

    metric: str
    value: float
    baseline: float | None = None
    """What the best constant guess earns."""
    interval: tuple[float, float] | None = None

    @property
    def name(self) -> str:
        """The metric's name, as it stands in a sentence."""
        return METRIC_NAMES.get(self.metric, self.metric)

    @property
    def is_error(self) -> bool:
        """Whether lower is better. Such a metric has no upper end, and every other is at most 1."""
        return self.metric in ("rmse", PERPLEXITY)

    @property
    def useless(self) -> bool:
        """Whether the model is no better than a constant guess."""
        if self.baseline is None:
            return False
        if self.is_error:
            return self.value >= (1 - LEARNED) * self.baseline
        return self.value <= self.baseline + (min(LEARNED, round(self.baseline, 9) / 5) or LEARNED)


def strongest(guarantees: Iterable[Guarantee]) -> Guarantee | None:
    """Return the least ε that is not void. One with a sound δ comes first."""
    held = (own for own in guarantees if not own.void)
    return min(held, key=lambda own: (bool(own.too_weak), own.epsilon), default=None)


class Finding(BaseModel):
    verdict: Verdict
    reason: str


class Tampered(View):
    """What a server that chooses the weights recovered, in the trial that went worst for the policy."""

    records: int = 0
    """The number of records that it recovered."""
    samples: int = 0
    """The number of records that its targets trained on."""
    guarantees: list[Guarantee] = []
    """The guarantees that still hold against it."""

    @property
    def best_guarantee(self) -> Guarantee | None:
        return strongest(self.guarantees)


class PolicyResult(View):
    """All that a run found out about one policy.

    Its `verdict` and `reason` come from its worst evidence. Its other fields of `View` are of the real updates.
    """

    real_updates: Finding | None = None
    """What the real updates alone show. It is None until the evidence has been weighed."""
    evidence: Evidence = "received"
    """What decided the verdict."""
    control: str = "none"
    """The undefended policy with the same model."""
    diverged: str | None = None
    """How training diverged, if it did."""
    accuracy: float | None
    """The final model's held-out utility, as a mean over the repeats. It is None where training failed."""
    accuracy_interval: tuple[float, float] | None = None
    utility: Utility | None = None
    epsilon: float | None = None
    delta: float | None = None
    guarantees: list[Guarantee] = []
    client: list[str]
    server: list[str]
    protocol: list[str] = []
    """What the policy does beside its lists of defenses: DP-SGD, secure aggregation, and changes to the federation."""
    split: Split | None = None
    bytes_sent: int | None = None
    site_accuracy: dict[str, float]
    rounds: list[Round]
    model_sha256: str | None = None
    """The digest of the final weights in the first repeat."""
    released: View | None = None
    stress: View | None = None
    confirmation: View | None = None
    """The view of the further updates that were attacked to support the goal.

    Its interval covers the earlier ones too.
    """
    membership: dict[Literal["received", "released"], Membership] = {}
    members: Members | None = None
    """The membership of real records, for the most exposed target of the received view."""
    attributes: dict[str, Attribute] = {}
    final_model: Members | None = None
    ceiling: float | None = None
    """The largest share of members that any attack can find, by the guarantees that hold against the server."""
    tampered: Tampered | None = None
    """The result against a server that cheats. It is no part of `verdict`, but the goal's limits hold for it."""
    meets_goal: bool | None = None
    goal_reason: str | None = None
    passed_over: str | None = None
    """What rules the policy out, in a run with no goal."""

    @property
    def merit(self) -> float:
        """What ranks the policies. Higher is better."""
        if self.utility:
            return -self.utility.value if self.utility.is_error else self.utility.value
        return -math.inf if self.accuracy is None else self.accuracy

    def yardstick(self, policies: Mapping[str, "PolicyResult"], plain: str) -> str:
        """Return what this policy's utility is held against: the `plain` control, or its own if that is useless."""
        utility = policies[plain].utility
        return self.control if utility and utility.useless else plain

    def loss_against(self, control: "PolicyResult") -> float:
        """Return the utility that this policy gives up.

        Of perplexity that is the share by which it rises. RMSE has the label's unit, so R² stands in for it.
        """
        if self.utility and control.utility and self.utility.metric == PERPLEXITY:
            return self.utility.value / control.utility.value - 1
        if self.utility and control.utility and self.utility.is_error:
            return (self.utility.value**2 - control.utility.value**2) / (self.utility.baseline or 1.0) ** 2
        return control.merit - self.merit

    @property
    def received(self) -> View:
        """The view of the real updates, with its own verdict."""
        return View(**{key: getattr(self, key) for key in View.model_fields} | dict(self.real_updates or ()))

    @property
    def compared(self) -> View:
        """The view on which policies are compared: the stress test, where there was one."""
        return self.stress or self.received

    def weighed(self) -> dict[Evidence, View]:
        """Return the views of reconstruction that the verdict rests on."""
        views: dict[Evidence, View | None] = {
            "received": self.received,
            "stress": self.stress,
            "further": self.confirmation,
        }
        return {title: view for title, view in views.items() if view}

    def inferences(self) -> list[tuple[Evidence, Inference]]:
        """Return the result of every test on real records."""
        found = (self.members, self.members.tested_alone, self.members.released) if self.members else ()
        tests: list[tuple[Evidence, Inference | None]] = [("members", own) for own in found]
        tests += [("attributes", own) for own in self.attributes.values()]
        tests.append(("final_model", self.final_model))
        return [(title, own) for title, own in tests if own]

    def deciding(self) -> tuple[Evidence, View | Inference]:
        """Return the worst evidence. A leak that gave records away is worse than a partial one.

        An attacker who has less than the server's list counts only where it finds something.
        """
        tests = [
            (title, own)
            for title, own in self.inferences()
            if own is self.members or title == "attributes" or own.verdict == "leaks" or own.above_chance
        ]
        evidence: list[tuple[Evidence, View | Inference]] = [*self.weighed().items(), *tests]
        return min(evidence, key=lambda item: (get_args(Verdict).index(item[1].verdict), not item[1].above_chance))

    def views(self) -> dict[str, View]:
        return dict[str, View](self.weighed().items()) | ({"released": self.released} if self.released else {})


class StressTest(BaseModel):
    smallest_sent: int
    """The fewest samples behind an update that the control really sent."""
    breaking_point: int | None
    """The most samples behind an update at which the control was broken, if it was at every smaller size tried too."""
    tried: dict[int, float | None]
    """The share recovered from the control, by the number of samples behind an update."""


class DataSummary(BaseModel):
    rows: int
    held_out: int
    classes: list[str]
    sites: dict[str, int]
    """The number of each client's training rows."""
    notes: list[str]
    space: Space
    baseline: float | None = None
    """The held-out utility of the best constant guess."""
    utility: str = Field(default_factory=lambda known: "accuracy" if known.get("classes") else "R²")
    """The name of the figure that is stored as ``accuracy``. The default serves results that did not store it."""
    reference: int = 0
    """The number of records that the attacker was granted."""
    reference_origin: str | None = None


class Provenance(BaseModel):
    """What a run was made with. The same run gives the same again."""

    versions: dict[str, str] = {}
    data_sha256: str | None = None
    """The digest of the set of the encoded records."""
    model_sha256: str | None = None
    """The digest of the initial weights in the first repeat."""
    files: list[tuple[str, str]] = []
    """Each file that the settings name, with its digest."""


class Invocation(BaseModel):
    """When and how a run was made. It has a file of its own, so that one seed gives one ``results.json``."""

    format: int = 1
    date: str | None = None
    command: str | None = None


class AuditedApp(BaseModel):
    """What ``fedsim audit`` found out about a Flower app. The app as it stands is the policy ``none``."""

    facts: list[str] = []
    """How the app trains and defends, in sentences."""
    warnings: list[str] = []
    """What its owner must know: an ε that does not hold, or what could not be found out, and what that costs."""
    not_tested: list[str] = []
    server: tuple[str, str] = ("server_app", "app")
    """The module and the name of the ServerApp."""
    client: tuple[str, str] = ("client_app", "app")
    server_fn: str | None = None
    """The name of the function that the ServerApp is made from, if it is."""
    client_fn: str | None = None
    mods: list[str] = []
    """The ClientApp's mods, as its module names them."""
    arrays: dict[str, str] = {}
    """The model's key for each array that the clients send."""
    frozen: list[str] = []
    """The arrays that are sent, but never trained."""
    weights: list[float] = []
    """The number of examples that each client reports."""
    asked: int = 1
    """The most clients that train in one round."""


class Results(BaseModel):
    format: Literal[1] = 1
    recommended: str | None
    policies: dict[str, PolicyResult]
    title: str
    alpha: float
    measure: Measure
    data: DataSummary
    experiment: dict[str, Any]
    stress_test: StressTest | None = None
    model_changes: list[str] = []
    runtime: str = "local"
    app: AuditedApp | None = None
    provenance: Provenance | None = None
    shown: list[tuple[float, str]] = []
    """How the task writes each of its utilities in this file, unless it writes them as percentages."""
    invocation: Invocation = Field(default_factory=Invocation, exclude=True)

    def settings(self, table: str) -> dict[str, Any]:
        """Return one table of the experiment. It is empty where the run has none."""
        return self.experiment.get(table) or {}
