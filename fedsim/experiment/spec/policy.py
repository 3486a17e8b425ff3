"""One policy, made ready to train: its federation, its defenses and each client's privacy settings."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fedsim.clients.node import Masking
from fedsim.config import Experiment, Federation, Policy
from fedsim.core.devices import find_device
from fedsim.core.errors import InputError, users_code
from fedsim.core.tensors import fault, floating
from fedsim.defenses import Defenses, Factories, Prune, Withhold, build_defenses, check_withheld, defend
from fedsim.defenses.accounting import entry_exponent
from fedsim.defenses.budget import Budget
from fedsim.server.secagg import Sharing


@dataclass(frozen=True)
class ResolvedPolicy:
    policy: Policy
    federation: Federation
    defenses: Defenses
    sharing: Sharing | None
    calibrated: Federation
    """The federation for which DP-SGD's noise is set. In a probe it differs from `federation`."""
    solved: Mapping[int, float] = dataclasses.field(default_factory=dict)
    """DP-SGD's noise multiplier by a client's number of rows, where it is known already."""

    @classmethod
    def of(cls, experiment: Experiment, name: str, factories: Factories, clients: int) -> "ResolvedPolicy":
        policy = experiment.policies[name]
        federation = policy.applied_to(experiment.federation)
        asked, secure = federation.asked(clients), policy.secure_aggregation
        if (federation.min_clients or 0) > asked:
            raise InputError(f"min_clients is {federation.min_clients}, but only {asked} clients are asked in a round.")
        defenses = build_defenses(policy, factories, clients=asked, entropy=experiment.entropy)
        if federation.algorithm == "split" and (part := _not_for_activations(policy, defenses)):
            raise InputError(
                f"under split learning the defenses act on each sample's activations, so {part} cannot apply."
            )
        return cls(policy, federation, defenses, Sharing.plan(secure, asked) if secure else None, federation)

    def one_round(self, samples: int | None, rows: int) -> "ResolvedPolicy":
        """Return the policy for one round, with at most about `samples` behind the update of a client with `rows`."""
        changes: dict[str, object] = {"rounds": 1, "min_clients": None}
        if samples and samples < self.samples(rows):
            steps = math.ceil(samples / self.federation.batch_size)
            changes |= {"batch_size": round(samples / steps), "local_steps": steps, "local_epochs": None}
        return dataclasses.replace(self, federation=self.federation.model_copy(update=changes))

    def samples(self, rows: int) -> int:
        """Return how many samples are behind the update of a client that has these `rows`, without DP-SGD."""
        steps = 1 if self.federation.one_batch else self.federation.local_steps or rows
        return min(rows, steps * self.federation.batch_size)

    def weight(self, rows: int) -> float:
        return self.federation.weight(rows)

    def budget(self, rows: int) -> Budget | None:
        settings = self.policy.dp_sgd
        if settings and rows in self.solved:
            settings = settings.model_copy(update={"epsilon": None, "sigma": self.solved[rows]})
        return Budget.plan(settings, self.calibrated, rows).with_work(self.federation, rows) if settings else None

    def masking(self, client: int) -> Masking | None:
        """Return a client's settings for secure aggregation, or None if the policy has none.

        Under shared noise an update's magnitude is itself a secret, so its bound must come from the settings.
        """
        if not (secure := self.policy.secure_aggregation):
            return None
        exponent = entry_exponent(self.defenses.client) if self.defenses.shared else None
        return Masking(secure.dropout, client < secure.colluders, exponent)

    def describe(self) -> list[str]:
        """Describe what the policy does beside its lists of defenses."""
        tables = {"dp_sgd": self.policy.dp_sgd, "secure_aggregation": self.policy.secure_aggregation}
        parts = [_call(name, table.model_dump(exclude_defaults=True)) for name, table in tables.items() if table]
        return parts + [f"{key}={value}" for key, value in self.policy.federation.items()]

    def check(self, model: nn.Module, sizes: Sequence[int]) -> None:
        """Try the defenses on a random update, and refuse a policy that cannot work.

        This uses the defenses up, since they may keep state.
        """
        find_device(self.federation.device)
        self.budget(min(sizes))
        state = floating(model.state_dict())
        chain = [*self.defenses.client, *self.defenses.server_each, *self.defenses.server_mean]
        check_withheld(chain, state)
        with users_code("a defense failed"):
            update = defend({key: torch.randn_like(value) for key, value in state.items()}, chain)
            if not isinstance(update, dict):
                raise InputError(f"apply() must return a dict of tensors, not {type(update).__name__}.")
            if reason := fault(update, state):
                raise InputError(f"the defended update is unusable: {reason}.")


def _not_for_activations(policy: Policy, defenses: Defenses) -> str | None:
    parts = {
        "dp_sgd": policy.dp_sgd,
        "secure_aggregation": policy.secure_aggregation,
        "a defense on the server": policy.server,
        "a guard": defenses.guard,
        "withhold": any(isinstance(defense, Withhold) for defense in defenses.client),
        "error feedback": any(isinstance(defense, Prune) and defense.error_feedback for defense in defenses.client),
    }
    return next((name for name, used in parts.items() if used), None)


def _call(name: str, settings: dict[str, object]) -> str:
    return f"{name}({', '.join(f'{key}={value}' for key, value in settings.items())})" if settings else name
