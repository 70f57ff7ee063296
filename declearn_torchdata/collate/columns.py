"""The forms that a batch of one field takes on its way from a source to a tensor.

Columns mirror the structure of a sample: tuples, lists and dicts whose leaves are a tensor
(batch axis first), `Ragged`, `Untyped`, `Values` or None.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

Columns = Any


class Values(list):
    """One Python object per row, not stacked yet."""


@dataclasses.dataclass
class Ragged:
    """Rows of unequal shape. Row `i` is `values[starts[i]:]`, cut and folded to `shapes[i]`."""

    values: torch.Tensor
    starts: np.ndarray
    shapes: np.ndarray
    varying: tuple[bool, ...]  # per axis, over the whole store that the rows came from

    @classmethod
    def packed(cls, values: torch.Tensor, shapes: np.ndarray) -> "Ragged":
        """Describe rows that lie end to end in `values`."""
        sizes = shapes.prod(axis=1)
        varying = tuple((shapes != shapes[:1]).any(axis=0).tolist())
        return cls(values, sizes.cumsum() - sizes, shapes, varying)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def row_of(self, position: int) -> int:
        """Return the row that holds a position of `values`, for rows that lie end to end."""
        return int(self.starts.searchsorted(position, side="right")) - 1

    def compact(self) -> "Ragged":
        """Return the rows end to end, apart from the rest of their store."""
        sizes = self.shapes.prod(axis=1)
        starts = sizes.cumsum() - sizes
        if len(self.values) == sizes.sum() and np.array_equal(starts, self.starts):
            return self
        positions = (self.starts - starts).repeat(sizes) + np.arange(sizes.sum())
        values = self.values.index_select(0, torch.from_numpy(positions).to(self.values.device))
        return Ragged(values, starts, self.shapes, self.varying)

    def to(self, dtype: torch.dtype) -> "Ragged":
        if dtype == self.dtype:
            return self
        compact = self.compact()
        return dataclasses.replace(compact, values=compact.values.to(dtype))

    def unbind(self) -> list[torch.Tensor]:
        """Return a copy of each row."""
        rows = self.compact().values.clone().split(self.shapes.prod(axis=1).tolist())
        return [row.view(shape) for row, shape in zip(rows, self.shapes.tolist(), strict=False)]


@dataclasses.dataclass
class Untyped:
    """Python floats, or lists of Python numbers, held exactly until a dtype is chosen."""

    column: torch.Tensor | Ragged

    def __len__(self) -> int:
        return len(self.column)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a column comes from, for error messages."""

    name_row: Callable[[int], str]
    field: str = ""

    def child(self, key: Any) -> "Place":
        """Go down one level. The entries of a tuple at the top are x, y and w."""
        if self.field:
            return Place(self.name_row, f"{self.field}[{key!r}]")
        role = "xyw"[key] if isinstance(key, int) and key < 3 else None
        return Place(self.name_row, f"field {role or repr(key)}")

    def at(self, row: int) -> str:
        return ", ".join(filter(None, [self.name_row(int(row)), self.field]))


IN_BATCH = Place(lambda row: f"sample {row} of the batch")


def is_branch(node: Any) -> bool:
    return isinstance(node, tuple | list | dict) and not isinstance(node, Values)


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
    return list(node if isinstance(node, Values) else node.unbind())


def snapshot(sample: Any) -> Any:
    """Copy a sample's plain containers, tensors and arrays."""
    if type(sample) in (tuple, list, dict):
        return rebuild(sample, [snapshot(part) for _, part in children(sample)])
    if isinstance(sample, torch.Tensor):
        return sample.clone()
    return sample.copy() if isinstance(sample, np.ndarray) else sample


def bare(column: Any) -> Any:
    return column.column if isinstance(column, Untyped) else column


def is_scalar(column: Any) -> bool:
    """Tell whether each row is a single value. Text counts as one."""
    column = bare(column)
    if isinstance(column, Values):
        return not any(
            isinstance(value, list | tuple | np.ndarray | torch.Tensor) for value in column
        )
    return column is None or (isinstance(column, torch.Tensor) and column.ndim == 1)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Wrap an array, copying it only where torch cannot use its memory."""
    flags = array.flags
    if not (array.dtype.isnative and flags.writeable and flags.c_contiguous and flags.aligned):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
