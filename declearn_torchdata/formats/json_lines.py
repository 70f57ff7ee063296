"""Read JSON Lines, compressed or not, into a `Table`."""

import io
import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ..errors import DataError, show
from ..sources.table import Table
from .table_file import TableFile
from .table_options import TableOptions
from .text import read_utf8
from .typed_cells import EXACT_FLOATS, cell_column, typed_table

_HEAD_LINES = 200


def read_json_lines(file: TableFile, options: TableOptions) -> Table:
    data = read_utf8(file, options)
    if not options.skip_rows and (table := _parse_regular(data, file, options)) is not None:
        untyped = range(table.num_columns) if options.cell_by_cell else ()
        return typed_table(table.column_names, table.columns, file, options, untyped=untyped)
    cells, lines = _parse_lines(_lines(data), file, options)
    try:
        columns = [_column(values, options.decimal) for values in cells.values()]
    except UnicodeError:
        raise DataError(f"{file.title} holds half of a \\u escape pair. Correct it.") from None
    mixed = [
        i for i, values in enumerate(cells.values()) if options.cell_by_cell or _has_numbers(values)
    ]
    return typed_table(list(cells), columns, file, options, untyped=mixed, lines=np.array(lines))


def _has_numbers(values: list[Any]) -> bool:
    return not {int, float}.isdisjoint(map(type, values))


def _lines(data: bytearray) -> Iterable[str]:
    return io.TextIOWrapper(pa.BufferReader(data), "utf-8")


def _parse_regular(data: bytearray, file: TableFile, options: TableOptions) -> pa.Table | None:
    """Let Arrow parse a file whose first lines show all its keys and types, or return None.

    Left to infer them, Arrow would turn text into dates, and round long integers.
    """
    head, _ = _parse_lines(itertools.islice(_lines(data), _HEAD_LINES), file, options)
    try:
        columns: dict[str, Any] = {key: _column(values, ".") for key, values in head.items()}
        if not columns or any(isinstance(column, list) for column in columns.values()):
            return None
        if 8 * len(head) * len(data) // len("{}\n") > options.max_bytes:
            options.check_size(8 * len(head) * data.count(b"\n"), file.title)
        schema = pa.schema({key: column.type for key, column in columns.items()})
        parsing = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error")
        table = pyarrow.json.read_json(pa.BufferReader(data), parse_options=parsing)
    except (pa.ArrowException, UnicodeError):
        return None
    floats = (column for column in table.columns if column.type == pa.float64())
    rounded = any((pc.max(pc.abs(column)).as_py() or 0) >= EXACT_FLOATS for column in floats)
    # Older releases of Arrow take a line of `null` for a row of missing values.
    has_null_line = all(c.null_count for c in table.columns) and re.search(rb"\n\s?null", data)
    return None if rounded or has_null_line else table


def _parse_lines(
    texts: Iterable[str], file: TableFile, options: TableOptions
) -> tuple[dict[str, list[Any]], list[int]]:
    """Return each key's values, with None where a line lacks it, and the rows' line numbers."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    rows, lines, keys = [], [], dict[str, Any]()
    for line, text in enumerate(texts, 1):
        if line <= options.skip_rows or text.isspace():
            continue
        try:
            if not isinstance(row := decoder.decode(text), dict):
                raise ValueError("it is another kind of value")
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"Line {line} of {file.title} is not one JSON object "
                f"({getattr(error, 'msg', error)}). Give each row a line of its own, such as "
                '{"age": 61, "sex": "F"}.'
            ) from None
        keys |= row
        rows.append(row)
        lines.append(line)
        options.check_size(8 * len(keys) * len(rows), file.title)
    return {key: [row.get(key) for row in rows] for key in keys}, lines


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        repeated = next(key for key, _ in pairs if found.pop(key, pairs) is pairs)
        raise ValueError(f"it has the key {show(repeated)} twice")
    return found


def _column(values: list[Any], decimal: str) -> pa.Array | list[Any]:
    """Lists of numbers become arrays, as in Parquet. Other nested values stay as they are."""
    column = cell_column(values, decimal)
    if not isinstance(column, list):
        return column
    items = values
    while (kinds := set(map(type, items)) - {type(None)}) == {list}:
        items = [item for inner in items if inner for item in inner]
    exact = kinds <= {int, float} and all(abs(v) <= EXACT_FLOATS for v in items if type(v) is int)
    return pa.array(values) if exact else column
