"""Whole runs against the first release, a step of the search over whole epochs, and many small clients.

python benchmarks/speed.py DATA [--only runs,step,clients] [--jobs 1]

`runs` needs a git clone, from which it takes the first release.
"""

import copy
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from epochs import CASES
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from common import arguments, table
from federations import simulate
from fedsim.attacks.methods.epochs.pipeline import Epochs
from fedsim.attacks.methods.epochs.problem import Problem
from fedsim.attacks.numerics.arithmetic import arithmetic
from fedsim.config import Experiment
from fedsim.core.products import product
from fedsim.experiment.federation import SimulatedFederation
from fedsim.experiment.spec.auditor import prepare
from samples import DATA

FIRST, ROOT = "0ed521d", Path(__file__).resolve().parents[1]
NEW_STAGES_OFF = ["--set", "adversary.transcript=false", "--set", "adversary.members=false"]


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def runs(options):
    def run(code, *words):
        """Returns the time from start to exit, and what each policy gave up."""
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "fedsim", *map(str, words), "--jobs", str(options.jobs), "--out", out]
            env = os.environ | {"PYTHONPATH": str(code)}
            took = seconds(lambda: subprocess.run(command, cwd=code, env=env, check=True, capture_output=True))
            policies = json.loads(Path(out, "results.json").read_text())["policies"]
        views = [view for own in policies.values() for view in (own, own.get("released")) if view and view["attempts"]]
        return took, ", ".join(f"{view['recovered']:.0%}" for view in views)

    def rows(first):
        source = ["--set", f"data.source={json.dumps(str(Path(options.data, 'adult').resolve()))}"]
        for title, *words in [("demo", first / "fedsim/demo.toml"), ("Adult", first / "examples/adult.toml", *source)]:
            (before, was), (now, found) = run(first, "run", *words), run(ROOT, "run", *words, *NEW_STAGES_OFF)
            yield f"Its {title}", f"{before:.0f} s", f"{now:.0f} s", f"{now / before:.2f}", was, found
            if title == "demo":
                now, found = run(ROOT, "demo")
                yield "Today's demo", f"{before:.0f} s", f"{now:.0f} s", f"{now / before:.2f}", "", found

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", FIRST], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        table(["Run", FIRST, "Now", "Ratio", f"Recovered at {FIRST}", "Recovered now"], rows(Path(folder)))


class Products(TorchDispatchMode):
    """Keeps the factors of every matrix product."""

    def __init__(self):
        super().__init__()
        self.factors = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__.rstrip("_") in ("mm", "addmm"):
            self.factors.append([own.detach() for own in args[-2:]])
        elif func.overloadpacket.__name__ == "_linear_pointwise":
            self.factors.append([args[0].detach(), args[1].detach().T])
        return func(*args, **kwargs or {})


def step(options):
    def row(case):
        transcript, cpu = simulate(options.data, CASES[case][1], options.seeds[0]).transcript, torch.device("cpu")
        with arithmetic(cpu, transcript[0].model):
            fit = Problem(Epochs(), transcript, cpu).fit()
            with Products() as seen:
                fit.step(fit.rounds[0], 0.5)
            works = [lambda: fit.step(fit.rounds[0], 0.5)]
            works += [lambda how=how: [how(*pair).shape for pair in seen.factors] for how in (torch.mm, product)]
            ours, *bare = map(median, zip(*([seconds(work) for work in works] for _ in range(40)), strict=True))
        return CASES[case][0], f"{1e3 * ours:.1f} ms", *(f"{ours / own:.2f}" for own in bare)

    heading = ["Case", "A step", "Over its products by `torch.mm`", "Over its products as it computes them"]
    table(heading, map(row, ["adult", "large", "sum", "adam", "cifar"]))


def clients(options):
    def row(title, data):
        settings = {"data": data, "model": {"args": {"hidden": [64]}}, "federation": {"clients": 100, "rounds": 10}}
        setup = prepare(Experiment.model_validate(settings), Path(options.data))
        held = [(own.train.inputs, own.train.labels) for own in setup.data.clients]

        def loop():
            model = setup.model()
            local = copy.deepcopy(model)
            for _ in range(10):
                total = {key: torch.zeros_like(value) for key, value in model.state_dict().items()}
                for inputs, labels in held:
                    local.load_state_dict(model.state_dict())
                    optimizer = torch.optim.SGD(local.parameters(), 0.05)
                    for rows in torch.randperm(len(labels)).split(32):
                        optimizer.zero_grad()
                        cross_entropy(local(inputs[rows]), labels[rows]).backward()
                        optimizer.step()
                    for key, value in local.state_dict().items():
                        total[key].add_(value, alpha=1 / len(held))
                model.load_state_dict(total)

        def ours():
            federation = SimulatedFederation(setup, setup.public.policy("none"), 0)
            federation.run(setup.model(), lambda capture: None, attacked=[1])

        plain, own = map(median, zip(*((seconds(loop), seconds(ours)) for _ in range(5)), strict=True))
        return title, len(held[0][1]), f"{plain:.2f} s", f"{own:.2f} s", f"{own / plain:.2f}"

    cases = [("Adult", DATA["adult"]), ("MNIST", DATA["mnist"])]
    table(["Data", "Rows of a client", "Bare loop", "fedsim", "Ratio"], (row(*case) for case in cases))


if __name__ == "__main__":
    options = arguments(__doc__, 1, only="runs,step,clients", jobs=1)
    torch.set_num_threads(1)
    for name in options.only.split(","):
        globals()[name](options)
        print()
