"""Tell whether code has written into anything that it can reach."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch._C._functorch import is_batchedtensor

from ...sampling.reachable import attributes_of, entries_in

_MAX_ENTRIES = 4096  # a larger container or array is data, and only its size is watched
_SINGLE_VALUES = (int, float, str, bytes, np.generic, type(None))


def state_of(root: object, apart_from: Iterable[object]) -> list[Any]:
    """Return a list that differs after a write into an attribute, a container or a closure."""
    state: list[Any] = []
    waiting: list[Any] = [root]
    seen = {id(node): node for node in apart_from}
    while waiting:
        node = waiting.pop()
        if issubclass(kind := type(node), _SINGLE_VALUES):
            state.append(node if node == node else "NaN")
        elif issubclass(kind, torch.Tensor):
            is_stored = node.layout == torch.strided and not is_batchedtensor(node)
            state.append((id(node), node._version, is_stored and node.data_ptr()))
        elif issubclass(kind, np.ndarray):
            state.append(node.tobytes() if node.size <= _MAX_ENTRIES else node.size)
        elif id(node) not in seen:
            seen[id(node)] = node
            count, entries = (len(node), iter(node)) if kind is set else entries_in(node)
            state.append((kind, count))
            waiting += attributes_of(node)
            waiting += entries if count <= _MAX_ENTRIES else ()
    return state
