"""Our exceptions, and the helpers that word their messages."""

import contextvars
import math
import numbers
import reprlib
import shlex
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

on_command_line = contextvars.ContextVar("on_command_line", default=False)


class RedactedError(Exception):
    """declearn sends `repr(error)` to the server, so details appear in `str(error)` alone."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}('details are withheld: see the log at the site')"


class DataError(RedactedError, ValueError):
    """The data cannot be served as it is."""


class DataTypeError(RedactedError, TypeError):
    """A dataset or a sample is of a kind that cannot be served."""


class MissingFileError(RedactedError, FileNotFoundError):
    """A path leads nowhere."""


class StepError(RedactedError, RuntimeError):
    """The user's function failed in a step of a Pipe."""


class OptionError(ValueError):
    """An argument is wrong. The message may reach the server, so it holds no data."""


class PrivacyError(ValueError):
    """Going on would break the privacy guarantee. The message holds no data."""


class FederationError(RuntimeError):
    """A party to a federation failed, left or fell silent."""


OWN_ERRORS = (RedactedError, OptionError, PrivacyError, FederationError)

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 120


def show(value: Any) -> str:
    """Quote a user's value: short, with control characters escaped."""
    return _short.repr(str(value) if isinstance(value, str) else value)


def show_some(values: Iterable[Any], most: int = 8) -> str:
    values = list(values)
    rest = f" and {len(values) - most} more" if len(values) > most else ""
    return ", ".join(map(show, values[:most])) + rest


def printable(text: str) -> str:
    """Escape what a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def option(name: str, value: Any) -> str:
    """Spell an option as the reader of a message would type it."""
    if not on_command_line.get():
        typed = f"{name}={value!r}".replace("Ellipsis", "...")
        return typed if '"' in typed else typed.replace("'", '"')
    flag = "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return flag if value else f"--no-{flag[2:]}"
    if value is None:
        return f"{flag} none"
    if isinstance(value, Mapping):
        words = [f"{key}={_comma_list(items)}" for key, items in value.items()]
    else:
        words = [_comma_list(value)]
    return " ".join(f"{flag} {shlex.quote(printable(word))}" for word in words)


def _comma_list(value: Any) -> str:
    items = value if isinstance(value, list) else [value]
    if items == [...]:
        return "VALUES" if isinstance(value, list) else "VALUE"
    return ",".join("..." if item is ... else str(item) for item in items)


def warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=3)


def positive_number(name: str, value: Any) -> float:
    """Return `value` as a float, or refuse it."""
    if isinstance(value, str | None) or not 0 < value < math.inf:
        raise OptionError(f"{name} must be above 0, not {show(value)}.")
    return float(value)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        kind = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise OptionError(f"{name} must be {kind}, not {show(value)}.")
    return int(value)
