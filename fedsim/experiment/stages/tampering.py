"""Judges the trials with a tampering server. They leave a policy's verdict as it is."""

from collections import Counter
from collections.abc import Mapping, Sequence

from fedsim.core.gallery import Pairs
from fedsim.core.results import FAINT, MEANINGFUL_EPSILON, Guarantee, PolicyResult, Tampered, View
from fedsim.defenses.accounting import client_guarantees
from fedsim.experiment.jobs.context import JobContext
from fedsim.experiment.jobs.tamper import Cheated
from fedsim.experiment.spec.policy import ResolvedPolicy
from fedsim.experiment.stages.attack_and_judge import Attacked, judge, pairs_of
from fedsim.experiment.stages.transcripts import AttackedTranscripts
from fedsim.scoring.tally import Tally

_OTHER_TRAINING = "This policy trains in another way than the control, and traps that do not fit it show nothing."
_GUARDED = "A guard only refuses the traps that it knows. That ours failed does not show that stealthier ones would."
_WEAK_TRAPS = "The traps took few records even with no defense, so they cannot vouch for any policy."


def judge_tampering(
    context: JobContext, trials: Mapping[str, Sequence[Cheated]], policies: Mapping[str, PolicyResult]
) -> dict[str, Pairs]:
    """Set each policy's `tampered` from its worst trial, and return the records to show."""
    attacked = {
        name: Attacked(
            [],
            [trial.failure for trial in own if trial.failure],
            transcripts=AttackedTranscripts([outcome for trial in own for outcome in trial.outcomes]),
        )
        for name, own in trials.items()
    }
    controls = {name: judge(context, own) for name, own in attacked.items() if policies[name].control == name}
    shown = {}
    for name, own in attacked.items():
        policy, resolved = policies[name], context.spec.public.policy(name)
        control = controls.get(policy.control)
        found = controls.get(name) or judge(
            context, own, control.broke if control and control.view.above_chance else []
        )
        worst = found.view.worst_attempts()
        policy.tampered = result = Tampered(**dict(found.view), guarantees=_left(policy, resolved, context.spec.sizes))
        result.records, result.samples = Tally.of(worst).recovered if worst else 0, sum(a.samples for a in worst)
        if (
            not result.unfair
            and control
            and name != policy.control
            and (doubt := _doubt(result, resolved, control.view))
        ):
            result.unfair = doubt
            if result.verdict == "resisted":
                result.verdict, result.reason = "inconclusive", doubt
        if result.above_chance and (pairs := pairs_of(context, found)) and pairs.recovered.any():
            shown[name] = pairs
    return shown


def _doubt(found: Tampered, resolved: ResolvedPolicy, control: View) -> str | None:
    """Return why little recovered under a policy would show nothing, or None. A meaningful ε needs no traps to fail."""
    if (given := found.best_guarantee) and given.epsilon <= MEANINGFUL_EPSILON and not given.too_weak:
        return None
    if resolved.policy.federation:
        return _OTHER_TRAINING
    if resolved.defenses.guard:
        return _GUARDED
    return _WEAK_TRAPS if (control.recovered or 0.0) - (control.chance or 0.0) <= FAINT else None


def _left(policy: PolicyResult, resolved: ResolvedPolicy, sizes: Sequence[int]) -> list[Guarantee]:
    """Return the guarantees that hold against a server which asks one client in every round, and makes up the others.

    An app's own mechanism is known only from the rounds in which it ran.
    """
    rounds = len(policy.rounds)
    alone = [[0]] * rounds
    spent = client_guarantees(resolved.defenses, resolved.policy.delta, weights={0: 1.0}, asked=alone, summed=alone)
    spent += filter(None, (own.guarantee(own.steps * rounds) for own in map(resolved.budget, set(sizes)) if own))
    turns = Counter(name for own in policy.rounds for name in (*own.clients, *own.refused))
    left = []
    for given in (own for own in policy.guarantees if own.against == "server"):
        alike, changes = [own for own in spent if own.mechanism == given.mechanism], dict[str, object]()
        if not alike and max(turns.values()) < rounds:
            changes = {"conditions": [*given.conditions, "No client is asked more often than it was here."]}
        elif alike and (worst := max(alike, key=lambda own: own.epsilon)).epsilon > given.epsilon:
            changes = worst.model_dump(include={"epsilon", "accounting"})
            changes["ceiling"] = max(own.ceiling or 1.0 for own in alike)
        if given.mechanism == "shared noise":
            changes["conditions"] = ["The server has made up every other client."]
        left.append(given.model_copy(update=changes))
    return left
