"""The errors that reach a user, and the wording they share."""

import difflib
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class InputError(Exception):
    """The user's files or settings are wrong. Exit status 2."""


class RunError(Exception):
    """The input was acceptable, but the work could not be finished. Exit status 1."""


class AttackError(RunError):
    """An attack did not apply or diverged. That is never evidence of safety."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or else lists the known names."""
    names = list(known)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Known: {abridge(names, 20)}."


def abridge(names: Iterable[object], most: int = 5) -> str:
    items = [str(name) for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest if items else "none"


def visible(text: str) -> str:
    """Return the text with its control characters spelt out, so that no name can steer a terminal or break a chart."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def explain(error: ValidationError) -> str:
    """Return Pydantic's findings as one line of ``key: what is wrong``."""
    findings = []
    for item in error.errors():
        message = item["msg"].removeprefix("Value error, ")
        if item["type"] not in ("missing", "value_error", "json_invalid"):
            message += f", not {item['input']!r:.60}"
        key = ".".join(map(str, item["loc"]))
        findings.append(f"{key}: {message}" if key else message)
    return "; ".join(findings)


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Report any failure of a third-party parser as bad input that names the file."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Expected {what}.")
    try:
        yield
    except InputError:
        raise
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from error
    except Exception as error:
        unsafe = "allow_pickle" in str(error)  # NumPy advises turning the protection off
        cause = "it is damaged, or holds Python objects, which are never loaded." if unsafe else _first_line(error)
        raise InputError(f"Cannot read {path} as {what}: {cause}") from error


@contextmanager
def validating(prefix: str = "") -> Iterator[None]:
    """Report settings that do not pass their model's checks as bad input."""
    try:
        yield
    except ValidationError as error:
        raise InputError(f"{prefix}{explain(error)}") from error


@contextmanager
def users_code(failure: str) -> Iterator[None]:
    """Report an exception as bad input, with the user's own line where there is one."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{failure}: {blame(error)}") from error


@contextmanager
def no_exit() -> Iterator[None]:
    """Report a call of ``sys.exit`` in the user's code as a failure. With status 0 it would pass for success."""
    try:
        yield
    except SystemExit as error:
        raise RunError(f"Code that fedsim called tried to end the process: {blame(error)}.") from error


def describe(error: Exception) -> str:
    """Return fedsim's own message as it is, and any other exception with its type and the user's line."""
    return str(error) if isinstance(error, InputError | RunError) else blame(error)


def blame(error: BaseException) -> str:
    """Describe an exception in one line, with the innermost frame that is neither fedsim's nor a library's."""
    foreign = ("<", sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if file == "<dynamic-code>":  # cloudpickle drops the file's name from code that it sends by value
            file = frame.f_globals.get("__file__", file)
        typed = file.startswith("<ipython-input") or not file.startswith(foreign)
        if typed and module.partition(".")[0] not in ("fedsim", "torch"):
            place = f" ({file}, line {line})"
    return f"{type(error).__name__}: {_first_line(error)}{place}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
