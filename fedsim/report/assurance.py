"""The third answer of a report: the limits, and what is guaranteed, what was only tested and what was not."""

from dataclasses import dataclass

from fedsim.config import CONTROL
from fedsim.core.results import FAINT, FALSE_POSITIVES, PERPLEXITY, Guarantee, Members, PolicyResult, Results
from fedsim.report import headlines, threats, words
from fedsim.report.scale import Scale
from fedsim.report.words import counted, listed, percent

TELLING = 0.25
"""The largest upper bound that is quoted, unless a limit is higher. A wider one says only that tests were few."""
_PRIVACY = ("max_recovered", "max_membership", "max_attribute_gain", "max_epsilon")
_INCONCLUSIVE = "This test settled nothing, so it shows no safety."


@dataclass(frozen=True)
class Assurance:
    limits: str
    guaranteed: list[str]
    tested: list[str]
    untested: list[str]
    bound: str = ""
    """The sentence of `tested` on how much more these attacks might recover, if there is one."""


def assurance(results: Results) -> Assurance:
    """Return the answer for the recommended policy, or for the run as a whole where there is none."""
    if not results.recommended:
        return Assurance(_limits(results), *_of_no_policy(results), _untested(results, results.policies[CONTROL]))
    policy = results.policies[results.recommended]
    parts = _guaranteed(policy), _tested(policy, results), _untested(results, policy)
    return Assurance(_limits(results), *parts, _bound(policy, results))


def _limits(results: Results) -> str:
    goal = {key: value for key, value in results.settings("goal").items() if value is not None}
    usual = {"max_recovered": FAINT} | (
        {"max_membership": FAINT} if results.settings("adversary").get("members") else {}
    )
    sentences = [f"The goal of this audit requires {_required(goal, results)}."] if goal else []
    if not any(key in goal for key in _PRIVACY):
        first_release = "members" not in results.settings("adversary")
        required = "that these attacks find no leak" if first_release else _required(usual, results)
        sentences.append(f"No limit on privacy was set, so the usual rule applies. It requires {required}.")
    return " ".join(sentences)


def _required(limits: dict[str, float], results: Results) -> str:
    scale, records = Scale.of(results), headlines.noun(results)
    forms = {
        "max_recovered": f"at most {{:g}}% of the {records} are recovered beyond chance",
        "max_membership": f"at most {{:g}}% of the training {records} can be picked out of a list",
        "max_attribute_gain": "a guess at a hidden detail gains at most {:g} percentage points",
    }
    parts = [form.format(100 * limits[key]) for key, form in forms.items() if key in limits]
    if (loss := limits.get("max_accuracy_loss")) is not None:
        scale = Scale(results) if scale.metric == "rmse" else scale
        amount = f"{100 * loss:g} percentage points" if scale.show(0.5).endswith("%") else f"{loss:g}"
        change = f"rises by at most {100 * loss:g}%" if scale.name == PERPLEXITY else f"falls by at most {amount}"
        parts.append(f"the model's score ({scale.name}) {change}")
    if (epsilon := limits.get("max_epsilon")) is not None:
        parts.append(f"there is a mathematical guarantee whose ε is at most {epsilon:g} (a smaller ε is stronger)")
    return listed(f"that {part}" for part in parts)


def _guaranteed(policy: PolicyResult) -> list[str]:
    void = [f"A guarantee that it claimed is void, since {given.void}." for given in policy.guarantees if given.void]
    held = [given for given in policy.guarantees if not given.void]
    own = [given for given in held if given.against == "server" and given.epsilon == policy.epsilon]
    if not own:
        others = ["Its guarantee holds only against those who see the shared model, and not the updates."] * bool(held)
        return ["Nothing against the server. A better attack than these may succeed.", *others, *void]
    left = policy.tampered and policy.tampered.best_guarantee
    if left and left.epsilon > own[0].epsilon:
        void.append(f"If the server cheats, ε is {words.epsilon(left.epsilon)} instead.")
    return [*_promise(own[0], policy.ceiling), *void]


def _promise(given: Guarantee, ceiling: float | None) -> list[str]:
    unit = "record" if given.unit == "record" else "site's data"
    sentences = [
        f"Differential privacy, a proven limit on what the server can learn of any one {unit}, of strength "
        f"ε\N{NBSP}=\N{NBSP}{words.epsilon(given.epsilon)} (smaller is stronger), with an allowance for failure (δ) of "
        f"1 in {1 / given.delta:,.0f}."
    ]
    if given.too_weak:
        sentences.append("That allowance is too large for this data: whole records could be given away.")
    elif given.epsilon > words.USEFUL_EPSILON or (ceiling or 0.0) >= 0.99:
        sentences.append("An ε this large promises next to nothing.")
    elif ceiling is not None:
        sentences.append(
            f"So no attack, now or later, can pick more than {words.ceiling(ceiling)} of the records that were trained "
            f"on out of a list, unless it wrongly picks over {FALSE_POSITIVES:.0%} of the others."
        )
    conditions = " ".join(given.conditions).replace("client", "site")
    return [*sentences, f"It holds only if the noise stays secret. {conditions}".strip()]


