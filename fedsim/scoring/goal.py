"""Decides whether a policy meets the goal, and which to recommend."""

from collections.abc import Callable, Mapping, Sequence

from fedsim.config import CONTROL, Goal
from fedsim.core.results import ALL_ROUNDS, FAINT, MEANINGFUL_EPSILON, PERPLEXITY, PolicyResult, View
from fedsim.scoring.guarantees import best_guarantee
from fedsim.scoring.inference_limits import attribute_shortfall, membership_shortfall, usual_membership_shortfall
from fedsim.scoring.intervals import share_interval, updates_needed, upper_bound
from fedsim.scoring.tally import tallies, transcript_interval, update_shares
from fedsim.scoring.tampering_limits import tampering_shortfall
from fedsim.scoring.verdict import conclude

CHUNK = 12
"""The most further updates that are attacked before the bound is looked at again."""
_UNDEFENDED = "With no defense, a low share shows only that these attacks are too weak here."

Confirm = Callable[[str, int], View]
"""A function that attacks a given number of further updates of a policy, the earlier further ones included."""


def recommend(policies: Mapping[str, PolicyResult], goal: Goal | None, confirm: Confirm, most: int) -> str | None:
    """Return the most useful policy that meets the goal, and note on each policy why it does or does not.

    Only the best candidate so far is worth further attacks, of up to `most` updates in all.
    """
    limits, best = goal or Goal(), None
    for name, policy in sorted(policies.items(), key=lambda item: -item[1].merit):
        reason = shortfall(name, policies, limits) or tampering_shortfall(policy, limits)
        meets: bool | None = reason is None
        if meets and (limit := limits.max_recovered) is not None and limit < 1:
            meets, whole = _transcripts_support(policy, limit)
            reason = whole
            if meets and _rests_on_updates(policy, policies[policy.control]):
                shares = (
                    update_shares(policy.compared.attempts) if best else _gather(name, policy, limit, confirm, most)
                )
                meets, reason = _supported(shares, limit, most, stressed=bool(policy.stress))
                reason = f"{reason} {whole}" if meets and whole else reason
                if best and not meets:
                    meets, reason = (
                        None,
                        "It was not attacked further, since a better model meets the goal.",
                    )
                elif policy.confirmation and policy.confirmation.unfair:
                    meets, reason = False, f"The further attacks were inconclusive. {policy.confirmation.unfair}"
        if goal:
            policy.meets_goal, policy.goal_reason = meets, reason or "It is within every limit."
        else:
            policy.passed_over = reason
        best = best or (name if meets else None)
    return best


def shortfall(name: str, policies: Mapping[str, PolicyResult], goal: Goal) -> str | None:
    """Return what rules the policy out, however many more updates are attacked."""
    policy = policies[name]
    if policy.accuracy is None or policy.diverged:
        return f"Its training diverged: {policy.diverged}." if policy.diverged else "Its training failed."
    if goal.max_accuracy_loss is not None:
        control = policies[policy.yardstick(policies, CONTROL)]
        if control.accuracy is None or control.diverged:
            return "The control's training diverged, so the loss of accuracy is unknown."
        if (loss := policy.loss_against(control)) > goal.max_accuracy_loss + 1e-9:
            if policy.utility and policy.utility.metric == PERPLEXITY:
                return f"Its perplexity rises by {loss:.1%}, more than {100 * goal.max_accuracy_loss:g}%."
            lost = "accuracy" if not policy.utility else "R²" if policy.utility.is_error else policy.utility.name
            return f"It loses {100 * loss:.1f} points of {lost}, more than {100 * goal.max_accuracy_loss:g}."
    if goal.max_epsilon is not None and (reason := _epsilon_shortfall(policy, goal.max_epsilon)):
        return reason
    if goal.max_membership is not None and (reason := membership_shortfall(policy, goal.max_membership)):
        return reason
    if goal.max_attribute_gain is not None and (reason := attribute_shortfall(policy, goal.max_attribute_gain)):
        return reason
    limits = (goal.max_membership, goal.max_attribute_gain)
    if name == policy.control and any(limit is not None and limit < 1 for limit in limits):
        return _UNDEFENDED
    if goal.max_recovered is not None:
        if (limit := goal.max_recovered) >= 1:
            return None
        return _recovery_shortfall(name, policies, limit) or _weak_control(policies[policy.control].compared, limit)
    if (goal.max_epsilon, goal.max_membership, goal.max_attribute_gain) != (None, None, None):
        return None
    recovery, membership = _usual_recovery_shortfall(name, policies), usual_membership_shortfall(policy)
    decisive = recovery if policy.evidence in policy.weighed() else membership
    return decisive or recovery or membership or _void(policy)


