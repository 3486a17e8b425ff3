"""The names of the records in fedsim's Flower messages, and how tensors are read from them."""

import functools
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.core.errors import InputError
from fedsim.core.tensors import Tensors

WEIGHTS = "arrays"
CONFIG = "config"
UPDATE = "update"
METRICS = "metrics"
SECURE = "secure"
"""The record of what a client declares before masking, under secure aggregation."""
MEAN = "mean"
"""The record of the weighted mean of the survivors' updates. Under secure aggregation it stands in for each of them."""

INDEX = "place"
"""A node's client index: which of the federation's clients it is, from 0."""
START = "start"
"""The query for the initial weights."""

FORWARD = "forward"
BACKWARD = "backward"
"""The two messages of a round of split learning."""
SPLIT = "split"
"""The record with the activations at the cut and the labels, or with the gradient there."""
ACTIVATIONS = "activations"
LABELS = "labels"

ROUND = "server-round"
PROXIMAL_MU = "proximal-mu"
"""The weight of the proximal term, under the name that Flower's FedProx gives it."""
FROZEN = "frozen"
"""The fingerprint of the frozen weights. Each party builds those itself, and they are never sent."""
HELD = "num-examples"
"""How many rows the client trains on in all."""
SAMPLES = "samples"
"""How many distinct rows are behind this update."""
STEPS = "steps"

KEYS = "keys"
SIZES = "sizes"
EXPONENT = "exponent"
"""The exponent of a power of two that no entry of the update exceeds."""
FACTOR = "factor"
"""What a client multiplies its update by before masking: its weight, over the range."""
COLLUDERS_KEY = "colluders-key"
"""The private key behind a colluder's pairwise masks, which it gives to the server."""
DROPPED = "it dropped out"
REFUSED = "its guard refused the model"
NOT_FINITE = "its update holds NaN or infinity"


def unpack(record: Mapping[str, Any]) -> Tensors:
    """Return the tensors of an ``ArrayRecord``."""
    return {key: torch.from_numpy(_values(array)) for key, array in record.items()}


def _values(array: Any) -> NDArray[Any]:
    """Return an array's values. Parsing its header would take longer than training a small model, so it is compared."""
    if array.dtype == "float32" and array.data.startswith(header := npy_header(array.shape)):
        return np.frombuffer(array.data, np.float32, offset=len(header)).reshape(array.shape).copy()
    values: NDArray[Any] = array.numpy()
    return values


@functools.lru_cache(4096)
def npy_header(shape: tuple[int, ...]) -> bytes:
    """Return the bytes with which NumPy begins an array of float32 in this `shape`."""
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def only_arrays(records: Mapping[str, Any]) -> tuple[str, Tensors]:
    """Return the name and the tensors of the one ``ArrayRecord`` in a message of someone else's app."""
    if len(records) != 1:
        raise InputError(f"A train message and its reply must each hold one ArrayRecord, not {len(records)}.")
    return next((name, unpack(record)) for name, record in records.items())
