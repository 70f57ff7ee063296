"""A source and a collator, joined: an index array in, a batch out."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..columns.names import loose
from ..columns.stacking import Stacker
from ..columns.tree import leaves, map_leaves
from ..columns.types import IN_BATCH, Columns, ObjectColumn, bare, is_scalar
from ..columns.vocabulary import Classes
from ..errors import DataError, DataTypeError, OptionError, option, show_some
from ..sampling.global_rng import seeded_globals
from ..schema.fields import Fields, Rules, fields_of, finder
from ..schema.selection import Selection
from ..schema.series import WindowedTable
from ..schema.tables import EncodedTable
from ..sources.base import (
    FIRST_ROW,
    Source,
    index_chunks,
    locate,
    overlap_of,
    spread_indices,
    walk,
)
from ..sources.combine import Zip, unwrap_view
from ..sources.table import Table
from . import empty
from .collator import Batch, CollateFn, Collator, field_getters, field_names
from .padding import Padder

_PROBES = 8
_LABELS_PER_READ = 1024


class Reader:
    """Reads batches. It holds nothing that a worker process does not need."""

    def __init__(self, source: Source, collate_fn: CollateFn | None, selection: Selection) -> None:
        if not len(source):
            raise DataError("The dataset is empty: it has no data rows.")
        self.source = source
        self.overlap = overlap_of(source)
        self.folder_classes = source.folder_classes
        self.fields: Fields | None = None
        self.classes = selection.declared_classes()
        self.kept: np.ndarray | None = None  # the rows left, where a table was converted
        self._filler: tuple[None, ...] | None = None
        table, rows = unwrap_view(source)
        if isinstance(table, Table) and selection.names_fields:
            encoded = EncodedTable(
                table, np.arange(len(table)) if rows is None else rows, selection
            )
            self.source, self.kept = encoded.source, encoded.kept
            self.fields, self.classes = encoded.fields, encoded.classes
            dtype = selection.dtype or torch.float32
            self.collator = Collator(collate_fn, None, None, dtype, encoded.fields.input_names)
        else:
            self._prepare(collate_fn, selection)
        self.runs_user_code = self.source.runs_user_code or self.collator.user_fn is not None
        self._look_ahead()

    def __len__(self) -> int:
        return len(self.source)

    @property
    def class_names(self) -> list[str]:
        """The name of each integer label, where labels have names."""
        if self.classes is not None and self.classes.are_names:
            return list(map(str, self.classes.values))
        return self.folder_classes.names if self.folder_classes else []

    def _prepare(self, collate_fn: CollateFn | None, selection: Selection) -> None:
        if selection.missing != "error":
            raise OptionError("missing applies to the named columns of a table. Use Pipe.filter.")
        parts = list(walk(self.source))
        rules = Rules(any(part.tabular for part in parts), any(part.windowed for part in parts))
        dtype = selection.dtype or (torch.float32 if rules.tabular else None)
        if selection.names_fields and (series := WindowedTable.of(self.source)):
            self.fields, self.source = series.resolve(selection, rules)
        elif selection.names_fields:
            self.fields = self._resolve(selection, rules)
        names = self.fields.input_names if self.fields else ()
        self.collator = Collator(collate_fn, self.fields, None, dtype, names)
        if selection.infers_classes:
            self.classes = self._infer_classes()
        self._check_folder_classes()
        if self.fields and self.classes:
            for part, label in itertools.product(parts, fields_of(self.fields.y)):
                self.classes.check_numbering(part.label_names.get(label.key, ()), label.key)
        self.collator.classes = self.classes

    def _resolve(self, selection: Selection, rules: Rules) -> Fields:
        with seeded_globals(0):
            columns = self.source.take(FIRST_ROW)
        if not (keys := list(field_names(columns))):
            raise DataTypeError(
                "x, y and w name the fields of dict samples, and these samples have none. Leave "
                "them out, or make dicts with Pipe.map."
            )
        example, _ = field_getters(
            columns, locate(self.source, FIRST_ROW), Stacker("array"), windows=False
        )
        return selection.fields(keys, self.source, finder(keys), example, rules)

    def _infer_classes(self) -> Classes:
        if self.folder_classes is not None:
            return Classes(self.folder_classes.names)
        found = ObjectColumn()
        with seeded_globals(0):
            for indices in index_chunks(len(self), _LABELS_PER_READ):
                labels = self._raw_labels(indices)
                found += (
                    labels if isinstance(labels, ObjectColumn) else Classes.infer(labels).values
                )
        return Classes.infer(found)

    def _raw_labels(self, indices: np.ndarray) -> Columns:
        fields = self.collator.fields
        source = self.source if fields else self.source.field(1)
        where, stack = locate(self.source, indices), Stacker("array")
        if fields:
            _, get = field_getters(source.take(indices), where, stack, windows=fields.rules.windows)
            return get(fields.label_key)
        return stack(source.take(indices), where.child(1), 1)

    def labels(self, indices: np.ndarray) -> Any:
        """Return labels as batches hold them, reading no input that can be left unread."""
        labels, classes = self._raw_labels(indices), self.collator.classes
        if classes is not None:
            named = self.fields is not None and (self.fields.rules.tabular or is_scalar(labels))
            labels = classes.encode(labels, locate(self.source, indices).child(1), named=named)
        return bare(labels)

    def _check_folder_classes(self) -> None:
        if self.classes is None or self.folder_classes is None:
            return
        declared = list(map(loose, self.classes.values))
        folders = list(map(loose, self.folder_classes.names))
        relabelled = self.source.runs_user_code and not set(folders) & set(declared)
        if not relabelled and self.classes.are_names and folders != declared[: len(folders)]:
            raise DataError(
                f"The image folder numbers its classes as {show_some(self.folder_classes.names)}. "
                f"Pass {option('classes', self.classes.values)} to image_folder instead."
            )

    def _look_ahead(self) -> None:
        """Fail now where that costs nothing, and find out if `take` already gives the batch."""
        collator = self.collator
        if collator.needs_rows:
            return
        if collator.pad is not None and collator.pad.length is not None:
            # Which fields get the length must not depend on the rows that were drawn.
            collator.padder = Padder(collator.pad, self.arranged_probes(), collator.input_names)
        if isinstance(unwrap_view(self.source)[0], Table):
            self.read(FIRST_ROW)
        if not self.source.dense or self.runs_user_code:
            return
        if not isinstance(self.source.take(FIRST_ROW), tuple | dict):
            self.source = Zip([self.source])
        if collator.classes is not None:
            self.read(FIRST_ROW)
            for indices in index_chunks(len(self), _LABELS_PER_READ):
                self.labels(indices)
        columns = self.source.take(FIRST_ROW)
        batch = collator.from_columns(columns, 1, locate(self.source, FIRST_ROW))
        if type(columns) is tuple and map_leaves(id, batch[: len(columns)]) == map_leaves(
            id, columns
        ):
            self._filler = (None,) * (3 - len(columns))

    def read(self, indices: np.ndarray) -> Batch:
        if self._filler is not None:  # the hot path: skip two calls
            return self.source.take(indices) + self._filler
        return self.collate(self.fetch(indices), indices)

    def fetch(self, indices: np.ndarray) -> Any:
        return self.source.rows(indices) if self.collator.needs_rows else self.source.take(indices)

    def collate(self, fetched: Any, indices: np.ndarray) -> Batch:
        if self._filler is not None:
            return fetched + self._filler
        where = locate(self.source, indices)
        if self.collator.needs_rows:
            return self.collator.from_rows(fetched, where)
        return self.collator.from_columns(fetched, len(indices), where)

    def read_seeded(self, indices: np.ndarray, seed: int | None) -> Batch:
        """Read with the global generators seeded, if the user's code could draw from them."""
        if seed is None or not self.runs_user_code:
            return self.read(indices)
        with seeded_globals(seed):
            return self.read(indices)

    def collate_samples(self, samples: list[Any]) -> Batch:
        """Collate samples that the caller holds: the dataset's own, or a table's dict rows."""
        if not len(samples):
            return empty.zero_rows(self.synthetic_row)
        collator = self.collator
        if self.kept is not None and isinstance(samples[0], Mapping):
            collator = dataclasses.replace(collator, fields=self.fields, classes=self.classes)
            collator.padder = self.collator.padder
        return collator.from_rows(list(samples), IN_BATCH)

    @property
    def probes(self) -> np.ndarray:
        """A few rows, spread over the dataset, that stand for its structure."""
        return spread_indices(len(self), _PROBES)

    def arranged_probes(self) -> tuple[Columns, ...]:
        with seeded_globals(0):
            columns = self.source.take(self.probes)
        return self.collator.arrange(columns, locate(self.source, self.probes))

    @functools.cached_property
    def synthetic_row(self) -> Batch:
        """A batch of one row that holds no record's values."""
        for index in self.probes:
            batch = self.read_seeded(np.array([index]), 0)
            # A signal of length zero would turn many a model's output to NaN.
            if all(0 not in getattr(leaf, "shape", ()) for leaf in leaves(batch)):
                break
        return empty.synthetic(batch)
