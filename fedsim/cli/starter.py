"""``fedsim init``: looks at the data, and writes an experiment that fits it."""

import json
import math
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined

from fedsim.attacks.methods.epochs.plan import why_not_model
from fedsim.attacks.tracing.linear_layers import find_structure
from fedsim.clients.training import local_update, plan_batches
from fedsim.config import Data, Experiment, Federation, override
from fedsim.core.columns import Inputs, Mask
from fedsim.core.errors import InputError, validating
from fedsim.core.observation import Observation
from fedsim.core.plugins import HUB, is_plugin
from fedsim.core.results import FAINT
from fedsim.core.seeds import seeded
from fedsim.core.spaces import ImageSpace
from fedsim.core.tasks import Classification
from fedsim.core.tensors import norm, separate, trainable
from fedsim.data import load_data, reader_of
from fedsim.data.catalogue import BUNDLED, TORCHVISION
from fedsim.data.columns import words_of
from fedsim.data.files import find_files
from fedsim.data.images import SUFFIXES, first_size, load_folders
from fedsim.data.layout import is_number
from fedsim.data.lines import read_records
from fedsim.data.sheets import first_rows, read_sheet
from fedsim.data.tables import load_tables
from fedsim.experiment.spec.auditor import AuditorSpec
from fedsim.experiment.spec.public import Overrides
from fedsim.scoring.members import MIN_OUTSIDERS, outsiders_needed

LABELS = ("label", "target", "class", "outcome", "y", "diagnosis", "response", "result", "fraud", "default", "churn")
SITES = ("site", "hospital", "centre", "center", "clinic", "institution", "facility", "bank", "branch", "client")
MAX_SITES = 100
MAX_SIDE = 64
"""The longest side of an image in the first experiment. Attacks on larger ones take hours on a laptop."""
CLIENTS = 5
MODELS = {"image": "lenet", "text": "transformer", "sequence": "lstm", "graph": "gcn"}
BATCHES = {"text": 8, "sequence": 4, "graph": 1}
"""The batch of each kind of data that starts from FedSGD, since whole epochs of it cannot be attacked."""
MAX_TRIED = 2048
"""The most rows that are trained on to find the size of an update."""
MAX_DEEP_SAMPLES = 16
"""The most samples of an update that are usually recovered where the search over whole epochs does not apply."""
MAX_HOLDOUT = 0.5
UNBALANCED = 2.0
"""Classes are unbalanced where the commonest has more than this many times the rows of the rarest."""
MIN_WORDS = 3
"""The fewest words that a typical cell has in a column of text."""
_SHOWN = ("clients", "algorithm", "rounds", "batch_size", "optimizer", "lr")
"""The settings of the federation that the file always has a place for."""
_COMMENTS = {
    "label": "the column to predict",
    "task": "what the model predicts",
    "text": "the column that the model reads",
    "site": "one client for each value",
    "columns": "the data has no header. Put the real names here, and in label",
    "holdout": "more than usual, since membership is tested against records that no client trains on",
    "size": "smaller than the originals, to keep the attacks quick",
}


def write_starter(
    source: str, out: Path, settings: list[str], *, label: str | None, site: str | None, task: str | None = None
) -> AuditorSpec:
    """Write an experiment for the data at `source` to `out`, and return its spec.

    `settings` change the data, the model or the federation. Nothing is written unless the data loads.
    """
    if out.exists():
        raise InputError(f"{out} already exists, and fedsim never overwrites it. Choose another --out.")
    if not out.parent.is_dir():
        raise InputError(f"The folder {out.parent} does not exist.")
    named = (source in BUNDLED or source.startswith(TORCHVISION)) and not Path(source).exists()
    local = not named and not Path(source).expanduser().is_absolute() and (".py" in source or not is_plugin(source))
    data = {"source": Path(os.path.relpath(source, out.parent)).as_posix() if local else source}
    given = {key: value for key, value in {"label": label, "site": site, "task": task}.items() if value}
    document = override({"data": data | given}, settings)
    if set(document) - {"data", "model", "federation"}:
        raise InputError("init takes only settings of the data, the model and the federation, such as data.limit=5000.")
    if isinstance(model := document.get("model"), dict) and str(model.get("name")).startswith(HUB):
        model["args"] = {"library_defaults": True} | args if isinstance(args := model.get("args", {}), dict) else args
    with validating():
        guessed = {} if named or is_plugin(source) else _guess(Data.model_validate(document["data"]), out.parent)
        document["data"] |= guessed
        spec = _load(document, out.parent)
        if "holdout" not in document["data"] and (share := _holdout(spec)):
            document["data"]["holdout"] = share
            spec = _load(document, out.parent)
        text = _render(document["data"], guessed, spec, document.get("federation", {}))
    Experiment.model_validate(tomllib.loads(text))
    with out.open("x", encoding="utf-8") as file:
        file.write(text)
    return spec


