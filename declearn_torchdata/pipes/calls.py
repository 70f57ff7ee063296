"""Call a user's function in a step, so that a failure names the step, the index and the file."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..columns.masked import is_missing_marker
from ..columns.types import plain
from ..errors import DataError, OptionError, StepError, show
from ..sources.base import Source, each_row, name_row
from ..sources.fields import column_of, find_field

Function = Callable[[Any], Any]


def step_name(step: str, function: Function) -> str:
    if not callable(function):
        raise OptionError(f"{step} needs a function, not a {type(function).__name__}.")
    return f"{step}({getattr(function, '__name__', type(function).__name__)})"


def step_error(name: str, where: str, error: Exception) -> StepError:
    return StepError(f"{name} failed on {where}: {type(error).__name__}: {error}")


def call_each(
    name: str, function: Function, source: Source, items: Iterable[tuple[int, Any]]
) -> Iterator[Any]:
    """Yield `function(item)` for each `(index, item)` of `source`."""
    for index, item in items:
        try:
            result = function(item)
        except Exception as error:
            raise step_error(name, name_row(source, index), error) from error
        yield result


def values_of(source: Source, key: Any, step: str) -> list[Any]:
    """Return one value per sample: from a function, fields, or an array of them."""
    values: Iterable[Any]
    if callable(key):
        values = call_each(step_name(step, key), key, source, enumerate(each_row(source)))
    elif isinstance(key, str | int | np.integer):
        path = find_field(source, key) if isinstance(key, str) else None
        values = each_row(column_of(source, path or (key,)))
    elif names_fields(source, key):
        values = zip(*(keys_of(source, name, step) for name in key), strict=True)
    else:
        values = key.tolist() if hasattr(key, "tolist") else list(key)
    if len(values := list(values)) != len(source):
        raise OptionError(f"{step} has {len(values)} values for {len(source)} samples.")
    return values


def keys_of(source: Source, key: Any, step: str) -> list[Any]:
    """Return those values in a hashable form, refusing any that is missing."""
    keys = list(map(hashable, values_of(source, key, step)))
    for index, value in enumerate(keys):
        if is_missing_marker(value) or value != value or value == "":
            raise DataError(
                f"{step}: {name_row(source, index)} has no value ({show(value)}). "
                "Fill it, or filter such samples out first."
            )
    return keys


def names_fields(source: Source, key: Any) -> bool:
    """Tell a list of field names from a list with one text per sample."""
    texts = isinstance(key, list | tuple) and key and all(isinstance(name, str) for name in key)
    return bool(texts) and len(set(key)) == len(key) and all(find_field(source, n) for n in key)


def hashable(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, int | float):
        return value
    value = plain(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value


def codes_of(source: Source, key: Any, step: str) -> tuple[np.ndarray, list[Any]]:
    """Number the samples' keys in order of first appearance. Return the codes and the keys."""
    code_of: dict[Any, int] = {}
    codes = [code_of.setdefault(value, len(code_of)) for value in keys_of(source, key, step)]
    return np.array(codes, dtype=np.int64), list(code_of)


def members_of(codes: np.ndarray, count: int) -> list[np.ndarray]:
    """Return, for each code, the indices that have it, in order."""
    return np.split(codes.argsort(kind="stable"), np.bincount(codes, minlength=count).cumsum()[:-1])
