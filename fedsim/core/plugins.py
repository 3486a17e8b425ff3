"""Turns a name, ``file.py:Name`` or ``package.module:Name`` into an object."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ConfigDict

from fedsim.core.errors import InputError, suggest, users_code, validating

SETTINGS = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)
"""How the constructor of a built-in attack, defense or model checks its settings."""
HUB = "hf:"
_PREFIX = "_fedsim_user_"


def is_plugin(name: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[A-Za-z_][\w.]+):[^\W\d]\w*", name)) or name.endswith(".py")


def anchor(name: str, folder: Path) -> str:
    """Make the file in ``file.py:Name``, or the folder in ``hf:FOLDER``, relative to `folder`."""
    if name.startswith(HUB):
        place = folder / Path(name.removeprefix(HUB)).expanduser()
        return f"{HUB}{place.resolve()}" if place.is_dir() else name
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
    with users_code(f"Cannot build the {label}"), validating(f"The {label}: "):
        return factory(**settings)


def create(
    kind: str, name: str, settings: Mapping[str, Any], builtins: Mapping[str, Callable[..., Any]], *, method: str
) -> Any:
    """Build an attack or a defense, and check that it has the one `method` that fedsim calls."""
    instance = construct(f"{kind} {name!r}", resolve(kind, name, builtins), settings)
    if not callable(getattr(instance, method, None)):
        raise InputError(f"The {kind} {name!r} has no method {method}().")
    return instance


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f'./run install {extra}, or pip install ".[{extra}]", in the clone'
        raise InputError(f'{purpose} needs the extra "{extra}": {advice}.') from error


def imported_files() -> dict[str, Path]:
    """Return the user's files that this process has imported, by module name."""
    modules = {name: module for name, module in list(sys.modules.items()) if name.startswith(_PREFIX)}
    return {name: Path(str(module.__file__)) for name, module in modules.items()}


def with_imports(files: Iterable[Path]) -> set[Path]:
    """Return the `files`, and the neighbours that they import, however indirectly."""
    found, waiting = set[Path](), [(file.resolve(), _roots(file.resolve())) for file in files]
    while waiting:
        file, roots = waiting.pop()
        if file not in found:
            found.add(file)
            for node in ast.walk(ast.parse(file.read_bytes())):
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
                starts = roots
                if isinstance(node, ast.ImportFrom):
                    names = [f"{node.module or ''}.{name}" for name in names]
                    starts = {file.parents[node.level - 1]} if node.level else roots
                parts = [name.strip(".").split(".") for name in names]
                stems = (start.joinpath(*p[: n + 1]) for start in starts for p in parts for n in range(len(p)))
                paths = (path for stem in stems for path in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"))
                waiting += [(path, roots) for path in paths if path.is_file()]
    return found


def _roots(path: Path) -> set[Path]:
    """Return the folders in which a user's file finds its neighbours and its own package."""
    return {path.parent, next(folder for folder in path.parents if not (folder / "__init__.py").exists())}


def import_as(name: str, path: Path) -> ModuleType:
    """Import under a name of its own, so that a user's ``server.py`` shadows nothing."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader  # noqa: PT018 - true of every .py path
        sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.path += sorted(set(map(str, _roots(path))).difference(sys.path))
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(sys.modules[name]))  # never from a stale .pyc
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import_file(path: Path) -> ModuleType:
    return import_as(_PREFIX + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12], path)
