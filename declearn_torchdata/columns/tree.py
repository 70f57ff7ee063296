"""Walk the tuples, lists and dicts that samples and their columns are made of."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..errors import DataError, show
from .sparse import is_sparse
from .types import Columns, ErrorLocation, ObjectColumn, Path, Ragged, Untyped


def is_branch(node: Any) -> bool:
    return isinstance(node, tuple | list | dict) and not isinstance(node, ObjectColumn)


def rebuild(like: Any, items: list[Any]) -> Any:
    """Put `items` in a container of the same kind as `like`."""
    if isinstance(like, dict):
        return dict(zip(like, items, strict=True))
    if hasattr(like, "_fields"):
        return type(like)(*items)
    return tuple(items) if isinstance(like, tuple) else items


def children(node: Any) -> list[tuple[Any, Any]]:
    return list(node.items() if isinstance(node, dict) else enumerate(node))


def map_leaves(function: Callable[[Any], Any], node: Columns) -> Columns:
    if not is_branch(node):
        return function(node)
    return rebuild(node, [map_leaves(function, child) for _, child in children(node)])


def leaves(node: Columns) -> Iterator[Any]:
    if is_branch(node):
        for _, child in children(node):
            yield from leaves(child)
    elif node is not None:
        yield node


def pick(columns: Columns, path: Path, where: ErrorLocation) -> Columns:
    """Return one field, without looking at the others."""
    for key in path:
        by_row, picked = isinstance(columns, ObjectColumn), ObjectColumn()
        try:
            for sample in columns if by_row else [columns]:
                if not (hasattr(sample, "keys") or isinstance(sample, tuple | list)):
                    raise KeyError(key)
                picked.append(sample[key])
        except (KeyError, TypeError, IndexError):
            raise DataError(
                f"{where.name_row(len(picked))} has no field {show(key)}. Name a key that every "
                "dict sample has, or a position in tuples."
            ) from None
        columns = picked if by_row else picked[0]
    return columns


def dicts_in(sample: Any, path: Path = ()) -> Iterator[tuple[Path, list[Hashable]]]:
    """Yield where each dict is, and its keys: the sample itself, or those in its nested tuples."""
    if isinstance(sample, Mapping):
        yield path, list(sample)
    elif isinstance(sample, tuple):
        for position, part in enumerate(sample):
            yield from dicts_in(part, (*path, position))


def unstack(node: Columns, count: int) -> list[Any]:
    """Split columns into `count` samples."""
    if is_branch(node):
        parts = [unstack(child, count) for _, child in children(node)]
        return [rebuild(node, [part[row] for part in parts]) for row in range(count)]
    if node is None:
        return [None] * count
    if isinstance(node, Untyped):
        if isinstance(node.column, Ragged):
            return [row.tolist() for row in node.column.unbind()]
        return node.column.tolist()
    return list(node if isinstance(node, ObjectColumn) else node.unbind())


def snapshot(sample: Any) -> Any:
    """Copy a sample's plain containers, tensors and arrays."""
    if type(sample) is list and set(map(type, sample)) <= {int, float, str}:
        return sample.copy()
    if type(sample) in (tuple, list, dict) or (
        isinstance(sample, tuple) and hasattr(sample, "_make")
    ):
        return rebuild(sample, [snapshot(part) for _, part in children(sample)])
    if isinstance(sample, torch.Tensor):
        return sample.clone()
    return sample.copy() if isinstance(sample, np.ndarray) or is_sparse(sample) else sample
