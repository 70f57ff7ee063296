"""Resolve a user's options against a source. Every guess is made here, and once."""

import dataclasses
import re
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from ..columns.cells import Cells
from ..columns.names import loose
from ..columns.stacking import Stacker
from ..columns.tree import map_leaves
from ..columns.types import plain
from ..columns.vocabulary import Vocabulary
from ..errors import DataError, OptionError, option, show, show_some, warn
from ..pipes.calls import names_fields
from ..sources.base import Source
from ..sources.labels import folder_names_at
from .catalogue import Catalogue, check_folder_order
from .coded import Category, Label, infer_classes
from .dtypes import Dtypes, floats_for
from .encode import Layout, NamedSchema, PositionalSchema, ResolvedSchema, fields_of, no_labels
from .fields import Field
from .findings import Findings
from .identifiers import looks_like_an_id
from .matrix import Matrix
from .options import Names, Options
from .scan import each_chunk

LABEL_NAMES = {"label", "labels", "label_ids", "target", "targets", "seg", "y"}
_UNNAMED = re.compile(r"\s*|Unnamed: \d+")


def resolve(options: Options, source: Source, *, padded: bool = False) -> ResolvedSchema:
    """With `padded`, a list of numbers is one sequence, where declearn takes several inputs."""
    if options.names_fields:
        return _ByName(options, source).schema()
    if options.missing != "error":
        raise OptionError("missing applies to named fields: pass x or y. Or use Pipe.filter.")
    label = None
    if options.classes is not None:
        field = Field(name="y", title="field y", role="y", path=(1,), is_array=True)
        label = Label.of(field, _classes(options, source, field), by_spelling=False)
    sample = source.info.sample
    stack = Stacker(*(("sequence", "refuse") if padded else ("inputs", "warn")), options.dtype)
    return PositionalSchema(
        y=label, dtype=floats_for(sample, options.dtype), stack=stack, sample=sample
    )


def _classes(options: Options, source: Source, field: Field) -> Vocabulary:
    if options.infers_classes:
        if folder := folder_names_at(source, field.path):
            return Vocabulary(folder.names, "classes")
        chunks = each_chunk(source, [field], Findings())
        return infer_classes(Cells.of(*part.read(fetched)) for part, fetched in chunks)
    if isinstance(options.classes, Mapping):
        raise OptionError(
            "classes must be a list, in the order of their codes. To merge spellings, use a "
            'Schema: {"y": {"label": {"classes": {"no": ["n", "no."], "yes": ["y"]}}}}.'
        )
    classes = Vocabulary(options.classes, "classes")  # type: ignore[arg-type]
    check_folder_order(source, field.path, classes)
    return classes


