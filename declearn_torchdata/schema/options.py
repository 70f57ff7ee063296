"""The user's choice of fields, classes and dtype."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import OptionError, show, whole_number
from .declaration import Declaration, person_of

Names = Any  # a name, or a list of names and of lists of names
ROWS_PER_PERSON = 8
Missing = str | float | Mapping[Any, float]


@dataclasses.dataclass(frozen=True)
class Options:
    x: Names = None
    y: Names = None
    w: Names = None
    classes: Sequence[Any] | str | None = None
    categories: Mapping[Any, Sequence[Any]] | None = None
    dtype: torch.dtype | None = None
    missing: Missing = "error"
    exclude: Names = None
    schema: Declaration | None = None
    columns: Mapping[str, Any] | None = None
    person: Any = None
    rows_per_person: int | None = None
    tables: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self._check_combination()
        if hasattr(self.missing, "to_dict"):  # such as `frame.median()`, NaN for an empty column
            known = {k: v for k, v in self.missing.to_dict().items() if v == v}
            object.__setattr__(self, "missing", known)
        dtype = self.dtype
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise OptionError(f"dtype must be a floating torch dtype, not {show(dtype)}.")
        if self.categories is not None and not isinstance(self.categories, Mapping):
            raise OptionError('categories must be a dict such as {"city": ["Lyon", "Paris"]}.')
        fills = self.missing.values() if isinstance(self.missing, Mapping) else [self.missing]
        if self.missing not in ("error", "drop") and not all(map(_is_finite, fills)):
            raise OptionError(
                'missing must be "error", "drop", a number, or a dict of a number per column, '
                f"not {show(self.missing)}."
            )

    def _check_combination(self) -> None:
        if not isinstance(self.schema, Declaration | None):
            raise OptionError("schema must be a Schema: pass Schema(table) or Schema.load(path).")
        if self.columns is not None and not (self.schema and isinstance(self.columns, Mapping)):
            raise OptionError('columns goes with a schema, as a dict such as {"age": "AGE_YRS"}.')
        if self.tables is not None and not (self.schema and isinstance(self.tables, Mapping)):
            raise OptionError('tables goes with a schema, as a dict such as {"labs": frame}.')
        named = ("x", "y", "w", "classes", "categories", "exclude")
        given = [name for name in named if getattr(self, name) is not None]
        given += ["missing"] * (not isinstance(self.missing, str) or self.missing != "error")
        if self.schema and given:
            raise OptionError(f"The schema says what is served: leave out {', '.join(given)}.")
        declared = self.schema and person_of(self.schema)
        if declared and self.person is not None:
            raise OptionError(
                "The schema names the person. Give this site's name for it in columns."
            )
        if self.rows_per_person is not None:
            whole_number("rows_per_person", self.rows_per_person)
            if self.person is None and not declared:
                raise OptionError("rows_per_person needs person, the key that says whose a row is.")
        if "x" in given and "exclude" in given:
            raise OptionError("exclude applies when x is all the rest. Pass one of the two.")

    @property
    def names_fields(self) -> bool:
        return any(
            part is not None for part in (self.x, self.y, self.w, self.categories, self.exclude)
        )

    @property
    def most_rows(self) -> int:
        return int(self.rows_per_person or ROWS_PER_PERSON)

    @property
    def infers_classes(self) -> bool:
        return isinstance(self.classes, str) and self.classes == "infer"


class HasOptions:
    """The base of `TorchDataset`, which this layer cannot import."""

    dataset: Any
    _options: Options


def options_of(data: HasOptions) -> Options:
    return data._options


def _is_finite(value: Any) -> bool:
    return not isinstance(value, str) and hasattr(value, "__float__") and math.isfinite(value)
