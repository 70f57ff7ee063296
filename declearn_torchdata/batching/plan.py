"""The frozen plan by which an index array becomes a batch: fetch, encode, collate."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..cohort.shaping import shape
from ..columns.stacking import Stacker
from ..columns.tree import dicts_in, leaves, map_leaves
from ..columns.types import IN_BATCH, Columns, ErrorLocation, ObjectColumn
from ..errors import DataError, OptionError
from ..pipes.persons import without_id
from ..sampling.global_rng import seeded_globals
from ..schema.encode import NamedSchema, PositionalSchema, ResolvedSchema
from ..schema.options import Options
from ..schema.prepare import prepare
from ..schema.resolve import resolve
from ..sources.base import FIRST_ROW, Source, index_chunks, locate, spread_indices
from ..sources.combine import Zip
from ..sources.info import LabelNames, SourceInfo
from ..sources.labels import folder_names_at
from . import empty
from .collator import Batch, CollateFn, Collator
from .stock import StockCollator, stock_collator

_PROBES = 8
_LABELS_PER_READ = 2**16


@dataclasses.dataclass(frozen=True)
class BatchPlan:
    """It holds nothing that a worker process does not need.

    Attributes
    ----------
    source, encoder, collator:
        The three stages. Where named fields were encoded once, `source` holds the result.
    schema, info:
        What the user's options resolved to, and what the user's data declares.
    kept:
        The samples that are left, if a cohort or missing values left any out.
    filler:
        If `source.take` gives the batch as it is, the Nones that make it `(X, y, w)`.
    """

    source: Source
    encoder: ResolvedSchema
    collator: Collator
    schema: ResolvedSchema
    info: SourceInfo
    kept: np.ndarray | None = None
    filler: tuple[None, ...] | None = None

    def __len__(self) -> int:
        return len(self.source)

    @property
    def encoded_ahead(self) -> bool:
        """Whether `source` holds x, y and w already, since `prepare` encoded every row once."""
        return self.encoder is not self.schema

    def read(self, indices: np.ndarray) -> Batch:
        if self.filler is not None:
            return self.source.take(indices) + self.filler
        return self.collate(self.fetch(indices), indices)

    def fetch(self, indices: np.ndarray) -> Any:
        return self.source.rows(indices) if self.needs_rows else self.source.take(indices)

    def collate(self, fetched: Any, indices: np.ndarray) -> Batch:
        if self.filler is not None:
            return fetched + self.filler
        return self._finish(self.encoder, fetched, len(indices), locate(self.source, indices))

    def _finish(self, by: ResolvedSchema, fetched: Any, count: int, where: ErrorLocation) -> Batch:
        if self.collator.user_fn is not None and isinstance(by, PositionalSchema):
            return self.collator.call_user(by.encode_rows(fetched, where), self.schema.dtype)
        return self.collator(by.encode(fetched, where), count, where, self.schema.dtype)

    @property
    def needs_rows(self) -> bool:
        """A user's collate_fn gets the very samples, unless fields are picked from them."""
        return self.collator.user_fn is not None and isinstance(self.encoder, PositionalSchema)

    @property
    def runs_user_code(self) -> bool:
        return self.source.info.runs_user_code or self.collator.user_fn is not None

    def read_seeded(self, indices: np.ndarray, seed: int | None) -> Batch:
        """Read with the global generators seeded, if the user's code could draw from them."""
        if seed is None or not self.runs_user_code:
            return self.read(indices)
        with seeded_globals(seed):
            return self.read(indices)

    def probe(self, index: int) -> Batch:
        """Read one sample, to learn the structure of a batch."""
        return self.read_seeded(np.array([index]), 0)

    def collate_samples(self, samples: Sequence[Any]) -> Batch:
        """Collate samples that the caller holds: the dataset's own, or rows of `source`."""
        if not len(samples):
            return empty.zero_rows(self.synthetic_row)
        named = any(dicts_in(samples[0])) and not isinstance(self.collator.user_fn, StockCollator)
        if named and self.schema.is_shaped:
            raise OptionError("A cohort or a derived field needs the whole table. Draw batches.")
        by = self.schema if named else self.encoder
        return self._finish(by, ObjectColumn(samples), len(samples), IN_BATCH)

    def encoded(self, indices: np.ndarray) -> tuple[Columns, ...]:
        """Return x, y and w before any padding, with the same random transforms each time."""
        with seeded_globals(0):
            return self.encoder.encode(self.source.take(indices), locate(self.source, indices))

    def labels(self, indices: np.ndarray) -> Any:
        return self.encoder.labels(self.source, indices)

    @functools.cached_property
    def folder_classes(self) -> LabelNames | None:
        """The classes of an image folder, if they are what the labels mean."""
        if self.encoded_ahead:
            found = self.info.sample.at(self.schema.label_path).folder_classes
            return found if found and found.certain else None
        return folder_names_at(self.source, self.schema.label_path)

    @property
    def class_names(self) -> list[str]:
        """The name of each integer label, where labels have names."""
        if (label := self.schema.label) is not None and label.class_names:
            return list(label.class_names)
        return list(self.folder_classes.names) if self.folder_classes else []

    @property
    def probes(self) -> np.ndarray:
        """A few rows, spread over the dataset, that stand for its structure."""
        return spread_indices(len(self), _PROBES)

    @functools.cached_property
    def synthetic_row(self) -> Batch:
        """A batch of one row that holds no record's values."""
        for index in self.probes:
            batch = self.probe(index)
            # A signal of length zero would turn many a model's output to NaN.
            if all(0 not in getattr(leaf, "shape", ()) for leaf in leaves(batch)):
                break
        return empty.synthetic(batch)


