"""Accounts for the differential privacy that an app really has, and holds what it claims against that."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flwr.app import Message

from fedsim.config import DpSgd
from fedsim.config.policy import DELTA
from fedsim.core import wire
from fedsim.core.results import FALSE_POSITIVES, Guarantee, PolicyResult
from fedsim.defenses.accounting import gaussian_epsilon
from fedsim.defenses.budget import Budget
from fedsim.defenses.trade_off import gaussian_ceiling
from fedsim.watching.hooks import Noising, Visit
from fedsim.watching.mods import Trace, local_noise
from fedsim.watching.tape import WatchedRound
from fedsim.watching.updates import Entry

SLACK = 1.05
"""The factor by which a true ε may exceed the claimed one, since accountants differ a little."""
GUESSABLE = 2**26
"""A seed below this is taken for one that was written down, such as 42 or a date."""
OPACUS, LOCAL, CENTRAL = "The app's DP-SGD", "The app's LocalDpMod", "The app's central noise"
_EPSILON = re.compile(r"(^|[-_.])epsilon$", re.IGNORECASE)
_OF_PRIVACY = re.compile(r"target|priva|(^|[-_.])l?dp[-_.]", re.IGNORECASE)
_COUNTS = (wire.HELD, "num_examples", "code", "message")


@dataclass(frozen=True)
class Claim:
    epsilon: float
    delta: float | None
    where: str


@dataclass
class _Spent:
    """What one client has done over a run."""

    rounds: int = 0
    steps: int = 0
    passes: int = 0
    noisings: Counter[Noising] = field(default_factory=Counter)
    local: list[Any] = field(default_factory=list)
    """The ``LocalDpMod`` of each round that had one."""
    claim: Claim | None = None


@dataclass(frozen=True)
class _Release:
    """One round of Flower's central DP."""

    multiplier: float
    """The noise on the mean, over the clip."""
    shares: Mapping[int, float]
    sampled: int
    """The number of clients that the noise was set for."""
    clipped: bool


