"""Named columns of one length: pandas, Polars, Arrow, Hugging Face, or a dict of arrays."""

import collections
import decimal
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..columns.names import NameIndex, loose
from ..columns.stacking import NUMERIC_KINDS
from ..columns.types import Columns
from ..errors import DataError, option, show
from .arrays import ArraySource, RaggedSource, TensorSource
from .base import Source
from .rows import RowSource


class Table(Source):
    """Rows are dicts. A column is converted when first used, so an unused one cannot fail.

    For a text file, `lines` holds each row's line number, and `written` the original text of
    numeric columns in which words such as "none" were read as missing.
    """

    tabular = True

    def __init__(
        self,
        names: Sequence[Hashable],
        columns: Sequence[Any],
        *,
        file: str | None = None,
        lines: np.ndarray | None = None,
        written: Mapping[int, pa.Array] | None = None,
    ) -> None:
        self._index = NameIndex(names, "column")
        self.keys = _distinct(names)
        self._positions = {key: position for position, key in enumerate(self.keys)}
        self._columns = list(columns)
        self._file, self._lines, self._written = file, lines, written or {}
        for name, column in zip(names, columns, strict=True):
            if isinstance(column, str | Mapping) or not isinstance(column, Sized):
                raise DataError(
                    f"Column {show(name)} must be a list or an array, with one value per row."
                )
            if len(column) != len(columns[0]):
                raise DataError(
                    f"Column {show(name)} has {len(column)} rows, but {show(names[0])} has "
                    f"{len(columns[0])}. Give every column the same length."
                )

    def __len__(self) -> int:
        return len(self._columns[0]) if self._columns else 0

    def find(self, name: Any) -> Hashable:
        """Return the key of the column that `name` means."""
        hint = "" if self._index.matches(name) else self._header_hint(name)
        return self.keys[self._index.find(name, hint)]

    def _header_hint(self, name: Any) -> str:
        if self._lines is None:
            return ""
        for index, row in enumerate(self.rows(np.arange(min(len(self), 10)))):
            if loose(name) in map(loose, row.values()):
                line = int(self._lines[index])
                return (
                    f"That name is on line {line}: if the lines above it are a title, pass "
                    f"{option('skip_rows', line - 1)}."
                )
        return ""

    def column(self, key: Hashable, *, as_written: bool = False) -> Source:
        position = self._positions[key]
        if as_written and position in self._written:
            return _ArrowObjects(self._written[position])
        if not isinstance(self._columns[position], Source):
            self._columns[position] = _column_source(self._columns[position])
        return self._columns[position]

    def field(self, key: Any) -> Source:
        return self.column(self.find(key))

    def keep(self, keys: Sequence[Hashable]) -> Source:
        kept = Table(keys, list(map(self.column, keys)), file=self._file, lines=self._lines)
        kept.label_names = self.label_names
        return kept

    def take(self, indices: np.ndarray) -> Columns:
        return {key: self.column(key).take(indices) for key in self.keys}

    def rows(self, indices: np.ndarray) -> list[Any]:
        columns = [self.column(key).rows(indices) for key in self.keys]
        return [dict(zip(self.keys, row, strict=True)) for row in zip(*columns, strict=True)]

    def origin(self, index: int) -> str | None:
        if self._file is None:
            return None
        where = f"row {index + 1}" if self._lines is None else f"line {self._lines[index]}"
        return f"{where} of {show(self._file)}"

    def stamp(self) -> Iterator[Any]:
        for key in self.keys:
            yield key
            yield from self.column(key).stamp()


def _distinct(names: Sequence[Hashable]) -> list[Hashable]:
    """Number repeated names, so that a dict row loses no column."""
    taken, seen, keys = set(names), collections.Counter[Hashable](), []
    for name in names:
        seen[name] += 1
        key = name
        while seen[name] > 1 and key in taken:
            key = f"{key} ({seen[name]})"
        keys.append(key)
    return keys


def as_table(data: Any) -> Table | None:
    """Recognise a table, without importing a library that the user has not."""
    if _is(data, "datasets", "Dataset") and not _decodes_rows(data):
        table = from_arrow(data.with_format("arrow", columns=data.format["columns"])[:])
        table.label_names = label_names_of(data)
        return table
    if _is(data, "polars", "DataFrame"):
        return Table(data.columns, data.get_columns())
    if _is(data, "pandas", "DataFrame"):
        return Table(list(data.columns), [series for _, series in data.items()])
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    if isinstance(data, pa.Table | pa.RecordBatch):
        return from_arrow(data)
    if isinstance(data, dict | np.lib.npyio.NpzFile) and all(isinstance(k, str) for k in data):
        return Table(list(data), list(data.values()))
    return None