def make_plan(source: Source, options: Options, collate_fn: CollateFn | None) -> BatchPlan:
    if not len(source):
        raise DataError("The dataset is empty: it has no data rows.")
    info, collator, kept = source.info, Collator.of(collate_fn), None
    if isinstance(options.person, numbers.Integral) and not (
        options.names_fields or options.schema
    ):
        source = without_id(source, int(options.person))
    if isinstance(options.person, str) and not (
        options.names_fields or options.schema or collator.user_fn
    ):
        raise OptionError("person names a field. Name the others with x or y, or its id is served.")
    if collator.user_fn and (stock := stock_collator(collator.user_fn, source, options)):
        assert stock.schema is not None
        whole = PositionalSchema(stack=Stacker())
        return BatchPlan(source, whole, Collator(user_fn=stock), stock.schema, info)
    schema: ResolvedSchema
    if options.schema:
        shaped = shape(options.schema, source, options.columns, options.tables, options.dtype)
        schema, source, kept = shaped.schema, shaped.source, shaped.rows
    else:
        schema = resolve(options, source, padded=collator.pad is not None)
    if isinstance(encoder := schema, NamedSchema):
        source, schema, complete, is_encoded = prepare(source, encoder)
        if complete is not None:
            kept = complete if kept is None else kept[complete]
        encoder = PositionalSchema(stack=Stacker()) if is_encoded else schema
    label_name = getattr(schema.y, "name", "y")
    collator = dataclasses.replace(collator, input_names=schema.input_names, label_name=label_name)
    plan = BatchPlan(source, encoder, collator, schema, info, kept)
    if collator.pad is not None and collator.pad.length is not None:
        # Which fields get the length must not depend on the rows that were drawn.
        padder = collator.fit_padder(plan.encoded(plan.probes))
        plan = dataclasses.replace(plan, collator=dataclasses.replace(collator, padder=padder))
    return _looked_ahead(plan)


def _looked_ahead(plan: BatchPlan) -> BatchPlan:
    """Fail now where that costs nothing, and find out if `take` already gives the batch."""
    info = plan.source.info
    if plan.runs_user_code or not (info.dense or (info.columnar and info.sample.container is dict)):
        return plan
    if info.sample.container not in (tuple, dict):
        plan = dataclasses.replace(plan, source=Zip([plan.source]))
    columns = plan.source.take(FIRST_ROW)
    batch = plan.collate(columns, FIRST_ROW)
    if info.dense and plan.encoder.label is not None:
        for indices in index_chunks(len(plan), _LABELS_PER_READ):
            plan.labels(indices)
    if type(columns) is tuple and map_leaves(id, batch[: len(columns)]) == map_leaves(id, columns):
        return dataclasses.replace(plan, filler=(None,) * (3 - len(columns)))
    return plan
