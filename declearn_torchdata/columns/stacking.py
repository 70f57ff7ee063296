"""Stack per-row values into columns."""

import array as c_array
import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from ..errors import DataError, show_some, warn
from .masked import holds_masked
from .sparse import densified, is_sparse, is_sparse_type
from .tree import children, is_branch, rebuild, unstack
from .types import Columns, ErrorLocation, ObjectColumn, Ragged, Untyped, loaded_class, to_tensor

MAX_DEPTH = 32
NUMERIC_KINDS = "biufc"
_PYTHON_NUMBERS = (bool, int, float)
_NUMBERS = (*_PYTHON_NUMBERS, np.number, np.bool_)
_UNMASKED = {*_PYTHON_NUMBERS, str, tuple, list, dict, np.ndarray}
_as_list: Any = torch.Tensor.tolist
_dtype_of = operator.attrgetter("dtype")


@dataclasses.dataclass(frozen=True)
class Stacker:
    """Stacks what it can. What it cannot, such as text, stays `ObjectColumn` for a later stage.

    So does a field with a masked entry, since stacking would expose the value under the mask.

    Attributes
    ----------
    lists:
        What a list holds: several `"inputs"`, as in declearn; a `"sequence"` if its entries are
        all numbers; or an `"array"`, however deeply it nests.
    mixed_dtypes:
        What to do when the rows of one field differ in dtype.
    dtype:
        The dtype that the user asked for, which settles a mix of floating dtypes.
    """

    lists: Literal["inputs", "sequence", "array"] = "inputs"
    mixed_dtypes: Literal["warn", "refuse", "promote"] = "warn"
    dtype: torch.dtype | None = None

    def __call__(self, node: Columns, where: ErrorLocation, depth: int = 0) -> Columns:
        if isinstance(node, ObjectColumn):
            return self._stack(node, where, depth)
        if is_branch(node):
            parts = [self(part, where.child(key), depth + 1) for key, part in children(node)]
            return rebuild(node, parts)
        if isinstance(node, Untyped) and self.lists == "inputs" and _has_axis(node.column):
            return self._stack(ObjectColumn(unstack(node, len(node))), where, depth)
        return node

    def _stack(self, values: ObjectColumn, where: ErrorLocation, depth: int) -> Columns:
        if depth > MAX_DEPTH:
            raise DataError(f"{where.name_row(0)} nests more than {MAX_DEPTH} levels deep.")
        types = set(map(type, values))

        def all_are(*kinds: type) -> bool:
            return all(issubclass(found, kinds) for found in types)

        if types == {type(None)} or not values:
            return None
        if types == {torch.Tensor} and (labels := _labels(values)) is not None:
            return labels
        if all_are(torch.Tensor):
            return self._tensors(values, where)
        if not types <= _UNMASKED and any(map(is_sparse_type, types)):
            rows = ObjectColumn(densified(row) if is_sparse(row) else row for row in values)
            return self._stack(rows, where, depth)
        if not types <= _UNMASKED and _any_masked(values, types):
            return values
        if all_are(np.ndarray, np.generic) and len(dtypes := set(map(_dtype_of, values))) == 1:
            if dtypes.pop().kind in NUMERIC_KINDS:
                return _arrays(values, where)
        elif all_are(*_NUMBERS):
            return _numbers(values)
        if all_are(Mapping):
            return self(_transpose_dicts(values, where), where, depth)
        if all_are(loaded_class("PIL.Image", "Image")):
            images = [np.atleast_3d(np.asarray(image)).transpose(2, 0, 1) for image in values]
            return self._stack(ObjectColumn(images), where, depth)
        listings = all(map(_is_listing, values if np.ndarray in types else values[:1]))
        if not (listings and all_are(list, tuple, np.ndarray)):
            return self._mixture(values, where)
        top_tuple = depth == 0 and not where.field and isinstance(values[0], tuple)
        if self.lists != "inputs" and not top_tuple:
            column = self._lists(values, where)
            if (
                not isinstance(column, ObjectColumn)
                or self.lists == "array"
                or holds_masked(values)
            ):
                return column
        return self(_transpose(values, where), where, depth)

    def _tensors(self, rows: list[torch.Tensor], where: ErrorLocation) -> torch.Tensor | Ragged:
        if len(set(map(_dtype_of, rows))) > 1:
            dtype = self._common_dtype(rows, where)
            rows = [row.to(dtype) for row in rows]
        first = rows[0]
        # A stack that fails is slow, so two rows are compared first.
        if first.shape == rows[-1].shape:
            with contextlib.suppress(RuntimeError):
                return torch.stack(rows, out=_room_for(rows))
        if set(map(torch.Tensor.dim, rows)) == {1}:
            lengths = np.fromiter(map(torch.Tensor.numel, rows), np.int64, len(rows))
            return Ragged.packed(torch.cat(rows), lengths[:, None])
        shapes = _shapes(rows, where)
        return Ragged.packed(torch.cat([row.reshape(-1) for row in rows]), shapes)

    def _common_dtype(self, rows: list[torch.Tensor], where: ErrorLocation) -> torch.dtype:
        first_row: dict[torch.dtype, int] = {}
        for position, row in enumerate(rows):
            if row.numel():  # an empty row has no value to recast
                first_row.setdefault(row.dtype, position)
        common = functools.reduce(torch.promote_types, first_row or [rows[0].dtype])
        settled = self.dtype is not None and all(dtype.is_floating_point for dtype in first_row)
        if len(first_row) < 2 or settled or self.mixed_dtypes == "promote":
            return common
        (one, one_row), (other, other_row), *_ = first_row.items()
        lossless = all(
            torch.equal(row.to(common).to(row.dtype), row)
            for row in rows
            if row.dtype != common and not row.is_floating_point()
        )
        if self.mixed_dtypes == "refuse" or not lossless:
            raise DataError(
                f"{where.at(other_row)} has dtype {other}, but {where.name_row(one_row)} has "
                f"{one}. Give every sample the same dtype there."
            )
        names = " and ".join(sorted(map(str, first_row)))
        warn(f"Samples mix {names} in {where.field or 'field x'}: the batch holds {common}.")
        return common

    def _lists(self, values: ObjectColumn, where: ErrorLocation) -> Columns:
        """Stack lists of numbers, or return `values` if that is not what they are."""
        entries = list(itertools.chain.from_iterable(values))
        if all(issubclass(found, _NUMBERS) for found in set(map(type, entries))):
            flat = _numbers(ObjectColumn(entries)) if entries else Untyped(torch.empty(0).long())
            if isinstance(flat, ObjectColumn):
                return values
            lengths = np.fromiter(map(len, values), np.int64, len(values))[:, None]
            if isinstance(flat, Untyped):
                return Untyped(_fold(flat.column, lengths))
            column = _fold(flat, lengths)
            return Untyped(column) if type(entries[0]) in _PYTHON_NUMBERS else column
        return self._mixture(values, where) if self.lists == "array" else values

    def _mixture(self, values: ObjectColumn, where: ErrorLocation) -> Columns:
        """Stack rows of unlike kinds, such as tensors beside arrays, one by one."""
        rows = []
        for value in values:
            if holds_masked(value) or (row := _as_tensor(value)) is None:
                return values
            rows.append(row)
        plain = [_is_plain_python(value) for value in values]
        if all(plain):
            return Untyped(dataclasses.replace(self, mixed_dtypes="promote")._tensors(rows, where))
        dtype = rows[plain.index(False)].dtype
        for position in itertools.compress(range(len(rows)), plain):
            # Python numbers have no dtype of their own, and take their neighbours' if they fit.
            cast = rows[position].to(dtype)
            if dtype.is_floating_point or torch.equal(
                cast.to(rows[position].dtype), rows[position]
            ):
                rows[position] = cast
        return self._tensors(rows, where)


