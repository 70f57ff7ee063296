"""Take samples a few at a time, and lay each of their fields out as flat arrays."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import DTypeLike

from ..columns.dense import refuse_values
from ..columns.masked import holds_masked, is_missing_marker, is_nan
from ..columns.sparse import is_sparse_row
from ..columns.stacking import MAX_DEPTH, NUMERIC_KINDS, Stacker
from ..columns.types import IN_BATCH, ErrorLocation, ObjectColumn, Ragged, bare
from ..errors import DataError, DataTypeError, show, show_some
from ..sources.arrays import raw_bits
from ..sources.texts import TEXT_KINDS, encode_text
from .buffers import Buffer

Layout = dict[str, Any]

_PLAIN = {bool, int, float, str, bytes, tuple, list, dict, type(None), np.ndarray, torch.Tensor}
_FLOATS = (float, np.floating)
_TEXTS = tuple(holder for holder, _ in TEXT_KINDS.values())


class _Writer(Protocol):
    def append(self, values: ObjectColumn, where: ErrorLocation) -> None: ...

    def finish(self) -> Layout: ...


class Store:
    """Hands out buffers: files named after `prefix`, or memory if it is None."""

    def __init__(self, prefix: Path | None) -> None:
        self.prefix = prefix
        self._buffers: list[Buffer] = []

    def buffer(self, dtype: DTypeLike) -> Buffer:
        path = self.prefix and Path(f"{self.prefix}-{len(self._buffers)}.npy")
        self._buffers.append(Buffer(np.dtype(dtype), path))
        return self._buffers[-1]

    @property
    def bytes_written(self) -> int:
        return sum(buffer.size * buffer.dtype.itemsize for buffer in self._buffers)


class FieldWriter:
    """Writes one field, whose kind the first value that shows one decides.

    A missing value is stored as None, however it came. NaN is one too, except among single numbers.
    """

    def __init__(self, store: Store, depth: int = 0, *, lists_vary: bool = False) -> None:
        self._store, self._depth, self._lists_vary = store, depth, lists_vary
        self._held: list[Any] = []  # the latest values, while none has shown its kind
        self._writer: _Writer | None = None
        self._keeps_nan = True
        self._absent: Buffer | None = None
        self._written = 0

    @property
    def count(self) -> int:
        return self._written + len(self._held)

    def append(self, values: list[Any], where: ErrorLocation) -> None:
        if not _PLAIN.issuperset(map(type, values)):
            values = [None if is_missing_marker(value) else value for value in values]
            _refuse_masked([v if isinstance(v, np.ma.MaskedArray) else None for v in values], where)
        if self._writer is None:
            row = next((row for row, value in enumerate(values) if _shows_kind(value)), None)
            if row is not None:
                self._start(values[row], ErrorLocation(lambda _: where.name_row(row), where.field))
            elif self._held or any(value is not None for value in values):
                self._held += values
                return
        self._write(values, where)

    def _start(self, first: Any, where: ErrorLocation) -> None:
        if self._depth > MAX_DEPTH:
            raise DataError(f"{where.name_row(0)} nests more than {MAX_DEPTH} levels deep.")
        self._writer = self._choose(first, where)
        single = not isinstance(first, list) and not getattr(first, "ndim", 0)
        self._keeps_nan = single and isinstance(self._writer, _Numbers)
        held, self._held = self._held, []
        self._write(held, ErrorLocation(lambda _: "an early sample", where.field))

    def _write(self, values: list[Any], where: ErrorLocation) -> None:
        types = set(map(type, values))
        present: Sequence[int] = range(len(values))
        if type(None) in types:
            present = [row for row in present if values[row] is not None]
        if not self._keeps_nan and any(issubclass(found, _FLOATS) for found in types):
            present = [row for row in present if not is_nan(values[row])]
        if len(present) < len(values):
            self._absent = self._absent or self._store.buffer(np.int64)
            self._absent.append(np.setdiff1d(np.arange(len(values)), present) + self._written)
        self._written += len(values)
        if present and self._writer is not None:
            kept = ObjectColumn(map(values.__getitem__, present))
            located = ErrorLocation(lambda row: where.name_row(present[row]), where.field)
            self._writer.append(kept, located)

    def _choose(self, first: Any, where: ErrorLocation) -> _Writer:
        if is_sparse_row(first):
            return _SparseRows(self._store, first)
        if isinstance(first, Mapping | tuple) and first:
            return _Branch(first, self._child, where, on_disk=self._store.prefix is not None)
        for kind, (holder, _) in TEXT_KINDS.items():
            if isinstance(first, holder):
                return _Texts(self._store, kind)
        if isinstance(first, list):
            if all(map(_holds_plain_numbers, first)):
                return _Numbers(self._store, "python")
            entries = [item for item in first if not (is_nan(item) or is_missing_marker(item))]
            if not entries or not isinstance(entries[0], _TEXTS):
                entries = first
            alike = len({(type(item), getattr(item, "dtype", None)) for item in entries}) < 2
            may_vary = self._lists_vary or [] in filter(_is_list, self._held)
            may_vary = may_vary or isinstance(entries[0], str | Mapping)
            if alike and may_vary:
                return _Lists(self._store, self._child())
            return _Branch(first, self._child, where, on_disk=False)
        if isinstance(first, torch.Tensor):
            return _Numbers(self._store, "tensor")
        if isinstance(first, np.ndarray | np.generic) and first.dtype.kind in NUMERIC_KINDS:
            return _Numbers(self._store, "numpy")
        if isinstance(first, int | float):
            return _Numbers(self._store, "python")
        if self._store.prefix is None:
            return _Objects()
        raise DataTypeError(
            f"{where.at(0)} is a {type(first).__name__}, which a cache on disk cannot hold, since "
            "it never pickles. Turn it into a tensor, a number or text with map first."
        )

    def _child(self, *, named: bool = False) -> "FieldWriter":
        """Outside a dict, a list is a fixed number of inputs."""
        return FieldWriter(self._store, self._depth + 1, lists_vary=self._lists_vary or named)

    def finish(self) -> Any:
        if self._held:
            shown = [value for value in self._held if value is not None]
            self._start(next(filter(_is_list, shown), shown[0]), IN_BATCH)
        layout = self._writer and self._writer.finish()
        if self._absent is None:
            return layout
        return {
            "kind": "optional",
            "count": self.count,
            "absent": self._absent.finish(),
            "present": layout,
        }


def _shows_kind(value: object) -> bool:
    """NaN may stand in any field, and an empty list may be a list of anything."""
    if type(value) is list:
        return not all(map(is_nan, value))
    return value is not None and not is_nan(value)


def _refuse_masked(values: list[Any], where: ErrorLocation) -> None:
    if holds_masked(values):
        row = next(row for row, value in enumerate(values) if holds_masked(value))
        raise DataError(
            f"{where.at(row)} has masked entries, and a cache cannot hold a mask. Fill them with "
            "map first, as in array.filled(np.nan)."
        )


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _holds_plain_numbers(value: Any) -> bool:
    for _ in range(MAX_DEPTH):
        if not isinstance(value, list):
            break
        value = value[0] if value else 0
    return isinstance(value, int | float | np.number)


def _refuse_unlike(where: ErrorLocation, row: int, found: str, earlier: str) -> None:
    raise DataError(
        f"{where.at(row)} has {found}, but earlier samples have {earlier}. "
        "Make them alike with map before caching."
    )


def _check_types(values: ObjectColumn, holder: type, where: ErrorLocation) -> None:
    for row, value in enumerate(values):
        if not isinstance(value, holder):
            _refuse_unlike(where, row, f"a {type(value).__name__}", f"a {holder.__name__}")


class _Branch:
    def __init__(
        self, first: Any, child: Callable[..., FieldWriter], where: ErrorLocation, *, on_disk: bool
    ) -> None:
        self._holder: type = next(t for t in (Mapping, tuple, list) if isinstance(first, t))
        self._keys = list(first if self._holder is Mapping else range(len(first)))
        self._fields = [child(named=self._holder is Mapping) for _ in self._keys]
        self._names = list(getattr(first, "_fields", ()))
        if on_disk and not all(isinstance(key, str | int) for key in self._keys):
            raise DataError(f"{where.at(0)} has keys that are neither text nor integers.")

    def append(self, values: ObjectColumn, where: ErrorLocation) -> None:
        _check_types(values, self._holder, where)
        keys = set(self._keys)
        for row, value in enumerate(values):
            if self._holder is Mapping and value.keys() != keys:
                _refuse_unlike(where, row, f"the keys {show_some(value)}", show_some(self._keys))
            if len(value) != len(keys):
                _refuse_unlike(where, row, f"{len(value)} entries", str(len(keys)))
        for key, field in zip(self._keys, self._fields, strict=True):
            field.append([value[key] for value in values], where.child(key))

    def finish(self) -> Layout:
        fields = [field.finish() for field in self._fields]
        if self._holder is Mapping:
            return {"kind": "dict", "keys": self._keys, "fields": fields}
        return {"kind": self._holder.__name__, "keys": self._names, "fields": fields}


class _Numbers:
    def __init__(self, store: Store, rows: str) -> None:
        self._store, self._rows = store, rows
        self._values: Buffer | None = None
        self._bits_of: torch.dtype | None = None
        self._shape: list[int] | None = None
        self._shapes: Buffer | None = None  # only once two rows differ
        self._count = 0

    def append(self, values: ObjectColumn, where: ErrorLocation) -> None:
        column = bare(Stacker("array", "refuse")(values, where, 1))
        if isinstance(column, ObjectColumn):
            _refuse_masked(column, where)
            refuse_values(column, where)
        if isinstance(column, Ragged):
            shapes, column = column.shapes, column.values
        else:
            shapes = np.tile(np.array(column.shape[1:], np.int64), (len(column), 1))
        self._append_shapes(shapes, where)
        self._append_values(*raw_bits(column), where)
        self._count += len(values)

    def _append_shapes(self, shapes: np.ndarray, where: ErrorLocation) -> None:
        if self._shape is None:
            self._shape = shapes[0].tolist()
        if shapes.shape[1] != len(self._shape):
            _refuse_unlike(where, 0, f"shape {show(shapes[0].tolist())}", show(self._shape))
        if self._shapes is None and (shapes != self._shape).any():
            self._shapes = self._store.buffer(np.int64)
            self._shapes.append(np.tile(self._shape, self._count))
        if self._shapes is not None:
            self._shapes.append(shapes)

    def _append_values(
        self, array: np.ndarray, bits_of: torch.dtype | None, where: ErrorLocation
    ) -> None:
        if self._values is None:
            self._values = self._store.buffer(array.dtype)
        buffer = self._values
        if not buffer.size:  # empty rows do not decide the dtype
            buffer.dtype, self._bits_of = array.dtype, bits_of
        if array.size and (array.dtype, bits_of) != (buffer.dtype, self._bits_of):
            # Python writes 2.0 as 2, so its integers and floats are one kind of number.
            mixed = {array.dtype.name, buffer.dtype.name}
            if self._rows != "python" or mixed != {"int64", "float64"}:
                found, earlier = bits_of or array.dtype, self._bits_of or buffer.dtype
                _refuse_unlike(where, 0, f"dtype {found}", str(earlier))
            if buffer.dtype == np.int64:
                buffer.integers_to_floats()
        buffer.append(array)

    def finish(self) -> Layout:
        assert self._values is not None
        return {
            "kind": "numbers",
            "rows": self._rows,
            "count": self._count,
            "shape": self._shape,
            "shapes": self._shapes and self._shapes.finish(),
            "values": self._values.finish(),
            "bits_of": self._bits_of and str(self._bits_of).removeprefix("torch."),
        }


class _SparseRows:
    """SciPy's sparse rows, as the three arrays of a CSR matrix."""

    def __init__(self, store: Store, first: Any) -> None:
        self._width, self._data = int(first.shape[-1]), store.buffer(first.dtype)
        self._indices = store.buffer(np.int32 if self._width < 2**31 else np.int64)
        self._ends = store.buffer(np.int64)

    def append(self, values: ObjectColumn, where: ErrorLocation) -> None:
        wanted = f"a sparse row of {self._width} {self._data.dtype}"
        for row, value in enumerate(values):
            if not is_sparse_row(value):
                _refuse_unlike(where, row, f"a {type(value).__name__}", wanted)
            if (value.shape[-1], value.dtype) != (self._width, self._data.dtype):
                _refuse_unlike(where, row, f"{value.shape[-1]} {value.dtype}", wanted)
        rows = [value.tocsr() for value in values]
        self._ends.append(np.cumsum([len(row.data) for row in rows]) + self._data.size)
        self._data.append(np.concatenate([row.data for row in rows]))
        self._indices.append(np.concatenate([r.indices for r in rows], dtype=self._indices.dtype))

    def finish(self) -> Layout:
        arrays = {"data": self._data, "indices": self._indices, "ends": self._ends}
        return {"kind": "sparse", "width": self._width} | {k: v.finish() for k, v in arrays.items()}


