"""The experiment file. Nothing here imports torch, so a mistake is reported at once."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedsim.core.errors import InputError, reading, suggest

CONTROL = "none"
MAX_CLIENTS = 100_000


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(key, cls.model_fields)}")
        return values


class _Named(BaseModel):
    """An attack or a defense: its name, with its constructor's settings beside it."""

    model_config = ConfigDict(frozen=True, extra="allow")
    name: str

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def __str__(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in self.settings.items())
        return f"{self.name}({settings})" if settings else self.name


Component = Annotated[_Named, BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)]


class Data(_Table):
    source: str
    test: str | None = None
    label: str | None = None
    site: str | None = None
    holdout: float | None = Field(default=None, gt=0, lt=1)
    limit: PositiveInt | None = None
    # Tables
    columns: list[str] | None = None
    drop: list[str] = []
    categories: list[str] = []
    missing: list[str] = ["", "?", "NA", "N/A", "#N/A", "NaN", "null"]
    relabel: dict[str, str] = {}
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    # Images
    size: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = None
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None

    @property
    def held_out_share(self) -> float:
        return self.holdout or (0.1 if self.test else 0.2)


class Model(_Table):
    name: str = "mlp"
    args: dict[str, Any] = {}


class Federation(_Table):
    clients: int | None = Field(default=None, ge=1, le=MAX_CLIENTS)
    partition: Literal["iid", "dirichlet", "site"] | None = None
    alpha: PositiveFloat = 0.5
    fraction: float = Field(default=1.0, gt=0, le=1)
    rounds: PositiveInt = 20
    algorithm: Literal["fedavg", "fedsgd"] = "fedavg"
    batch_size: PositiveInt = 32
    local_epochs: PositiveInt | None = None
    local_steps: PositiveInt | None = None
    lr: PositiveFloat = 0.05
    momentum: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)

    @model_validator(mode="after")
    def _one_amount_of_local_work(self) -> Self:
        if self.local_epochs and self.local_steps:
            raise ValueError("give local_epochs or local_steps, not both")
        if self.algorithm == "fedsgd" and (self.local_epochs or self.local_steps or 1) > 1:
            raise ValueError('fedsgd sends one gradient a round. For local epochs or steps use algorithm = "fedavg"')
        return self


class Adversary(_Table):
    attacks: list[Component] = Field(default=[_Named(name="auto")], min_length=1)
    rounds: list[int | str] = Field(default=[1, "last"], min_length=1)
    targets: PositiveInt = 3
    grant_labels: bool = False
    save_observations: bool = True

    @field_validator("attacks")
    @classmethod
    def _distinct(cls, attacks: list[Component]) -> list[Component]:
        if len(set(map(str, attacks))) < len(attacks):
            raise ValueError("an attack is listed twice")
        return attacks


class Scoring(_Table):
    psnr: PositiveFloat = 20.0
    cells: float = Field(default=0.9, gt=0, le=1)
    tolerance: PositiveFloat = 0.319
    relative_error: PositiveFloat = 0.2


class Policy(_Table):
    client: list[Component] = []
    server: list[Component] = []


class Experiment(_Table):
    format: Literal[1] = 1
    seed: int = 0
    data: Data
    model: Model = Model()
    federation: Federation = Federation()
    adversary: Adversary = Adversary()
    scoring: Scoring = Scoring()
    policies: dict[str, Policy] = Field(default={}, validate_default=True)

    @field_validator("policies")
    @classmethod
    def _control_first(cls, policies: dict[str, Policy]) -> dict[str, Policy]:
        if policies.get(CONTROL, Policy()) != Policy():
            raise ValueError(f"{CONTROL!r} is the undefended control. Give this policy another name")
        if not all(0 < len(name.encode()) <= 60 for name in policies):
            raise ValueError("a policy's name must be 1 to 60 bytes long")
        return {CONTROL: Policy(), **policies}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        last = self.federation.rounds
        for entry in self.adversary.rounds:
            if entry != "last" and entry not in range(1, last + 1):
                raise ValueError(f'adversary.rounds: {entry!r} is neither "last" nor a round from 1 to {last}')
        if self.federation.partition == "site" and not self.data.site:
            raise ValueError('federation.partition = "site" needs data.site')
        return self

    @property
    def attacked_rounds(self) -> list[int]:
        return sorted({self.federation.rounds if entry == "last" else int(entry) for entry in self.adversary.rounds})


def load_experiment(path: Path, overrides: Sequence[str] = ()) -> Experiment:
    with reading(path, "an experiment in TOML"):
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return Experiment.model_validate(override(document, overrides))


def override(document: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Apply ``dotted.key=value`` in place. A value is TOML, or else plain text; a number indexes a list."""
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        *parents, last = key.strip().split(".")
        node: Any = document
        try:
            for part in parents:
                node = node[int(part)] if isinstance(node, list) else node.setdefault(part, {})
            node[int(last) if isinstance(node, list) else last] = value
        except (AttributeError, IndexError, TypeError, ValueError):
            raise InputError(f"--set {assignment}: there is no place {key!r} to set.") from None
    return document
