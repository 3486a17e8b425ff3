"""The ``[federation]`` table."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fedsim.config.base import Table

MAX_CLIENTS = 100_000


class Federation(Table):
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

    def asked(self, clients: int) -> int:
        """How many of that many `clients` take part in a round."""
        return max(1, round(self.fraction * clients))
