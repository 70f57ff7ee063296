"""Shape a source's columns, or its rows, into an `(X, y, w)` batch."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from ..columns.dense import cast_floats, refuse_values, unpadded
from ..columns.stacking import Stacker
from ..columns.tree import children, is_branch, map_leaves, rebuild, unstack
from ..columns.types import Columns, ErrorLocation, ObjectColumn
from ..columns.vocabulary import Classes
from ..errors import DataError, DataTypeError, OptionError, on_command_line, option, show, show_some
from ..schema.fields import Fields, Getter
from .padding import InputNames, Pad, Padder, collate_with_padding

Batch = tuple[Any, Any, Any]
CollateFn = Callable[[list[Any]], Any]


def padding_of(collate_fn: CollateFn | None) -> Pad | None:
    """Recognise our own padding, which needs no rows. A subclass may be the user's code."""
    if collate_fn is collate_with_padding:
        return Pad()
    if isinstance(collate_fn, Pad) and type(collate_fn).__call__ is Pad.__call__:
        return collate_fn
    return None


@dataclasses.dataclass
class Collator:
    """Applies `x`, `y`, `w`, `classes`, `dtype` and `collate_fn` to one batch at a time."""

    collate_fn: CollateFn | None = None
    fields: Fields | None = None
    classes: Classes | None = None
    dtype: torch.dtype | None = None
    input_names: InputNames = ()

    def __post_init__(self) -> None:
        if Pad in getattr(self.collate_fn, "__mro__", ()):
            raise OptionError("collate_fn is the class Pad. Write Pad(), with the parentheses.")
        if self.collate_fn is not None and not callable(self.collate_fn):
            raise OptionError(
                f"collate_fn must be a function, not a {type(self.collate_fn).__name__}. To pair "
                "inputs with labels, pass TensorDataset(X, y) or Pipe(X).zip(y) as the dataset."
            )
        self.pad = padding_of(self.collate_fn)
        ours = self.pad is not None or self.collate_fn is torch.utils.data.default_collate
        self.user_fn = None if ours else self.collate_fn
        self.padder: Padder | None = None
        self._stack = Stacker(
            "array" if self.fields else "sequence" if self.pad else "inputs",
            "refuse" if self.pad else "warn",
            self.dtype,
        )

    @property
    def needs_rows(self) -> bool:
        return self.user_fn is not None and self.fields is None

    def from_columns(self, columns: Columns, count: int, where: ErrorLocation) -> Batch:
        parts = self.arrange(columns, where)
        if self.user_fn is not None:
            return self._call_user(unstack(parts, count))
        if self.pad is not None:
            parts = (self.padder or Padder(self.pad, parts, self.input_names))(parts, where)
        else:
            x = _dense(parts[0], where.child(0), [where.child(name) for name in self.input_names])
            parts = (x, *(_dense(part, where.child(i)) for i, part in enumerate(parts[1:], 1)))
        return _as_batch(parts)

    def from_rows(self, rows: list[Any], where: ErrorLocation) -> Batch:
        if not self.needs_rows:
            return self.from_columns(ObjectColumn(rows), len(rows), where)
        if not isinstance(rows[0], tuple):
            rows = [(row,) for row in rows]
        if self.classes is not None:
            labels = ObjectColumn(row[1] if len(row) > 1 else None for row in rows)
            stacked = Stacker("array")(labels, where.child(1))
            codes = self.classes.encode(stacked, where.child(1))
            if isinstance(stacked, ObjectColumn):
                rows = [(r[0], code, *r[2:]) for r, code in zip(rows, codes, strict=True)]
        return self._call_user(rows)

    def arrange(self, columns: Columns, where: ErrorLocation) -> tuple[Columns, ...]:
        """Return x, y and w as stacked columns of their final dtype, not padded yet."""
        if self.fields is not None:
            get, get_target = field_getters(
                columns, where, self._stack, windows=self.fields.rules.windows
            )
            return self.fields.encode(get, where, self.classes, self.dtype, get_target)
        first = columns[0] if isinstance(columns, ObjectColumn) else columns
        if isinstance(first, Mapping) and first:
            _refuse_dict(list(first))
        if isinstance(first, tuple):
            parts = self._stack(columns, where)
            if isinstance(parts, ObjectColumn):
                refuse_values(parts, where)
            if not 1 <= len(parts) <= 3:
                raise DataTypeError(
                    f"{where.name_row(0)} is a tuple of {len(parts)} entries, but a tuple means "
                    "(x, y, w). Put several inputs in a list: ([x1, x2], y)."
                )
        else:
            parts = (self._stack(columns, where.child(0), 1),)
        if parts[0] is None:
            raise DataTypeError(f"{where.child(0).at(0)} is None, but a sample needs an input.")
        if self.classes is not None:
            labels = self.classes.encode(parts[1] if len(parts) > 1 else None, where.child(1))
            parts = (parts[0], labels, *parts[2:])
        return map_leaves(lambda column: cast_floats(column, self.dtype), tuple(parts))

    def _call_user(self, samples: list[Any]) -> Batch:
        assert self.user_fn is not None
        batch = self.user_fn(samples)
        if hasattr(batch, "shape"):  # a bare tensor is X, not a list of rows to unpack
            batch = (batch,)
        if not isinstance(batch, tuple | list) or not 1 <= len(batch) <= 3:
            size = f" of {len(batch)} entries" if isinstance(batch, tuple | list) else ""
            raise DataTypeError(
                f"collate_fn returned a {type(batch).__name__}{size}. It must return 1 to 3 "
                "elements: X, (X, y) or (X, y, w)."
            )
        if self.dtype is not None:
            batch = map_leaves(lambda column: cast_floats(column, self.dtype), batch)
        return _as_batch(batch)


