"""`auto` on the transcripts of whole epochs, with its default steps. Each attack has one core.

python benchmarks/epochs.py DATA [--only adult,adam] [--steps N] [--plot docs/epochs.png]
"""

import dataclasses
import itertools
import time
from statistics import fmean

from matplotlib.figure import Figure
from torch import nn

from common import arguments, table, workers
from federations import Setting, simulate
from fedsim.attacks import attack_transcript, build_attack
from fedsim.data.dataset import Rows
from fedsim.defenses import Prune
from fedsim.kinds import kind_of
from fedsim.scoring.many_records import score_many
from fedsim.scoring.significance import MAX_DECOYS

SGD = {"batch_size": 50}
ADAM = SGD | {"optimizer": "adam", "lr": 1e-3}
MOMENTUM = {"batch_size": 32, "lr": 0.1, "momentum": 0.9}
PLOTTED_ROWS, PLOTTED_ROUNDS, PLOTTED_STEPS = (125, 250, 500, 1000, 2000), (1, 2, 8), 200


def setting(rows, **changes):
    return Setting(**{"rows": rows, "rounds": 8, "training": SGD} | changes)


def batch_norm(dropout):
    def build(inputs, classes):
        blocks = [
            (nn.Linear(width, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(dropout)) for width in (inputs, 256)
        ]
        return nn.Sequential(*itertools.chain(*blocks), nn.Linear(256, classes))

    return build


CASES = {
    "adult": ("Adult, 500 rows", setting(500)),
    "blind": ("The same with no reference", setting(500, reference=0)),
    "large": ("Adult, 2,000 rows, ten rounds", setting(2000, rounds=10)),
    "sum": ("The secure sum of 5 × 500 rows", setting(500, summed=True)),
    "large-sum": ("The secure sum of 5 × 2,000 rows, 30 rounds", setting(2000, summed=True, rounds=30)),
    "adam": ("Adult, 300 rows, Adam", setting(300, training=ADAM)),
    "batch-norm": ("The same with BatchNorm", setting(300, training=ADAM, model=batch_norm(0.0))),
    "dropout": ("The same with BatchNorm and dropout of 0.2", setting(300, training=ADAM, model=batch_norm(0.2))),
    "momentum": ("Adult, 300 rows, a rate of 0.1 with momentum", setting(300, training=MOMENTUM)),
    "pruned": ("Adult, 300 rows, 90% pruned", setting(300, defenses=(Prune(keep=0.1),))),
    "cifar": ("CIFAR-10, 500 images", setting(500, data="cifar10")),
    "mnist": ("MNIST, the secure sum of 3 × 200", setting(200, data="mnist", clients=3, summed=True, reference=3800)),
    "cnn": ("CIFAR-10, `cnn`, 256 images", setting(256, data="cifar10", model=("cnn", {}))),
    "sigma-0": ("Adult, 300 rows, DP-SGD, σ = 0", setting(300, dp_sgd={"sigma": 0.0})),
    "epsilon-4": ("Adult, 300 rows, DP-SGD, ε = 4", setting(300, dp_sgd={"epsilon": 4.0})),
}


def measure(folder, case, seed, steps):
    """Returns the score, the records, the seconds of processor time, and the name of the measure."""
    own = CASES[case][1] if isinstance(case, str) else case
    run = simulate(folder, own, seed)
    start = time.process_time()
    guess = attack_transcript(build_attack("auto", {"steps": steps} if steps else {}), run.transcript)
    seconds, seen = time.process_time() - start, run.transcript[0]
    kind, records = kind_of(seen.space), Rows.join([run.members, run.outsiders[:MAX_DECOYS]])
    scored, _ = score_many(kind, guess, records.inputs[None], records.labels, len(run.members), seen.task)
    return scored.score, len(run.members), seconds, kind.measure.unit


def row(title, results):
    scores, (count, *_), seconds, (unit, *_) = zip(*results, strict=True)
    sure, right = (sum(getattr(score, key) or 0 for score in scores) for key in ("sure", "sure_right"))
    return [
        title,
        ", ".join(f"{score.recovered / count:.1%}" for score in scores),
        f"{fmean(score.chance for score in scores):.1%}",
        f"{fmean(score.quality for score in scores):.1f} {unit}",
        f"{sure / count / len(scores):.0%}",
        f"{right / sure:.1%}" if sure else "",
        f"{fmean(seconds):.0f} s",
    ]


def plot(pool, options):
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for rounds in PLOTTED_ROUNDS:
        cases = [dataclasses.replace(setting(rows), rounds=rounds) for rows in PLOTTED_ROWS]
        jobs = [pool.submit(measure, options.data, case, options.seeds[0], PLOTTED_STEPS) for case in cases]
        shares = [100 * score.recovered / count for score, count, *_ in (job.result() for job in jobs)]
        axes.plot(PLOTTED_ROWS, shares, marker="o", label=f"{rounds} round{'s' * (rounds > 1)}")
    axes.set(xscale="log", xlabel="Rows of the client", ylabel="Recovered, %", ylim=(0, 100))
    axes.set_title(f"Adult, SGD, a short search of {PLOTTED_STEPS} steps", fontsize=10)
    axes.set_xticks(PLOTTED_ROWS, [f"{rows:,}" for rows in PLOTTED_ROWS])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(options.plot, dpi=120)


if __name__ == "__main__":
    options = arguments(__doc__, 3, only=",".join(CASES), steps=0, plot="")
    with workers() as pool:
        started = {
            case: [pool.submit(measure, options.data, case, seed, options.steps) for seed in options.seeds]
            for case in filter(None, options.only.split(","))
        }
        heading = ["Case", "Recovered", "Chance", "Quality", "Sure", "Of those, right", "Time"]
        table(heading, (row(CASES[case][0], [job.result() for job in jobs]) for case, jobs in started.items()))
        if options.plot:
            plot(pool, options)
