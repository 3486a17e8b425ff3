"""Ranks a policy's sites, columns and groups by how far above chance they are exposed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fedsim.core.results import Attempt, Found, PolicyResult, Results, View
from fedsim.kinds import Kind
from fedsim.report.words import has_labels, quality


@dataclass(frozen=True)
class Share:
    name: str
    hits: int
    total: int
    chance: float | None
    chance_counts: str = ""
    is_label: bool = False

    @property
    def share(self) -> float:
        return self.hits / self.total

    @property
    def excess(self) -> float:
        """The share above chance. Where chance was not measured, all of it counts."""
        return self.share - (self.chance or 0.0)


@dataclass(frozen=True)
class Ranking:
    title: str
    heading: str
    """What each row is."""
    note: str
    shares: list[Share]
    untested: list[str] = field(default_factory=list)

    @property
    def ranked(self) -> list[Share]:
        return sorted(self.shares, key=lambda own: -own.excess)


def rankings(results: Results, policy: PolicyResult) -> list[Ranking]:
    """Return every ranking that has a row. Those of the stress test come last, and say so."""
    members, sites = policy.members, results.data.sites
    found = [_recovered_by_site(results, policy, "")]
    if members:
        untested = [site for site in sites if site not in members.sites]
        found.append(Ranking("Members found, by site", "Site", _MISTAKEN, _members(members.sites), untested))
    found += [_parts(results, policy, ""), _cells(results, policy, ""), _attributes(results, policy)]
    for column, groups in members.groups.items() if members else ():
        found.append(Ranking(f"Members found, by {column}", "Group", _MISTAKEN, _members(groups)))
    if stress := policy.stress:
        found += [rank(results, stress, ", in the stress test") for rank in (_recovered_by_site, _parts, _cells)]
    return [ranking for ranking in found if ranking.shares]


def most_exposed(view: View, kind: Kind) -> Attempt | None:
    """Return the attempt that came nearest to any one sample."""
    scored = [(attempt.score, attempt) for attempt in view.attempts if attempt.score]
    sign = -1 if getattr(kind, "main", kind).smaller_is_nearer else 1
    return max(scored, key=lambda pair: (pair[0].recovered > 0, sign * pair[0].most_exposed))[1] if scored else None


_MISTAKEN = "Chance is the share of the outsiders who were taken for members."


def _members(counts: Mapping[str, Found]) -> list[Share]:
    return [
        Share(name, own.found, own.members, own.mistaken / own.outsiders, f"{own.mistaken:,} of {own.outsiders:,}")
        if own.outsiders
        else Share(name, own.found, own.members, None)
        for name, own in counts.items()
        if own.members
    ]


def _recovered_by_site(results: Results, view: View, where: str) -> Ranking:
    shares: dict[str, list[Share]] = {}
    for attempt in view.attempts:
        if score := attempt.score:
            for site, (hits, total) in (attempt.sites or {attempt.client: (score.recovered, attempt.samples)}).items():
                shares.setdefault(site, []).append(Share(site, hits, total, score.chance))
    worst = [max(own, key=lambda share: (share.excess, share.total)) for own in shares.values()]
    note = "Each site's figure is from the attack that recovered most of it. Chance is what that attack gets of decoys."
    untested = [site for site in results.data.sites if site not in shares]
    return Ranking(f"Records recovered, by site{where}", "Site", note, worst, untested)


def _parts(_: Results, view: View, where: str) -> Ranking:
    """Rank the further parts of a record, such as its mask or a second input."""
    scored = [(attempt.score, attempt.samples) for attempt in view.worst_attempts() if attempt.score]
    shares, notes = [], []
    for name in dict.fromkeys(name for score, _ in scored for name in score.parts):
        own = [(score.parts[name], samples) for score, samples in scored if name in score.parts]
        total, measure = sum(samples for _, samples in own), own[0][0].measure
        chance, near, decoys = (
            sum((getattr(part, key) or 0.0) * samples for part, samples in own) / total
            for key in ("chance", "quality", "decoy_quality")
        )
        shares.append(Share(name, sum(part.recovered for part, _ in own), total, chance))
        means = f"{quality(near, measure)}, against {quality(decoys, measure)} for decoys"
        notes.append(f"“{name}” is recovered with {measure.rule}. Its mean {measure.name} is {means}.")
    return Ranking(f"Parts of a record recovered{where}", "Part", " ".join(notes), shares)


def _cells(results: Results, view: View, where: str) -> Ranking:
    scored = [(attempt.score, attempt.samples) for attempt in view.worst_attempts() if attempt.score]
    total, data = sum(samples for _, samples in scored), results.data
    shares = [
        Share(
            column,
            round(sum((score.columns or {})[column] * samples for score, samples in scored)),
            total,
            sum((score.decoy_columns or {}).get(column, 0.0) * samples for score, samples in scored) / total,
        )
        for column in (scored and scored[0][0].columns) or ()
    ]
    note = "Chance is what the same guesses get right of decoys. " * bool(shares)
    if results.settings("adversary").get("grant_labels"):
        note += "The label is left out, since the attacker was given it."
    elif scored and has_labels(data.space):
        commonest = data.baseline if data.classes and data.utility == "accuracy" else None
        hits = round(sum(score.labels_right * samples for score, samples in scored))
        shares.append(Share(_label(results), hits, total, commonest, is_label=True))
        note += "The label's chance is the share of its commonest value." * (commonest is not None)
    return Ranking(f"Values right in the reconstructions, by column{where}", "Column", note, shares)


def _attributes(results: Results, policy: PolicyResult) -> Ranking:
    shares = [
        Share(name, round(own.accuracy * own.members), own.members, own.baseline, is_label=name == _label(results))
        for name, own in policy.attributes.items()
        if own.accuracy is not None
    ]
    note = "The attacker knows the rest of the record. Chance is what guesswork gets without any leak."
    return Ranking("Hidden values guessed right, by column", "Column", note, shares)


def _label(results: Results) -> str:
    return results.data.space.target.name if results.data.space.target else "label"
