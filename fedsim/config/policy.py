"""The ``[policies.NAME]`` tables, and the sweeps that a list of values in one stands for."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, field_validator, model_validator

from fedsim.config.base import Component, Table
from fedsim.config.federation import Federation

MAX_POLICIES = 200
DELTA = 1e-5
SIGMAS = (1e-100, 1e100)
"""The range of DP-SGD's noise multiplier. Far outside it the square overflows, and Opacus's RDP series never ends."""
_SHARED = ("clients", "partition", "alpha")


class DpSgd(Table):
    """A key of the policy. Clients train by DP-SGD, which gives each record an ε against the server."""

    epsilon: PositiveFloat | None = None
    sigma: NonNegativeFloat | None = None
    delta: float = Field(default=DELTA, gt=0, lt=1)
    max_norm: PositiveFloat = 1.0
    accountant: Literal["prv", "rdp"] = "prv"

    @model_validator(mode="after")
    def _one_way_to_set_the_noise(self) -> Self:
        if (self.epsilon is None) == (self.sigma is None):
            raise ValueError("give either epsilon, or the noise multiplier as sigma")
        if self.sigma and not SIGMAS[0] <= self.sigma <= SIGMAS[1]:
            raise ValueError(f"sigma must be 0, or from {SIGMAS[0]:g} to {SIGMAS[1]:g}, for ε to be computed")
        return self


class SecureAggregation(Table):
    """A key of the policy. Under SecAgg+ the server sees only the sum of the updates."""

    shares: int | None = Field(default=None, ge=2)
    threshold: int | None = Field(default=None, ge=2)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    colluders: NonNegativeInt = 0


class Policy(Table):
    client: list[Component] = []
    server: list[Component] = []
    dp_sgd: DpSgd | None = None
    secure_aggregation: SecureAggregation | None = None
    delta: float = Field(default=DELTA, gt=0, lt=1)
    federation: dict[str, Any] = {}

    @field_validator("secure_aggregation", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("federation")
    @classmethod
    def _same_clients(cls, changes: dict[str, Any]) -> dict[str, Any]:
        if fixed := [key for key in _SHARED if key in changes]:
            raise ValueError(f"all policies share one set of clients, so a policy cannot change {fixed[0]}")
        return changes

    @property
    def releases_its_sum(self) -> bool:
        """Whether the released step is the very secure sum that the server receives."""
        secure = self.secure_aggregation
        return bool(secure and not (secure.colluders or secure.dropout or self.server))

    def applied_to(self, federation: Federation) -> Federation:
        """Return the experiment's `federation` with this policy's changes.

        Local work that the policy sets, or that its algorithm excludes, replaces the experiment's. Another optimizer
        does not inherit the learning rate or the momentum.
        """
        work, algorithm = {"local_epochs", "local_steps"}, self.federation.get("algorithm", federation.algorithm)
        replaced = work & set(self.federation) or algorithm != "fedavg"
        other = self.federation.get("optimizer", federation.optimizer) != federation.optimizer
        dropped = (work if replaced else set()) | ({"lr", "momentum"} if other else set())
        dropped |= {"strategy"} if algorithm != "fedavg" else set()
        dropped |= {"cut"} if algorithm != "split" else set()
        return Federation.model_validate(federation.model_dump(exclude=dropped) | self.federation)


def expand(policies: dict[str, Any]) -> dict[str, Any]:
    """Return one policy for each combination of listed values, named as in ``pruned (keep=0.1)``."""
    expanded: dict[str, Any] = {}
    for name, policy in policies.items():
        policy = copy.deepcopy(policy)
        lists = [(table, key, table[key]) for table in _tables(policy) for key in table if _is_sweep(key, table[key])]
        if empty := [key for _, key, values in lists if not values]:
            raise ValueError(f"{name}: the list of values for {empty[0]} is empty")
        if len(expanded) + math.prod(len(values) for *_, values in lists) > MAX_POLICIES:
            raise ValueError(f"with the listed values there are more than {MAX_POLICIES} policies")
        for chosen in itertools.product(*(values for *_, values in lists)):
            for (table, key, _), value in zip(lists, chosen, strict=True):
                table[key] = value
            label = ", ".join(f"{key}={str(table[key]).lower()}" for table, key, _ in lists)
            full = f"{name} ({label})" if label else name
            if full in expanded:
                raise ValueError(f"the policy {full!r} occurs twice")
            expanded[full] = copy.deepcopy(policy)
    return expanded


def _tables(policy: Any) -> Iterator[dict[str, Any]]:
    """Yield the policy's tables that may hold a sweep. A plugin's is left alone: its constructor may take a list."""
    for value in policy.values() if isinstance(policy, dict) else ():
        for table in value if isinstance(value, list) else [value]:
            if isinstance(table, dict) and ":" not in str(table.get("name")):
                yield table


def _is_sweep(key: str, value: Any) -> bool:
    return isinstance(value, list) and key not in ("layers", "name")
