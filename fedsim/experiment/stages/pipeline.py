"""The stages of a run, in order: train, attack both views, stress, test real records and canaries, and recommend."""

import dataclasses
import statistics
from collections.abc import Sequence

from fedsim.config import CONTROL
from fedsim.core.gallery import Pairs
from fedsim.core.results import (
    AuditedApp,
    ExposedRecord,
    Failure,
    Guarantee,
    Inference,
    PolicyResult,
    Split,
    StressTest,
    View,
)
from fedsim.core.spaces import examples
from fedsim.experiment.executors.pool import Pool, grouped
from fedsim.experiment.jobs.canaries import Infer, Inferred
from fedsim.experiment.jobs.probe import Probe
from fedsim.experiment.jobs.tamper import Cheated, Tamper
from fedsim.experiment.jobs.train import Train, Trial
from fedsim.experiment.run_folder import WORK
from fedsim.experiment.spec.policy import ResolvedPolicy
from fedsim.experiment.spec.tampering import ploys
from fedsim.experiment.stages import stress_test as stress
from fedsim.experiment.stages.attack_and_judge import (
    Attacked,
    Findings,
    attack_all,
    judge,
    pairs_of,
    probe_all,
)
from fedsim.experiment.stages.exposure import Exposure
from fedsim.experiment.stages.members import RealRecords
from fedsim.experiment.stages.recovered import recovered_records
from fedsim.experiment.stages.tampering import judge_tampering
from fedsim.experiment.stages.transcripts import attack_transcripts
from fedsim.experiment.storage.ground_truth import UpdateRecord
from fedsim.experiment.storage.transcript_records import TranscriptRecord
from fedsim.models.split import possible_cuts
from fedsim.scoring import metrics
from fedsim.scoring.goal import recommend
from fedsim.scoring.guarantees import review_guarantees
from fedsim.scoring.intervals import mean_interval
from fedsim.scoring.verdict import conclude
from fedsim.server.tampering import Ploy

NO_REFUSAL = "It does not cover a refusal by the guard, which depends on the data."


