"""The pieces of work in a run. Each depends on nothing but its own fields, and so can run anywhere, or be resumed."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

import torch
from pydantic import BaseModel

from fedsim.attacks import try_attack
from fedsim.attacks.membership import CanaryScores, make_canaries
from fedsim.core.errors import RunError
from fedsim.core.files import write_whole
from fedsim.core.results import Attempt, Guarantee, Membership, Round
from fedsim.core.seeds import derive, seeded, threads
from fedsim.core.tensors import digest, floating
from fedsim.data.dataset import Rows
from fedsim.experiment.bench import Bench, Update, guess_file
from fedsim.experiment.deployment import Deployed
from fedsim.experiment.federate import Cohort
from fedsim.experiment.folder import WORK, file_stem, save_reconstruction, unpack_guess
from fedsim.report.frames import save_csv
from fedsim.runtimes.link import Link
from fedsim.scoring.accuracy import accuracies
from fedsim.scoring.membership import assess_membership
from fedsim.server.adversary import Capture


class Trial(BaseModel):
    accuracy: float
    site_accuracy: list[float]
    rounds: list[Round]
    guarantees: list[Guarantee]
    bytes_sent: int
    updates: list[Update]
    model_sha256: str | None = None


class Probed(BaseModel):
    updates: list[Update]


class Outcome(BaseModel):
    update: Update
    attempt: Attempt
    closeness: float | None = None


class Inferred(BaseModel):
    views: dict[Literal["received", "released"], Membership]


class Job(Protocol):
    @property
    def key(self) -> str: ...

    @property
    def reads(self) -> list[str]:
        """Files of the run's folder."""

    def __call__(self, bench: Bench) -> BaseModel: ...


@dataclass(frozen=True)
class Task:
    """Does a job, and leaves its result in the run's folder."""

    job: Job

    @property
    def result(self) -> str:
        return f"{WORK}/{self.job.key}.{type(self.job).__name__.lower()}.json"

    def __call__(self, bench: Bench) -> None:
        with threads(1):
            write_whole(bench.folder / self.result, self.job(bench).model_dump_json())


@dataclass(frozen=True)
class Train:
    policy: str
    repeat: int
    link: Link | None = None
    """The SuperLink to train on, if any."""
    reads: ClassVar[list[str]] = []

    @property
    def key(self) -> str:
        return file_stem(self.policy) + (f"+repeat{self.repeat}" if self.repeat else "")

    def __call__(self, bench: Bench) -> Trial:
        setup, updates = bench.setup, list[Update]()
        cohort = Cohort(setup, setup.plan(self.policy), setup.seed(self.repeat))

        def keep(capture: Capture) -> None:
            if capture.view == "received" or setup.experiment.adversary.released:
                updates.extend(bench.store(cohort, capture, self.key, self.repeat))

        attacked = setup.experiment.attacked_rounds(cohort.plan.federation.rounds)
        launch = Deployed(self.link, bench.folder / WORK, self.policy, self.repeat) if self.link else bench.launch
        with threads(bench.training_threads):
            trained = cohort.run(setup.model(self.repeat), keep, attacked=attacked, evaluate=True, launch=launch)
            tests = [setup.data.test, *(client.test for client in setup.data.clients)]
            overall, *sites = accuracies(trained.model, setup.loss, tests)
        if cohort.plan.sharing and not any(entry.clients for entry in trained.rounds):
            raise RunError(f"{self.policy}: secure aggregation halted in every round, as too few clients were left.")
        return Trial(
            accuracy=overall,
            site_accuracy=sites,
            rounds=trained.rounds,
            guarantees=trained.guarantees,
            bytes_sent=trained.bytes_sent,
            updates=updates,
            model_sha256=digest(floating(trained.model.state_dict()).values()),
        )


