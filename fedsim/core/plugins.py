"""Turns a name, ``file.py:Name`` or ``package.module:Name`` into an object."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ConfigDict, ValidationError

from fedsim.core.errors import InputError, explain, suggest, users_code

SETTINGS = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)
"""How the constructor of a built-in attack, defense or model checks its settings."""


def anchor(name: str, folder: Path) -> str:
    """Make the file in ``file.py:Name`` relative to `folder`. Other names pass unchanged."""
    file, _, attribute = name.rpartition(":")
    return f"{folder / Path(file).expanduser()}:{attribute}" if file.endswith(".py") else name


def resolve(kind: str, name: str, builtins: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    if name in builtins:
        return builtins[name]
    source, _, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise InputError(f"Say which function or class of {name} is the {kind}, as in {name}:build.")
    if not source:
        raise InputError(f"Unknown {kind} {name!r}. {suggest(name, builtins)}")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{source} does not exist. Expected the file that defines the {kind} {attribute!r}.")
    with users_code(f"Cannot import {source}"):
        module = _import_file(Path(source).resolve()) if source.endswith(".py") else importlib.import_module(source)
    found: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(found):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{source} has no function or class {attribute!r}. {suggest(attribute, names)}")
    return found


def construct(label: str, factory: Callable[..., Any], settings: Mapping[str, Any]) -> Any:
    """Call `factory` with a user's settings, and say which of them is wrong."""
    parameters = inspect.signature(factory).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in settings:
            if key not in parameters:
                raise InputError(f"The {label} has no setting {key!r}. {suggest(key, parameters)}")
    with users_code(f"Cannot build the {label}"):
        try:
            return factory(**settings)
        except ValidationError as error:
            raise InputError(f"The {label}: {explain(error)}") from error


def create(
    kind: str, name: str, settings: Mapping[str, Any], builtins: Mapping[str, Callable[..., Any]], *, method: str
) -> Any:
    """An attack or a defense, checked to have the one `method` that fedsim calls."""
    instance = construct(f"{kind} {name!r}", resolve(kind, name, builtins), settings)
    if not callable(getattr(instance, method, None)):
        raise InputError(f"The {kind} {name!r} has no method {method}().")
    return instance


def _import_file(path: Path) -> ModuleType:
    return _import_version(path, hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12])


@functools.cache
def _import_version(path: Path, digest: str) -> ModuleType:
    """Import under a name of its own, so that a user's ``server.py`` shadows nothing."""
    spec = importlib.util.spec_from_file_location(f"_user_{digest}", path)
    assert spec and spec.loader  # noqa: PT018 - true of every .py path
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # the file may import its neighbours
    spec.loader.exec_module(module)
    return module
