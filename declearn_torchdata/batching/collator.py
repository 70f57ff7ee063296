"""The last stage of a batch: one tensor per field, by stacking, padding or the user's function."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..columns.dense import unpadded
from ..columns.tree import children, is_branch, map_leaves, rebuild, unstack
from ..columns.types import Columns, ErrorLocation
from ..errors import DataError, DataTypeError, OptionError, show_some, warn
from ..schema.dtypes import cast_floats
from ..schema.resolve import LABEL_NAMES
from .padding import InputNames, Pad, Padder, collate_with_padding

Batch = tuple[Any, Any, Any]
CollateFn = Callable[[list[Any]], Any]


@dataclasses.dataclass(frozen=True)
class Collator:
    pad: Pad | None = None
    user_fn: CollateFn | None = None
    input_names: InputNames = ()
    label_name: Any = "y"
    padder: Padder | None = None

    @classmethod
    def of(cls, collate_fn: CollateFn | None) -> "Collator":
        """Recognise our own padding, which needs no rows. A subclass may be the user's code."""
        if Pad in getattr(collate_fn, "__mro__", ()):
            raise OptionError("collate_fn is the class Pad. Write Pad(), with the parentheses.")
        if collate_fn is None or collate_fn is torch.utils.data.default_collate:
            return cls()
        if not callable(collate_fn):
            raise OptionError(
                f"collate_fn must be a function, not a {type(collate_fn).__name__}. To pair "
                "inputs with labels, pass TensorDataset(X, y) or Pipe(X).zip(y) as the dataset."
            )
        if collate_fn is collate_with_padding:
            return cls(Pad())
        if isinstance(collate_fn, Pad) and type(collate_fn).__call__ is Pad.__call__:
            return cls(collate_fn)
        return cls(user_fn=collate_fn)

    def __call__(
        self,
        parts: tuple[Columns, ...],
        count: int,
        where: ErrorLocation,
        dtype: torch.dtype | None,
    ) -> Batch:
        if self.user_fn is not None:
            return self.call_user(unstack(parts, count), dtype)
        if self.pad is not None:
            parts = (self.padder or self.fit_padder(parts))(parts, where)
        else:
            x = _dense(parts[0], where.child(0), [where.child(name) for name in self.input_names])
            parts = (x, *(_dense(part, where.child(i)) for i, part in enumerate(parts[1:], 1)))
        return _as_batch(parts)

    def fit_padder(self, example: tuple[Columns, ...]) -> Padder:
        assert self.pad is not None
        return Padder(self.pad, example, self.input_names, self.label_name)

    def call_user(self, samples: list[Any], dtype: torch.dtype | None) -> Batch:
        assert self.user_fn is not None
        try:
            batch = self.user_fn(samples)
        except Exception as error:
            if not isinstance(error, DataError | DataTypeError):
                error.add_note(
                    "Raised by collate_fn. Your own gets a list of tuples. A Hugging Face or MONAI "
                    "collator gets dicts if it is passed as it is, with x and y, and without a "
                    'schema or missing="drop".'
                )
            raise
        if hasattr(batch, "shape"):  # a bare tensor is X, not a list of rows to unpack
            batch = (batch,)
        if not isinstance(batch, tuple | list) or not 1 <= len(batch) <= 3:
            size = f" of {len(batch)} entries" if isinstance(batch, tuple | list) else ""
            raise DataTypeError(
                f"collate_fn returned a {type(batch).__name__}{size}. It must return 1 to 3 "
                "elements: X, (X, y) or (X, y, w)."
            )
        if dtype is not None:
            batch = map_leaves(lambda column: cast_floats(column, dtype), batch)
        return _as_batch(batch)


def _dense(node: Columns, where: ErrorLocation, named: Sequence[ErrorLocation] = ()) -> Any:
    if not is_branch(node):
        return unpadded(node, named[0] if named else where)
    parts = [
        _dense(part, named[key] if named else where.child(key)) for key, part in children(node)
    ]
    return parts if type(node) is tuple else rebuild(node, parts)


def _as_batch(parts: Any) -> Batch:
    x, y, w = (*parts, None, None)[:3]
    inputs = x if isinstance(x, list | tuple) else [x]
    keys = (key for entry in inputs if isinstance(entry, Mapping) for key in entry)
    if y is None and (labels := sorted(LABEL_NAMES.intersection(keys))):
        warn(
            f"The inputs hold {show_some(labels)}, and the batch has no labels. Name the fields "
            "with x and y, or have collate_fn return (X, y)."
        )
    return x, y, w
