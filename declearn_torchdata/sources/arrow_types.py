"""Turn Arrow's many layouts of a column into the few that it can compute with."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType
_LIST_VIEWS = pa.ListViewType | pa.LargeListViewType
_PLAINER = {
    pa.string(): pa.large_string(),  # 32-bit offsets overflow once chunks are joined
    pa.string_view(): pa.large_string(),
    pa.binary(): pa.large_binary(),
    pa.binary_view(): pa.large_binary(),
}


def plain_array(column: Any) -> pa.Array:
    """Return the same values in one array, with no view, encoding, extension or decimal."""
    if isinstance(column, pa.ChunkedArray):
        if pa.types.is_decimal(column.type) or not column.num_chunks:
            return plain_array(column.combine_chunks())  # one type must fit all the values
        chunks = list(map(plain_array, column.chunks))
        if len({chunk.type for chunk in chunks}) > 1:
            return plain_array(column.combine_chunks())
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        is_flag = kind.extension_name == "arrow.bool8"
        return column.storage.cast(pa.bool_()) if is_flag else plain_array(column.storage)
    if pa.types.is_dictionary(kind):
        return plain_array(column.dictionary).take(column.indices)
    if pa.types.is_run_end_encoded(kind):
        return plain_array(column.values).take(_runs(column))
    if pa.types.is_decimal(kind):
        return _from_decimals(column)
    if pa.types.is_map(kind):
        return column
    if isinstance(kind, _LISTS | _LIST_VIEWS):
        offsets = np.append(0, _lengths(pc.list_value_length(column)).cumsum())
        items = plain_array(column.flatten())
        return pa.LargeListArray.from_arrays(offsets, items, mask=column.is_null())
    if pa.types.is_struct(kind) and kind.num_fields:
        fields, names = list(map(plain_array, column.flatten())), [field.name for field in kind]
        return pa.StructArray.from_arrays(fields, names, mask=column.is_null())
    return column.cast(_PLAINER[kind]) if kind in list(_PLAINER) else column


def expanded_bytes(column: Any) -> int:
    """Return about how large `plain_array` would be, without making it."""
    if isinstance(column, pa.ChunkedArray):
        return sum(map(expanded_bytes, column.chunks))
    if pa.types.is_primitive(column.type) and not pa.types.is_null(column.type):
        return len(column) * max(1, column.type.bit_width // 8)
    if pa.types.is_null(column.type):
        return len(column)
    if pa.types.is_run_end_encoded(column.type):  # a few runs can stand for any number of rows
        ends = column.run_ends.to_numpy().clip(column.offset, column.offset + len(column))
        return int(np.diff(ends, prepend=column.offset) @ _row_bytes(column.values))
    return int(_row_bytes(column).sum())


def _row_bytes(column: pa.Array) -> np.ndarray:
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        return _row_bytes(column.storage)
    if pa.types.is_dictionary(kind):
        return _lengths(pa.array(_row_bytes(column.dictionary)).take(column.indices)) + 1.0
    if pa.types.is_struct(kind):
        return sum(map(_row_bytes, column.flatten()), np.ones(len(column)))
    if kind in (pa.string_view(), pa.binary_view()):  # each view starts with its length
        views = np.frombuffer(column.buffers()[1] or b"", np.int32)
        return views[4 * column.offset :: 4][: len(column)].clip(0) + 8.0
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return _lengths(pc.binary_length(column)) + 8.0
    if isinstance(kind, pa.ListType | pa.LargeListType | _LIST_VIEWS) and len(column):
        items, starts = column.values, column.offsets.to_numpy()[: len(column)]
        sizes = (
            column.sizes.to_numpy() if isinstance(kind, _LIST_VIEWS) else np.diff(column.offsets)
        )
        if pa.types.is_primitive(items.type) or pa.types.is_run_end_encoded(items.type):
            return sizes * (expanded_bytes(items) / max(1, len(items))) + 8
        before = np.append(0, _row_bytes(items).cumsum())
        return before[starts + sizes] - before[starts] + 8
    total = expanded_bytes(column.values) if hasattr(column, "values") else column.nbytes
    return np.full(len(column), max(1, total / max(1, len(column))))


def _lengths(lengths: pa.Array) -> np.ndarray:
    return lengths.fill_null(0).to_numpy().astype(np.int64)


def _runs(column: pa.RunEndEncodedArray) -> np.ndarray:
    rows = np.arange(column.offset, column.offset + len(column))
    return column.run_ends.to_numpy().searchsorted(rows, side="right")


def _from_decimals(column: pa.Array) -> pa.Array:
    """Give integers where a database means them: with no decimal places, or as long ids."""
    floats = column.cast(pa.string()).cast(pa.float64())  # a direct cast can miss the last bit
    if column.type.scale > 0 and (pc.max(pc.abs(floats)).as_py() or 0) < 2**53:
        return floats
    values = column.to_pylist() if column.type.scale else []
    if any(value is not None and value != int(value) for value in values):
        return floats
    try:
        return column.cast(pa.decimal256(76, column.type.scale)).cast(pa.int64())
    except pa.ArrowInvalid:  # as in CSV, an id that is too long for an integer is text
        return pa.array(
            [None if v is None else str(int(v)) for v in column.to_pylist()], pa.large_string()
        )
