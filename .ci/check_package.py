"""Checks the package as users get it: from a built wheel and from a git URL, outside the checkout."""

import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAPPED = ("attacks", "clients", "defenses", "server")


def run(*command, cwd=ROOT):
    return subprocess.run(
        [str(part) for part in command], cwd=cwd, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def build_wheel(scratch):
    run("git", "clone", "--quiet", ROOT, scratch / "clone")
    run(sys.executable, "-m", "build", "--quiet", "--outdir", scratch / "dist", scratch / "clone")
    (wheel,) = (scratch / "dist").glob("*.whl")
    tracked = run("git", "ls-files", "fedsim", *MAPPED, cwd=scratch / "clone").splitlines()
    expected = {
        name if name.startswith("fedsim/") else f"fedsim/{name}" for name in tracked if not (ROOT / name).is_symlink()
    }
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    if packed != expected:
        sys.exit(f"The wheel lacks {sorted(expected - packed)} and should not hold {sorted(packed - expected)}.")
    return wheel


def run_demo(source, place, *settings):
    """In a new environment that borrows this one's dependencies, but not its editable fedsim."""
    venv.create(place / "env")
    (site,) = (place / "env").glob("lib/python*/site-packages")
    run(sys.executable, "-m", "pip", "--python", place / "env/bin/python", "install", "--quiet", "--no-deps", source)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (place / "server.py").write_text("raise SystemExit('the user\\'s server.py was imported')\n")
    found = run(place / "env/bin/python", "-c", "import fedsim.server.app as app; print(app.__file__)", cwd=place)
    if not found.startswith(str(site)):
        sys.exit(f"fedsim was imported from {found}, not from the new environment.")
    print(run(place / "env/bin/fedsim", "demo", "--out", "out", *settings, cwd=place))
    return json.loads((place / "out/results.json").read_text())["policies"]


def main():
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        fewer = ("--set", "adversary.canaries=0", "--set", "adversary.stress_test=false")
        policies = run_demo(build_wheel(scratch), scratch / "from-wheel", *fewer, "--jobs", "1")
        shown = {name: (own["verdict"], own["recovered"], own["passed_over"]) for name, own in policies.items()}
        least, private = {"none": 0.8, "secure-sum": 0.5}, policies["dp-sgd"]
        leak = all(shown[name][0] == "leaks" and shown[name][1] >= share for name, share in least.items())
        if not leak or private["recovered"] or private["passed_over"] or private["verdict"] == "inconclusive":
            sys.exit(f"The demo no longer shows what the README says: {shown}")
        brief = ("--set", "federation={clients=3, rounds=1, algorithm='fedsgd', batch_size=16}", "--set", "policies={}")
        short = run_demo(f"git+{ROOT.as_uri()}", scratch / "from-git", *brief, "--jobs", "1")
        if short["none"]["verdict"] != "leaks":
            sys.exit("Installed from git, the demo's control did not leak.")


if __name__ == "__main__":
    main()
