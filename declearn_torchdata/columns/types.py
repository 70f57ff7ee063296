"""The forms that a batch of one field takes on its way from a source to a tensor.

Columns mirror the structure of a sample: tuples, lists and dicts whose leaves are a tensor
(batch axis first), `Ragged`, `Untyped`, `ObjectColumn` or None.
"""

import dataclasses
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch


class ObjectColumn(list):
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


Column = torch.Tensor | Ragged | Untyped | ObjectColumn | None
Columns = Any  # a tree of `Column`s, whose shape only the data decides
Path = tuple[Hashable, ...]  # the positions and keys that lead to a field


@dataclasses.dataclass(frozen=True)
class ErrorLocation:
    """Where a column comes from, for error messages."""

    name_row: Callable[[int], str]
    field: str = ""

    def child(self, key: Any) -> "ErrorLocation":
        """Go down one level. The entries of a tuple at the top are x, y and w."""
        if self.field:
            return ErrorLocation(self.name_row, f"{self.field}[{key!r}]")
        role = "xyw"[key] if isinstance(key, int) and key < 3 else None
        return ErrorLocation(self.name_row, f"field {role or repr(key)}")

    def at(self, row: int) -> str:
        return ", ".join(filter(None, [self.name_row(int(row)), self.field]))


IN_BATCH = ErrorLocation(lambda row: f"sample {row} of the batch")


def bare(column: Column) -> Any:
    return column.column if isinstance(column, Untyped) else column


def is_scalar(column: Column) -> bool:
    """Tell whether each row is a single value. Text counts as one."""
    column = bare(column)
    if isinstance(column, ObjectColumn):
        rows = {type(row): row for row in column}.values()
        return not any(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in rows)
    return column is None or (isinstance(column, torch.Tensor) and column.ndim == 1)


def plain(value: Any) -> Any:
    """Turn NumPy and torch scalars into Python's, which hash by value and survive the wire."""
    if isinstance(value, np.generic) or getattr(value, "shape", None) == ():
        return value.item()
    return value


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Wrap an array, copying it only where torch cannot use its memory."""
    flags = array.flags
    if not (array.dtype.isnative and flags.writeable and flags.c_contiguous and flags.aligned):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def loaded_class(module: str, name: str) -> Any:
    """Return a class for `isinstance`, with no import: until there is one, it has no instance."""
    return getattr(sys.modules.get(module), name, ())
