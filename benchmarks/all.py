"""Runs every benchmark, each on a core of its own. That takes many hours.

python benchmarks/all.py DATA [--out runs/benchmarks] [--seeds 1] [--only exact,epochs]

Each benchmark's tables go to a file in the `--out` folder. One that has its file there is skipped, so a run that was
stopped goes on where it was.
"""

import argparse
import os
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
PLOTS = {"beyond_images": "split.png", "capacity": "capacity.png", "epochs": "epochs.png", "findings": "findings.png"}
SEEDED = (
    *("epochs", "members", "exact", "tampering", "pretrained", "language", "beyond_images", "against_peer", "wall"),
    *("findings", "defenses", "speed", "capacity", "training", "inputs", "targets", "faint", "false_alarms"),
)
ON_ALL_CORES = ("runtimes", "demo")


def arguments(options):
    """Returns the command line of each benchmark."""
    seeds = ["--seeds", *options.seeds] if options.seeds else []
    plots = {name: ["--plot", DOCS / file] for name, file in PLOTS.items()}
    seeded = {name: [options.data, *seeds, *plots.get(name, [])] for name in (*SEEDED, "runtimes")}
    return seeded | {"loading": [options.data], "overhead": [], "watching": [], "demo": [DOCS / "demo.png"]}


def run(name, words, out, cores):
    """Runs a benchmark on these cores, and returns whether it passed."""
    unfinished, start = out / f"{name}.unfinished", time.perf_counter()
    command = ["taskset", "--cpu-list", ",".join(map(str, cores)), sys.executable, HERE / f"{name}.py", *words]
    with unfinished.open("w") as tables, (out / f"{name}.log").open("w") as log:
        passed = subprocess.run(command, stdout=tables, stderr=log).returncode == 0
    if passed:
        unfinished.replace(out / f"{name}.md")
    print(f"{name}: {'done' if passed else 'failed'} in {(time.perf_counter() - start) / 60:.1f} min", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the folder that holds adult, cifar10, cola, enzymes and vowels")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", nargs="+", help="in place of each benchmark's own")
    parser.add_argument("--only", help="the benchmarks to run, in this order")
    options = parser.parse_args()
    words, cores, free = arguments(options), sorted(os.sched_getaffinity(0)), queue.SimpleQueue()
    names = options.only.split(",") if options.only else list(words)
    if unknown := [name for name in names if name not in words]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(words)}")
    names = [name for name in names if not (options.out / f"{name}.md").exists()]
    options.out.mkdir(parents=True, exist_ok=True)
    for core in cores:
        free.put(core)

    def on_one_core(name):
        core = free.get()
        try:
            return run(name, words[name], options.out, [core])
        finally:
            free.put(core)

    with ThreadPoolExecutor(len(cores)) as pool:
        single = [name for name in names if name not in ON_ALL_CORES]
        passed = dict(zip(single, pool.map(on_one_core, single), strict=True))
    passed |= {name: run(name, words[name], options.out, cores) for name in names if name in ON_ALL_CORES}
    failed = [name for name in names if not passed[name]]
    sys.exit(f"Failed: {', '.join(failed)}. The logs are in {options.out}." if failed else 0)


if __name__ == "__main__":
    main()
