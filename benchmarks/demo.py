"""Times the demo, and draws the README's picture from its results.

python benchmarks/demo.py docs/demo.png
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure

from fedsim.core.gallery import load_gallery
from fedsim.experiment.run_folder import GALLERY, load_results
from fedsim.report import words


def draw(folder, path):
    results, gallery = load_results(folder), load_gallery(folder / GALLERY)
    figure = Figure(figsize=(9, 0.95 * len(gallery)), layout="constrained")
    for axes, (name, pairs) in zip(figure.subplots(len(gallery)), gallery.items(), strict=True):
        policy = results.policies[name]
        sides = (results.data.space.decode(side[:: max(1, len(side) // 16)]) for side in (pairs.truth, pairs.guess))
        rows = [torch.cat(list(side[:, 0]), dim=1) for side in sides]
        axes.imshow(torch.cat(rows), cmap="gray", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[14, 42], yticklabels=["client's", "server's"])
        axes.tick_params(length=0, labelsize=8)
        shares = f"{words.percent(policy.recovered)} recovered\n{words.percent(policy.accuracy)} accuracy"
        text = f"{name}: {words.verdict(policy)}\n{shares}"
        colour = "#14632f" if policy.verdict == "resisted" else "#a3170e"
        axes.text(1.015, 0.5, text, transform=axes.transAxes, va="center", color=colour)
    figure.savefig(path, dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fedsim", "demo", "--out", out], check=True)
        gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        print(f"{time.perf_counter() - start:.0f} s, {gigabytes:.1f} GB at the peak")
        draw(Path(out), sys.argv[1])
