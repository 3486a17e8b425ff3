"""The share of a batch that `exact` recovers from an untrained MLP, by batch size and width.

python benchmarks/capacity.py DATA [--seeds 1] [--plot FILE]
"""

import functools
import statistics

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from common import arguments, batch, model, observe, psnr, table, workers
from fedsim.attacks import build_attack, run_attack

WIDTHS = (128, 256, 512)
FILLS = (0.125, 0.25, 0.375, 0.5, 0.625)
"""Samples for each unit."""


def shares(args, width, size, seed):
    inputs, labels = batch(args.data, size, seed)
    seen = observe(model(args.data, f"mlp{width}", seed), inputs, labels)
    scores = psnr(run_attack(build_attack("exact", {"steps": 200}), seen).inputs, inputs)
    return [int((scores > least).sum()) / size for least in (60, 20)]


def draw(results, path):
    figure = Figure(figsize=(8, 3), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for index, (axes, title) in enumerate(zip(panels, ("Exact", "Readable (20 dB)"), strict=True)):
        for width in WIDTHS:
            points = [(size, found[index]) for (w, size), found in results.items() if w == width]
            axes.plot(*zip(*points, strict=True), marker="o", label=f"width {width}")
        axes.set(title=title, xlabel="Batch size")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    args = arguments(__doc__, seeds=1, plot="capacity.png")
    cases = [(width, round(fill * width)) for width in WIDTHS for fill in FILLS]
    with workers() as pool:
        pending = {case: pool.map(functools.partial(shares, args, *case), args.seeds) for case in cases}
        results = {case: list(map(statistics.mean, zip(*found, strict=True))) for case, found in pending.items()}
    table(("Width", "B", "Exact", "Readable"), ((*case, *(f"{s:.0%}" for s in r)) for case, r in results.items()))
    draw(results, args.plot)
