"""A resolved schema turns fetched columns into `(x, y, w)`: by name, or else by position."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..columns.dense import refuse_values
from ..columns.names import loose
from ..columns.stacking import Stacker
from ..columns.tree import children, is_branch, leaves, map_leaves, pick, rebuild, unstack
from ..columns.types import Columns, ErrorLocation, ObjectColumn, Path, bare
from ..errors import DataError, DataTypeError, on_command_line, option, show, show_some, warn
from ..sources.base import Source, locate
from ..sources.info import FieldInfo
from .coded import Label
from .declaration import Declaration
from .dtypes import cast_floats, floats_for
from .fields import Fetched, Field
from .findings import Findings
from .matrix import CodedMatrix, Matrix

Layout = Field | Matrix | list["Field | Matrix"] | None
_NOT_WEIGHTS = {"index", "indices", "idx", "i", "id", "ids", "key", "row", "position"}


def fields_of(layout: Any) -> list[Field]:
    entries = leaves(layout)
    return [
        f for entry in entries for f in (entry.fields if isinstance(entry, Matrix) else [entry])
    ]


def from_columns(columns: Columns, where: ErrorLocation, findings: Findings) -> Fetched:
    return Fetched(lambda path: pick(columns, path, where), where, findings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResolvedSchema(abc.ABC):
    x: Layout = None
    y: Layout = None
    w: Layout = None
    declared: Declaration | None = None
    person: Any = None  # the data's key for the person that a Schema names
    is_shaped: bool = False  # so its paths lead into derived columns, and not into raw samples
    absent: Mapping[str, Exception] = dataclasses.field(default_factory=dict)  # declared, not found
    dtype: torch.dtype | None = None  # of the floats that a user's collate_fn returns

    @abc.abstractmethod
    def encode(self, columns: Columns, where: ErrorLocation) -> tuple[Columns, ...]:
        """Return x, y and w as stacked columns of their final dtype, not padded yet."""

    @property
    def label(self) -> Label | None:
        if self.declared is not None and isinstance(self.y, list):
            return None  # several outcomes have no one set of classes
        return next((field for field in fields_of(self.y) if isinstance(field, Label)), None)

    @property
    def label_path(self) -> Path:
        return next((field.path for field in fields_of(self.y)), (1,))

    @property
    def input_names(self) -> list[Any]:
        """What each model input is made from: a field's name, or a tuple of them for a matrix."""
        return [
            tuple(field.name for field in entry.fields) if isinstance(entry, Matrix) else entry.name
            for entry in leaves(self.x)
        ]

    def labels(self, source: Source, indices: np.ndarray) -> Any:
        """Return labels as batches hold them, reading no input that can be left unread."""
        only = NamedSchema(y=self.y or Field(name="y", title="field y", role="y", path=(1,)))
        columns = source.select(only.selectors).take(indices)
        return bare(only.encode(columns, locate(source, indices))[1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class NamedSchema(ResolvedSchema):
    @functools.cached_property
    def fields(self) -> list[Field]:
        return fields_of([self.x, self.y, self.w])

    @property
    def selectors(self) -> list[Path]:
        return [path for field in self.fields for path in field.selectors]

    def assemble(self, fetched: Fetched) -> tuple[Any, ...]:
        """Encode each field, and join those of a matrix."""
        blocks = iter([field.encode(fetched) for field in self.fields])
        fetched.findings.refuse()

        def join(entry: Field | Matrix | None) -> Any:
            if isinstance(entry, Matrix):
                return entry.assemble([next(blocks) for _ in entry.fields], fetched.where)
            return entry and cast_floats(next(blocks), None, named=True)

        parts = map_leaves(join, (self.x, self.y, self.w))
        return parts[: 3 if self.w else 2 if self.y else 1]

    def encode(self, columns: Columns, where: ErrorLocation) -> tuple[Columns, ...]:
        parts = self.assemble(from_columns(columns, where, Findings()))
        return map_leaves(lambda part: part.expand() if type(part) is CodedMatrix else part, parts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PositionalSchema(ResolvedSchema):
    """A tuple sample is `(x, y, w)`, and anything else is `x`."""

    stack: Stacker
    sample: FieldInfo = dataclasses.field(default_factory=FieldInfo)

    def encode(self, columns: Columns, where: ErrorLocation) -> tuple[Columns, ...]:
        first, info = columns[0] if isinstance(columns, ObjectColumn) else columns, self.sample
        if isinstance(first, Mapping) and first:
            refuse_dict(list(first))
        if isinstance(first, tuple):
            if (third := getattr(first, "_fields", ())[2:3]) and loose(third[0]) in _NOT_WEIGHTS:
                warn(
                    f"Samples have a third field named {show(third[0])}, which is served as their "
                    "weight in the loss. If it is none, leave it out with Pipe.map."
                )
            parts = self.stack(columns, where)
            if isinstance(parts, ObjectColumn):
                refuse_values(parts, where)
            if not 1 <= len(parts) <= 3:
                raise DataTypeError(
                    f"{where.name_row(0)} is a tuple of {len(parts)} entries, but a tuple means "
                    "(x, y, w). Put several inputs in a list: ([x1, x2], y)."
                )
        else:
            parts, info = (
                (self.stack(columns, where.child(0), 1),),
                FieldInfo.holding(tuple, {0: info}),
            )
        if parts[0] is None:
            raise DataTypeError(f"{where.child(0).at(0)} is None, but a sample needs an input.")
        if self.y is not None:
            parts = (parts[0], self._encode_labels((*parts, None)[1], where), *parts[2:])
        return self._cast(tuple(parts), info)

    def encode_rows(self, rows: list[Any], where: ErrorLocation) -> list[Any]:
        """Return samples as a user's collate_fn gets them: tuples, with text labels encoded."""
        rows = list(rows) if isinstance(rows[0], tuple) else [(row,) for row in rows]
        if self.y is None:
            return rows
        labels = Stacker("array")(ObjectColumn((*row, None)[1] for row in rows), where.child(1))
        codes = unstack(self._encode_labels(labels, where), len(rows))
        if not isinstance(labels, ObjectColumn):
            return rows
        return [(row[0], code, *row[2:]) for row, code in zip(rows, codes, strict=True)]

    def _encode_labels(self, labels: Columns, where: ErrorLocation) -> Columns:
        """Return the codes of text labels. Numbers are only checked."""
        if labels is None:
            raise no_labels()
        fetched = Fetched(lambda _: labels, where, Findings())
        codes = fields_of(self.y)[0].encode(fetched)
        fetched.findings.refuse()
        as_they_are = torch.is_tensor(labels) and labels.dtype == getattr(codes, "dtype", None)
        return labels if as_they_are and torch.equal(labels, codes) else codes

    def _cast(self, node: Columns, info: FieldInfo) -> Columns:
        if not is_branch(node):
            return cast_floats(node, floats_for(info, self.stack.dtype))
        plain = not info.tabular  # and so is every part
        parts = [
            self._cast(part, info if plain else info.at((key,))) for key, part in children(node)
        ]
        return rebuild(node, parts)


def no_labels() -> DataError:
    return DataError(f"classes were given, but there are no labels. Pass {option('y', ...)}.")


def refuse_dict(keys: list[Any]) -> None:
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
