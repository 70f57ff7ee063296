"""Batches for an empty Poisson draw, built from the structure of a real one."""

from typing import Any

import numpy as np
import torch

from ..columns.tree import leaves, map_leaves
from ..errors import DataTypeError
from .collator import Batch


def synthetic(batch: Batch) -> Batch:
    """Return a batch like the given one, that holds none of its values.

    Inputs are ones, since zeros give NaN in a model that normalises them. Labels are zeros,
    the one class index that always exists.
    """
    x, y, w = batch
    return _filled(x, 1), _filled(y, 0), _filled(w, 0)


def weightless(row: Batch) -> Batch:
    """Return a copy of a synthetic row, with weight 0."""
    x, y, w = synthetic(row)
    if w is None:
        device = next((leaf.device for leaf in leaves(x) if torch.is_tensor(leaf)), "cpu")
        w = torch.zeros(1, device=device)
    return x, y, w


def zero_rows(row: Batch) -> Batch:
    def emptied(leaf: Any) -> Any:
        if _is_sparse(leaf):
            return _sparse_like(leaf, leaf.to_dense()[:0])
        return leaf[:0] if hasattr(leaf, "shape") else leaf

    return map_leaves(emptied, synthetic(row))


def _is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided


def _sparse_like(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return values.to_sparse(layout=like.layout)


def _filled(node: Any, value: int) -> Any:
    def fill(leaf: Any) -> Any:
        if _is_sparse(leaf):
            return _sparse_like(leaf, torch.full_like(leaf.to_dense(), value))
        if isinstance(leaf, torch.Tensor):
            return torch.full_like(leaf, value)
        if isinstance(leaf, np.ndarray | np.generic):
            return np.full_like(leaf, value)
        if isinstance(leaf, int | float):
            return type(leaf)(value)
        if isinstance(leaf, str) or leaf is None:
            return leaf and ""
        raise DataTypeError(
            f"collate_fn returns a {type(leaf).__name__}, from which no batch can be made for an "
            "empty Poisson draw. Return tensors, or lists of them."
        )

    return map_leaves(fill, node)
