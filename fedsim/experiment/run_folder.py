"""The folder that a command writes. It holds private data, so only its owner can enter it."""

import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from fedsim.config import CONTROL
from fedsim.core.errors import InputError, abridge, reading
from fedsim.core.files import check_format, write_whole
from fedsim.core.observation import Reconstruction
from fedsim.core.results import Invocation, PolicyResult, Results, Utility
from fedsim.core.seeds import derive
from fedsim.scoring.guarantees import review_guarantees
from fedsim.scoring.verdict import conclude

RESULTS = "results.json"
GALLERY = "gallery.npz"
RECOVERED = "recovered.npz"
TRAPPED = "trapped.npz"
INVOCATION = "invocation.json"
REPORT = "report.html"
REDACTED = "report-redacted.html"
WORK = "unfinished"
SCHEMA = "schema.json"
_FIRST_MAX_SAMPLES = 512
"""The most samples that the first release searched for. Of a larger update it attacked only a part."""


def check_free(out: Path | None) -> None:
    """Refuse at once, before any work, what `claim` would refuse later."""
    if out and not is_free(out):
        resume = " To finish the run in it, add --resume." if (out / WORK).is_dir() else ""
        raise InputError(f"{out} already exists, and fedsim never overwrites results. Choose another --out.{resume}")


def is_free(out: Path) -> bool:
    return not out.exists() or (out.is_dir() and not any(out.iterdir()))


def claim(out: Path | None, name: str) -> Path:
    """Create `out`, or else the first free one of ``runs/NAME``, ``runs/NAME-2`` and so on."""
    check_free(out)
    path = out or next(candidate for candidate in _numbered(name) if not candidate.exists())
    try:
        path.mkdir(parents=True, exist_ok=bool(out))
        path.chmod(0o700)
    except OSError as error:
        raise InputError(f"Cannot create the folder {path}: {error.strerror}.") from error
    return path


def latest(name: str) -> Path | None:
    """Return the last folder that `claim` made for this name, if there is one."""
    return next(reversed(list(itertools.takewhile(Path.exists, _numbered(name)))), None)


def _numbered(name: str) -> Iterator[Path]:
    return (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))


def file_stem(policy: str) -> str:
    """Return a stem for the names of a policy's files.

    Distinct policies get distinct stems, also where the disk ignores case. A stem never holds a ``+``.
    """
    stem = quote(policy, safe="=")
    return stem if len(stem) <= 160 and policy == policy.lower() else f"{stem[:140]}-{derive(0, policy):x}"


def load_results(folder: Path) -> Results:
    path = folder / RESULTS
    if not path.exists() and (folder / WORK).is_dir():
        raise InputError(f"The run in {folder} is unfinished. Run it again with --resume to finish it.")
    with reading(path, "the results of a run"):
        document = json.loads(path.read_bytes())
        check_format(path, document.get("format") if isinstance(document, dict) else None)
        results = Results.model_validate(document)
    named = {CONTROL, results.recommended or CONTROL, *results.settings("policies")}
    if absent := named.union(policy.control for policy in results.policies.values()) - results.policies.keys():
        raise InputError(f"{path} has been changed: it lacks the policy {abridge(map(repr, sorted(absent)))}.")
    for policy in results.policies.values():
        if not policy.real_updates:
            _weigh_again(policy, results)
        if not policy.utility and policy.accuracy is not None:  # earlier releases had only the task's own
            known = {"value": policy.accuracy, "baseline": results.data.baseline, "interval": policy.accuracy_interval}
            policy.utility = Utility.model_validate({"metric": results.data.utility} | known)
    if (path := folder / INVOCATION).exists():
        with reading(path, "the date and the command of a run"):
            results.invocation = Invocation.model_validate_json(path.read_bytes())
        check_format(path, results.invocation.format)
    return results


def _weigh_again(policy: PolicyResult, results: Results) -> None:
    """Decide anew the verdict of a policy in the first release's results.

    That release stored the verdict of the real updates alone, and no figure for chance.
    """
    for view in filter(None, (policy, policy.stress, policy.confirmation, policy.released)):
        view.above_chance = bool(view.recovered)
        oversized = any(attempt.samples > _FIRST_MAX_SAMPLES for attempt in view.attempts)
        if view.verdict == "resisted" and (view.recovered or oversized):
            view.verdict = "inconclusive"
            view.reason = "Some samples were recovered." if view.recovered else "The attack was cut short."
    for view in filter(None, (policy.stress, policy.confirmation)):
        view.stress_samples = results.stress_test.breaking_point if results.stress_test else None
    review_guarantees(policy, results.data.sites)
    conclude(policy)
    if not results.experiment.get("goal") and policy.verdict != "resisted":
        policy.passed_over = policy.reason


def guess_file(update: str, number: int) -> str:
    """Return the path, in the run's folder, of a deployed server's own result for the attack of that `number`."""
    return f"{WORK}/{update}-attack{number}.guess.npz"


def pack_guess(guess: Reconstruction | str) -> bytes:
    """Return an attack's result, or why it has none, as an ``.npz`` with all that is no tensor as JSON in it."""
    fields: dict[str, Any] = {"failure": guess} if isinstance(guess, str) else vars(guess).copy()
    if "inputs" in fields and fields["certified"] is None:
        fields["certified"] = torch.zeros(len(fields["inputs"]), dtype=torch.bool)
    arrays: dict[str, Any] = {key: value.numpy() for key, value in fields.items() if isinstance(value, torch.Tensor)}
    details = json.dumps({key: value for key, value in fields.items() if key not in arrays})
    np.savez(packed := io.BytesIO(), allow_pickle=False, format=1, details=details, **arrays)
    return packed.getvalue()


def unpack_guess(packed: bytes) -> Reconstruction | str:
    """Return what `pack_guess` was given. A file of the first release has no details."""
    with np.load(io.BytesIO(packed), allow_pickle=False) as arrays:
        fields = {key: torch.from_numpy(arrays[key]) for key in arrays if key not in ("format", "details")}
        details = json.loads(str(arrays.get("details", "{}")))
    if not fields:
        return str(details["failure"])
    return Reconstruction(**details | fields | {"notes": tuple(details.get("notes", ()))})


def save_reconstruction(guess: Reconstruction, path: Path) -> None:
    write_whole(path, pack_guess(guess))


def load_reconstruction(path: Path) -> Reconstruction:
    with reading(path, "a reconstruction"):
        if isinstance(guess := unpack_guess(path.read_bytes()), str):
            raise ValueError(guess)
    return guess
