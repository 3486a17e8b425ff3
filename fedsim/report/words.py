"""The sentences and figures that the terminal and the page share."""

import math
from itertools import groupby

from rich.filesize import decimal

from fedsim.config import CONTROL
from fedsim.core.results import Guarantee, Measure, PolicyResult, Results, Round, Score, View
from fedsim.kinds import kind_of

MAX_ROUNDING = 1e-3
LEARNED = 0.01
USEFUL_EPSILON = 50


def percent(share: float | None) -> str:
    """Never rounds a share to 0% or 100% unless it is so."""
    if share is None:
        return "–"
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def accuracy(results: Results) -> str:
    return "Accuracy" if results.data.classes else "R²"


def duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 1.5 * length:
            return f"about {float(f'{seconds / length:.1g}'):g} {unit}s"
    return "about a minute" if seconds > 40 else "under a minute"


def quality(value: float | None, measure: Measure) -> str:
    if value is None:
        return "–"
    return f"{value:.0f}%" if measure.unit == "%" else f"{value:.1f} {measure.unit}"


def beside(score: Score) -> str:
    """The second figure of a kind of data."""
    forms = {"ssim": "SSIM {:.2f}", "rouge2": "ROUGE-2 {:.0f}%", "node_types": "node types {:.0%}"}
    return "".join(form.format(value) for key, form in forms.items() if (value := getattr(score, key)) is not None)


def worst_mean(view: View, field: str) -> float | None:
    """The mean of a score's field over the samples behind `recovered`."""
    attempts = view.worst_attempts()
    total = sum(attempt.samples for attempt in attempts)
    return sum(getattr(attempt.score, field) * attempt.samples for attempt in attempts) / total if total else None


def between(ends: tuple[float, float] | None) -> str:
    return f"{percent(ends[0])} to {percent(ends[1])}" if ends else ""


def epsilon(value: float | None) -> str:
    """Rounded up, as a guarantee must be."""
    if value is None:
        return "none"
    return f"{math.ceil(value * 100 - 1e-9) / 100:.2f}" if value < 100 else f"{math.ceil(value):,}"


def size(count: int | None) -> str:
    return "–" if count is None else decimal(count)


def guarantee(given: Guarantee) -> str:
    whom = "the server" if given.against == "server" else "those who see only the released models"
    claim = f"{given.mechanism}: ε = {epsilon(given.epsilon)} at δ = {given.delta:g} for each {given.unit}"
    weak = ["An ε this large promises next to nothing."] if given.epsilon > USEFUL_EPSILON else []
    return " ".join([f"{claim}, against {whom}, where {given.relation}.", *given.conditions, *weak])


def defenses(policy: PolicyResult) -> str:
    places = {"client": policy.client, "server": policy.server}
    parts = [*policy.protocol, *(f"{place}: {', '.join(steps)}" for place, steps in places.items() if steps)]
    return "; ".join(parts) or "no defense"


def verdict(view: View) -> str:
    return "leaks (partial)" if view.verdict == "leaks" and not view.recovered else view.verdict


def leaked(view: View, results: Results) -> str:
    """As in "32 of 32 records recovered exactly"."""
    attempts, noun = view.worst_attempts(), kind_of(results.data.space).noun
    recovered, exact = (sum(getattr(a.score, field) for a in attempts) for field in ("recovered", "exact"))
    how = " exactly" if exact == recovered > 0 else f", {exact} of them exactly" if exact else ""
    return f"{recovered:,} of {sum(attempt.samples for attempt in attempts):,} {noun} recovered{how}"


def exposure(results: Results) -> list[str]:
    """What leaked without a defense."""
    control, stress = results.policies[CONTROL], results.stress_test
    if control.recovered is None:
        return [f"With no defense: {control.reason[0].lower()}{control.reason[1:]}"]
    if control.verdict == "leaks":
        partial = "" if control.recovered else ", but the guesses are nearer to the data than chance allows"
        sentences = [f"With no defense: {leaked(control, results)}{partial}."]
    elif control.recovered:
        sentences = [f"With no defense: {leaked(control, results)}, which is too few to rule out chance."]
    elif stress:
        least = f"{stress.smallest_sent:,} sample(s) or more"
        sentences = [f"With no defense, the attacks failed on the real updates, of {least}."]
    else:
        sentences = [f"With no defense: {control.reason[0].lower()}{control.reason[1:]}"]
    if stress and control.stress:
        sentences.append(
            f"The breaking point is {stress.breaking_point} samples an update, against {stress.smallest_sent:,} in the "
            f"smallest one sent: there, {leaked(control.stress, results)}. "
            "Policies are compared there, as a stress test."
        )
    elif stress and stress.tried:
        sentences.append("A stress test with fewer samples did not break it either. That is no proof of safety.")
    return sentences


