"""The one dtype policy.

A field of a table is float32, or the `dtype` that the user gives. Only its integer labels and its
sequences of integers stay integers. Any other field keeps the dtype that it has, unless it is
floating and a `dtype` is given. Python's floats have none, and become float32.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..columns.types import Column, Ragged, Untyped, bare, is_scalar
from ..sources.info import FieldInfo


class Dtypes(NamedTuple):
    """What a field's floats and its integers become. None leaves them as they are."""

    floats: torch.dtype | None = None
    integers: torch.dtype | None = None

    @classmethod
    def of(
        cls, info: FieldInfo, role: str, is_sequence: bool, chosen: torch.dtype | None
    ) -> "Dtypes":
        floats = floats_for(info, chosen)
        if not info.tabular or (role == "x" and is_sequence):
            return cls(floats)
        return cls(floats, torch.int64 if role == "y" else floats)

    def target(self, column: Column) -> torch.dtype | None:
        return self.floats if bare(column).dtype.is_floating_point else self.integers


def floats_for(info: FieldInfo, chosen: torch.dtype | None) -> torch.dtype | None:
    return chosen or (torch.float32 if info.tabular else None)


def cast_floats(column: Any, dtype: torch.dtype | None, *, named: bool = False) -> Any:
    """Cast a floating column. A lone Python float with no name is float64, as in declearn."""
    numbers = bare(column)
    if not isinstance(numbers, torch.Tensor | Ragged) or not numbers.dtype.is_floating_point:
        return numbers
    if dtype is None and isinstance(column, Untyped) and (named or not is_scalar(column)):
        dtype = torch.float32
    return numbers if dtype is None else numbers.to(dtype)


def matrix_dtype(columns: Iterable[Any], fields: Iterable[Dtypes], role: str) -> torch.dtype:
    """Features and weights side by side are floating. Labels stay integers if all of them are."""
    columns = list(columns)
    if role == "y" and not any(bare(column).dtype.is_floating_point for column in columns):
        return torch.int64
    wide = any(getattr(column, "dtype", None) == torch.float64 for column in columns)
    settled = (field.floats for field in fields if field.floats)
    return next(settled, torch.float64 if wide else torch.float32)
