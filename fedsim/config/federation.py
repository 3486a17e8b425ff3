"""The ``[federation]`` table."""

import math
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fedsim.config.base import Component, DeviceName, Table

MAX_CLIENTS = 100_000
MAX_STEPS = 1_000_000
"""The most rounds, and the most local steps in one."""
MAX_EPOCHS = 10_000
ADAM_LR = 1e-3


class Federation(Table):
    clients: int | None = Field(default=None, ge=1, le=MAX_CLIENTS)
    partition: Literal["iid", "dirichlet", "site"] | None = None
    alpha: PositiveFloat = 0.5
    fraction: float = Field(default=1.0, gt=0, le=1)
    min_clients: PositiveInt | None = None
    timeout: float = Field(default=3600.0, gt=0, le=40_000)
    rounds: int = Field(default=20, ge=1, le=MAX_STEPS)
    algorithm: Literal["fedavg", "fedsgd", "split"] = "fedavg"
    cut: PositiveInt | str | None = None
    batch_size: PositiveInt = 32
    local_epochs: int | None = Field(default=None, ge=1, le=MAX_EPOCHS)
    local_steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: PositiveFloat = 0.05
    momentum: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    precision: Literal["float32", "bfloat16", "float16", "bfloat16-mixed"] = "float32"
    device: DeviceName = "cpu"
    strategy: Component | None = None

    @model_validator(mode="before")
    @classmethod
    def _adam_takes_smaller_steps(cls, values: Any) -> Any:
        adaptive = isinstance(values, dict) and values.get("optimizer", "sgd") != "sgd"
        return {"lr": ADAM_LR} | values if adaptive else values

    @model_validator(mode="after")
    def _one_amount_of_local_work(self) -> Self:
        if self.local_epochs and self.local_steps:
            raise ValueError("give local_epochs or local_steps, not both")
        if self.one_batch and (self.local_epochs or self.local_steps or 1) > 1:
            raise ValueError(f'{self.algorithm} sends one gradient a round. For local epochs or steps use "fedavg"')
        if self.cut and self.algorithm != "split":
            raise ValueError('cut goes with algorithm = "split"')
        if self.optimizer != "sgd" and self.momentum:
            raise ValueError(f"momentum is a setting of sgd, and {self.optimizer} has its own")
        if self.strategy and self.one_batch:
            raise ValueError('a strategy aggregates weights, so it goes with algorithm = "fedavg"')
        if self.precision != "float32" and self.algorithm == "split":
            raise ValueError("split learning runs in float32 only")
        return self

    @property
    def one_batch(self) -> bool:
        """Whether a client computes one batch's gradient a round, and the server takes the step."""
        return self.algorithm != "fedavg"

    def steps(self, rows: float) -> int:
        """Return the number of batches that a client with so many `rows` trains on in a round."""
        return 1 if self.one_batch else self.local_steps or math.ceil(rows / self.batch_size) * (self.local_epochs or 1)

    def weight(self, rows: int) -> int:
        """Return the weight in the mean of a client with so many `rows`."""
        return min(rows, self.batch_size) if self.one_batch else rows

    def optimizing(self) -> dict[str, Any]:
        return self.model_dump(include={"optimizer", "lr", "momentum", "weight_decay"})

    def asked(self, clients: int) -> int:
        """Return how many of that many `clients` take part in a round."""
        return max(1, round(self.fraction * clients))