class _ByName:
    def __init__(self, options: Options, source: Source) -> None:
        self._options, self._source, self._catalogue = options, source, Catalogue(source)
        find, fills = self._catalogue.find, options.missing
        self._fills = {find(n): v for n, v in fills.items()} if isinstance(fills, Mapping) else {}
        self._categories = {
            find(name): Vocabulary(values, f"categories[{show(name)}]")
            for name, values in (options.categories or {}).items()
        }

    def schema(self) -> NamedSchema:
        options = self._options
        y, w = self._layout(options.y, "y"), self._layout(options.w, "w")
        for targets in map(fields_of, (y, w)):
            if len({field.path for field in targets}) < len(targets):
                raise DataError(
                    "y and w take the names of fields, each once. To pass the labels themselves, "
                    "add them to the table as a column."
                )
        taken = {field.path[-1] for field in fields_of([y, w])}
        left_out = options.exclude if _is_list(options.exclude) else [options.exclude]
        taken |= {self._catalogue.find(name) for name in left_out if name is not None}
        ids = options.person if isinstance(options.person, list | tuple) else [options.person]
        if isinstance(options.person, str | int) or names_fields(self._source, options.person):
            taken |= {key for name in ids for key in self._catalogue.matching(name)}
        x = self._layout(self._rest(taken) if options.x is None else options.x, "x")
        unlisted = fields_of(x) if options.x is None else []
        if suspects := [field.name for field in unlisted if looks_like_an_id(field, self._source)]:
            warn(
                f"{show_some(suspects)} looks like an id, and is served as a feature. Leave it "
                f"out with {option('exclude', suspects[:8])}, or list the features with "
                f"{option('x', [...])}."
            )
        if y is None and (labels := [f.name for f in unlisted if loose(f.name) in LABEL_NAMES]):
            warn(f"{show(labels[0])} is served as an input. Pass {option('y', labels[0])}.")
        if unused := self._categories.keys() - {field.path[-1] for field in fields_of(x)}:
            raise DataError(f"categories names {show_some(unused)}, which x does not include.")
        x = map_leaves(lambda entry: Matrix((entry,)) if isinstance(entry, Category) else entry, x)
        if options.classes is not None:
            y = self._with_classes(y)
        return NamedSchema(x=x, y=y, w=w, dtype=floats_for(self._source.info.sample, options.dtype))

    def _rest(self, taken: set[Hashable]) -> Names:
        """A saved DataFrame index is a feature only if `x` names it."""
        catalogue = self._catalogue
        rest = [key for key in catalogue.keys if key not in taken and not catalogue.is_index(key)]
        if not rest:
            raise DataError("No field is left for x once y and w are taken.")
        if len(named := [key for key in rest if not _UNNAMED.fullmatch(str(key))]) < len(rest):
            raise DataError(
                "One column has no name, as a saved row index does. List the features, as in "
                f"{option('x', named[:12] + [...] * (len(named) > 12))}."
            )
        return rest[0] if len(rest) == 1 and self._field(rest[0], "x").is_array else rest

    def _layout(self, names: Names, role: str, *, nested: bool = False) -> Any:
        if not _is_list(names):
            return None if names is None else self._field(names, role)
        if not len(names):
            raise DataError("x, y and w cannot hold an empty list of fields.")
        entries = [
            self._layout(n, role, nested=True)
            if _is_list(n) and not nested
            else self._field(n, role)
            for n in names
        ]
        several = not nested and any(isinstance(e, Matrix) or e.is_array for e in entries)
        return entries if several else Matrix(tuple(entries))

    def _field(self, name: Any, role: str) -> Field:
        if not isinstance(name := plain(name), str | int | float):
            raise DataError(f"x, y and w take field names, two lists deep, not {show(name)}.")
        key, missing = self._catalogue.find(name), self._options.missing
        field = self._catalogue.field(name, key, role, self._options.dtype)
        categories = self._categories.get(key) if role == "x" else None
        if isinstance(missing, Mapping):
            missing = self._fills.get(key, "error")
        elif missing != "drop" and (role != "x" or categories):
            missing = "error"  # a made-up label, weight or category must be asked for by name
        if categories is None:
            return field if missing == "error" else field.into(Field, missing=missing)
        names = self._catalogue.stored_names(field, categories, partly=True)
        return field.into(Category, missing=missing, vocabulary=categories, stored_names=names)

    def _with_classes(self, y: Layout) -> Layout:
        if y is None and not self._options.infers_classes:
            raise no_labels()
        if self._options.infers_classes and not isinstance(y, Field):
            raise OptionError(f"Classes need one field of labels. Pass {option('y', ...)}.")
        classes = _classes(self._options, self._source, fields_of(y)[0])

        def label(entry: Field | Matrix) -> Field | Matrix:
            if isinstance(entry, Matrix):
                return Matrix(tuple(map(label, entry.fields)))  # type: ignore[arg-type]
            names = self._catalogue.stored_names(entry, classes, partly=False)
            by_spelling = not entry.is_array or entry.dtypes.integers is not None
            return Label.of(entry, classes, stored_names=names, by_spelling=by_spelling)

        return map_leaves(label, y)


def restore_integers(schema: NamedSchema, had_missing: set[Hashable]) -> NamedSchema:
    """Undo what pandas does to integer labels when one is missing: it makes them floats."""
    label = schema.label
    if (
        label
        and label is schema.y
        and label.name in had_missing
        and all(isinstance(v, int) for v in label.labels)
    ):
        whole = dataclasses.replace(label, dtypes=Dtypes(torch.int64, torch.int64))
        return dataclasses.replace(schema, y=whole)
    return schema


def _is_list(names: Names) -> bool:
    return isinstance(names, list | tuple) or getattr(names, "ndim", 0) == 1
