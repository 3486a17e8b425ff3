"""Tests real records under every policy: their membership, their attributes, and their trace in the final model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fedsim.core.columns import Label
from fedsim.core.results import Members, PolicyResult
from fedsim.core.spaces import TableSpace
from fedsim.experiment.executors.pool import Pool
from fedsim.experiment.jobs.attack_members import Method
from fedsim.experiment.jobs.members import FindInFinalModel, FindMembers, GuessAttribute, ListJob
from fedsim.experiment.jobs.train import Trial
from fedsim.experiment.spec.auditor import AuditorSpec
from fedsim.experiment.stages.exposure import Exposure, Tested
from fedsim.experiment.storage.transcript_records import TranscriptRecord
from fedsim.scoring.attributes import assess_attribute
from fedsim.scoring.members import MIN_OUTSIDERS, Answer, Marked, assess_members, outsiders_needed

_Job = FindMembers | FindInFinalModel | GuessAttribute


@dataclass
class RealRecords:
    """This runs the tests on each policy's first trial, and writes what they show into its result."""

    pool: Pool
    trials: Mapping[str, Trial]
    policies: Mapping[str, PolicyResult]
    exposures: dict[str, Exposure] = field(default_factory=dict)

    @property
    def spec(self) -> AuditorSpec:
        return self.pool.context.spec

    def run(self) -> dict[str, Exposure]:
        """Return each policy's tested records. A control comes before the policies that are judged against it."""
        names = [name for name, policy in self.policies.items() if policy.accuracy is not None]
        self.exposures = {name: Exposure(self.spec) for name in names}
        listed = self._run("finding members", {name: self._find(name, "received") for name in names})
        for name, tests in listed.items():
            self.policies[name].members = self._judge_received(name, tests)
        self._test_most_exposed([name for name in names if listed[name]])
        self._test_final_models(names)
        if self.spec.experiment.adversary.released:
            self._test_released([name for name in names if listed[name]])
        return self.exposures

    @property
    def _method(self) -> Method:
        return "fedmia" if self.spec.experiment.adversary.members == "fedmia" else "list"

    def _family(self, name: str) -> int:
        """Return the number of the policy's tests: its targets, its attributes, and the three other attackers."""
        return len(self._records(name, "received")) + len(hidden_attributes(self.spec)) + 3

    def _records(self, name: str, view: str) -> list[TranscriptRecord]:
        return [record for record in self.trials[name].transcripts if record.view == view]

    def _members(self, name: str) -> Members:
        found = self.policies[name].members
        assert found
        return found

    def _control(self, name: str) -> PolicyResult:
        return self.policies[self.policies[name].control]

    def _find(self, name: str, view: str) -> list[_Job]:
        records = self._records(name, view)
        if self._method == "fedmia" and view == "received":
            return [FindMembers(own, "fedmia", tuple(o for o in records if o is not own)) for own in records]
        return [FindMembers(record, "list") for record in records]

    def _run(self, stage: str, jobs: Mapping[str, Sequence[_Job]]) -> dict[str, list[Tested]]:
        answers = iter(self.pool.run(stage, Answer, [job for own in jobs.values() for job in own]))
        return {name: [self._marked(job, next(answers)) for job in own] for name, own in jobs.items()}

    def _marked(self, job: ListJob, answer: Answer) -> Tested:
        roll, names = job.roll(self.spec), [self.spec.data.clients[client].name for client in job.used]
        target = names[0] if len(names) == 1 else f"the {len(names)} clients"
        return Tested(roll, Marked(target, answer, roll.member, roll.one_a_person(self.spec.data)))

    def _judge(self, name: str, tests: Sequence[Tested], method: str, attack: str, control: Members | None) -> Members:
        marked = [test.marked for test in tests]
        return assess_members(marked, method, family=self._family(name), control=control, attack=attack)

    def _judge_received(self, name: str, tests: Sequence[Tested]) -> Members:
        if not tests:
            split = "under split learning the server is sent activations, which no test of membership reads"
            why = f"Membership was not tested: {split if self.policies[name].split else 'no update was kept'}."
            return Members(method=self._method, reason=why, unfair=why)
        found = self._judge(name, tests, self._method, "The attack on membership", self._control(name).members)
        self.exposures[name].listed = list(tests)
        found.sites, found.groups = self.exposures[name].by_site(), self.exposures[name].by_group()
        return found

    def _test_most_exposed(self, names: Sequence[str]) -> None:
        """Test each record alone, and guess the attributes, on the target that gave most of its members away."""
        hidden, jobs = hidden_attributes(self.spec), dict[str, list[_Job]]()
        for name in names:
            targets = [test.marked.target for test in self.exposures[name].listed]
            record = self._records(name, "received")[targets.index(self._members(name).target or "")]
            jobs[name] = [FindMembers(record, "alone"), *(GuessAttribute(record, place) for place in hidden.values())]
        for name, (alone, *guessed) in self._run("testing records alone, and their attributes", jobs).items():
            policy, members, control = self.policies[name], self._members(name), self._control(name)
            before = control.members.tested_alone if control.members else None
            members.tested_alone = self._judge(name, [alone], "alone", "The attack on records alone", before)
            members.alone = members.tested_alone.true_positive_rate
            self.exposures[name].alone, self.exposures[name].guessed = alone, dict(zip(hidden, guessed, strict=True))
            for attribute, test in self.exposures[name].guessed.items():
                # An attribute that imputation gets right leaves nothing to gain, though the same attack finds members.
                signs = (control.members, control.attributes.get(attribute))
                broke = any(sign and sign.significant for sign in signs)
                policy.attributes[attribute] = assess_attribute(
                    test.marked, attribute, family=self._family(name), broke_control=broke
                )

    def _test_final_models(self, names: Sequence[str]) -> None:
        trials = {name: self.trials[name] for name in names}
        jobs = {
            name: [FindInFinalModel(name, trial.final_model, trial.rows)]
            for name, trial in trials.items()
            if trial.final_model and trial.rows
        }
        for name, tests in self._run("attacking the final models", jobs).items():
            control = self._control(name).final_model
            self.policies[name].final_model = self._judge(name, tests, "lira", "The attack on the final model", control)
            self.exposures[name].final = tests[0]

    def _test_released(self, names: Sequence[str]) -> None:
        """Attack the released models, unless what they are computed from has resisted, or is the same sum."""
        jobs = {}
        for name in names:
            policy, members = self.spec.public.policy(name).policy, self._members(name)
            if policy.releases_its_sum and self._method == "list":
                members.released = members.model_copy(
                    update={"tested_alone": None, "alone": None, "sites": {}, "groups": {}}
                )
            elif members.verdict != "resisted" and (own := self._find(name, "released")):
                jobs[name] = own
        for name, tests in self._run("finding members from the released models", jobs).items():
            control = self._control(name).members
            attack, before = "The attack on the released models", control.released if control else None
            found = self._members(name).released = self._judge(name, tests, "list", attack, before)
            found.reason = f"From the released models: {found.reason}"


