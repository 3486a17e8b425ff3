"""The folder that a command writes. It holds private data, so only its owner can enter it."""

import itertools
import json
from pathlib import Path

import numpy as np

from fedsim.core.errors import InputError, reading
from fedsim.core.observation import Reconstruction
from fedsim.core.results import Results

RESULTS = "results.json"
GALLERY = "gallery.npz"
REPORT = "report.html"
SCHEMA = "schema.json"


def check_free(out: Path | None) -> None:
    """Refuse at once, before any work, what `claim` would refuse later."""
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists, and fedsim never overwrites results. Choose another --out.")


def claim(out: Path | None, name: str) -> Path:
    """Create `out`, or else the first free one of ``runs/NAME``, ``runs/NAME-2`` and so on."""
    check_free(out)
    numbered = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    path = out or next(candidate for candidate in numbered if not candidate.exists())
    try:
        path.mkdir(parents=True, exist_ok=bool(out))
        path.chmod(0o700)
    except OSError as error:
        raise InputError(f"Cannot create the folder {path}: {error.strerror}.") from error
    return path


def load_results(folder: Path) -> Results:
    path = folder / RESULTS
    with reading(path, "the results of a run"):
        document = json.loads(path.read_bytes())
        if (version := document.get("format")) != 1:
            raise InputError(f"{path} has format {version}, and this fedsim reads format 1.")
        return Results.model_validate(document)


def save_reconstruction(guess: Reconstruction, path: Path) -> None:
    certified = np.zeros(len(guess.inputs), dtype=bool) if guess.certified is None else guess.certified.numpy()
    np.savez(path, format=1, inputs=guess.inputs.numpy(), labels=guess.labels.numpy(), certified=certified)