class _Texts:
    def __init__(self, store: Store, kind: str) -> None:
        self._kind = kind
        self._data, self._ends = store.buffer(np.uint8), store.buffer(np.int64)

    def append(self, values: ObjectColumn, where: ErrorLocation) -> None:
        _check_types(values, TEXT_KINDS[self._kind][0], where)
        encoded = list(map(encode_text, values))
        self._ends.append(np.cumsum(list(map(len, encoded))) + self._data.size)
        self._data.append(np.frombuffer(b"".join(encoded), np.uint8))

    def finish(self) -> Layout:
        return {
            "kind": "text",
            "rows": self._kind,
            "data": self._data.finish(),
            "ends": self._ends.finish(),
        }


class _Lists:
    """Lists of any length, of entries that are alike."""

    def __init__(self, store: Store, entries: FieldWriter) -> None:
        self._entries, self._ends = entries, store.buffer(np.int64)

    def append(self, values: ObjectColumn, where: ErrorLocation) -> None:
        _check_types(values, list, where)
        ends = np.cumsum(list(map(len, values)))
        self._ends.append(ends + self._entries.count)
        owner = ErrorLocation(
            lambda i: where.name_row(int(ends.searchsorted(i, "right"))), where.field
        )
        self._entries.append(list(itertools.chain.from_iterable(values)), owner)

    def finish(self) -> Layout:
        return {"kind": "lists", "entries": self._entries.finish(), "ends": self._ends.finish()}


class _Objects:
    def __init__(self) -> None:
        self._values: list[Any] = []

    def append(self, values: ObjectColumn, where: ErrorLocation) -> None:
        self._values += values

    def finish(self) -> Layout:
        return {"kind": "objects", "values": self._values}
