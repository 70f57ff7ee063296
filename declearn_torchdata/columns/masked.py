"""Find missing values that NumPy and pandas store as something other than None."""

import collections
import sys
from collections.abc import Collection, Mapping

import numpy as np
import torch

_NEVER_MASKED = {bool, int, float, str, bytes, type(None), torch.Tensor}


def holds_masked(value: object) -> bool:
    """Tell whether `value` is, or holds at any depth, an array with a masked entry."""
    waiting, seen = [value], {}
    while waiting:
        node = waiting.pop()
        # `any` fails on the mask of a record array.
        if isinstance(node, np.ma.MaskedArray) and b"\1" in np.ma.getmask(node).tobytes():
            return True
        entries = _entries(node)
        if not _NEVER_MASKED.issuperset(map(type, entries)) and id(node) not in seen:
            seen[id(node)] = node  # a list can hold itself
            waiting += entries
    return False


def _entries(node: object) -> Collection[object]:
    if isinstance(node, np.ndarray):
        return node.ravel().tolist() if node.dtype == object else ()
    if isinstance(node, list | tuple | collections.deque):
        return node
    return node.values() if isinstance(node, Mapping) else ()


def is_missing_marker(value: object) -> bool:
    """Tell whether `value` is None, a NaT, pandas' NA or a masked scalar. NaN may be a number."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    if isinstance(value, np.ma.MaskedArray):
        return not value.ndim and holds_masked(value)
    pandas = sys.modules.get("pandas")
    return value is None or (pandas is not None and (value is pandas.NaT or value is pandas.NA))


def is_nan(value: object) -> bool:
    return isinstance(value, float | np.floating) and bool(value != value)
