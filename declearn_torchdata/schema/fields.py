"""Turn named fields, of a table or of dict samples, into `(x, y, w)`."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..batching.padding import InputNames
from ..columns.dense import cast_floats, refuse_values
from ..columns.names import NameIndex, loose
from ..columns.text import refuse_text
from ..columns.tree import is_branch
from ..columns.types import Columns, ErrorLocation, ObjectColumn, Ragged, Untyped, bare, is_scalar
from ..columns.vocabulary import Classes, Vocabulary, plain
from ..errors import DataError, OptionError, option, show, show_some
from .gaps import find_gaps, refuse_gaps

Names = Any  # a name, or a list of names and of lists of names
Getter = Callable[[Hashable], Columns]
_BOOLEANS = {"false": 0, "true": 1}
_UNNAMED = re.compile(r"\s*|Unnamed: \d+")
_BLOCK = 64  # columns transposed into a matrix at a time, to stay within the CPU's cache


@dataclasses.dataclass(frozen=True)
class Field:
    name: Any  # as the user wrote it, and so the same at every site
    key: Hashable  # as the data spells it
    categories: Vocabulary | None = None

    @property
    def feature_names(self) -> list[str]:
        name = str(self.name).strip()
        return [f"{name}={v}" for v in self.categories.values] if self.categories else [name]


@dataclasses.dataclass(frozen=True)
class Matrix:
    fields: tuple[Field, ...]


Layout = Field | Matrix | list["Field | Matrix"] | None


class Rules(NamedTuple):
    """Where fields come from, as far as that decides their types."""

    tabular: bool = False  # a table, or steps over one: features are floats, and finite
    windows: bool = False  # each scalar became a series, and targets are the next values
    gap_advice: bool = False  # whether the `missing` option applies


class Fields:
    """The user's `x`, `y`, `w` and `categories`, resolved against the names that the data has.

    `example` gives a field's column for a row or more, to tell scalars from arrays.
    """

    def __init__(
        self,
        x: Names,
        y: Names,
        w: Names,
        categories: Mapping[Any, Sequence[Any]] | None,
        *,
        keys: Sequence[Hashable],
        find: Callable[[Any], Hashable],
        example: Getter,
        rules: Rules,
    ) -> None:
        self.rules = rules
        if categories is not None and not isinstance(categories, Mapping):
            raise OptionError('categories must be a dict such as {"city": ["Lyon", "Paris"]}.')
        declared = {
            find(name): Vocabulary(values, f"categories[{show(name)}]")
            for name, values in (categories or {}).items()
        }

        def field(name: Any) -> Field:
            if not isinstance(name := plain(name), str | int | float):
                raise DataError(f"x, y and w take field names, two lists deep, not {show(name)}.")
            key = find(name)
            return Field(name, key, declared.get(key))

        def group(names: Names, *, nested: bool = False) -> Any:
            if not _is_list(names):
                return None if names is None else field(names)
            if not len(names):
                raise DataError("x, y and w cannot hold an empty list of fields.")
            entries = [
                group(n, nested=True) if _is_list(n) and not nested else field(n) for n in names
            ]
            arrays = [e for e in entries if isinstance(e, Matrix) or not is_scalar(example(e.key))]
            return entries if arrays and not nested else Matrix(tuple(entries))

        self.y: Layout = group(y)
        self.w: Layout = group(w)
        for targets in map(fields_of, (self.y, self.w)):
            if len({entry.key for entry in targets}) < len(targets):
                raise DataError(
                    "y and w take the names of fields, each once. To pass the labels themselves, "
                    "add them to the table as a column."
                )
        if x is None:
            taken = {entry.key for entry in [*fields_of(self.y), *fields_of(self.w)]}
            x = [key for key in keys if key not in taken]
            if not x:
                raise DataError("No field is left for x once y and w are taken.")
            if len(named := [key for key in x if not _UNNAMED.fullmatch(str(key))]) < len(x):
                raise DataError(
                    "One column has no name, as a saved row index does. List the features, as in "
                    f"{option('x', named[:12] + [...] * (len(named) > 12))}."
                )
            if len(x) == 1 and not is_scalar(example(x[0])):
                x = x[0]
        self.x: Layout = group(x)
        if unused := declared.keys() - {entry.key for entry in fields_of(self.x)}:
            raise DataError(f"categories names {show_some(unused)}, which x does not include.")

    @property
    def label_key(self) -> Hashable:
        if not isinstance(self.y, Field):
            raise OptionError(f"Classes need one field of labels. Pass {option('y', ...)}.")
        return self.y.key

    @property
    def input_names(self) -> InputNames:
        return [
            entry.name
            if isinstance(entry, Field) and entry.categories is None
            else tuple(field.name for field in fields_of(entry))
            for entry in (self.x if isinstance(self.x, list) else [self.x])
        ]

    @property
    def feature_names(self) -> list[str]:
        return [name for field in fields_of(self.x) for name in field.feature_names]

    def encode(
        self,
        get: Getter,
        where: ErrorLocation,
        classes: Classes | None,
        dtype: torch.dtype | None,
        get_target: Getter | None = None,
    ) -> tuple[Columns, ...]:
        """Build `(x, y, w)`, as far as each is named. y and w come from `get_target`, if given."""
        features = _Encoder(get, where, None, dtype, self.rules)
        targets = _Encoder(get_target or get, where, classes, dtype, self.rules)
        parts = [features.part(self.x, "x"), targets.part(self.y, "y"), targets.part(self.w, "w")]
        if classes is not None and self.y is None:
            classes.encode(None, where)
        while parts[-1] is None:
            parts.pop()
        return tuple(parts)


def fields_of(layout: Layout) -> list[Field]:
    if isinstance(layout, list):
        return [field for entry in layout for field in fields_of(entry)]
    if isinstance(layout, Matrix):
        return list(layout.fields)
    return [] if layout is None else [layout]


def _is_list(names: Names) -> bool:
    return isinstance(names, list | tuple) or getattr(names, "ndim", 0) == 1


def finder(keys: Sequence[Hashable]) -> Callable[[Any], Hashable]:
    index = NameIndex(keys)
    return lambda name: keys[index.find(name)]


@dataclasses.dataclass
class _Encoder:
    get: Getter
    where: ErrorLocation
    classes: Classes | None
    dtype: torch.dtype | None
    rules: Rules

    def part(self, layout: Layout, role: str) -> Columns:
        if isinstance(layout, list):
            return [self.part(entry, role) for entry in layout]
        if isinstance(layout, Matrix):
            return self._matrix(layout.fields, role)
        if layout is None:
            return None
        column = self._numbers(layout, role)
        if self.rules.tabular and not bare(column).dtype.is_floating_point:
            if role == "y":
                return bare(column).to(torch.int64)
            if role == "w" or self.rules.windows or is_scalar(column):
                column = bare(column).to(torch.float64)
        if role == "x" and layout.categories:
            return column.to(self.dtype or torch.float32)
        return self._in_range(cast_floats(column, self.dtype, named=True), column, [layout])

    def _where(self, field: Field) -> ErrorLocation:
        noun = "column" if self.rules.tabular else "field"
        return ErrorLocation(self.where.name_row, f"{noun} {show(field.name)}")

    def _numbers(self, field: Field, role: str) -> Any:
        """Return one field as numbers, with no gap in it."""
        column, where = self.get(field.key), self._where(field)
        if column is None:
            column = ObjectColumn([None])
        if is_branch(column):
            raise DataError(f"{where.at(0)} holds several fields. Flatten it with Pipe.map.")
        vocabulary = {"x": field.categories, "y": self.classes}.get(role)
        if isinstance(column, ObjectColumn) and vocabulary is None:
            column = _refuse_words(column, field, role, where)
        # Arrays that a user's own code made may hold NaN on purpose.
        checked = self.rules.tabular or is_scalar(column)
        if checked and (gaps := find_gaps(column, vocabulary)) is not None:
            refuse_gaps(column, gaps, where, offer_option=self.rules.gap_advice)
        if isinstance(vocabulary, Classes):
            return vocabulary.encode(column, where, named=self.rules.tabular or is_scalar(column))
        if vocabulary is not None:
            codes = vocabulary.codes(column, where)
            if isinstance(codes, Ragged):
                raise DataError(
                    f"{where.field} varies in length, so it cannot have categories. Encode it "
                    "with Pipe.map."
                )
            one_hot = torch.zeros(*codes.shape, len(vocabulary.values), dtype=torch.uint8)
            return one_hot.scatter_(-1, codes[..., None], 1)
        if isinstance(column, ObjectColumn):
            refuse_values(column, where)
        return column

    def _matrix(self, fields: Sequence[Field], role: str) -> torch.Tensor:
        columns, shapes = [], set()
        for field in fields:
            column = self._numbers(field, role)
            # Arrays of one shape, such as the windows of several columns, go side by side.
            numbers = bare(column)
            shapes.add(getattr(numbers, "shape", (0, None))[1 : -1 if field.categories else None])
            if len(shapes) > 1 or isinstance(numbers, Ragged):
                raise DataError(
                    f"{self._where(field).at(0)} differs in shape from its neighbours in one list "
                    "of fields, or from row to row. List it on its own, outside the inner list."
                )
            # Narrowing at once keeps a wide table from being held twice in 64 bits.
            columns.append(bare(column).to(self.dtype) if self.dtype and role == "x" else column)
        typed = {c.dtype for c in columns if not isinstance(c, Untyped)}
        dtype = self.dtype or (torch.float64 if torch.float64 in typed else torch.float32)
        if role == "y" and not any(bare(c).is_floating_point() for c in columns):
            dtype = torch.int64
        if any(shapes):
            (shape,) = shapes
            return torch.cat([bare(c).to(dtype).reshape(len(c), *shape, -1) for c in columns], -1)
        strips = [strip for c in columns for strip in bare(c).reshape(len(c), -1).unbind(1)]
        matrix = strips[0].new_empty((len(strips[0]), len(strips)), dtype=dtype)
        for first in range(0, len(strips), _BLOCK):
            block = torch.stack([strip.to(dtype) for strip in strips[first : first + _BLOCK]])
            matrix[:, first : first + _BLOCK] = block.T
        return self._in_range(matrix, None, fields)

    def _in_range(self, cast: Any, original: Any, fields: Sequence[Field]) -> Any:
        """Refuse finite numbers that became infinite in a narrower dtype."""
        if cast is bare(original) or not isinstance(cast, torch.Tensor | Ragged):
            return cast
        if (gaps := find_gaps(cast)) is None or find_gaps(original) is not None:
            return cast
        row = int(gaps.argmax())
        field = fields[0]
        if len(fields) > 1 and isinstance(cast, torch.Tensor):
            owners = [f for f in fields for _ in f.feature_names]
            field = owners[int(cast[row].isinf().nonzero()[0])]
        raise DataError(
            f"{self._where(field).at(row)} is too large for {cast.dtype}. Rescale it, or pass a "
            "wider dtype."
        )


def _refuse_words(values: ObjectColumn, field: Field, role: str, where: ErrorLocation) -> Any:
    """Read a column of true and false as numbers, and refuse any other words."""
    gaps = find_gaps(values)
    present = (
        values if gaps is None else [v for v, gap in zip(values, gaps, strict=True) if not gap]
    )
    texts = {value for value in present if isinstance(value, str)}
    if texts and not all(loose(text) in _BOOLEANS for text in texts):
        refuse_text(values, field.name, role, where)
    if texts and gaps is None:
        return torch.tensor([_BOOLEANS[loose(v)] if isinstance(v, str) else v for v in values])
    return values