def _load(document: dict[str, Any], folder: Path) -> AuditorSpec:
    """Load the data onto its own sites, or else a few clients, and choose a model for it. A small one suits a table."""

    settings = Experiment.model_validate(document)
    data = load_data(settings, folder, clients=CLIENTS)
    space = data.space
    small = isinstance(space, ImageSpace) and min(space.shape[1:]) < 16
    name = None if small or isinstance(space.target, Inputs) else MODELS.get(space.kind)
    name = "unet" if isinstance(space.target, Mask) else name
    model = {"name": name} if name else {"name": "mlp", "args": {"hidden": [256, 128]}}
    model = given if "name" in (given := document.get("model", {})) else model | given
    return AuditorSpec.load(Experiment.model_validate(document | {"model": model}), folder, Overrides(), data)


def _holdout(spec: AuditorSpec) -> float | None:
    """Return a larger share to hold out, if one supports the goal, or at least lets membership be measured."""
    counts = [len(client.decoys) for client in spec.data.clients]
    count = max(1, sum(counts) if spec.data.identically_distributed else min(counts))
    held = sum(len(client.held_out) for client in spec.data.clients)
    wanted = (own for own in (outsiders_needed(FAINT), MIN_OUTSIDERS) if own > count)
    shares = (math.ceil(105 * own / count * held / (held + sum(spec.sizes))) / 100 for own in wanted)
    return next((share for share in shares if 0 < share <= MAX_HOLDOUT), None)


def _guess(settings: Data, folder: Path) -> dict[str, Any]:
    """Guess the settings that the data needs and the user did not give."""
    path = find_files(settings, folder, list(BUNDLED), []).source[0]
    reader, guessed = reader_of(path), dict[str, Any]()
    if reader is load_folders:
        image = next((file for file in sorted(path.glob("[!._]*/**/[!.]*")) if file.suffix.lower() in SUFFIXES), None)
        if image and settings.labelled and not settings.site and len(image.relative_to(path).parts) == 3:
            guessed["site"] = "folder"
        if image and not settings.size and max(size := first_size(image)) > MAX_SIDE:
            guessed["size"] = [max(1, round(side * MAX_SIDE / max(size))) for side in size]
    if reader is not load_tables:
        return guessed
    if not (settings.task or settings.label) and _holds_only_texts(path, settings):
        guessed["task"] = "next_token"
        settings = settings.model_copy(update=guessed)
    may_lack_header = path.suffix.lower() != ".parquet" and read_records(path, settings) is None
    if may_lack_header and not settings.columns and _is_headless(rows := first_rows(path, settings)):
        guessed["columns"] = [f"column{number}" for number in range(1, len(rows[0]) + 1)]
    frame = read_sheet(path, settings.model_copy(update=guessed), [])
    names = [name for name in map(str, frame) if name not in settings.drop and name != settings.site]
    prose = [name for name in names if name not in settings.label_columns and _is_prose(frame[name])]
    needs_text = len(names) > 1 if settings.task == "next_token" else len(names) <= 4
    if text := settings.text or (prose and needs_text and guessed.setdefault("text", prose[-1])):
        names = [name for name in names if name != text and (frame[name] != "").mean() > 0.9] or names
    labels = settings.label_columns
    if settings.labelled and not labels:
        labels = [guessed.setdefault("label", _called(LABELS, names) or names[-1])]
    others = [name for name in names if name.casefold() not in map(str.casefold, labels)]
    if not settings.site and (site := _called(SITES, [name for name in others if _could_be_sites(frame[name])])):
        guessed["site"] = site
    return guessed


def _holds_only_texts(path: Path, settings: Data) -> bool:
    """Return whether each record is one text and nothing else. A table has its delimiter on every line."""
    records = read_records(path, settings.model_copy(update={"task": "next_token"}))
    if records is None or records.shape[1] > 1 or not _is_prose(texts := records.iloc[:, 0].astype(str)):
        return False
    parted = any(texts.str.count(re.escape(mark)).min() > 0 for mark in "\t;|,")
    return path.suffix.lower() != ".txt" or not parted


def _called(words: tuple[str, ...], names: list[str]) -> str | None:
    """Return a column that is named by one of the `words`, alone or as in ``site_id`` or ``is_fraud``."""
    bare = {name: [w for w in words_of(name) if w not in ("id", "name", "code", "is", "has")] for name in names}
    return next((name for word in words for name in names if bare[name] == [word]), None)


def _is_prose(cells: "pd.Series[str]") -> bool:
    return bool(cells.str.count(" ").median() >= MIN_WORDS - 1 and cells.nunique() > len(cells) / 2)


def _could_be_sites(cells: "pd.Series[str]") -> bool:
    counts = cells[cells != ""].str.casefold().value_counts()
    return 2 <= len(counts) <= MAX_SITES and counts.min() >= 2 and counts.mean() >= 10


