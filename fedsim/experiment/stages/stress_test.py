"""The stress test. Where even the control resists, policies are compared on updates with fewer samples behind them."""

from collections.abc import Collection, Mapping, Sequence

from fedsim.core.results import FAINT, StressTest, View
from fedsim.experiment.executors.pool import Pool
from fedsim.experiment.jobs.probe import Probe
from fedsim.experiment.stages.attack_and_judge import Findings, judge, probe_all

SIZES = (2, 4, 8, 16, 32, 64, 128, 256)
BROKEN = 0.5
"""The share that the control must give up. Where it barely leaks, any policy would seem to resist."""


def is_needed(control: View, limit: float | None) -> bool:
    """Return whether the `control` gave up so little that the stress test should run.

    It is not needed where the attacks gave no result at all: fewer samples would not mend that.
    """
    return control.recovered is not None and control.beyond_chance <= min(FAINT if limit is None else limit, BROKEN)


def stress_test(pool: Pool, control: str, others: Sequence[str]) -> tuple[StressTest, dict[str, Findings]]:
    """Bisect for the largest of `SIZES` that breaks the `control`'s first round, and attack the `others` there."""
    spec, tried = pool.context.spec, dict[int, Findings]()
    smallest_sent = spec.public.policy(control).samples(min(spec.sizes))
    sizes = [size for size in SIZES if size < smallest_sent]
    while sizes:
        size = sizes[len(sizes) // 2]
        tried[size] = _probe(pool, [control], size)[control]
        sizes = [
            other for other in sizes if (other > size if tried[size].view.beyond_chance >= BROKEN else other < size)
        ]
    size = max(tried, key=lambda size: (min(tried[size].view.beyond_chance, BROKEN), size), default=0)
    if size and tried[size].view.beyond_chance >= BROKEN:  # bisection takes for granted that smaller updates leak too
        for smaller in sorted({SIZES[0], max(SIZES[0], size // 2)}.difference(tried)):
            tried[smaller] = _probe(pool, [control], smaller)[control]
    summary = StressTest(
        smallest_sent=smallest_sent,
        breaking_point=breaking_point({size: found.view.beyond_chance for size, found in tried.items()}),
        tried={size: tried[size].view.recovered for size in sorted(tried, reverse=True)},
    )
    if not (size and tried[size].view.beyond_chance):  # what failed, or leaked without proof, is evidence all the same
        size = max((size for size, found in tried.items() if _in_doubt(found.view)), default=0)
    if not size:
        return summary, {}
    return summary, {control: tried[size]} | _probe(pool, others, size, tried[size].broke)


def breaking_point(shares: Mapping[int, float]) -> int | None:
    """Return the size up to which every one that was tried is broken, and above which none is, if there is one."""
    broken = [size for size, share in shares.items() if share >= BROKEN]
    return max(broken) if broken and sorted(broken) == sorted(shares)[: len(broken)] else None


def updates_at(pool: Pool) -> int:
    """Return how many updates of each policy are attacked at one size."""
    return max(2, pool.context.spec.targets) * pool.context.spec.experiment.repeats


def _in_doubt(view: View) -> bool:
    return view.above_chance or bool(view.failures) or any(attempt.failure for attempt in view.attempts)


def _probe(pool: Pool, policies: Sequence[str], size: int, broke: Collection[str] | None = None) -> dict[str, Findings]:
    probes = {name: [Probe(name, number, size) for number in range(updates_at(pool))] for name in policies}
    attacked = probe_all(pool, f"stress test at {size} samples", probes)
    findings = {name: judge(pool.context, own, broke) for name, own in attacked.items()}
    for found in findings.values():
        found.view.stress_samples = size
    return findings