@dataclass
class Account:
    clients: dict[int, _Spent] = field(default_factory=lambda: defaultdict(_Spent))
    strategies: list[Any] = field(default_factory=list)
    releases: list[_Release] = field(default_factory=list)
    metrics: set[str] = field(default_factory=set)
    """The names of the metrics that clients send with their updates."""
    seeds: Counter[tuple[str, int]] = field(default_factory=Counter)
    uncovered: str | None = None
    """What else the clients send beside the weights that they train, if anything."""
    untraced: bool = False
    """Whether a record cannot be followed through its augmentation, so that its uses cannot be counted."""
    server_seeds: list[int] = field(default_factory=list)
    """The seeds that the server gave NumPy, from which Flower draws central noise."""
    skipped: int = 0
    """The number of rounds that central DP did not aggregate."""
    _clip: float = 0.0
    _unclipped: bool = False

    def add(self, visit: Visit, trace: Trace, entry: Entry, reply: Message) -> None:
        spent = self.clients[entry.client]
        spent.rounds += 1
        spent.steps += len(visit.rates) or visit.backwards
        spent.passes += entry.used.passes
        spent.noisings.update(visit.noisings)
        spent.local += filter(None, [trace.local])
        records: list[Mapping[str, Any]] = list(reply.content.metric_records.values())
        records.append(reply.content.config_records.get("fitres.metrics", {}))
        metrics = {key: value for record in records for key, value in record.items() if key not in _COUNTS}
        told = [
            (v, None, f"the metric {k!r}") for k, v in metrics.items() if _EPSILON.search(k) and isinstance(v, float)
        ]
        targets = [own for own in visit.claims if own[2] != "get_epsilon"]
        spent.claim = next((Claim(*own) for own in (*targets, *reversed(visit.claims), *told)), spent.claim)
        self.metrics |= {key for key in metrics if not _EPSILON.search(key)}
        self.seeds.update(visit.seeds.items())
        self._unclipped |= trace.clip is None

    def begin_round(self) -> None:
        self._clip, self._unclipped = float(self.strategies[-1].clipping_norm) if self.strategies else 0.0, False

    def end_round(self, done: WatchedRound, *, moved: bool) -> tuple[float, float] | None:
        """Return the clip and the deviation of the noise of Flower's central DP, if that has released the round."""
        if not self.strategies or not self._clip:
            return None
        if not (moved and (entries := done.accepted)) or done.refused:
            self.skipped += 1
            return None
        strategy, whole = self.strategies[-1], sum(entry.weight for entry in entries)
        std = strategy.noise_multiplier * strategy.clipping_norm / strategy.num_sampled_clients
        clipped = "ServerSide" in type(strategy).__name__ or not self._unclipped
        shares = {entry.client: entry.weight / whole for entry in entries}
        self.releases.append(_Release(std / self._clip, shares, strategy.num_sampled_clients, clipped))
        return self._clip, std

    def guarantees(self, config: Mapping[str, Any], *, central: bool = True) -> list[Guarantee]:
        """Return the guarantee of each of the app's mechanisms, for the client that has spent most."""
        found = []
        for account in (self._dp_sgd, self._local):
            each = [account(spent, config) for spent in self.clients.values()]
            if given := [own for own in each if own]:
                found.append(weakest := max(given, key=lambda own: (bool(own.void), own.epsilon)))
                weakest.ceiling = max(own.ceiling or 1.0 for own in given)
                weakest.void = weakest.void or ("some clients add no noise" if len(given) < len(each) else None)
        return found + [own for own in [self._central(config)] if own and central]

    def claims(self, config: Mapping[str, Any]) -> list[Claim]:
        """Return the least ε that is claimed in each place."""
        found = [own.claim for own in self.clients.values() if own.claim]
        mods = (mod for own in self.clients.values() for mod in own.local[:1])
        found += [Claim(mod.epsilon, mod.delta, "LocalDpMod") for mod in mods]
        return [*{own.where: own for own in sorted(found, key=lambda own: own.epsilon)}.values(), *self._set(config)]

    def contradictions(self, config: Mapping[str, Any]) -> list[str]:
        """Return a sentence for each claim, and each setting, that the app's own settings contradict."""
        held = self.guarantees(config)
        found = [f"{own.mechanism} guarantees nothing, since {own.void}." for own in held if own.void]
        wrong = dict([*self._wrong_dp_sgd(config), *self._wrong_local(config)])
        best = min((own.epsilon for own in held if not own.void), default=math.inf)
        for claim in self.claims(config):
            unfounded = claim.where.startswith("the run config") or not held
            if unfounded and best > SLACK * claim.epsilon and claim.epsilon not in wrong:
                true = f"its noise gives ε = {best:,.2f} over the whole run" if best < math.inf else "no ε holds for it"
                wrong[claim.epsilon] = f"The app claims ε = {claim.epsilon:.3g} in {claim.where}, but {true}."
        return [*found, *wrong.values(), *self._wrong_central(config)]

    def _set(self, config: Mapping[str, Any]) -> Iterator[Claim]:
        """Yield each ε of the run config. Where the app adds no noise, its key must say that it is one of privacy."""
        noisy = self.strategies or any(own.noisings or own.local for own in self.clients.values())
        for key, value in config.items():
            meant = _OF_PRIVACY.search(key) or (noisy and key.lower() == "epsilon")
            if _EPSILON.search(key) and meant and type(value) in (int, float) and 0 < value < math.inf:
                yield Claim(value, _delta(config), f"the run config's {key!r}")

    def conditions(self, *others: str) -> list[str]:
        """Return the conditions of a guarantee, with one on the metrics if clients send any."""
        sent = f"It does not cover the metrics that clients send: {', '.join(sorted(self.metrics))}."
        return [*others, *[sent] * bool(self.metrics)]

    def _seeded(self, *libraries: str) -> str | None:
        known = (name for (name, seed), n in self.seeds.items() if name in libraries and (seed < GUESSABLE or n > 1))
        reason = "the clients seed {}'s generator, so whoever has their code can draw the same noise and subtract it"
        return next(map(reason.format, known), None)

    def _dp_sgd(self, spent: _Spent, config: Mapping[str, Any]) -> Guarantee | None:
        if not (sigma := min((own.sigma for own in spent.noisings), default=0.0)):
            return None
        delta, steps = (spent.claim and spent.claim.delta) or _delta(config) or DELTA, spent.noisings.total()
        poisson = all(own.sample_rate for own in spent.noisings)
        rate = max(own.sample_rate or 1.0 for own in spent.noisings)
        sigma = sigma if poisson else sigma / 2  # a row that is replaced moves the sum by two clips
        given = Budget(DpSgd(sigma=sigma, delta=delta), sigma, rate, 1.0, 1, 1).guarantee(
            steps if poisson or self.untraced else spent.passes
        )
        assert given
        given.mechanism, given.conditions = OPACUS, self.conditions(*given.conditions)
        if not poisson:
            given.relation = "one row is replaced, in batches that are not drawn by Poisson sampling"
        if spent.steps > steps:
            given.void = f"{spent.steps - steps:,} of a client's {spent.steps:,} steps have no noise"
        elif self.uncovered:
            given.void = f"the clients also send {self.uncovered}, which no noise covers"
        own_generator = any(name == "Opacus" for name, _ in self.seeds)
        given.void = given.void or self._seeded("Opacus" if own_generator else "torch")
        return given

    def _local(self, spent: _Spent, config: Mapping[str, Any], rounds: int | None = None) -> Guarantee | None:
        if not spent.local or not all(mod.sensitivity for mod in spent.local):
            return None
        mu = math.hypot(*(2 * mod.clipping_norm / local_noise(mod).std for mod in spent.local[:rounds]))
        return Guarantee(
            mechanism=LOCAL,
            epsilon=gaussian_epsilon(mu, spent.local[0].delta),
            delta=spent.local[0].delta,
            unit="client",
            against="server",
            relation="all of one client's rows are replaced by as many others",
            conditions=self.conditions(),
            ceiling=gaussian_ceiling(mu),
            void="some rounds have no noise" if len(spent.local) < spent.rounds else self._seeded("NumPy"),
        )

    def _central(self, config: Mapping[str, Any], *, as_meant: bool = False) -> Guarantee | None:
        """Account for the weights that each round really had or, `as_meant`, for the equal ones that Flower assumes."""
        if not self.releases or not all(own.multiplier for own in self.releases):
            return None
        strategy, squares = self.strategies[-1], defaultdict[int, float](float)
        counting = getattr(strategy, "clipped_count_stddev", None)  # adaptive clipping also releases a noisy count
        for release in self.releases:
            for client, share in release.shares.items():
                moves = 1 / release.sampled if as_meant else share
                squares[client] += (moves / release.multiplier) ** 2 + (counting**-2 if counting else 0)
        spent = strategy.privacy_spent() if hasattr(strategy, "privacy_spent") else None
        mu, delta = math.sqrt(max(squares.values())), spent.delta if spent else _delta(config) or DELTA
        unclipped = "the strategy leaves the clipping to the clients, and they have no mod that does it last"
        known = any(seed < GUESSABLE for seed in self.server_seeds)
        void = "the server seeds NumPy's generator, so whoever has its code can subtract the noise" if known else None
        return Guarantee(
            mechanism=CENTRAL,
            epsilon=gaussian_epsilon(mu, delta),
            delta=delta,
            unit="client",
            against="released",
            relation="one client's updates are replaced by zeros",
            conditions=["The server is trusted, and its strategy takes the mean by numbers of examples."],
            ceiling=gaussian_ceiling(2 * mu),
            void=void if all(own.clipped for own in self.releases) else unclipped,
        )

    def _wrong_dp_sgd(self, config: Mapping[str, Any]) -> Iterator[tuple[float, str]]:
        each = ((own, own.claim, self._dp_sgd(own, config)) for own in self.clients.values() if own.claim)
        wrong = [(given.epsilon / max(claim.epsilon, 1e-9), own, claim, given) for own, claim, given in each if given]
        excess, spent, claim, given = max(wrong, key=lambda item: item[0], default=(0.0, None, None, None))
        if spent and claim and given and excess > SLACK:
            causes = [f"It trains in {spent.rounds} rounds, and the claim does not count them all."] * (
                spent.rounds > 1
            )
            if not all(own.sample_rate for own in spent.noisings):
                causes.insert(0, "Its batches are not drawn by Poisson sampling, which Opacus's accountant assumes.")
            steps = f"{spent.noisings.total():,} steps give ε = {given.epsilon:,.2f} at δ = {given.delta:g}"
            text = f"A client claims ε = {claim.epsilon:.3g} by {claim.where}, but its {steps}."
            yield claim.epsilon, " ".join([text, *causes])

    def _wrong_local(self, config: Mapping[str, Any]) -> Iterator[tuple[float, str]]:
        spent = max(self.clients.values(), key=lambda own: len(own.local), default=_Spent())
        once, whole = self._local(spent, config, 1), self._local(spent, config)
        if once and whole and whole.epsilon > SLACK * (mod := spent.local[0]).epsilon:
            text = f"LocalDpMod claims ε = {mod.epsilon:g}, but its noise gives ε = {once.epsilon:,.2f} for one round"
            text += (
                f", and {whole.epsilon:,.2f} over a client's {len(spent.local)} rounds."
                if len(spent.local) > 1
                else "."
            )
            if mod.sensitivity < 2 * mod.clipping_norm:
                text += (
                    f" Its sensitivity is {mod.sensitivity:g}, but two updates that are clipped to "
                    f"{mod.clipping_norm:g} can differ by {2 * mod.clipping_norm:g}."
                )
            yield mod.epsilon, text

    def _wrong_central(self, config: Mapping[str, Any]) -> Iterator[str]:
        if not self.strategies:
            return
        if self.skipped:
            yield (
                f"Flower's central DP drops a whole round if any client fails, and dropped {self.skipped}. "
                "The server had received the other clients' updates all the same."
            )
        true, meant = self._central(config), self._central(config, as_meant=True)
        if not (true and meant):
            return
        worst = max(self.releases, key=lambda own: max(own.shares.values()) * own.sampled)
        if true.epsilon > SLACK * meant.epsilon:
            causes = [f"only {len(worst.shares)} took part"] * (len(worst.shares) < worst.sampled)
            causes += ["they are weighted by their numbers of examples"] * (len(set(worst.shares.values())) > 1)
            yield (
                f"Flower's central DP sets its noise for {worst.sampled} clients of equal weight, but "
                f"{' and '.join(causes)}, so one makes up {max(worst.shares.values()):.0%} of the mean. That gives "
                f"ε = {true.epsilon:,.2f}, where equal weights would give {meant.epsilon:,.2f}."
            )
        if not getattr(self.strategies[-1], "accountant", None):
            yield (
                "Flower's central DP adds no more noise when clients time out, so each dropout raises the others' ε. "
                "None times out in an audit."
            )


def refuted(claims: Sequence[Claim], policy: PolicyResult) -> list[str]:
    """Return a sentence for each claim that allows fewer members to be found than were."""
    if not ((found := policy.members) and found.interval):
        return []
    most = ((own, math.exp(min(own.epsilon, 50)) * FALSE_POSITIVES + (own.delta or DELTA)) for own in claims)
    return [
        f"The evidence contradicts the ε of {claim.epsilon:.3g} in {claim.where}: at least {found.interval[0]:.1%} of "
        f"the members were found, and it allows {bound:.1%}."
        for claim, bound in most
        if found.interval[0] > bound
    ]


def _delta(config: Mapping[str, Any]) -> float | None:
    named = (value for key, value in config.items() if re.search(r"(^|[-_.])delta$", key) and isinstance(value, float))
    return next((value for value in named if 0 < value < 0.1), None)
