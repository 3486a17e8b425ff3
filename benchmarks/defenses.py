"""Every defense on Adult, or far more slowly on CIFAR-10, as a whole experiment on one core.

python benchmarks/defenses.py DATA [--seeds 1] [--only cifar10] [--policies REGEX] [--rows N] [--steps 200] [--out DIR]

DATA also holds adult/adult.data and adult/adult.test.
"""

import functools
import re
import tempfile
import tomllib
from pathlib import Path

from common import SPACE, arguments, table, workers
from fedsim.config import Experiment
from fedsim.experiment.run import draw_report, run_experiment
from fedsim.experiment.spec.auditor import prepare
from fedsim.report import real_records, words

ADULT = tomllib.loads((Path(__file__).parents[1] / "examples/adult.toml").read_text())["data"]
DATA = {
    "cifar10": {"source": "cifar10/train.parquet", "mean": list(SPACE.mean), "std": list(SPACE.std)},
    "adult": ADULT | {"source": "adult/adult.data", "test": "adult/adult.test", "sensitive": ["sex"]},
}
CLIENTS, ROWS = 4, {"cifar10": 250, "adult": 400}
CLIP = {"name": "clip", "max_norm": 1.0}
NOISE = {"name": "noise", "multiplier": 0.1}
POLICIES = {
    "clip": {"client": [CLIP]},
    "prune to 10%": {"client": [{"name": "prune", "keep": 0.1}]},
    "prune to 1%, error feedback": {"client": [{"name": "prune", "keep": 0.01, "error_feedback": True}]},
    "quantise to 4 bits": {"client": [{"name": "quantise", "bits": 4}]},
    "withhold the first layer": {"client": [{"name": "withhold", "layers": ["1"]}]},
    "secure aggregation": {"secure_aggregation": True},
    "local noise": {"client": [CLIP, NOISE]},
    "shared noise": {"client": [CLIP, NOISE | {"shared": True}], "secure_aggregation": True},
    "central noise": {"server": [CLIP, NOISE]},
    "DP-SGD, σ = 0": {"dp_sgd": {"sigma": 0.0}},
    "DP-SGD, ε = 4": {"dp_sgd": {"epsilon": 4.0}},
}


def measure(args, name):
    """The policies' rows for one data set. Each client holds out as many rows as it trains on."""
    rows = args.rows or ROWS[name]
    adversary = {"attacks": [{"name": "auto", "steps": args.steps}], "rounds": [1], "targets": 1, "canaries": 0}
    experiment = {
        "seed": args.seeds[0],
        "data": DATA[name] | {"limit": 2 * CLIENTS * rows, "holdout": 0.5},
        "model": {"args": {"hidden": [256, 256]}},
        "federation": {"clients": CLIENTS, "rounds": 5, "batch_size": 50, "lr": 0.1},
        "adversary": adversary | {"released": False, "stress_test": False, "members_effort": args.effort},
        "policies": {name: policy for name, policy in POLICIES.items() if re.search(args.policies, name)},
    }
    setup = prepare(Experiment.model_validate(experiment), Path(args.data))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.out or scratch) / name
        folder.mkdir(parents=True)
        results = run_experiment(setup, folder, title=name, jobs=1, progress=lambda *_: lambda: None)
        draw_report(folder)
    inferred, cells = real_records.table(results)
    heading = ["Policy", "Verdict", "Accuracy", "Recovered (chance)", *inferred, "ε", "Sent"]
    return heading, [row(*item, cells.get(item[0], ["–"] * len(inferred))) for item in results.policies.items()]


def row(name, policy, inferred):
    recovered = f"{words.percent(policy.recovered)} ({words.percent(policy.chance)})"
    epsilon = ", ".join(words.epsilon(g.epsilon) + " (released)" * (g.against != "server") for g in policy.guarantees)
    cost = epsilon or "–", words.size(policy.bytes_sent)
    return name, words.verdict(policy), words.percent(policy.accuracy), recovered, *inferred, *cost


if __name__ == "__main__":
    args = arguments(__doc__, seeds=1, only="adult", policies="", out="", rows=0, steps=200, effort=1.0)
    names = [name for name in DATA if args.only in name]
    with workers() as pool:
        for name, found in zip(names, pool.map(functools.partial(measure, args), names), strict=True):
            print(f"\n{name}\n")
            table(*found)
