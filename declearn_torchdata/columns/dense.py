"""The last step for a column that is not padded: one tensor, or the reason why it is not one."""

import collections
from typing import Any, NoReturn

import numpy as np
import torch

from ..errors import DataError, DataTypeError, on_command_line, option, show
from .masked import holds_masked
from .types import ErrorLocation, ObjectColumn, Ragged


def unpadded(
    column: torch.Tensor | Ragged | ObjectColumn | None, where: ErrorLocation
) -> torch.Tensor | None:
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
    if (
        row := next((i for i, value in enumerate(values) if holds_masked(value)), None)
    ) is not None:
        raise DataError(
            f"{where.at(row)} has masked values, which a tensor cannot. Call .filled() on it, or "
            "name the fields and pass missing."
        )
    holes = (
        row
        for row, value in enumerate(values)
        if type(value) is list and any(v is None for v in value)
    )
    if (row := next(holes, None)) is not None:
        raise DataError(
            f"{where.at(row)} has a missing value among its numbers. Fill it, or name the fields "
            "and pass missing. To cache windows that have one, cache the series before rolling."
        )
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
