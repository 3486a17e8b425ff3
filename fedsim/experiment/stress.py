"""The stress test. Where even the control resists, policies are compared on updates with fewer samples behind them."""

from collections.abc import Sequence

from fedsim.config import CONTROL
from fedsim.core.results import StressTest, View
from fedsim.experiment.audit import Findings, judge, probe_all
from fedsim.experiment.jobs import Outcome, Probe
from fedsim.experiment.pool import Pool

SIZES = (2, 4, 8, 16, 32, 64, 128, 256)
BROKEN = 0.5
"""The share that the control must give up. Where it barely leaks, any policy would seem to resist."""
USUAL_LIMIT = 0.05


def is_needed(control: View, limit: float | None) -> bool:
    """Not where the attacks gave no result at all: fewer samples would not mend that."""
    if control.recovered is None:
        return False
    return control.verdict != "leaks" or control.recovered <= min(USUAL_LIMIT if limit is None else limit, BROKEN)


def stress_test(pool: Pool, smallest_sent: int) -> tuple[StressTest, dict[str, Findings]]:
    """Bisects for the largest of `SIZES` that breaks the control's first round, and attacks every policy there."""
    sizes, tried = [size for size in SIZES if size < smallest_sent], dict[int, Findings]()
    while sizes:
        size = sizes[len(sizes) // 2]
        tried[size] = judge(pool.bench, _probe(pool, [CONTROL], size)[CONTROL])
        sizes = [other for other in sizes if (other > size if _share(tried[size]) >= BROKEN else other < size)]
    point = max(tried, key=lambda size: (min(_share(tried[size]), BROKEN), size), default=None)
    point = point if point and _share(tried[point]) else None
    shares = {size: tried[size].view.recovered for size in sorted(tried, reverse=True)}
    summary = StressTest(smallest_sent=smallest_sent, breaking_point=point, tried=shares)
    if not point:
        return summary, {}
    others = _probe(pool, [name for name in pool.bench.setup.experiment.policies if name != CONTROL], point)
    findings = {name: judge(pool.bench, outcomes, tried[point].broke) for name, outcomes in others.items()}
    return summary, {CONTROL: tried[point], **findings}


def _share(findings: Findings) -> float:
    return (findings.view.recovered or 0.0) if findings.view.verdict == "leaks" else 0.0


def _probe(pool: Pool, policies: Sequence[str], size: int) -> dict[str, list[Outcome]]:
    probes = {name: [Probe(name, number, size) for number in range(updates_at(pool))] for name in policies}
    return probe_all(pool, f"stress test at {size} samples", probes)


def updates_at(pool: Pool) -> int:
    """Of each policy, at one size."""
    return max(2, pool.bench.setup.targets) * pool.bench.setup.experiment.repeats