def _is_headless(rows: list[list[str]]) -> bool:
    """Return whether the first line is data, and not a header.

    It is if more than half its cells are numbers or recur below. Columns numbered 0, 1, 2 are a header.
    """
    first, *rest = rows
    if first[:3] in (["0", "1", "2"], ["", "0", "1"]):
        return False
    recurs = (any(cell == row[place] for row in rest if place < len(row)) for place, cell in enumerate(first))
    numeric = map(is_number, first)
    like_data = [a or b for a, b, cell in zip(recurs, numeric, first, strict=True) if cell]
    return sum(like_data) > len(like_data) / 2


def _render(data: dict[str, Any], guessed: dict[str, Any], spec: AuditorSpec, given: dict[str, Any]) -> str:
    templates = Environment(
        loader=PackageLoader("fedsim", ""), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters["toml"] = _toml
    notes = {key: _COMMENTS.get(key, "") + " (a guess)" * (key in guessed and key in ("label", "site")) for key in data}
    if data.get("site") == "folder":
        notes["site"] = "the folders are SITE/CLASS, and each site is one client"
    return templates.get_template("starter.toml.jinja").render(
        data=data,
        notes=notes,
        model=spec.experiment.model,
        clients=None if spec.data.by_site else len(spec.data.clients),
        others={key: value for key, value in given.items() if key not in _SHOWN},
        regression=spec.public.task.reads == "regression",
        metric=_metric(spec),
        federation=(federation := _federation(spec, given)),
        beyond_reach=_beyond_reach(spec, federation),
        large=spec.experiment.model.name.startswith(HUB),
        bound=_typical_norm(spec, federation),
    )


def _metric(spec: AuditorSpec) -> str | None:
    """Return the metric for unbalanced classes, where accuracy would reward a model that ignores the rare ones."""
    if type(spec.public.task) is not Classification or len(spec.data.test.labels.unique()) < 2:
        return None
    counts = torch.cat([client.train.labels for client in spec.data.clients]).unique(return_counts=True)[1]
    if counts.max() <= UNBALANCED * counts.min():
        return None
    return "auc" if len(spec.data.classes) == 2 else "balanced_accuracy"


def _beyond_reach(spec: AuditorSpec, federation: Federation) -> bool:
    """Return whether no reconstruction can vouch for a policy here, so that only an ε can."""
    if spec.experiment.model.name.startswith(HUB):  # the dozens of attacks behind a bound would take days
        return True
    if isinstance(spec.space.target, Mask):  # even one scan is seldom read well enough to count
        return True
    if min(federation.steps(min(spec.sizes)) * federation.batch_size, *spec.sizes) <= MAX_DEEP_SAMPLES:
        return False
    model = spec.model()
    seen = Observation(model=model, update=(update := trainable(model)), space=spec.space)
    return why_not_model(seen, find_structure(model, update, spec.space, federation.batch_size)) is not None


def _federation(spec: AuditorSpec, given: dict[str, Any]) -> Federation:
    """Return the usual federation for this data and model, with the settings that the user has `given`."""
    usual = _usual_federation(spec).model_dump(include=set(_SHOWN))
    if {"local_epochs", "local_steps", "strategy"} & set(given):
        usual["algorithm"] = "fedavg"
    if given.get("optimizer", "sgd") != "sgd" == usual["optimizer"]:
        del usual["lr"]
    return Federation.model_validate(usual | given)


def _usual_federation(spec: AuditorSpec) -> Federation:
    regression = spec.public.task.reads == "regression"
    if (model := spec.experiment.model).name.startswith(HUB):  # fine-tuning
        lr = 2e-4 if model.args.get("lora") else 5e-5
        return Federation(algorithm="fedsgd", rounds=20, batch_size=8, optimizer="adamw", lr=lr)
    if batch := BATCHES.get(spec.space.kind):
        return Federation(algorithm="fedsgd", rounds=100, batch_size=batch, lr=0.02 if regression else 0.1)
    return Federation(algorithm="fedavg", rounds=10, batch_size=32, lr=0.02 if regression else 0.05)


def _typical_norm(spec: AuditorSpec, federation: Federation) -> float:
    """Return the norm of a first update, rounded to a power of two.

    A far smaller clip would stall training, and a larger one would waste noise.
    """
    model, rows = spec.model(), spec.rows(federation.batch_size if federation.one_batch else MAX_TRIED)
    batches = ((rows.inputs[own], rows.labels[own]) for own in plan_batches(len(rows), federation, 0, 1))
    with seeded(0, "norm"):
        size = norm(local_update(model, separate(model.state_dict()), batches, federation, spec.public.task.loss))
    least = 0.1 if federation.one_batch else 0.01
    return float(2.0 ** round(math.log2(max(size, least)))) if math.isfinite(size) else 1.0


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (
            f"{key if re.fullmatch('[A-Za-z0-9_]+', key) else _toml(key)} = {_toml(v)}" for key, v in value.items()
        )
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, list):
        lines = [", ".join(map(_toml, value[start : start + 8])) for start in range(0, len(value), 8)]
        return f"[{''.join(lines)}]" if len(lines) < 2 else "[\n" + "".join(f"    {line},\n" for line in lines) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