def hidden_attributes(spec: AuditorSpec) -> dict[str, int | None]:
    """Return the place in the table of each sensitive column, by name, and then the label, which has none."""
    space, sensitive = spec.space, spec.experiment.data.sensitive
    columns = enumerate(space.columns if isinstance(space, TableSpace) else ())
    hidden: dict[str, int | None] = {column.name: place for place, column in columns if column.name in sensitive}
    if space.target and not isinstance(space.target, Label):
        return hidden
    return hidden | {space.target.name if space.target else "label": None}


def too_few_outsiders(spec: AuditorSpec) -> str | None:
    """Return a warning, before any training, if the held-out rows cannot measure membership or support its limit."""
    if not spec.experiment.adversary.members:
        return None
    counts, goal = [len(client.decoys) for client in spec.data.clients], spec.experiment.goal
    count, whom = (sum(counts), "The data") if spec.data.identically_distributed else (min(counts), "Some client")
    have, advice = f"{whom} has {count:,} held-out record(s) to test membership against", "Raise data.holdout."
    if count < MIN_OUTSIDERS:
        return f"{have}, and measuring it takes {MIN_OUTSIDERS}. {advice}"
    if goal and (limit := goal.max_membership) and count < (needed := outsiders_needed(limit)):
        return f"{have}, and supporting max_membership = {limit:g} usually takes {needed:,}. {advice}"
    return None
