"""Make a `Table` of cells that have types of their own, where CSV has only text."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError, option, show
from ..sources.arrow_types import plain_array
from ..sources.info import FieldInfo
from ..sources.table import Table
from .csv.conversion import Conversion
from .table_file import TableFile
from .table_options import TableOptions

EXACT_FLOATS = 2**53  # above this, a float skips integers
_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.large_string()}


def typed_table(
    names: Sequence[str],
    columns: Sequence[Any],
    file: TableFile,
    options: TableOptions,
    *,
    untyped: Collection[int] = (),
    lines: np.ndarray | None = None,
    notes: Mapping[Hashable, FieldInfo] | None = None,
) -> Table:
    """Apply `numeric` and `text`.

    The `untyped` columns are those to which the file gives no one type. Text is read as CSV's is
    in them, and in those that hold a mark which the user stated.
    """
    columns = list(columns)
    conversion = Conversion(names, columns, file, options, lines)
    forced, kept = conversion.forced, conversion.kept
    stated = [options.decimal] * (options.decimal != ".") + list(options.thousands or "")
    for position in range(len(names)) if stated else sorted({*forced, *kept, *untyped}):
        if options.cell_by_cell and position in untyped:
            columns[position] = _as_text(columns[position], options.decimal)
            if position in forced and isinstance(columns[position], list):
                raise DataError(
                    f"Column {show(names[position])} of {file.title} holds lists or objects, "
                    f"which {option('numeric', ...)} cannot read. Correct them, or leave it out."
                )
        if isinstance(columns[position], list):
            continue
        column, is_forced = plain_array(columns[position]), position in forced
        if position in kept and not is_forced:
            if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
                columns[position] = _as_text(column, options.decimal)
        elif column.type == pa.large_string() and (
            is_forced
            or position in untyped
            or any(options.cell_by_cell or _holds(column, mark) for mark in stated)
        ):
            columns[position] = column
            conversion.convert(position, pa.chunked_array([column.fill_null("").cast(pa.string())]))
    return conversion.table(notes)


def _as_text(column: Any, decimal: str) -> pa.Array | list[Any]:
    """Spell single values as CSV would. Arrays stay as they are."""
    if not isinstance(column, list) and pa.types.is_nested(column.type):
        return column
    values = column if isinstance(column, list) else column.to_pylist()
    if not {list, dict}.isdisjoint(map(type, values)):
        return [v if type(v) in (list, dict) else spell(v, decimal) for v in values]
    return pa.array([spell(value, decimal) for value in values], pa.large_string())


def _holds(texts: pa.Array, mark: str) -> bool:
    return bool(pc.any(pc.match_substring(texts, mark)).as_py())


def cell_column(values: Sequence[Any], decimal: str = ".") -> pa.Array | list[Any]:
    """Gather Python values. A mix of words and numbers is spelt out, as it would be in CSV."""
    kinds = set(map(type, values)) - {NoneType}
    if not kinds <= _ARROW_TYPES.keys():
        return list(values)
    if kinds == {int, float} and any(type(v) is int and abs(v) > EXACT_FLOATS for v in values):
        values = [None if v != v else v for v in values]  # NaN is no reason to round long ids
    elif kinds == {int, float}:
        kinds = {float}
    if len(kinds) <= 1:
        try:
            return pa.array(values, _ARROW_TYPES[kinds.pop() if kinds else str])
        except OverflowError:
            return list(values)
    if kinds == {int, float}:
        return list(values)
    return pa.array([spell(value, decimal) for value in values], pa.large_string())


def whole_as_integers(column: pa.Array) -> pa.Array:
    """Undo the floats of a format that stores every number as one."""
    if column.type != pa.float64():
        return column
    values = column.drop_null().to_numpy()
    whole = (np.floor(values) == values).all() and (np.abs(values) <= EXACT_FLOATS).all()
    return column.cast(pa.int64()) if whole else column


def spell(value: Any, decimal: str) -> str | None:
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    return None if value is None else str(value)