def _tested(policy: PolicyResult, results: Results) -> list[str]:
    sentences = [headlines.recovery(policy.received, results) + f" {_INCONCLUSIVE}" * bool(policy.unfair)]
    if policy.stress:
        explained = bool(results.policies[CONTROL].stress)
        sentences.append(headlines.stress_test(policy.stress, results, explained=explained))
    sentences[-1] = f"{sentences[-1]} {_bound(policy, results)}".strip()
    if policy.members:
        sentences.append(_membership(policy.members, policy.ceiling, results))
    sentences += headlines.guessed(policy)
    for verdict, outcome in (("resisted", "was not shown to beat guesswork"), ("inconclusive", "settled nothing")):
        if names := listed(f"“{name}”" for name, own in policy.attributes.items() if own.verdict == verdict):
            sentences.append(f"The attack on {names}, given the rest of a record, {outcome}.")
    if (final := policy.final_model) and final.verdict != "inconclusive":
        sentences.append(f"From the finished model alone, an attacker {headlines.picked(final, results)}.")
    elif final:
        sentences.append("The attack on the finished model alone settled nothing.")
    if policy.tampered:
        sentences.append(headlines.tampering(policy.tampered, results))
    return sentences + words.canary_warning(policy)


def _bound(policy: PolicyResult, results: Results) -> str:
    """Say how much these attacks might recover if they went on. That is never what they did recover."""
    view = policy.confirmation or policy.compared
    if policy.unfair or view.unfair or not view.interval:
        return _INCONCLUSIVE if view.unfair and not policy.unfair else ""
    unit = counted(view.records, "record") if view.records else counted(view.updates, "update")
    unit += " of the stress test" * bool(view.stress_samples)
    limit = results.settings("goal").get("max_recovered") or 0.0
    if view.interval[1] > max(TELLING, limit if limit < 1 else 0.0):
        return "" if view.above_chance else f"Trying only {unit} cannot rule out that others leak."
    most = f"under {percent(view.interval[1])} beyond chance"
    return f"After {unit}, we are 95% sure that these attacks would recover {most}."


def _membership(found: Members, ceiling: float | None, results: Results) -> str:
    if found.true_positive_rate is None and found.above_chance:
        return headlines.roughly_picked(found, results)
    if found.true_positive_rate is None or not found.interval:
        why = ", as too few records were kept out of training to compare with" * found.too_few_outsiders
        return f"Whether the server can tell whose data was used could not be measured{why}."
    sentence = f"The server {headlines.picked(found, results)}."
    if found.verdict == "inconclusive":
        return f"{sentence} {_INCONCLUSIVE}"
    if ceiling is not None and found.true_positive_rate > ceiling:
        return f"{sentence} With so few, luck can put the share above the guarantee."
    if ceiling is not None and found.interval[1] > ceiling:
        return sentence
    return f"{sentence} We are 95% sure that the true share is under {percent(found.interval[1])}."


def _of_no_policy(results: Results) -> tuple[list[str], list[str]]:
    held = [f"“{name}”" for name, policy in results.policies.items() if policy.epsilon is not None]
    others = [f"A guarantee would come with {listed(held[:3])}{', among others' * (len(held) > 3)}."]
    return (
        ["Nothing, since no policy is recommended.", *others * bool(held)],
        [*(f"Whether {threat.question}." for threat in threats.tested(results)), "The table below has the results."],
    )


def _untested(results: Results, policy: PolicyResult) -> list[str]:
    sentences = [f"Whether {threat.question}." for threat in threats.THREATS if not threat.read(policy)]
    sentences += [
        "An attacker with more data of its own, more time or better attacks.",
        "What the finished model gives away besides whose data was used.",
    ]
    attacked = {site for attempt in policy.attempts if attempt.score for site in (attempt.client, *attempt.sites)}
    if spared := len(results.data.sites.keys() - attacked):
        sentences.append(f"The real updates of {spared:,} of the {len(results.data.sites):,} sites.")
    sentences += results.app.not_tested if results.app else []
    if words.failures(policy):
        sentences.append("Parts of the audit that failed or were cut short, which are named below.")
    return sentences
