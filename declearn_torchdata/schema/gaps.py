"""Missing and non-finite values: find them, refuse them, or fill them."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from ..columns.text import is_missing, units_hint
from ..columns.types import ErrorLocation, ObjectColumn, Ragged, Untyped, bare
from ..columns.vocabulary import Vocabulary
from ..errors import DataError, option, show


def find_gaps(column: Any, vocabulary: Vocabulary | None = None) -> np.ndarray | None:
    """Return which rows lack a usable value, or None if none does."""
    column = bare(column)
    if isinstance(column, ObjectColumn):
        gaps = np.fromiter((_is_gap(v, vocabulary) for v in column), bool, len(column))
    elif isinstance(column, Ragged) and column.dtype.is_floating_point:
        column = column.compact()
        bad = (~column.values.isfinite()).nonzero()[:, 0].cpu().numpy()
        gaps = np.zeros(len(column), bool)
        gaps[column.starts.searchsorted(bad, side="right") - 1] = True
    elif isinstance(column, torch.Tensor) and column.is_floating_point():
        if column.sum().isfinite():  # the usual case, in one pass
            return None
        gaps = ~column.isfinite().reshape(len(column), -1).all(dim=1).cpu().numpy()
    else:
        return None
    return gaps if gaps.any() else None


def _is_gap(value: Any, vocabulary: Vocabulary | None) -> bool:
    if isinstance(value, float | np.floating):
        return not math.isfinite(value)
    if isinstance(value, list):
        return any(entry is None for entry in value)
    return is_missing(value) and not (vocabulary and vocabulary.candidates(value))


def refuse_gaps(column: Any, gaps: np.ndarray, where: ErrorLocation, *, offer_option: bool) -> None:
    row = int(gaps.argmax())
    value = column[row] if isinstance(column, ObjectColumn) else None
    found = f" ({show(value)})" if isinstance(value, str) and value.strip() else ""
    fix = "Fill it, or leave such samples out with Pipe.filter"
    if offer_option:
        fix = (
            f"Pass {option('missing', 'drop')} to leave such rows out, or a number such as "
            f"{option('missing', 0)} to fill numeric features"
        ) + units_hint() * (row == 0)
    raise DataError(
        f"{where.at(row)} has a missing or non-finite value{found}; "
        f"{int(gaps.sum())} of {len(gaps)} rows do. {fix}."
    )


def fill_gaps(column: Any, gaps: np.ndarray, value: float) -> tuple[Any, int]:
    """Return a copy with `value` in place of each missing number, and how many there were."""
    if isinstance(column, Untyped):
        filled, count = fill_gaps(column.column, gaps, value)
        return Untyped(filled), count
    if isinstance(column, ObjectColumn):
        rows = ObjectColumn(column)
        for row in np.flatnonzero(gaps):
            entries = rows[row]
            listed = isinstance(entries, list)
            rows[row] = (
                [value if entry is None else entry for entry in entries] if listed else value
            )
        return rows, int(gaps.sum())
    if isinstance(column, Ragged):
        column = column.compact()
        values, count = fill_gaps(column.values, gaps, value)
        return dataclasses.replace(column, values=values), count
    bad = ~column.isfinite()
    return column.masked_fill(bad, value), int(bad.sum())
