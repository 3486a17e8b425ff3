"""The stages of a run, in order: train, attack both views, stress, plant canaries, and recommend."""

import statistics
from collections.abc import Sequence

from fedsim.attacks.evidence import MAX_SAMPLES
from fedsim.config import CONTROL
from fedsim.core.gallery import Pairs
from fedsim.core.results import Guarantee, PolicyResult, Split, StressTest, View
from fedsim.core.spaces import examples
from fedsim.experiment import stress
from fedsim.experiment.audit import Findings, attack_all, judge, pairs_of, probe_all
from fedsim.experiment.bench import Update
from fedsim.experiment.folder import WORK
from fedsim.experiment.jobs import Infer, Inferred, Probe, Train, Trial
from fedsim.experiment.plan import Plan
from fedsim.experiment.pool import Pool
from fedsim.models.split import possible_cuts
from fedsim.scoring.goal import recommend
from fedsim.scoring.intervals import mean_interval


class Study:
    def __init__(self, pool: Pool) -> None:
        self.pool, self.setup, self.experiment = pool, pool.bench.setup, pool.bench.setup.experiment
        self.trials: dict[str, list[Trial]] = {}
        self.decisive: dict[str, Findings] = {}
        """What the policies are compared on: the received view, or the stress test."""
        self.policies: dict[str, PolicyResult] = {}
        self.stress_test: StressTest | None = None

    def run(self) -> str | None:
        """Returns the policy to recommend."""
        experiment, repeats = self.experiment, range(self.experiment.repeats)
        jobs = [Train(name, repeat) for name in experiment.policies for repeat in repeats]
        trials = iter(self.pool.train(jobs))
        self.trials = {name: [next(trials) for _ in repeats] for name in experiment.policies}
        self.decisive = self._attack("attacking", {name: self._updates(name, "received") for name in self.trials})
        self.policies = {name: self._conclude(name) for name in self.trials}
        if experiment.adversary.released:
            self._attack_released()
        if experiment.adversary.stress_test:
            self._stress()
        if experiment.adversary.canaries:
            self._infer()
        return recommend(self.policies, experiment.goal, self._confirm, experiment.adversary.max_updates)

    def gallery(self) -> dict[str, Pairs]:
        return {
            name: pairs_of(self.pool.bench, found.exposed) for name, found in self.decisive.items() if found.exposed
        }

    def _updates(self, name: str, view: str) -> list[Update]:
        return [update for trial in self.trials[name] for update in trial.updates if update.view == view]

    def _attack(self, stage: str, updates: dict[str, list[Update]]) -> dict[str, Findings]:
        outcomes = attack_all(self.pool, stage, updates)
        control = judge(self.pool.bench, outcomes.pop(CONTROL, []))
        return {CONTROL: control} | {name: judge(self.pool.bench, own, control.broke) for name, own in outcomes.items()}

    def _conclude(self, name: str) -> PolicyResult:
        trials, policy, plan = self.trials[name], self.experiment.policies[name], self.setup.plan(name)
        guarantees = _weakest([guarantee for trial in trials for guarantee in trial.guarantees])
        best = min((g for g in guarantees if g.against == "server"), key=lambda g: g.epsilon, default=None)
        sites = zip(self.setup.data.clients, zip(*(trial.site_accuracy for trial in trials), strict=True), strict=True)
        return PolicyResult(
            **dict(self.decisive[name].view),
            accuracy=statistics.fmean(trial.accuracy for trial in trials),
            accuracy_interval=mean_interval([trial.accuracy for trial in trials]),
            epsilon=best.epsilon if best else None,
            delta=best.delta if best else None,
            guarantees=guarantees,
            client=list(map(str, policy.client)),
            server=list(map(str, policy.server)),
            protocol=plan.describe(),
            split=self._split(plan),
            bytes_sent=round(statistics.fmean(trial.bytes_sent for trial in trials)),
            site_accuracy={client.name: statistics.fmean(shares) for client, shares in sites},
            rounds=trials[0].rounds,
            model_sha256=trials[0].model_sha256,
        )

    def _split(self, plan: Plan) -> Split | None:
        if not isinstance(cut := plan.federation.cut, str):
            return None
        depth = possible_cuts(self.setup.model(), examples(self.setup.space, 3))[cut]
        return Split(cut=cut, depth=depth, knows_front=self.experiment.adversary.knows_front)

    def _attack_released(self) -> None:
        """The released step is computed from what the server received, so it is attacked only where that leaks."""
        wanted = {}
        for name, result in self.policies.items():
            policy, updates = self.experiment.policies[name], self._updates(name, "released")
            if self.setup.plan(name).federation.cut:
                continue
            if result.verdict != "leaks":
                reason = "The released models are computed from what the server received, and give away no more."
                result.released = View(verdict=result.verdict, reason=reason)
            elif policy.secure_aggregation and not (policy.secure_aggregation.colluders or policy.server):
                result.released = View.model_validate(dict(result) | {"attempts": []})  # the same sum
            elif not any(update.file for update in updates):
                reason = f"Not attacked: more than {MAX_SAMPLES} samples are behind each step."
                result.released = View(verdict="inconclusive", reason=reason)
            else:
                wanted[name] = [update for update in updates if update.file]
        for name, findings in self._attack("attacking the released models", wanted).items():
            if name in wanted:
                self.policies[name].released = findings.view

    def _stress(self) -> None:
        goal = self.experiment.goal
        if stress.is_needed(self.policies[CONTROL], goal.max_recovered if goal else None):
            smallest = self.setup.plan(CONTROL).samples(min(self.setup.sizes))
            self.stress_test, findings = stress.stress_test(self.pool, smallest)
            self.decisive |= findings
            for name, found in findings.items():
                self.policies[name].stress = found.view

    def _infer(self) -> None:
        """Where reconstruction fails, and where there is an ε to check."""
        names = [name for name, p in self.policies.items() if p.guarantees or p.verdict != "leaks" or not p.recovered]
        names = [name for name in names if not self.setup.plan(name).federation.cut]  # canaries need a gradient
        inferred = self.pool.run("training with canaries", Inferred, [Infer(name) for name in names])
        for name, found in zip(names, inferred, strict=True):
            self.policies[name].membership = found.views

    def _confirm(self, name: str, count: int) -> View:
        exposed, size = self.decisive[name].exposed, self.stress_test.breaking_point if self.stress_test else None
        assert exposed
        first, like = (stress.updates_at(self.pool), None) if size else (0, exposed.update)
        probes = [Probe(name, number, size, like, kept=False) for number in range(first, first + count)]
        outcomes = probe_all(self.pool, f"{name}: further updates", {name: probes})[name]
        for file in (outcome.update.file for outcome in outcomes):
            if file and file.startswith(WORK):  # each is twice the model's size
                (self.pool.bench.folder / file).unlink(missing_ok=True)
        return judge(self.pool.bench, outcomes, self.decisive[CONTROL].broke).view


def _weakest(guarantees: Sequence[Guarantee]) -> list[Guarantee]:
    """For each mechanism, the repeat with the largest ε."""
    return list({g.mechanism: g for g in sorted(guarantees, key=lambda g: g.epsilon)}.values())
