"""Quality against batch size, noise, depth and pruning, as tables and one plot. Each attack has one core.

python benchmarks/findings.py DATA [--seeds 1 2 3] [--steps 300] [--plot docs/findings.png]
"""

import functools
import statistics
from dataclasses import dataclass

from matplotlib.figure import Figure

from common import arguments, batch, measure, model, observe, table, workers
from fedsim.attacks import build_attack

ATTACKS = {
    "cosine": ("cosine", {}),
    "cosine, no mask": ("cosine", {"masked": False}),
    "soft linear": ("linear", {"mode": "soft"}),
    "soft affine": ("affine", {"mode": "soft"}),
    "soft affine, 2B": ("affine", {"mode": "soft", "overestimate": 2}),
    "hard affine": ("affine", {"unmix": False}),
    "hard affine, 2B": ("affine", {"unmix": False, "overestimate": 2}),
    "auto": ("auto", {}),
}
PAPER = ("cosine", "soft linear", "soft affine", "hard affine", "auto")


@dataclass(frozen=True)
class Case:
    name: str = "mlp512"
    epochs: int = 20
    size: int = 16
    snr: float | None = None
    keep: float | None = None


SWEEPS = {
    "Trained mlp512, by batch size": ({size: Case(size=size) for size in (16, 32, 64, 128)}, PAPER),
    "Trained mlp512, overestimated": (
        {size: Case(size=size) for size in (16, 32)},
        ("soft affine", "soft affine, 2B", "hard affine", "hard affine, 2B"),
    ),
    "Trained mlp512, B = 16, by SNR in dB": ({snr: Case(snr=snr) for snr in (20, 10, 0)}, PAPER),
    "Untrained mlp512, by batch size": (
        {size: Case(epochs=0, size=size) for size in (1, 4, 16, 64)},
        ("cosine", "auto"),
    ),
    "Untrained, B = 16, by hidden layers": ({n: Case(f"mlp-depth{n}", 0) for n in (1, 2, 4, 8)}, ("cosine", "auto")),
    "Untrained mlp512, B = 16, by % pruned": (
        {share: Case(epochs=0, keep=1 - share / 100 if share else None) for share in (0, 50, 90, 99)},
        ("cosine", "cosine, no mask", "auto"),
    ),
}


def psnr(args, job):
    case, label, seed = job
    inputs, labels = batch(args.data, case.size, seed)
    seen = observe(
        model(args.data, case.name, seed, case.epochs), inputs, labels, snr=case.snr, keep=case.keep, seed=seed
    )
    name, settings = ATTACKS[label]
    return measure(build_attack(name, {"steps": args.steps, "seconds": 90.0, **settings}), seen, inputs, labels).psnr


def draw(axes, title, columns, rows):
    for label, values in rows.items():
        axes.plot(
            list(map(str, columns)),
            [min(v, 60) for v in values],
            "o-",
            color=f"C{list(ATTACKS).index(label)}",
            label=label,
        )
    axes.axhline(20, color="grey", linestyle=":")
    axes.set(title=title, ylabel="PSNR in dB (60: exact)", ylim=(8, 62))
    axes.legend(fontsize=8)


if __name__ == "__main__":
    args = arguments(__doc__, seeds=3, steps=300, plot="findings.png")
    model(args.data, "mlp512", 0, 20)  # trains it once, before the workers need it
    figure, done = Figure(figsize=(13, 7), layout="constrained"), {}
    with workers() as pool:
        for axes, (title, (cases, labels)) in zip(figure.subplots(2, 3).flat, SWEEPS.items(), strict=True):
            jobs = [(case, label, seed) for case in cases.values() for label in labels for seed in args.seeds]
            jobs = [job for job in jobs if job not in done]
            done.update(zip(jobs, pool.map(functools.partial(psnr, args), jobs), strict=True))
            rows = {
                a: [statistics.median(done[case, a, seed] for seed in args.seeds) for case in cases.values()]
                for a in labels
            }
            table((title, *cases), ((label, *(f"{value:.1f}" for value in values)) for label, values in rows.items()))
            print()
            draw(axes, title, cases, rows)
    figure.savefig(args.plot, dpi=80)
