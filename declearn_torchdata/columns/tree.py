"""Walk the tuples, lists and dicts that samples and their columns are made of."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .types import Columns, ObjectColumn, Ragged, Untyped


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
    if type(sample) in (tuple, list, dict):
        return rebuild(sample, [snapshot(part) for _, part in children(sample)])
    if isinstance(sample, torch.Tensor):
        return sample.clone()
    return sample.copy() if isinstance(sample, np.ndarray) else sample
