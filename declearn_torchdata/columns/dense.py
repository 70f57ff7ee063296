"""The last step for a column: its final dtype, and one tensor."""

import collections
from typing import Any, NoReturn

import numpy as np
import torch

from ..errors import DataError, DataTypeError, on_command_line, option, show
from .types import ErrorLocation, ObjectColumn, Ragged, Untyped, bare, is_scalar


def cast_floats(column: Any, dtype: torch.dtype | None, *, named: bool = False) -> Any:
    """Cast a floating column to `dtype`.

    Without one, Python floats become float32, except a lone float in an unnamed field, which
    declearn serves as float64.
    """
    numbers = bare(column)
    if not isinstance(numbers, torch.Tensor | Ragged) or not numbers.dtype.is_floating_point:
        return numbers
    if dtype is None and isinstance(column, Untyped) and (named or not is_scalar(column)):
        dtype = torch.float32
    return numbers if dtype is None else numbers.to(dtype)


def unpadded(column: Any, where: ErrorLocation) -> torch.Tensor | None:
    """Return a column as one tensor, or say why it is not one."""
    if isinstance(column, ObjectColumn):
        refuse_values(column, where)
    if not isinstance(column, Ragged):
        return column
    refuse_unequal_shapes(column, where)
    return column.compact().values.clone().view(len(column), *column.shapes[0])


def refuse_unequal_shapes(column: Ragged, where: ErrorLocation) -> None:
    if (column.shapes == column.shapes[0]).all():
        return
    shapes = list(map(tuple, column.shapes.tolist()))
    usual = collections.Counter(shapes).most_common(1)[0][0]
    odd = next(row for row, shape in enumerate(shapes) if shape != usual)
    fix = "--pad" if on_command_line.get() else "collate_fn=collate_with_padding or Pad()"
    raise DataError(
        f"{where.at(odd)} has shape {shapes[odd]}, but {where.name_row(shapes.index(usual))} has "
        f"{usual}. Make the shapes equal, or pad them with {fix}."
    )


def refuse_values(values: ObjectColumn, where: ErrorLocation) -> NoReturn:
    """Name the row that kept `values` from being stacked."""
    kinds = list(map(_kind, values))
    odd = next((row for row, kind in enumerate(kinds) if kind != kinds[0]), None)
    if odd is not None:
        raise DataTypeError(
            f"{where.at(odd)} is {kinds[odd]}, but in {where.name_row(0)} it is {kinds[0]}. "
            "Give every sample the same structure."
        )
    fix = "Turn it into a tensor, an array or a number, or pass a collate_fn that handles it"
    if kinds[0] == "text" and where.field == "field y":
        fix = f"Encode text labels with {option('classes', [values[0], ...])}"
    raise DataTypeError(f"{where.at(0)} is {kinds[0]} ({show(values[0])}), not numbers. {fix}.")


def _kind(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, str):
        return "text"
    if isinstance(value, torch.Tensor | np.number | int | float):
        return "numeric"
    if isinstance(value, np.ndarray):
        return "numeric" if value.dtype.kind in "biufc" else f"an array of {value.dtype}"
    return f"a {type(value).__name__}"
