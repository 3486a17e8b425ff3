"""The experiment's stages, on the runs of a watched app. They give no credit where the watching fell short."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fedsim.config import CONTROL
from fedsim.core.errors import InputError, RunError, describe
from fedsim.core.results import AuditedApp, Failure, Inference, View
from fedsim.core.seeds import threads
from fedsim.experiment.executors.pool import Pool
from fedsim.experiment.jobs.probe import Probe
from fedsim.experiment.jobs.tamper import Cheated, Tamper
from fedsim.experiment.jobs.train import Train, Trial
from fedsim.experiment.run_folder import file_stem
from fedsim.experiment.spec.auditor import AuditorSpec
from fedsim.experiment.spec.public import PublicSpec
from fedsim.experiment.spec.tampering import ploys
from fedsim.experiment.stages.attack_and_judge import Attacked, attack_all
from fedsim.experiment.stages.pipeline import Pipeline
from fedsim.experiment.storage.ground_truth import UpdateRecord
from fedsim.experiment.storage.transcript_records import Behind
from fedsim.server.listener import Capture
from fedsim.server.tampering import Hunted, Ploy
from fedsim.watching.privacy import Claim, refuted
from fedsim.watching.replay import Replay, Replayed, Watched

UNDEFENDED = f"{CONTROL} (undefended)"
"""The name of the control, where the app as it stands has defenses of its own."""
_FURTHER = "making an update to attack"


class AppSpec(PublicSpec):
    @functools.cached_property
    def controls(self) -> dict[str, str]:
        names = self.experiment.policies
        control = UNDEFENDED if UNDEFENDED in names else CONTROL
        return dict.fromkeys([control, *names], control)


@dataclass(frozen=True)
class Evidence:
    """What the watching hands to the stages."""

    app: AuditedApp
    runs: Mapping[tuple[str, int], Watched | str]
    """The run of each policy and repeat, or why there is none."""
    doubts: Sequence[str]
    claims: Sequence[Claim]
    rerun: Callable[[str, int, int], Watched]
    """This runs the app under a policy, on a further seed of that number, up to a round."""
    hunt: Callable[[AuditorSpec, str, Ploy], list[tuple[Behind, Hunted]]]
    """This runs the app under a policy with a server that cheats."""
    masked: bool
    """Whether the app has secure aggregation of its own."""


class AppPipeline(Pipeline):
    def __init__(self, evidence: Evidence, pool: Pool) -> None:
        super().__init__(pool)
        self.app, self._evidence = evidence.app, evidence
        self._doubts = list(evidence.doubts)
        self._further: dict[str, list[UpdateRecord]] = {}
        self._seen: set[tuple[str, int]] = set()
        self._reruns = itertools.count(1)

    def train(self, jobs: Sequence[Train]) -> list[Trial]:
        trials, context = [], self.pool.context
        for job in jobs:
            watched = self._evidence.runs[job.policy, job.repeat]
            try:
                if isinstance(watched, str):
                    raise RunError(watched)
                if not self._is_fresh(job.policy, watched):
                    self._doubts.append("The app seeds itself, so its repeats are copies and prove nothing further")
                with threads(1):
                    trials.append(
                        Replay(job.policy, job.repeat, None, Replayed(self.spec, job.policy, watched))(context)
                    )
            except RunError as error:
                trials.append(job.failed(context, str(error)))
        return trials

    def _is_fresh(self, name: str, watched: Watched) -> bool:
        """Note a run's updates, and return whether none is an earlier run's. The bounds take them for independent."""
        marks = {(name, mark) for mark in watched.tape.marks()}
        fresh = marks.isdisjoint(self._seen)
        self._seen |= marks
        return fresh

    def ploys(self, name: str) -> list[Ploy]:
        return ploys(self.spec.public.policy(name), masked=self._evidence.masked and name != UNDEFENDED)

    def tamper(self, jobs: Sequence[Tamper]) -> list[Cheated]:
        trials, context = [], self.pool.context
        for job in jobs:
            try:
                with threads(1):
                    trials.append(job.scored(context, self._evidence.hunt(self.spec, job.policy, job.ploy)))
            except Exception as error:
                trials.append(job.failed(context, describe(error)))
        return trials

    def weigh(self, name: str) -> None:
        policy = self.policies[name]
        self._doubt(name, [policy, policy.released, *(own for _, own in policy.inferences())])
        policy.reason = policy.reason.replace("or data.holdout", "or evaluate on more records")
        super().weigh(name)
        if name == CONTROL:
            self._evidence.app.warnings += refuted(self._evidence.claims, policy)

    def _tamper(self) -> None:
        super()._tamper()
        for name, policy in self.policies.items():
            self._doubt(name, [policy.tampered])

    def _doubt(self, name: str, found: Sequence[View | Inference | None]) -> None:
        """Let nothing that was `found` of a policy resist where the watching fell short."""
        policy, settings = self.policies[name], self.spec.experiment.policies[name]
        void = [
            f"{given.mechanism} guarantees nothing, since {given.void}"
            for given in policy.guarantees
            if given.flawed and given.against == "server" and not (settings.client or settings.secure_aggregation)
        ]
        if doubts := [*self._doubts, *void]:
            for view in filter(None, found):
                view.unfair = view.unfair or f"{doubts[0]}."
                if view.verdict == "resisted":
                    view.verdict, view.reason = "inconclusive", view.unfair

    def further(self, name: str, probes: Sequence[Probe]) -> Attacked:
        """Run the app on other seeds up to the most exposed round, until there is an update for each probe."""
        like, updates, failures = probes[0].like, self._further.setdefault(name, []), []
        try:
            while len(updates) < len(probes):
                updates += self._rerun(name, like.round if like else 1)
        except (InputError, RunError) as error:
            failures.append(Failure(stage=_FURTHER, error=str(error)))
        attacked = attack_all(self.pool, f"{name}: further updates", {name: updates[: len(probes)]})[name]
        return Attacked(attacked.outcomes, failures)

    def _rerun(self, name: str, until: int) -> list[UpdateRecord]:
        number, spec, updates = next(self._reruns), self.spec, list[UpdateRecord]()
        watched = self._evidence.rerun(name, number, until)
        if not self._is_fresh(name, watched):
            raise RunError("the app seeds itself, so further runs repeat the same updates")
        used = {client: own for (at, client), own in watched.tape.used.items() if at == until}
        if (
            any(c >= len(spec.sizes) or (own.rows >= spec.sizes[c]).any() for c, own in used.items())
            or spec.data.clients[0].augment
        ):
            raise RunError(
                "a further run of the app trained on other records, or other forms of them. Raise repeats instead"
            )
        federation, stem = Replayed(spec, name, watched), f"{file_stem(name)}+further+{number}"

        def keep(capture: Capture) -> None:
            updates.extend(
                self.pool.context.record(federation, capture, name, stem, number + spec.experiment.repeats, kept=False)
            )

        federation.run(spec.model(), keep)
        if not updates:
            raise RunError(f"a further run of the app gave no update in round {until}")
        return updates
