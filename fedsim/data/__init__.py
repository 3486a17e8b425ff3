"""Reads the user's data and deals it out to the clients."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from fedsim.config import Data, Experiment
from fedsim.core.errors import InputError, abridge, suggest
from fedsim.data.arrays import load_mnist, load_npz
from fedsim.data.dataset import FederatedData, Loaded, Rows, Samples
from fedsim.data.images import image_column, load_folders, load_parquet_images
from fedsim.data.limits import MAX_CATEGORIES
from fedsim.data.partition import deal
from fedsim.data.tables import load_tables, natural_order

BUNDLED = {"mnist": load_mnist}
_TABLES = (".csv", ".tsv", ".txt", ".data", ".test", ".parquet")


def load_data(experiment: Experiment, folder: Path) -> FederatedData:
    """Paths in the experiment are relative to `folder`."""
    loaded = _load(experiment.data, folder)
    source, *tests = loaded.parts
    classes = natural_order(np.unique(source.labels).tolist())
    if not 2 <= len(classes) <= MAX_CATEGORIES:
        raise InputError(
            f"The data has {len(classes)} distinct label(s): {abridge(classes)}. "
            f"Classification needs 2 to {MAX_CATEGORIES}. Check data.label."
        )
    test = (_rows(tests[0], classes), tests[0].sites) if tests else None
    clients, held_out = deal(_rows(source, classes), source.sites, test, experiment)
    return FederatedData(clients, held_out, loaded.space, classes, loaded.notes)


def _load(settings: Data, folder: Path) -> Loaded:
    paths = [folder / Path(name).expanduser() for name in (settings.source, settings.test) if name]
    if settings.source in BUNDLED and not paths[0].exists():
        return BUNDLED[settings.source](settings)
    readers = {_reader(path) for path in paths}
    if len(readers) > 1:
        raise InputError(f"data.source and data.test must be the same kind of data, unlike {paths[0]} and {paths[1]}.")
    return readers.pop()(paths, settings)


def _reader(path: Path) -> Callable[[list[Path], Data], Loaded]:
    if not path.exists():
        neighbours = [entry.name for entry in path.parent.glob("*")]
        raise InputError(f"{path} does not exist. {suggest(path.name, [*neighbours, *BUNDLED])}")
    suffix = path.suffix.lower()
    if path.is_dir():
        return load_folders
    if suffix == ".npz":
        return load_npz
    if suffix == ".parquet" and image_column(path):
        return load_parquet_images
    if suffix in _TABLES:
        return load_tables
    raise InputError(f"Cannot tell how to read {path}. Expected a folder of images, .npz, {', '.join(_TABLES)}.")


def _rows(samples: Samples, classes: list[str]) -> Rows:
    names, codes = np.unique(samples.labels, return_inverse=True)
    if unseen := sorted(set(names.tolist()) - set(classes)):
        raise InputError(
            f"data.test has labels that data.source lacks: {abridge(map(repr, unseen))}. The source has "
            f"{abridge(map(repr, classes))}. In a table, data.relabel joins two spellings of one label."
        )
    return Rows(samples.inputs, torch.tensor([classes.index(name) for name in names])[codes])
