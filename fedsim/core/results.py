"""The content of ``results.json``. It holds no samples and no timings."""

from typing import Any, Literal

from pydantic import BaseModel

from fedsim.core.spaces import Space

Verdict = Literal["leaks", "resisted", "inconclusive"]


class Round(BaseModel):
    round: int
    clients: list[str]
    """Those whose updates were aggregated."""
    refused: dict[str, str]
    """The others that were asked, each with the reason."""
    accuracy: float | None = None


class Score(BaseModel):
    """How near one reconstruction came. Quality is in the unit of `Measure`."""

    recovered: int
    exact: int
    quality: float
    most_exposed: float
    decoy_quality: float
    labels_right: float
    ssim: float | None = None
    columns: dict[str, float] | None = None
    decoy_columns: dict[str, float] | None = None


class Attempt(BaseModel):
    """One attack on one update. It has either a score or a failure."""

    attack: str
    round: int
    client: str
    samples: int
    observation: str | None = None
    reconstruction: str | None = None
    score: Score | None = None
    failure: str | None = None
    notes: list[str] = []


class PolicyResult(BaseModel):
    accuracy: float
    epsilon: float | None = None
    recovered: float | None
    """None where no attack gave a result."""
    verdict: Verdict
    reason: str
    p_value: float | None
    best_attack: str | None
    worst_round: int | None
    client: list[str]
    server: list[str]
    site_accuracy: dict[str, float]
    rounds: list[Round]
    attempts: list[Attempt]

    def worst_attempts(self) -> list[Attempt]:
        """The best attack's attempts in the worst round: those behind `recovered`."""
        return [a for a in self.attempts if a.score and (a.attack, a.round) == (self.best_attack, self.worst_round)]


class Measure(BaseModel):
    name: str
    unit: str
    rule: str
    """The threshold for "good enough to read", in words."""


class DataSummary(BaseModel):
    rows: int
    held_out: int
    classes: list[str]
    sites: dict[str, int]
    """Training rows of each client."""
    notes: list[str]
    space: Space


class Results(BaseModel):
    format: Literal[1] = 1
    recommended: str | None
    policies: dict[str, PolicyResult]
    title: str
    alpha: float
    measure: Measure
    data: DataSummary
    experiment: dict[str, Any]
