"""The file that goes with ``fedsim audit``: an experiment without what the app itself decides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat

from fedsim.config import Experiment, override, read_document
from fedsim.config.base import Table
from fedsim.core.errors import InputError, validating

UNBOUNDED = 10**6
"""The number of rounds that the settings are checked against before the app has run."""


class Supplied(Table):
    """The ``[data]`` table, which supplies what watching cannot find out."""

    test: str | None = None
    reference: str | None = None
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    columns: str | None = None
    tokenizer: str | None = None
    sensitive: list[str] = Field(default_factory=list)


class _Model(Table):
    loss: str | None = None


class _File(Table):
    format: Literal[1] = 1
    seed: Any = 0
    repeats: Any = 1
    entropy: Any = False
    data: Supplied = Supplied()
    model: _Model = _Model()
    policies: Any = None
    adversary: Any = None
    scoring: Any = None
    goal: Any = None


def read_settings(source: Path | Mapping[str, Any] | None, changes: Sequence[str] = ()) -> tuple[Experiment, Supplied]:
    """Return the experiment that the settings begin, whose data and federation are not known yet, and ``[data]``."""
    document = override(read_document(source) if isinstance(source, Path) else dict(source or {}), changes)
    where = f"{source}: " if isinstance(source, Path) else ""
    if "federation" in document:
        raise InputError(f"{where}the app decides how it trains, so there is no [federation]. Use --run-config.")
    with validating(where):
        supplied = _File.model_validate(document).data
        data = {"source": "the app", "sensitive": supplied.sensitive}
        experiment = Experiment.model_validate(document | {"data": data, "federation": {"rounds": UNBOUNDED}})
    if bool(supplied.mean) != bool(supplied.std):
        raise InputError(f"{where}data.mean and data.std go together.")
    for name, policy in experiment.policies.items():
        if policy.dp_sgd:
            raise InputError(
                f"{where}policies.{name}: dp_sgd changes the training loop, so no mod can add it. Put Opacus in the "
                "app and audit that, or clip and add noise in the policy's client list."
            )
        if policy.federation:
            raise InputError(f"{where}policies.{name}: a policy cannot change how an app trains. Use --run-config.")
    return experiment, supplied
