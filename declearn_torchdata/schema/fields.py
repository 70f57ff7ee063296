"""A field, resolved against the data: where it is, and how its values become numbers.

Each value is encoded on its own, so a row's numbers depend on that row alone.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ..columns.cells import Cells
from ..columns.dense import refuse_values
from ..columns.names import loose
from ..columns.stacking import Stacker
from ..columns.text import BOOLEANS, as_number
from ..columns.tree import is_branch
from ..columns.types import Column, Columns, ErrorLocation, ObjectColumn, Path, Untyped, bare
from ..errors import DataError, DataTypeError, option, show
from ..formats.csv.advice import explain_text, how_to_declare, units_hint
from .dtypes import Dtypes, cast_floats
from .findings import Findings, Reading

Kind = TypeVar("Kind", bound="Field")


class Fetched(NamedTuple):
    """Some rows of a source, field by field."""

    get: Callable[[Path], Columns]
    where: ErrorLocation
    findings: Findings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Field:
    """Numbers that are served as they are, in the dtype that the policy gives them."""

    name: Any  # as the user wrote it, and so the same at every site
    title: str  # for messages
    role: str  # x, y or w
    path: Path
    is_array: bool = False
    checked: bool = True  # arrays that a user's own code made may hold NaN on purpose
    missing: str | float = "error"  # error, drop, fill, flag, or the number to fill with
    dtypes: Dtypes = Dtypes()

    @property
    def feature_names(self) -> list[str]:
        return [str(self.name).strip()]

    @property
    def selectors(self) -> list[Path]:
        return [self.path]

    def into(self, kind: type[Kind], **changes: Any) -> Kind:
        """Return a field of another kind at the same place, whose values are always checked."""
        own: Any = {part.name: getattr(self, part.name) for part in dataclasses.fields(Field)}
        return kind(**own | {"checked": True} | changes)

    def read(self, fetched: Fetched) -> tuple[Column, ErrorLocation]:
        where = ErrorLocation(fetched.where.name_row, self.title)
        values = fetched.get(self.path)
        stack = Stacker("array", "promote" if self.dtypes.integers else "warn", self.dtypes.floats)
        column = stack(values, where, 1)
        if is_branch(column):
            raise DataError(f"{where.at(0)} holds several fields. Flatten it with Pipe.map.")
        return (values or ObjectColumn([None]) if column is None else column), where

    def find_missing(self, cells: Cells) -> np.ndarray:
        return cells.missing()

    def missing_rows(self, fetched: Fetched) -> np.ndarray:
        cells = Cells.of(*self.read(fetched))
        return np.union1d(cells.rows_with(self.find_missing(cells)), cells.absent).astype(np.int64)

    def encode(self, fetched: Fetched) -> Any:
        """Return the field as numbers. They are worthless if `fetched` gains a finding."""
        try:
            return self.encode_or_raise(fetched)
        except (DataError, DataTypeError) as error:
            fetched.findings.errors.setdefault(self.title, error)
            return None

    def encode_or_raise(self, fetched: Fetched) -> Any:
        column, where = self.read(fetched)
        if not self.checked and not isinstance(column, ObjectColumn):
            return self.cast(column, where)
        cells = Cells.of(column, where)
        fetched.findings.rows_read[self.title] += len(bare(column))
        reading = Reading(cells, self.find_missing(cells), where, fetched.findings)
        return self.convert(self.settle_missing(reading))

    def settle_missing(self, reading: Reading) -> Reading:
        """Fill missing values, or note them. Those that remain `missing` need no other check."""
        cells, missing = reading.cells, reading.missing

        def word(value: Any) -> tuple[str, str]:
            found = f" ({show(value)})" if isinstance(value, str) and value.strip() else ""
            return f"has a missing or non-finite value{found}", self.missing_fix(
                bool(missing[:1].any())
            )

        if cells.absent:  # one number cannot stand in for a whole sequence
            reading.note_rows("absent", cells.absent, lambda: word(None))
        if self.missing in ("error", "drop"):
            reading.note("missing", missing, word)
        elif self.missing != "flag" and missing.any():
            reading.findings.filled[self.name] += int(missing.sum())
        if isinstance(self.missing, str):
            return reading._replace(cells=cells.filled(missing, 0))
        return reading._replace(cells=cells.filled(missing, self.missing), missing=missing & False)

    def missing_fix(self, first: bool) -> str:
        """`first` tells whether the very first value is missing, as in a row of units."""
        return (
            f"Pass {option('missing', 'drop')} to leave such rows out, or a number such as "
            f"{option('missing', 0)} to fill numeric features"
        ) + units_hint() * bool(first and self.dtypes.integers)

    def convert(self, reading: Reading) -> Any:
        """Turn the cells into a column. Of words, only true and false are numbers."""
        cells = reading.cells
        if cells.has_text:
            is_text = cells.map(lambda value: isinstance(value, str), bool)
            if (is_text & cells.map(lambda value: loose(value) not in BOOLEANS, bool)).any():
                return self.note_text(is_text, reading)
            values = [BOOLEANS[loose(v)] if isinstance(v, str) else v for v in cells.values]
            cells = dataclasses.replace(cells, values=values)
        return self.cast(stacked(cells, reading.where), reading.where)

    def note_text(self, is_text: np.ndarray, reading: Reading) -> None:
        words = is_text & reading.cells.map(lambda value: as_number(value) is None, bool)
        bad = words if words.any() else is_text

        def word(text: str) -> tuple[str, str]:
            declare = self.text_fix(list(itertools.compress(reading.cells.values, is_text)))
            cause, fix = explain_text(text, bad[~reading.missing], self.name, declare)
            return f"holds {show(text.strip())}, {cause}", fix

        reading.note("text", bad, word)

    def text_fix(self, texts: list[Any]) -> str:
        return how_to_declare(texts, self.name, self.role)

    def cast(self, column: Any, where: ErrorLocation) -> Any:
        """Apply the dtype policy, and refuse finite numbers that the narrower dtype cannot hold."""
        numbers, dtype = bare(column), self.dtypes.target(column)
        cast = cast_floats(column, None, named=True) if dtype is None else numbers.to(dtype)
        may_overflow = numbers.dtype.is_floating_point or cast.dtype == torch.float16
        if (
            may_overflow
            and cast is not numbers
            and (cells := Cells.of(cast, where)).missing().any()
        ):
            lost = cells.rows_with(cells.missing() & ~Cells.of(numbers, where).missing())
            if len(lost):
                raise DataError(
                    f"{where.at(lost[0])} is too large for {cast.dtype}. Rescale it, or pass a "
                    "wider dtype."
                )
        return cast if dtype else column  # Python's floats wait for their neighbours in a matrix


def stacked(cells: Cells, where: ErrorLocation) -> Column:
    values, untyped = cells.values, cells.untyped
    if isinstance(values, list):
        by_cell = ErrorLocation(lambda at: where.name_row(cells.row_of(at)), where.field)
        column = Stacker("array", "promote")(ObjectColumn(values), by_cell, 1)
        if not isinstance(column, torch.Tensor | Untyped):
            refuse_values(ObjectColumn(values), by_cell)
        values, untyped = bare(column), isinstance(column, Untyped)
    return Untyped(cells.fold(values)) if untyped else cells.fold(values)
