"""Dates and times that Arrow holds, and that Python would refuse or get wrong."""

import contextlib
import datetime
from typing import Any

import numpy as np
import pyarrow as pa

_UNHELD = (OverflowError, ValueError, KeyError)  # the last is for an unknown time zone


def python_values(array: pa.Array) -> list[Any]:
    """Do as `to_pylist`, even for the infinity or the year 9999 that ends an open interval."""
    if not pa.types.is_time(array.type):
        with contextlib.suppress(*_UNHELD):
            return array.to_pylist()
    return list(map(_value, array))


def _value(cell: pa.Scalar) -> Any:
    kind = cell.type
    if not cell.is_valid:
        return None
    if pa.types.is_time(kind):  # databases also keep durations in it, which would wrap at 24 hours
        span = pa.scalar(cell.value, pa.duration(kind.unit)).as_py()
        return span if span // datetime.timedelta(days=1) else cell.as_py()
    with contextlib.suppress(*_UNHELD):
        return cell.as_py()
    if pa.types.is_struct(kind):
        return {name: _value(inner) for name, inner in cell.items()}
    if pa.types.is_nested(kind):
        return python_values(cell.values)
    if pa.types.is_duration(kind):
        return str(np.timedelta64(cell.value, kind.unit))
    if pa.types.is_timestamp(kind) and kind.tz not in (None, "UTC"):
        return _value(pa.scalar(cell.value, pa.timestamp(kind.unit, "UTC")))
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        unit: Any = "D" if kind == pa.date32() else getattr(kind, "unit", "ms")
        return str(np.datetime64(cell.value, unit))
    return cell.as_py()


def periods_as_times(table: pa.Table) -> pa.Table:
    """pandas stores a month or another period as a bare count. Give the moment when it starts."""
    for about in (table.schema.pandas_metadata or {}).get("columns", ()):
        name, kind = about.get("field_name"), str(about.get("numpy_type"))
        if kind.startswith("period[") and (at := table.schema.get_field_index(name)) >= 0:
            import pandas as pd

            column = table[at].combine_chunks()
            if (counts := getattr(column, "storage", column)).type == pa.int64():
                periods = pd.PeriodIndex.from_ordinals(counts.fill_null(0), freq=kind[7:-1])
                starts = pa.array(
                    periods.asfreq("us", "start").asi8, mask=np.array(counts.is_null())
                )
                table = table.set_column(at, name, starts.cast(pa.timestamp("us")))
    return table
