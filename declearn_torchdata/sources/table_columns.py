"""One column of a table, from whichever library holds it."""

import contextlib
import decimal
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..columns.stacking import NUMERIC_KINDS
from ..columns.types import Columns, Path, loaded_class
from .arrays import ArraySource, RaggedSource, TensorSource
from .arrow_times import python_values
from .arrow_types import plain_array
from .base import Source
from .info import FieldInfo, SourceInfo
from .rows import RowSource

# Ends the path of a field that is wanted as its file spells it, and not as numbers.
AS_WRITTEN = "as written"


class LazyColumn(Source):
    """A column that is converted when it is first used, so that an unused one cannot fail."""

    def __init__(self, key: Hashable, column: Any, written: pa.Array | None) -> None:
        self._key, self._column, self._written, self._length = key, column, written, len(column)
        self.info = SourceInfo(FieldInfo(words_lost=written is not None))

    def __len__(self) -> int:
        return self._length

    @functools.cached_property
    def converted(self) -> Source:
        converted, self._column = _column_source(self._column), None
        return converted

    def take(self, indices: np.ndarray) -> Columns:
        return self.converted.take(indices)

    def rows(self, indices: np.ndarray) -> list[Any]:
        return self.converted.rows(indices)

    def as_arrow(self) -> pa.Array | pa.ChunkedArray | None:
        """Return the cells as their file spells them, if Arrow can hold them as they are."""
        if self._written is not None:
            self._written = plain_array(self._written)  # joined once, for every reader
        column = self._column if self._written is None else self._written
        if column is None and type(stored := self.converted) in (ArraySource, _ArrowObjects):
            column = stored.store.array if isinstance(stored, ArraySource) else stored._array  # type: ignore[attr-defined]
        if isinstance(column, pa.Array | pa.ChunkedArray):
            return plain_array(column) if pa.types.is_dictionary(column.type) else column
        if str(getattr(column, "dtype", "object")) != "object":
            with contextlib.suppress(pa.ArrowException, TypeError):
                return plain_array(pa.array(column))
        return None

    def select(self, paths: Sequence[Path]) -> Source:
        if self._written is not None and (AS_WRITTEN,) in paths:
            self._written = plain_array(self._written)  # joined once, for every reader
            return _ArrowObjects(self._written)
        return self.converted

    def fingerprint(self) -> Iterator[Any]:
        yield self._key
        yield from self.converted.fingerprint()


def is_a(data: Any, module: str, name: str) -> bool:
    """Match a library's class, and subclasses that leave its indexing alone."""
    kind = loaded_class(module, name)
    return isinstance(data, kind) and type(data).__getitem__ is kind.__getitem__


def _column_source(column: Any) -> Source:
    if isinstance(column, Source):
        return column
    if is_a(column, "polars", "Series"):
        column = _from_polars(column)
    elif is_a(column, "pandas", "Series"):
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in NUMERIC_KINDS:
            column = column.to_numpy()
        else:
            column = _from_decimals(column.astype(object).where(column.notna(), None).tolist())
    elif is_a(column, "pandas", "DataFrame") or is_a(column, "polars", "DataFrame"):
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
    kind, column = column.type, plain_array(column)
    if isinstance(kind, pa.FixedShapeTensorType) and not column.null_count:
        stored = column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), *kind.shape)
        order = kind.permutation or range(len(kind.shape))
        return ArraySource(stored.transpose(0, *(axis + 1 for axis in order)))
    flat, lengths = column, []
    while pa.types.is_large_list(flat.type) and not flat.null_count:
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


def _from_polars(series: Any) -> Any:
    if str(series.dtype) in ("Object", "Int128", "UInt128"):  # Arrow has no such types
        return series.to_list()
    return series.to_arrow()


def _from_decimals(values: list[Any]) -> Any:
    """Read the decimals of a database's driver as those of its Parquet export are read."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {decimal.Decimal} and all(v is None or v.is_finite() for v in values):
        with contextlib.suppress(pa.ArrowInvalid):  # more digits than Arrow's decimals have
            return pa.array(values)
    return [float(v) if isinstance(v, decimal.Decimal) else v for v in values]


class _ArrowObjects(Source):
    """A column of text, of dates, or of numbers with missing values."""

    def __init__(self, array: pa.Array) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def rows(self, indices: np.ndarray) -> list[Any]:
        if isinstance(self._array, pa.ChunkedArray):  # whose every take would join all its chunks
            self._array = plain_array(self._array)
        values = self._array.take(indices)
        if pa.types.is_large_string(values.type):  # the same texts as below, much sooner
            return values.to_numpy(zero_copy_only=False).tolist()
        return python_values(values)

    def fingerprint(self) -> Iterator[Any]:
        for first in range(0, len(self), 2**16):
            yield python_values(self._array.slice(first, 2**16))


class NumbersAndWords(_ArrowObjects):
    """A column of text, in which the cells that spell a number are given as that number."""

    def __init__(self, numbers: np.ndarray, is_word: np.ndarray, texts: pa.ChunkedArray) -> None:
        super().__init__(texts)
        self._numbers, self._is_word = numbers, is_word

    def rows(self, indices: np.ndarray) -> list[Any]:
        values, is_word = self._numbers[indices].astype(object), self._is_word[indices]
        values[is_word] = super().rows(indices[is_word])
        return values.tolist()
