"""The first two answers of a report: what leaked with no defense, and what is recommended at what cost.

The page and the terminal share them. They use only the terms that the page opens with, and those that they explain.
"""

from fedsim.config import CONTROL
from fedsim.core.results import FALSE_POSITIVES, Members, PolicyResult, Results, View
from fedsim.kinds import kind_of
from fedsim.report import defenses, threats
from fedsim.report.scale import Scale
from fedsim.report.words import counted, listed, percent, plain

MOST_SUMMED_UP = 6
"""The most policies that the first screen goes through where none is recommended."""


def noun(results: Results) -> str:
    return kind_of(results.data.space).noun


def baseline(results: Results) -> str:
    """Name the policy ``none``. An audited app may have defenses of its own."""
    return "as the app stands" if results.app else "with no defense"


def tone(results: Results) -> str:
    """Return how the summary is coloured. It is good only for a useful model under a policy that resisted."""
    if not results.recommended:
        return "bad"
    policy = results.policies[results.recommended]
    useless = any(own.utility and own.utility.useless for own in (policy, results.policies[CONTROL]))
    resisted = all(own.verdict == "resisted" for own in (policy, policy.tampered) if own)
    return "good" if resisted and not useless else "mixed"


def exposure(results: Results) -> list[str]:
    """Say what the server learned with no defense: first in one sentence, and then the evidence."""
    control, stress = results.policies[CONTROL], results.stress_test
    lead = f"{baseline(results).capitalize()}, {_learned(control, noun(results))}."
    sentences = [lead, recovery(control.received, results)]
    if control.stress:
        sentences.append(stress_test(control.stress, results))
    elif stress and stress.tried:
        sentences.append("The attacks failed on smaller, easier updates too, so they are weak here.")
    if (found := control.members) and found.verdict == "leaks":
        how = "can tell" if found.above_chance else "gets a faint trace of"
        sentences.append(f"The server {how} whose data was used: it {picked(found, results)}.")
    elif found and found.above_chance:
        sentences.append(roughly_picked(found, results))
    elif found and found.verdict == "inconclusive":
        sentences.append("It could not be settled whether the server can tell whose data was used.")
    sentences += guessed(control)
    if (final := control.final_model) and final.verdict == "leaks":
        sentences.append(f"From the finished model alone, an attacker {picked(final, results)}.")
    if control.tampered:
        sentences.append(tampering(control.tampered, results))
    if control.diverged:
        sentences.append(f"Training diverged {baseline(results)}, so there is no usable model: {control.diverged}.")
    return sentences


def _learned(control: PolicyResult, records: str) -> str:
    real = control.received
    if real.verdict == "leaks" and real.above_chance:
        return f"the server recovers private {records}"
    plain_leaks = [own for _, own in control.inferences() if own.verdict == "leaks" and own.above_chance]
    if any(isinstance(own, Members) for own in plain_leaks):
        return "the server can tell whose data was used"
    if control.members and control.members.above_chance:
        return "the server can probably tell whose data was used"
    if plain_leaks:
        return f"the server learns private details of the {records}"
    if "leaks" in (real.verdict, *(own.verdict for _, own in control.inferences())):
        return f"the updates give away traces of the private {records}"
    if control.tampered and control.tampered.verdict == "leaks" and control.tampered.above_chance:
        return f"a server that cheats recovers private {records}"
    if control.verdict == "leaks":
        return "no leak was proved in the real updates, but smaller ones do leak"
    if control.verdict == "resisted":
        return "these attacks learned nothing"
    return "no leak was proved. That does not show that the data is safe"


def recovery(view: View, results: Results) -> str:
    """Say what the attacks recovered from the real updates."""
    if not (attempts := view.worst_attempts()):
        return "Real updates: no attack gave a result."
    rounds = max(len(attempt.rounds) for attempt in attempts)
    scope = f"{counted(rounds, 'round')} attacked together" if rounds else f"{len(attempts)} attacked"
    sentence = f"Real updates ({scope}): {_recovered(view, results)}."
    if view.above_chance:
        return sentence + " That is too few to prove a leak." * (view.verdict != "leaks")
    sentence += " That is no more than chance explains." * bool(view.recovered)
    return sentence + " But the guesses do resemble the data, which is a faint leak." * (view.verdict == "leaks")


