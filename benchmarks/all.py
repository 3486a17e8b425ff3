"""Runs every benchmark of docs/benchmarks.md, one after the other. On two cores that takes several hours.

python benchmarks/all.py DATA
"""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PLOTS = {"beyond_images": "split.png", "capacity": "capacity.png", "epochs": "epochs.png", "findings": "findings.png"}
WITH_DATA = (
    *(
        "exact",
        "wall",
        "pretrained",
        "defenses",
        "against_peer",
        "targets",
        "speed",
        "runtimes",
        "loading",
        "faint",
        "false_alarms",
        "members",
        "inputs",
        "training",
        "language",
        "tampering",
    ),
    *PLOTS,
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder that holds adult, cifar10, cola, enzymes and vowels")
    data, docs, failed = parser.parse_args().data, HERE.parent / "docs", []
    runs = {name: [data, *(["--plot", docs / PLOTS[name]] if name in PLOTS else [])] for name in WITH_DATA}
    for name, options in (runs | {"overhead": [], "watching": [], "demo": [docs / "demo.png"]}).items():
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, HERE / f"{name}.py", *options]).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