def field_getters(
    columns: Columns, where: ErrorLocation, stack: Stacker, *, windows: bool
) -> tuple[Getter, Getter]:
    """Return the getters of features and of targets.

    A sample may be a tuple of dicts, as from a join; a field is then taken from the first that has
    it. Windows are the exception: their targets come from the horizon.
    """
    parts = _untupled(columns)

    def getter(parts: list[Columns]) -> Getter:
        def get(key: Hashable) -> Columns:
            holder = next((part for part in parts if key in field_names(part)), parts[0])
            return stack(pick(holder, key, where), where.child(str(key)), 1)

        return get

    return getter(parts), getter(parts[::-1] if windows else parts)


def _untupled(columns: Columns) -> list[Columns]:
    by_row = isinstance(columns, ObjectColumn)
    if not isinstance(columns[0] if by_row else columns, tuple):
        return [columns]
    entries = map(ObjectColumn, zip(*columns, strict=False)) if by_row else columns
    return [part for entry in entries for part in _untupled(entry)]


def field_names(columns: Columns) -> Collection[Hashable]:
    sample = columns[0] if isinstance(columns, ObjectColumn) else columns
    if isinstance(sample, tuple):
        return dict.fromkeys(key for part in sample for key in field_names(part))
    return sample if isinstance(sample, Mapping) else ()


def pick(columns: Columns, key: Any, where: ErrorLocation) -> Columns:
    """Return one field, without looking at the others."""
    if not isinstance(columns, ObjectColumn):
        return columns[key]
    picked = ObjectColumn()
    try:
        for sample in columns:
            picked.append(sample[key])
    except (KeyError, TypeError, IndexError):
        raise DataError(
            f"{where.name_row(len(picked))} has no field {show(key)}. "
            "Give every sample the same fields."
        ) from None
    return picked


def _dense(node: Columns, where: ErrorLocation, named: Sequence[ErrorLocation] = ()) -> Any:
    if not is_branch(node):
        return unpadded(node, named[0] if named else where)
    parts = [
        _dense(part, named[key] if named else where.child(key)) for key, part in children(node)
    ]
    return parts if type(node) is tuple else rebuild(node, parts)


def _as_batch(parts: Any) -> Batch:
    x, y, w = (*parts, None, None)[:3]
    return x, y, w


def _refuse_dict(keys: list[Any]) -> None:
    inputs = keys[:-1][:8] or keys
    options = [option("x", inputs if len(inputs) > 1 else inputs[0])]
    options += [option("y", keys[-1])] * (len(keys) > 1)
    call = (
        " ".join(options) if on_command_line.get() else f"TorchDataset(data, {', '.join(options)})"
    )
    raise DataTypeError(
        f"Samples have the named fields {show_some(keys, 12)}. Say which are inputs and which "
        f"is the label, for example: {call}."
    )