class Pipeline:
    """The pipeline runs the stages, and holds what each has found."""

    app: AuditedApp | None = None
    """The Flower app that the trials are of, unless they are of fedsim's own."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.spec, self.experiment = pool, pool.context.spec, pool.context.spec.experiment
        self.controls = self.spec.public.controls
        self.trials: dict[str, list[Trial]] = {}
        self.received: dict[str, tuple[Attacked, Findings]] = {}
        """The attacks on each policy's real updates, and what they show."""
        self.compared: dict[str, Findings] = {}
        """The findings that the policies are compared on: those of the received view, or of the stress test."""
        self.policies: dict[str, PolicyResult] = {}
        self.stress_test: StressTest | None = None
        self.exposures: dict[str, Exposure] = {}
        self.trapped: dict[str, Pairs] = {}
        """Some of the records that a tampering server recovered under each policy."""

    def run(self) -> str | None:
        """Run every stage, and return the policy to recommend."""
        experiment, repeats = self.experiment, range(self.experiment.repeats)
        self.trials = grouped(self.train, {name: [Train(name, own) for own in repeats] for name in self.controls})
        attacked = self._attack("received", list(self.trials))
        for name, own in attacked.items():
            own.failures.extend(self._gaps(name)[:1])
        self.compared = self._judge(attacked)
        self.received = {name: (own, self.compared[name]) for name, own in attacked.items()}
        self.policies = {name: self._result(name) for name in self.trials}
        if experiment.adversary.released:
            self._attack_released()
        if experiment.adversary.stress_test:
            self._stress()
        if experiment.adversary.members:
            first = {name: trials[0] for name, trials in self.trials.items()}
            self.exposures = RealRecords(self.pool, first, self.policies).run()
            for name, policy in self.policies.items():
                if policy.members and policy.members.released and policy.members.verdict != "resisted":
                    self._doubt_if_masked(name, policy.members.released)
        if experiment.adversary.canaries:
            self._infer()
        for name in self.policies:
            self.weigh(name)
        if experiment.adversary.tamper:
            self._tamper()
        recommended = recommend(self.policies, experiment.goal, self._confirm, experiment.adversary.max_updates)
        if experiment.adversary.released:
            self._infer_released()
        return recommended

    def train(self, jobs: Sequence[Train]) -> list[Trial]:
        return self.pool.train(jobs)

    def ploys(self, name: str) -> list[Ploy]:
        return ploys(self.spec.public.policy(name))

    def tamper(self, jobs: Sequence[Tamper]) -> list[Cheated]:
        return self.pool.tamper(jobs)

    def weigh(self, name: str) -> None:
        """Hold a policy's guarantees against its evidence, and set its verdict."""
        for given in self.policies[name].guarantees if self.spec.public.policy(name).defenses.guard else ():
            given.conditions += [NO_REFUSAL] * (NO_REFUSAL not in given.conditions)
        sizes = {client.name: size for client, size in zip(self.spec.data.clients, self.spec.sizes, strict=True)}
        review_guarantees(self.policies[name], sizes, independent=self.spec.data.roster.independent)
        conclude(self.policies[name])

    def further(self, name: str, probes: Sequence[Probe]) -> Attacked:
        """Make and attack further updates of a policy."""
        return probe_all(self.pool, f"{name}: further updates", {name: probes})[name]

    def gallery(self) -> dict[str, Pairs]:
        shown = {name: pairs_of(self.pool.context, found) for name, found in self.compared.items()}
        return {name: pairs for name, pairs in shown.items() if pairs}

    def recovered(self) -> dict[str, tuple[Pairs, list[ExposedRecord]]]:
        """Return the records that were recovered from each policy's real updates, with their names."""
        found = {name: recovered_records(self.pool.context, *own) for name, own in self.received.items()}
        return {name: own for name, own in found.items() if own}

    def _updates(self, name: str, view: str) -> list[UpdateRecord]:
        return [update for trial in self.trials[name] for update in trial.updates if update.view == view]

    def _transcripts(self, name: str, view: str) -> list[TranscriptRecord]:
        return [record for trial in self.trials[name] for record in trial.transcripts if record.view == view]

    def _attack(self, view: str, names: Sequence[str]) -> dict[str, Attacked]:
        """Attack the single updates of these policies in one view, and then their transcripts."""
        of = " the released models" * (view == "released")
        attacked = attack_all(self.pool, f"attacking{of}", {name: self._updates(name, view) for name in names})
        records = {name: self._transcripts(name, view) for name in names}
        whole = attack_transcripts(self.pool, f"attacking the transcripts{of and ' of'}{of}", records)
        return {name: dataclasses.replace(own, transcripts=whole[name]) for name, own in attacked.items()}

    def _gaps(self, name: str) -> list[Failure]:
        """Return why some of the policy's updates were not attacked. The round that leaks most may be among them."""
        rounds = self.experiment.attacked_rounds(self.spec.public.policy(name).federation.rounds)
        trials, error = self.trials[name], "the server accepted no update in it"
        empty = [
            entry.round for trial in trials for entry in trial.rounds if entry.round in rounds and not entry.clients
        ]
        failed = [trial.failure for trial in trials if trial.failure]
        return failed + [Failure(stage=f"the attack on round {number}", error=error) for number in empty]

    def _judge(self, attacked: dict[str, Attacked]) -> dict[str, Findings]:
        """Judge each policy against the attacks that broke its own control."""
        context = self.pool.context
        controls = {name: judge(context, attacked.get(name, Attacked([]))) for name in set(self.controls.values())}
        return {
            name: controls.get(name) or judge(context, own, controls[self.controls[name]].broke)
            for name, own in attacked.items()
        }

    def _result(self, name: str) -> PolicyResult:
        trials, resolved = self.trials[name], self.spec.public.policy(name)
        result = PolicyResult(
            **dict(self.compared[name].view),
            control=self.controls[name],
            diverged=next((trial.diverged for trial in trials if trial.diverged), None),
            accuracy=None,
            client=list(map(str, resolved.policy.client)),
            server=list(map(str, resolved.policy.server)),
            protocol=resolved.describe(),
            split=self._split(resolved),
            site_accuracy={},
            rounds=trials[0].rounds,
            model_sha256=trials[0].model_sha256,
        )
        if len(accuracies := [trial.accuracy for trial in trials if trial.accuracy is not None]) == len(trials):
            by_site = zip(*(trial.site_accuracy for trial in trials), strict=True)
            sites = zip(self.spec.data.clients, by_site, strict=True)
            result.accuracy, result.accuracy_interval = statistics.fmean(accuracies), mean_interval(accuracies)
            task, targets = self.spec.public.task, self.spec.data.test.labels
            if metric := self.experiment.scoring.metric:
                values = [trial.utility for trial in trials if trial.utility is not None]
                result.utility = metrics.chosen_utility(metric, task, values, targets)
            else:
                result.utility = metrics.own_utility(task, accuracies, targets)
            result.site_accuracy = {client.name: statistics.fmean(shares) for client, shares in sites}
            result.guarantees = _weakest([guarantee for trial in trials for guarantee in trial.guarantees])
            result.bytes_sent = round(statistics.fmean(trial.bytes_sent for trial in trials))
        return result

    def _split(self, resolved: ResolvedPolicy) -> Split | None:
        if not isinstance(cut := resolved.federation.cut, str):
            return None
        depth = possible_cuts(self.spec.model(), examples(self.spec.space, 3))[cut]
        return Split(cut=cut, depth=depth, knows_front=self.spec.public.threat.knows_front)

    def _attack_released(self) -> None:
        """Attack the released steps of each policy whose real updates leak.

        A released step is computed from what the server received, so the other policies need no attack.
        """
        wanted = []
        for name, result in self.policies.items():
            policy = self.spec.public.policy(name).policy
            if result.split or result.verdict != "leaks":
                continue
            if policy.releases_its_sum:
                result.released = result.received.model_copy(update={"attempts": []})  # the same sum
            else:
                wanted.append(name)
        attacked = {}
        for name, own in self._attack("released", wanted).items():
            if own.outcomes or own.transcripts.outcomes:
                attacked[name] = own
            else:
                reason = own.skipped or "Not attacked: the model took no finite step in the attacked rounds."
                self.policies[name].released = View(verdict="inconclusive", reason=reason)
        for name, findings in self._judge(attacked).items():
            self.policies[name].released = findings.view
            self._doubt_if_masked(name, findings.view)

    def _doubt_if_masked(self, name: str, found: View | Inference) -> None:
        """Give no credit for released models whose step the attack could not work back to the clients' mean."""
        if found.verdict == "resisted" and any(own.masked for trial in self.trials[name] for own in trial.rounds):
            found.verdict = "inconclusive"
            found.reason = found.unfair = (
                "The attack could not undo the strategy's step, and that is no defense: a better one might."
            )

    def _infer_released(self) -> None:
        """Give a verdict to the released models that were not attacked. They resist only if the policy does."""
        reason = "Not attacked: the released models are computed from what the server received, and give away no more."
        for result in self.policies.values():
            if not (result.released or result.split):
                verdict = "resisted" if result.verdict == "resisted" else "inconclusive"
                result.released = View.model_validate({"verdict": verdict, "reason": reason})

    def _trained(self) -> list[str]:
        return [name for name, policy in self.policies.items() if policy.accuracy is not None]

    def _stress(self) -> None:
        goal = self.experiment.goal
        for control in dict.fromkeys(self.controls.values()):
            if stress.is_needed(self.policies[control], goal.max_recovered if goal else None):
                others = [name for name in self._trained() if self.controls[name] == control != name]
                summary, findings = stress.stress_test(self.pool, control, others)
                self.stress_test = summary if control == CONTROL else self.stress_test
                self.compared |= findings
                for name, found in findings.items():
                    self.policies[name].stress = found.view

    def _infer(self) -> None:
        """Plant canaries where reconstruction fails, and where there is an ε to check. They need a gradient."""
        names = [
            name
            for name in self._trained()
            if not (policy := self.policies[name]).split
            if policy.guarantees or policy.verdict != "leaks" or not policy.above_chance
        ]
        inferred = self.pool.run("training with canaries", Inferred, [Infer(name) for name in names])
        for name, found in zip(names, inferred, strict=True):
            self.policies[name].membership = found.views
            self.policies[name].failures += filter(None, [found.failure])

    def _tamper(self) -> None:
        jobs = {name: [Tamper(name, ploy) for ploy in self.ploys(name)] for name in self._trained()}
        self.trapped = judge_tampering(self.pool.context, grouped(self.tamper, jobs), self.policies)

    def _confirm(self, name: str, count: int) -> View:
        compared = self.compared[name]
        if not compared.exposed:
            why = "No attack on a single update of it gave a result."
            return View(verdict="inconclusive", reason=why, unfair=why)
        size = compared.view.stress_samples
        first, like = (stress.updates_at(self.pool), None) if size else (0, compared.exposed.update)
        probes = [Probe(name, number, size, like, kept=False) for number in range(first, first + count)]
        attacked = self.further(name, probes)
        for file in (outcome.update.file for outcome in attacked.outcomes):
            if file and file.startswith(WORK):  # each is twice the model's size
                (self.pool.context.folder / file).unlink(missing_ok=True)
        view = judge(self.pool.context, attacked, self.compared[self.controls[name]].broke).view
        view.stress_samples = size
        return view


def _weakest(guarantees: Sequence[Guarantee]) -> list[Guarantee]:
    """Return, for each mechanism, the repeat whose ε is void, or else the largest."""
    return list({g.mechanism: g for g in sorted(guarantees, key=lambda g: (bool(g.void), g.epsilon))}.values())
