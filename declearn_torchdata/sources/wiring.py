"""Notice that a wrapped dataset was rewired between epochs, so that its source is rebuilt."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from .adapt import is_stock


class Wiring:
    """What torch's wrappers point to, to notice when the user swaps a tensor or an index list."""

    def __init__(self, dataset: Any) -> None:
        self._parts = [_snapshot(part) for part in _parts(dataset)]

    def matches(self, dataset: Any) -> bool:
        parts = _parts(dataset)
        return len(parts) == len(self._parts) and all(map(_same, parts, self._parts))


class _Indices:
    def __init__(self, values: Any) -> None:
        self.values = values.cpu().numpy() if isinstance(values, torch.Tensor) else values


def _parts(dataset: Any) -> list[Any]:
    found, waiting = [], [dataset]
    while waiting:
        found.append(node := waiting.pop())
        if isinstance(node, torch_data.TensorDataset):
            waiting += getattr(node, "tensors", ())
        elif is_stock(node, torch_data.Subset):
            found.append(_Indices(node.indices))
            waiting.append(node.dataset)
        elif is_stock(node, torch_data.ConcatDataset) or is_stock(node, torch_data.StackDataset):
            parts = node.datasets
            waiting += parts.values() if isinstance(parts, Mapping) else parts
        elif isinstance(node, torch.Tensor) and not node.is_nested:
            found.append(_Indices(node.shape))
    return found


def _snapshot(part: Any) -> Any:
    if isinstance(part, _Indices) and hasattr(part.values, "copy"):
        return _Indices(part.values.copy())
    return part


def _same(part: Any, before: Any) -> bool:
    if not (isinstance(part, _Indices) and isinstance(before, _Indices)):
        return part is before
    if isinstance(part.values, list | tuple | range) and type(part.values) is type(before.values):
        return part.values == before.values
    return np.array_equal(part.values, before.values)