def _labels(rows: list[Any]) -> torch.Tensor | None:
    """Stack integer scalars in a third of the time that `torch.stack` and its checks take."""
    first = rows[0]
    if first.ndim or first.dtype != torch.int64 or not first.is_cpu:
        return None
    try:
        return torch.from_numpy(np.array(c_array.array("q", list(map(_as_list, rows)))))
    except (TypeError, OverflowError):  # a row has an axis, or is a float
        return None


def _any_masked(values: ObjectColumn, types: set[type]) -> bool:
    return any(issubclass(found, np.ma.MaskedArray) for found in types) and holds_masked(values)


def _has_axis(column: torch.Tensor | Ragged) -> bool:
    return isinstance(column, Ragged) or column.ndim > 1


def _is_listing(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim > 0
    return isinstance(value, list | tuple)


def _is_plain_python(value: Any) -> bool:
    while _is_listing(value):
        value = value[0] if len(value) else 0
    return type(value) in _PYTHON_NUMBERS


def _as_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    try:
        array = np.asarray(list(value) if _is_listing(value) else value)
    except ValueError:
        return None
    return to_tensor(array) if array.dtype.kind in NUMERIC_KINDS else None


def _numbers(values: ObjectColumn) -> Any:
    array = np.array(values)
    if array.dtype.kind not in NUMERIC_KINDS:  # integers past 64 bits
        return values
    column = torch.from_numpy(array)
    untyped = array.dtype.kind == "f" and type(values[0]) in _PYTHON_NUMBERS
    return Untyped(column) if untyped else column


def _arrays(rows: list[np.ndarray], where: ErrorLocation) -> torch.Tensor | Ragged:
    try:
        return to_tensor(np.array(rows))
    except ValueError:
        shapes = _shapes(rows, where)
        return Ragged.packed(to_tensor(np.concatenate(rows, axis=None)), shapes)


def _fold(flat: Any, lengths: np.ndarray) -> torch.Tensor | Ragged:
    if (lengths == lengths[0]).all():
        return flat.view(len(lengths), int(lengths[0, 0]))
    return Ragged.packed(flat, lengths)


def _shapes(rows: Sequence[Any], where: ErrorLocation) -> np.ndarray:
    shapes = [tuple(row.shape) for row in rows]
    fullest = max(shapes, key=len)
    for position, shape in enumerate(shapes):
        if len(shape) == len(fullest):
            continue
        if shape != (0,) or not fullest:
            raise DataError(
                f"{where.at(position)} has shape {shape}, but "
                f"{where.name_row(shapes.index(fullest))} has {fullest}. Padding cannot add an "
                "axis: give every sample the same number of axes there."
            )
        shapes[position] = (0, *fullest[1:])  # `[]` cannot state its other axes
    return np.array(shapes, dtype=np.int64).reshape(len(rows), len(fullest))


def _transpose(values: ObjectColumn, where: ErrorLocation) -> Columns:
    if len(set(map(len, values))) > 1:
        odd = next(i for i, value in enumerate(values) if len(value) != len(values[0]))
        raise DataError(
            f"{where.at(odd)} has {len(values[odd])} entries, but {where.name_row(0)} has "
            f"{len(values[0])}. Give every sample the same structure. Flat lists of numbers can be "
            "padded with collate_fn=Pad(), and nested ones once they are arrays."
        )
    # `zip(*values)` would make an iterator per row, and wake the garbage collector.
    parts = [ObjectColumn(map(operator.itemgetter(i), values)) for i in range(len(values[0]))]
    return rebuild(values[0], parts)


def _transpose_dicts(values: ObjectColumn, where: ErrorLocation) -> Columns:
    keys = values[0].keys()
    for position, value in enumerate(values):
        if value.keys() != keys:
            raise DataError(
                f"{where.at(position)} has the keys {show_some(value)}, but {where.name_row(0)} "
                f"has {show_some(keys)}. Give every sample the same keys."
            )
    return {key: ObjectColumn([value[key] for value in values]) for key in keys}


def _room_for(rows: list[torch.Tensor]) -> torch.Tensor | None:
    """NumPy asks for huge pages, which are several times faster to fill with large rows."""
    first, is_plain = rows[0], lambda row: type(row) is torch.Tensor and not row.requires_grad
    if (
        first.layout != torch.strided
        or first.nbytes < 2**22
        or not (first.is_cpu and all(map(is_plain, rows)))
    ):
        return None
    room = torch.from_numpy(np.empty(len(rows) * first.nbytes, np.uint8))
    return room.view(first.dtype).view(len(rows), *first.shape)