def advice(results: Results) -> list[str]:
    """What is recommended, what it costs, and how far the evidence goes."""
    goal, control = results.experiment.get("goal"), results.policies[CONTROL]
    if not results.recommended:
        if goal:
            return ["No policy meets the goal."]
        none = ["No policy can be recommended: none was shown to resist."] if len(results.policies) > 1 else []
        return [*none, *_passed_over(results)]
    policy = results.policies[results.recommended]
    points = 100 * (control.accuracy - policy.accuracy)
    measure = "accuracy" if results.data.classes else "R²"
    cost = f"It costs {points:.1f} points of {measure}" if points >= 0.05 else f"It costs no {measure}"
    test = "meets the goal" if goal else "resisted"
    sentences = [
        f"Recommended: “{results.recommended}”, the most accurate policy that {test}.",
        f"{cost}: {percent(policy.accuracy)}, against {percent(control.accuracy)} with no defense.",
    ]
    if results.data.baseline is not None and control.accuracy <= results.data.baseline + LEARNED:
        sentences[-1] += " But a constant guess does as well, so train for longer before you weigh that cost."
    view = policy.confirmation or policy.decisive
    if view.interval:
        bound = percent(view.interval[1])
        sentences.append(f"Over {view.updates} attacked update(s), at most {bound} is recovered, with 95% confidence.")
        if view.interval[1] > 0.05 and not (goal and (goal["max_recovered"] or goal["max_epsilon"])):
            sentences[-1] += " Those are too few to sign for: set max_recovered in [goal], and more are attacked."
    if "leaks" in (policy.verdict, policy.decisive.verdict, view.verdict):
        sentences.append("It still leaks in part: the guesses are nearer to the data than chance allows.")
    if (found := policy.membership.get("received")) and found.epsilon_lower > 1:
        detected = percent(found.true_positive_rate)
        sentences.append(f"It does not hide who took part: the server detected {detected} of the planted records.")
    held = [given for given in policy.guarantees if given.epsilon == policy.epsilon]
    sentences.append(guarantee(held[0]) if held else "That is evidence, not a guarantee: the policy has no ε.")
    return sentences if goal else [*sentences, *_passed_over(results)]


def _passed_over(results: Results) -> list[str]:
    """With no goal even a faint trace rules a policy out, though its ε may allow for that."""
    least = results.policies[results.recommended].accuracy if results.recommended else -1.0
    partial = {
        name: policy
        for name, policy in results.policies.items()
        if policy.epsilon and policy.epsilon <= USEFUL_EPSILON and policy.accuracy > least
        if "leaks" in (policy.verdict, policy.decisive.verdict) and not (policy.recovered or policy.decisive.recovered)
    }
    if not partial:
        return []
    name = max(partial, key=lambda name: partial[name].accuracy)
    return [
        f"“{name}” reaches {percent(partial[name].accuracy)} and gave up no sample, but leaks in part, as its ε of "
        f"{epsilon(partial[name].epsilon)} allows. To accept that, set max_recovered or max_epsilon in [goal]."
    ]


def attendance(policy: PolicyResult) -> list[tuple[str, Round]]:
    """Each stretch of rounds with the same clients, and its first round."""
    stretches = (list(rounds) for _, rounds in groupby(policy.rounds, lambda entry: (entry.clients, entry.refused)))
    return [(str(own[0].round) + f" to {own[-1].round}" * (len(own) > 1), own[0]) for own in stretches]


def cautions(policy: PolicyResult) -> list[str]:
    notes, view = [], policy.decisive
    if policy.confirmation and policy.confirmation.verdict == "leaks" != view.verdict:
        notes.append(f"The further updates did leak. {policy.confirmation.reason}")
    elif view.verdict == "resisted" and view.p_value is not None and view.p_value < 0.05:
        notes.append(f"It resisted narrowly (p = {view.p_value:.2g}). More targets or rounds may well show a leak.")
    if split := policy.split:
        knows = "knows their weights" if split.knows_front else "knows their architecture, but not their weights"
        notes.append(
            f"Clients run the model up to its module {split.cut!r}, and the server {knows}. "
            "The gradients of those layers go undefended to a second party, whose view is not attacked."
        )
    if policy.server:
        notes.append("Server-side defenses act after the server has seen what was sent, so they cannot stop it.")
    for given in (given for given in policy.guarantees if given.unit == "record" or given.against == "server"):
        if (found := policy.membership.get("received")) and found.epsilon_lower > given.epsilon:
            notes.append(f"Canaries show an ε of at least {found.epsilon_lower:.2f}. Do not trust the accounted one.")
    if empty := [entry for entry in policy.rounds if not entry.clients]:
        notes.append(f"{len(empty)} round(s) changed nothing, the first being round {empty[0].round}.")
    if refusals := [(entry.round, *item) for entry in policy.rounds for item in entry.refused.items()]:
        server_round, client, reason = refusals[0]
        notes.append(
            f"{len(refusals)} update(s) were left out, the first from {client} in round {server_round}: {reason}."
        )
    if (rounding := max((entry.rounding or 0.0 for entry in policy.rounds), default=0.0)) > MAX_ROUNDING:
        notes.append(f"Secure aggregation's rounding was up to {rounding:.2%} of a sum, and may pass for a defense.")
    return notes