@dataclass(frozen=True)
class Probe:
    """One more update, made as the policy makes them, on fresh batches and noise. The clients take turns."""

    policy: str
    number: int
    samples: int | None = None
    """At most this many behind a client's update."""
    like: Update | None = None
    """Start from the weights of this update's round, and not from the initial ones."""
    kept: bool = True

    @property
    def key(self) -> str:
        return f"{file_stem(self.policy)}+{f'stress{self.samples}' if self.samples else 'further'}+{self.number}"

    @property
    def reads(self) -> list[str]:
        return [self.like.file] if self.like and self.like.file else []

    def __call__(self, bench: Bench) -> Probed:
        setup, updates = bench.setup, list[Update]()
        sizes, plan = setup.sizes, setup.plan(self.policy)
        client = sorted(range(len(sizes)), key=sizes.__getitem__)[self.number % len(sizes)]
        seed = derive(setup.experiment.seed, "probe", self.samples or 0, self.number)
        if plan.sharing:
            cohort = Cohort(setup, plan.one_round(self.samples, max(sizes)), seed)
        else:
            cohort = Cohort(setup, plan.one_round(self.samples, sizes[client]), seed, [client])
        model, seen = setup.model(), self.like and bench.observation(self.like)
        if seen and seen.protocol.knows_front is not False:  # or the observation lacks the real weights
            model.load_state_dict(seen.model.state_dict())

        def keep(capture: Capture) -> None:
            if capture.view == "received":
                updates.extend(bench.store(cohort, capture, self.key, self.number, kept=self.kept))

        cohort.run(model, keep, attacked=[1])
        return Probed(updates=[u.model_copy(update={"round": self.like.round}) if self.like else u for u in updates])


@dataclass(frozen=True)
class Attack:
    update: Update
    attack: str
    number: int

    @property
    def key(self) -> str:
        return f"{self.update.name}-attack{self.number}"

    @property
    def reads(self) -> list[str]:
        return [self.update.file] if self.update.file else []

    def __call__(self, bench: Bench) -> Outcome:
        update, names = self.update, [bench.setup.data.clients[client].name for client in self.update.rows]
        attempt = Attempt(
            attack=self.attack,
            round=update.round,
            repeat=update.repeat,
            client=names[0] if len(names) == 1 else f"the sum of {len(names)} clients",
            samples=update.samples,
            observation=None if not update.file or update.file.startswith(WORK) else update.file,
        )
        if (made := bench.folder / guess_file(update, self.number)).exists():
            guess = unpack_guess(made.read_bytes())
        else:
            guess = try_attack(bench.setup.attacks[self.attack], bench.observation(update))
        if isinstance(guess, str):
            return Outcome(update=update, attempt=attempt.model_copy(update={"failure": guess}))
        attempt.reconstruction = f"reconstructions/{self.key}.npz"
        save_reconstruction(guess, bench.place(attempt.reconstruction))
        if bench.kind.layout != "pictures":
            save_csv(guess, bench.setup.space, bench.place(attempt.reconstruction).with_suffix(".csv"))
        scored, counts = bench.score(update, guess), [len(rows) for rows in update.rows.values()]
        owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[scored.rows]
        hits = owners[scored.pairs.recovered].bincount(minlength=len(counts)).tolist()
        attempt.score, attempt.notes, attempt.exposed_site = scored.score, list(guess.notes), names[int(owners[0])]
        attempt.sites = dict(zip(names, zip(hits, counts, strict=True), strict=True))
        return Outcome(update=update, attempt=attempt, closeness=scored.closeness)


@dataclass(frozen=True)
class Infer:
    """Trains once more, with a random half of the canaries in the smallest client's data, and tries to tell which."""

    policy: str
    reads: ClassVar[list[str]] = []

    @property
    def key(self) -> str:
        return f"{file_stem(self.policy)}+canaries"

    def __call__(self, bench: Bench) -> Inferred:
        setup, count = bench.setup, bench.setup.experiment.adversary.canaries
        cohort = Cohort(setup, setup.plan(self.policy), derive(setup.experiment.seed, "canaries"))
        honest = [own.place for own in cohort.nodes if not (own.masking and own.masking.colludes)]
        node = min(honest, key=lambda node: len(cohort.nodes[node].rows))
        with seeded(setup.experiment.seed, "canaries"):
            canaries = Rows(*make_canaries(setup.data.space, len(setup.data.classes), count))
            members = torch.rand(count) < 0.5
        cohort.plant(node, canaries[members])
        views = {view: CanaryScores(canaries.inputs, canaries.labels) for view in ("received", "released")}
        every_round = range(1, cohort.plan.federation.rounds + 1)
        with threads(bench.training_threads):
            cohort.run(
                setup.model(), lambda seen: views[seen.view].add(seen.observation), attacked=every_round, only=node
            )
        policy, site = cohort.plan.policy, setup.data.clients[cohort.clients[node]].name
        delta = policy.dp_sgd.delta if policy.dp_sgd else policy.delta
        found = {v: assess_membership(s.scores, members, site=site, delta=delta) for v, s in views.items() if s.updates}
        return Inferred.model_validate({"views": {view: result for view, result in found.items() if result}})