def stress_test(view: View, results: Results, *, explained: bool = False) -> str:
    """Say what the attacks recovered in the stress test, and what that is unless it has been `explained`."""
    sent = f", not {results.stress_test.smallest_sent:,} or more" if results.stress_test else ""
    what = f", on easier updates than the real ones ({view.stress_samples} {noun(results)} each{sent})"
    found = _recovered(view, results) if view.worst_attempts() else "no attack gave a result"
    return f"Stress test{'' if explained else what}: {found}."


def tampering(view: View, results: Results) -> str:
    """Say what a server that cheats recovered."""
    found = _recovered(view, results) if view.worst_attempts() else "no attack gave a result"
    unsettled = " That settles nothing." * (view.verdict == "inconclusive")
    return f"If the server cheats, by hiding traps in the model that it sends: {found}.{unsettled}"


def _recovered(view: View, results: Results) -> str:
    """Return a clause such as "32 of 32 records recovered exactly"."""
    attempts = view.worst_attempts()
    recovered, exact, twins = (sum(getattr(a.score, key) for a in attempts) for key in ("recovered", "exact", "twins"))
    samples = sum(attempt.samples for attempt in attempts)
    how = " exactly" if exact == recovered > 0 else f", {exact:,} of them exactly" if exact else ""
    lucky = (view.chance or 0.0) * samples
    notes = [f"chance gives {round(lucky, 1 if lucky < 10 else 0):,g}"] * bool(recovered and view.chance is not None)
    notes += [f"{twins:,} of the right guesses also occur outside the training data"] * bool(twins)
    if recovered and (parts := dict.fromkeys(name for a in attempts if a.score for name in a.score.parts)):
        notes.append(f"this may count only a part of each, such as its {' or '.join(parts)}")
    return f"{recovered:,} of {samples:,} {noun(results)} recovered{how}" + f" ({'; '.join(notes)})" * bool(notes)


def picked(found: Members, results: Results) -> str:
    """Return a clause on the members that were found, which starts with its verb."""
    return (
        f"picked {percent(found.true_positive_rate)} of {found.members:,} training {noun(results)} out of a list that "
        f"mixed them with others (chance gives {FALSE_POSITIVES:.0%})"
    )


def roughly_picked(found: Members, results: Results) -> str:
    """Say how many members stood out, where there were too few outsiders to measure the usual share."""
    mistaken, share = found.roc[0]
    return (
        f"The server picked {percent(share)} of {found.members:,} training {noun(results)} out of a list (chance gives "
        f"{mistaken:.0%}). The list had too few other {noun(results)} for a firm figure."
    )


def guessed(policy: PolicyResult) -> list[str]:
    """Say which attributes the updates gave away, if any."""
    gains = listed(
        f"“{name}” right for {percent(own.accuracy)} (guesswork gets {percent(own.baseline)})"
        for name, own in policy.attributes.items()
        if own.significant
    )
    return [f"Knowing the rest of a record, the server got {gains}."] if gains else []


def advice(results: Results) -> list[str]:
    """Say what is recommended: first in one sentence, and then why, what it does, and what it still gives away."""
    if not (name := results.recommended):
        return _no_advice(results)
    policy = results.policies[name]
    if policy.passed_over:  # only a run of the first release can be so
        return [f"“{name}” was recommended, but its evidence does not support that.", plain(policy.reason)]
    useless = policy.utility and policy.utility.useless
    lead = f"Recommended: “{name}”" + f", the training {baseline(results)}" * (name == CONTROL)
    faintly = " faintly" * (not any(own.above_chance for own in threats.readings(policy)))
    doubts = {"leaks": [f"it still leaks{faintly}"], "inconclusive": ["some tests settled nothing"], "resisted": []}
    caveats = doubts[policy.verdict] + ["its model is useless, no better than a constant guess"] * bool(useless)
    if policy.verdict != "leaks" and policy.tampered and policy.tampered.verdict == "leaks":
        caveats.append("it leaks to a server that cheats")
    elif policy.verdict != "inconclusive" and policy.tampered and policy.tampered.verdict == "inconclusive":
        caveats.append("the test with a server that cheats settled nothing")
    limits = "meets the goal" if results.settings("goal") else "keeps within the limits"
    sentences = [
        f"{lead}, but {' and '.join(caveats)}." if caveats else f"{lead}.",
        defenses.explain(results, name),
        f"It {limits} set out below, and gives the best model of all the policies that do.",
    ]
    if policy.members and policy.members.too_few_outsiders and not results.settings("goal"):
        sentences[2] = (
            "It gives the best model of the policies that were not shown to break a limit. "
            "Too few records were kept out of training to test the limit on whose data was used."
        )
    return sentences + _remaining(policy)