def _usual_recovery_shortfall(name: str, policies: Mapping[str, PolicyResult]) -> str | None:
    """Return what the reconstructions hold against the policy where no goal limits its privacy, or None.

    A faint trace can be a picture that is only just too blurred to count. So it passes only under a meaningful ε, or
    where the members were measured, and few were found.
    """
    policy = policies[name]
    views = policy.weighed().values()
    if all(view.verdict == "resisted" for view in views):
        return None
    if reason := _recovery_shortfall(name, policies, FAINT):
        return reason
    given, found = best_guarantee(policy), policy.members
    if given and not given.too_weak and given.epsilon <= MEANINGFUL_EPSILON:
        return None
    if found and not (found.unfair or found.too_few_outsiders):
        return None
    return "It leaks in part, and neither an ε nor a measure of its membership shows that the leak is faint."


def _void(policy: PolicyResult) -> str | None:
    return next((f"Its ε is void: {given.void}." for given in policy.guarantees if given.void), None)


def _epsilon_shortfall(policy: PolicyResult, limit: float) -> str | None:
    if not (given := best_guarantee(policy)):
        return _void(policy) or "It has no ε that holds against the server."
    if given.too_weak:
        return f"Its {given.too_weak}."
    return f"Its ε of {given.epsilon:,.2f} is above {limit:g}." if given.epsilon > limit else None


def _recovery_shortfall(name: str, policies: Mapping[str, PolicyResult], limit: float) -> str | None:
    """Return why the policy cannot meet the `limit` on the share recovered, or None.

    This reads the counts and the fairness of the fight, and not the verdict: a faint leak must excuse nothing.
    """
    policy = policies[name]
    places = {"received": "", "stress": " in the stress test", "released": " from the released models"}
    for title, view in policy.views().items():
        # A small site that gave up all its records must not vanish in the sum over the targets.
        each = [own for x in tallies(view.attempts) for own in (x, *(x.parts if x.round == ALL_ROUNDS else ()))]
        over = [tally for tally in each if tally.above_chance and tally.share - tally.chance > limit]
        if over and title in places:
            share = max(tally.share for tally in over)
            return f"{share:.0%} of the samples were recovered{places[title]}, which is above the limit."
    if name == policy.control:
        return _UNDEFENDED
    if unfair := policy.unfair or policy.compared.unfair:
        return f"The attacks on it were inconclusive. {unfair}"
    control = policies[policy.control].compared
    if not (control.verdict == "leaks" and control.above_chance):
        return "The attacks recovered nothing even from the control, so they cannot vouch for any policy."
    if _only_from_transcripts(control) and (policy.no_transcript or not transcript_interval(policy.attempts)):
        return "Only the attack on the transcript recovered anything from the control, and it does not apply here."
    return None


def _weak_control(control: View, limit: float) -> str | None:
    """Return why attacks that keep even the `control` within the `limit` say nothing of that limit, or None."""
    if (share := control.beyond_chance) > min(limit, FAINT):
        return None
    return f"The attacks recovered only {share:.1%} beyond chance even from the control, so they cannot vouch for it."


def _only_from_transcripts(control: View) -> bool:
    return {tally.round for tally in tallies(control.attempts) if tally.above_chance} == {ALL_ROUNDS}


def _rests_on_updates(policy: PolicyResult, control: PolicyResult) -> bool:
    """Return whether single updates must support a limit too.

    They need not where they are too large for their attack, or gave it nothing even with no defense.
    """
    covered = [attempt.covered for attempt in policy.compared.attempts if attempt.round != ALL_ROUNDS]
    return not (_only_from_transcripts(control.compared) or (covered and all(covered)))


def _transcripts_support(policy: PolicyResult, limit: float) -> tuple[bool, str | None]:
    """Return whether the bound on the share recovered from the transcripts, if any, is within the `limit`, and why."""
    if not (found := transcript_interval(policy.attempts)):
        return True, None
    records, (_, bound) = found
    text = f"Of the {records:,} records in its transcripts, at most {bound:.1%} are recovered beyond chance"
    if bound <= limit:
        return True, f"{text}, with 95% confidence."
    advice = "for a closer bound, raise adversary.targets or data.holdout"
    return False, f"{text}, with 95% confidence. That does not support {100 * limit:g}%: {advice}."


def _gather(name: str, policy: PolicyResult, limit: float, confirm: Confirm, most: int) -> list[float]:
    first = shares = update_shares(policy.compared.attempts)
    further = 0
    while (needed := updates_needed(shares, limit, most - further - len(first) + len(shares))) and needed > len(shares):
        further += min(CHUNK, needed - len(shares))
        view = policy.confirmation = confirm(name, further)
        shares = [*first, *update_shares(view.attempts)]
        view.updates, view.interval = len(shares), share_interval(shares)
        conclude(policy)
        if view.unfair:
            break
    return shares


def _supported(shares: Sequence[float], limit: float, most: int, *, stressed: bool) -> tuple[bool, str]:
    bound = upper_bound(shares)
    updates = f"{len(shares)} attacked updates{' of the stress test' * stressed}"
    found = f"Over {updates}, at most {bound:.1%} is recovered beyond chance, with 95% confidence."
    if bound <= limit:
        return True, found
    if sum(shares) > limit * len(shares):
        return False, f"{found} That is above the limit."
    return False, f"{found} Up to {most} updates are too few to support {100 * limit:g}%: raise adversary.max_updates."