def label_names_of(data: Any) -> dict[Hashable, list[str]]:
    """Return the names of a Hugging Face dataset's `ClassLabel` fields."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    features = data.features if isinstance(kind, type) and isinstance(data, kind) else {}  # type: ignore[attr-defined]
    return {key: feature.names for key, feature in features.items() if hasattr(feature, "names")}


def from_arrow(data: Any, file: str | None = None) -> Table:
    table = Table(data.column_names, data.columns, file=file)
    named = (data.schema.pandas_metadata or {}).get("index_columns", [])
    table.index_keys = [k for k in table.keys if k in named or str(k).startswith("__index_level_")]
    return table


def _is(data: Any, module: str, name: str) -> bool:
    """Match a library's class, and subclasses that leave its indexing alone."""
    kind = getattr(sys.modules.get(module), name, None)
    return (
        isinstance(kind, type)
        and isinstance(data, kind)
        and (
            type(data).__getitem__ is kind.__getitem__  # type: ignore[index]
        )
    )


def _decodes_rows(dataset: Any) -> bool:
    """Tell whether a Hugging Face dataset's rows differ from what its Arrow table stores."""
    decoded = any(getattr(feature, "decode", False) for feature in dataset.features.values())
    return decoded or dataset.format["type"] == "custom"


def _column_source(column: Any) -> Source:
    if _is(column, "polars", "Series"):
        column = column.to_list() if str(column.dtype) == "Object" else column.to_arrow()
    elif _is(column, "pandas", "Series"):
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in NUMERIC_KINDS:
            column = column.to_numpy()
        else:
            column = column.astype(object).where(column.notna(), None).tolist()
            column = [float(v) if isinstance(v, decimal.Decimal) else v for v in column]
    elif _is(column, "pandas", "DataFrame") or _is(column, "polars", "DataFrame"):
        column = column.to_numpy()
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return _arrow_source(column)
    if isinstance(column, torch.Tensor):
        return TensorSource(column)
    if isinstance(column, np.ndarray):
        if column.dtype.kind in "mM" and np.datetime_data(column.dtype)[0] == "ns":
            return RowSource(list(column))  # tolist would turn these into bare integers
        too_wide = column.dtype == np.uint64 and column.max(initial=0) >= 2**63
        if np.ma.is_masked(column) or column.dtype.kind not in NUMERIC_KINDS or too_wide:
            return RowSource(column.tolist())
        return ArraySource(column, "python" if column.ndim == 1 else "numpy")
    return RowSource(list(column))


def _arrow_source(column: Any) -> Source:
    if isinstance(column, pa.ChunkedArray):
        wide = pa.large_string() if pa.types.is_string(column.type) else column.type
        column = column.cast(wide)
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.FixedShapeTensorArray) and not column.null_count:
        return ArraySource(column.to_numpy_ndarray())
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    flat, lengths = column, []
    while _is_list(flat.type) and not flat.null_count:
        lengths.append(pc.list_value_length(flat).to_numpy().astype(np.int64))
        flat = flat.flatten()
    numeric = pa.types.is_integer(flat.type) or pa.types.is_floating(flat.type)
    regular = all(len(inner) and (inner == inner[0]).all() for inner in lengths[1:])
    if flat.null_count or not (numeric or pa.types.is_boolean(flat.type)) or not regular:
        return _ArrowObjects(column)
    values = flat.to_numpy(zero_copy_only=False)
    if not lengths:
        return _column_source(values)
    shapes = np.column_stack([lengths[0], *(np.full(len(column), n[0]) for n in lengths[1:])])
    if len(shapes) and (shapes == shapes[0]).all():
        return ArraySource(values.reshape(len(column), *shapes[0]))
    return RaggedSource(values, shapes)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


class _ArrowObjects(Source):
    """A column of text, of dates, or of numbers with gaps."""

    def __init__(self, array: pa.Array) -> None:
        viewed = pa.types.is_string_view(array.type)  # Arrow cannot gather from those
        self._array = array.cast(pa.large_string()) if viewed else array

    def __len__(self) -> int:
        return len(self._array)

    def rows(self, indices: np.ndarray) -> list[Any]:
        return self._array.take(indices).to_pylist()

    def stamp(self) -> Iterator[Any]:
        for first in range(0, len(self), 2**16):
            yield self._array.slice(first, 2**16).to_pylist()