def _remaining(policy: PolicyResult) -> list[str]:
    """Say what a policy still gives away, or which of its tests showed nothing."""
    if leaks := _leaks(policy):
        return [f"It still leaks {leaks}."]
    if policy.verdict == "inconclusive":
        return ["Its verdict is inconclusive: no leak was proved, but some tests could not show that there is none."]
    return []


def _leaks(policy: PolicyResult) -> str:
    leaking = [own for own in threats.readings(policy) if own.verdict == "leaks"]
    plainly = list(dict.fromkeys(own.subject for own in leaking if own.above_chance))
    faintly = list(dict.fromkeys(own.subject for own in leaking if own.subject not in plainly))
    return listed(plainly + [f"a faint trace of {subject}" for subject in faintly])


def _no_advice(results: Results) -> list[str]:
    defended = {name: policy for name, policy in results.policies.items() if name != policy.control}
    if not defended:
        return ["No defense was tried, so none can be recommended."]
    goal = results.settings("goal")
    sentences = ["No policy meets the goal, so none can be recommended." if goal else "No policy can be recommended."]
    sentences += [f"“{name}” {_shortfall(own, results)}." for name, own in list(defended.items())[:MOST_SUMMED_UP]]
    rest = len(defended) - MOST_SUMMED_UP
    return sentences + [f"The table of policies has the other {rest}."] * (rest > 0) + next_step(results)


def next_step(results: Results) -> list[str]:
    """Point to DP-SGD where defenses were tried, none is recommended, and it was not among them."""
    policies = results.policies
    tried = any(own.mechanism.endswith("DP-SGD") for policy in policies.values() for own in policy.guarantees)
    if results.recommended or tried or all(name == own.control for name, own in policies.items()):
        return []
    how = "add Opacus to the app's training and audit it again" if results.app else "add it as a policy"
    return [f"DP-SGD, which hides each record in noise, was not tried: {how}."]


def _shortfall(policy: PolicyResult, results: Results) -> str:
    """Sum up in plain words why a policy was not recommended. `words.why` has the exact reason."""
    control, goal = results.policies[policy.yardstick(results.policies, CONTROL)], results.settings("goal")
    if policy.accuracy is None or policy.diverged:
        return "gave no usable model"
    if (most := goal.get("max_accuracy_loss")) is not None and policy.loss_against(control) > most + 1e-9:
        return "makes the model worse than the limits allow"
    if any(own.verdict == "leaks" and own.above_chance for own in threats.readings(policy)):
        return f"still leaks {_leaks(policy)}"
    if (most := goal.get("max_epsilon")) is not None and (policy.epsilon is None or policy.epsilon > most):
        return "lacks the mathematical guarantee that the limits ask for"
    return "could not be shown to keep within the limits"


def cost(results: Results) -> str | None:
    """Say what the recommended policy costs against the undefended model."""
    if not results.recommended or (policy := results.policies[results.recommended]).passed_over:
        return None
    name, scale = policy.yardstick(results.policies, CONTROL), Scale.of(results)
    control = results.policies[name]
    before, after = scale.value(control), scale.value(policy)
    against = f"against {before} {baseline(results) if name == CONTROL else f'under “{name}”'}"
    if policy is control:
        return f"The model's score ({scale.name}) is {after}."
    if control.diverged or control.accuracy is None:
        return f"The model's score ({scale.name}) is {after}. The cost is unknown, with nothing to compare it to."
    if control.utility and control.utility.useless:
        return (
            f"Its cost is unknown: even {baseline(results)}, the model is no better than always giving the same answer."
        )
    direction = ", where lower is better" * bool(policy.utility and policy.utility.is_error)
    score = f"the model's score ({scale.name}{direction})"
    if policy.merit >= control.merit or before == after:
        return f"It costs nothing: {score} is {after}, {against}."
    if scale.name == "accuracy":
        points = 100 * (control.merit - policy.merit)
        return f"It costs {points:.1f} points of accuracy: {after} of the answers are right, {against}."
    return f"It costs some quality: {score} is {after}, {against}."
