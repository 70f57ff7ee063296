"""Read batches for private training, so that no row's tensors depend on any other row.

The user's code is called for one row at a time, with secret random numbers. Rows are stacked only
with rows of their own shape and dtype, so none is padded or recast for the sake of another.
"""

import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..columns.tree import children, is_branch, leaves, map_leaves, snapshot, unstack
from ..columns.types import Columns, ObjectColumn, Ragged
from ..errors import DataTypeError, PrivacyError
from ..sampling.held_rng import HeldGenerators
from ..sampling.secret_rng import secret_globals
from ..schema.fields import Field
from ..sources.base import locate, walk
from .collator import Batch
from .plan import BatchPlan


class Group(NamedTuple):
    """A batch of rows that are alike, and the index of the sample that each comes from."""

    batch: Batch
    samples: np.ndarray


@dataclasses.dataclass(frozen=True)
class PerRowPlan(BatchPlan):
    @classmethod
    def of(cls, plan: BatchPlan) -> "PerRowPlan":
        return cls(**{field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)})

    @functools.cached_property
    def _fetches_by_user_code(self) -> bool:
        ours = __name__.partition(".")[0]
        subclassed = any(
            not type(part).__module__.startswith(f"{ours}.") for part in walk(self.source)
        )
        return self.source.info.runs_user_code or subclassed

    def _secretly(self) -> contextlib.AbstractContextManager[None]:
        if not (self._fetches_by_user_code or self.collator.user_fn):
            return contextlib.nullcontext()
        # Found anew each time, since a dataset may make a generator for each epoch.
        HeldGenerators([self.source, self.collator]).make_secret()
        return secret_globals()

    def groups(self, indices: np.ndarray) -> list[Group]:
        if not len(indices):
            return []
        if self.filler is not None and not self._fetches_by_user_code:
            return [Group(super().read(indices), indices)]
        with self._secretly():
            if self.collator.user_fn is not None:
                return _joined(self._collated_alone(indices))
            return [
                Group(self.collator(parts, len(rows), locate(self.source, rows), None), rows)
                for fetched in self._encoded_per_row(indices)
                for parts, rows in self._by_shape(*fetched)
            ]

    def read(self, indices: np.ndarray) -> Batch:
        """Return one batch, for a loop that clips row by row."""
        (batch, samples), *others = self.groups(indices)
        if others:
            raise PrivacyError(
                "Rows differ in shape or dtype, and padding to a batch's longest would let one "
                "record change the others' gradients. Use Pad(length=..., truncate=True), or train "
                "with PrivateTrainer, which needs no padding."
            )
        if len(samples) != len(indices):
            raise PrivacyError(
                "The collate_fn makes several rows of one record, and each would be clipped on its "
                "own. Make one row of each, or train with PrivateTrainer."
            )
        return batch

    def read_seeded(self, indices: np.ndarray, seed: int | None) -> Batch:
        return self.read(indices)

    def probe(self, index: int) -> Batch:
        return self.groups(np.array([index]))[0].batch

    def encoded(self, indices: np.ndarray) -> tuple[Columns, ...]:
        with self._secretly():
            return self.encoder.encode(self._fetch(indices), locate(self.source, indices))

    def _fetch(self, indices: np.ndarray) -> Columns:
        if not self._fetches_by_user_code:
            return self.source.take(indices)
        # Each is copied at once, since the user's code may fill the same buffer every time.
        return ObjectColumn(snapshot(self.source.rows(index)[0]) for index in indices[:, None])

    def _encoded_per_row(self, indices: np.ndarray) -> Iterator[tuple[Columns, np.ndarray]]:
        columns = self._fetch(indices)
        alike = [(columns, indices)]
        if isinstance(columns, ObjectColumn):
            by_dtypes = _positions(
                zip(map(_dtypes, columns), self._python_floats(columns), strict=True)
            )
            alike = [(ObjectColumn(columns[i] for i in at), indices[at]) for at in by_dtypes]
        for columns, rows in alike:
            yield self.encoder.encode(columns, locate(self.source, rows)), rows

    def _python_floats(self, rows: ObjectColumn) -> Iterator[tuple[bool, ...]]:
        """Tell which inputs hold a Python float, which would recast other rows' integers."""
        lone = [entry.path for entry in leaves(self.encoder.x) if isinstance(entry, Field)]
        for row in rows:
            inputs = [functools.reduce(operator.getitem, path, row) for path in lone]
            if self.encoder.x is None:
                x = row[0] if isinstance(row, tuple) else row
                inputs = x if isinstance(x, list) and self.collator.pad is None else [x]
            yield tuple(map(_has_python_float, inputs))

    def _by_shape(self, parts: Columns, rows: np.ndarray) -> Iterator[tuple[Columns, np.ndarray]]:
        padder = self.collator.padder
        ragged = [leaf.shapes for leaf in leaves(parts) if isinstance(leaf, Ragged)]
        free = padder.free_sizes(parts) if padder else ragged
        alike = _positions(map(tuple, np.hstack(free).tolist())) if free else []
        if len(alike) < 2:
            yield parts, rows
            return
        for at in alike:
            yield map_leaves(functools.partial(_rows_at, np.array(at)), parts), rows[at]

    def _collated_alone(self, indices: np.ndarray) -> Iterator[tuple[Batch, int]]:
        if self.needs_rows:
            for index in indices[:, None]:
                yield snapshot(self.collate(self.source.rows(index), index)), int(index[0])
            return
        for parts, rows in self._encoded_per_row(indices):
            for sample, index in zip(unstack(parts, len(rows)), rows.tolist(), strict=True):
                # A row is a view of the batch, through which code could reach the others.
                yield (
                    snapshot(self.collator.call_user([snapshot(sample)], self.schema.dtype)),
                    index,
                )


def _positions(keys: Iterable[Hashable]) -> list[list[int]]:
    found = collections.defaultdict(list)
    for position, key in enumerate(keys):
        found[key].append(position)
    return list(found.values())


def _dtypes(sample: Any) -> Hashable:
    if not is_branch(sample):
        return getattr(sample, "dtype", None)
    if isinstance(sample, list) and (not sample or type(sample[0]) in (int, float, str)):
        return None
    return tuple(_dtypes(part) for _, part in children(sample))


def _has_python_float(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return type(value) is float
    kinds = set(map(type, value))
    return float in kinds or (not kinds <= {int, bool} and any(map(_has_python_float, value)))


def _rows_at(positions: np.ndarray, column: Any) -> Any:
    if isinstance(column, Ragged):
        starts, shapes = column.starts[positions], column.shapes[positions]
        return dataclasses.replace(column, starts=starts, shapes=shapes)
    if isinstance(column, ObjectColumn):
        return ObjectColumn(column[position] for position in positions)
    return column if column is None else column[torch.from_numpy(positions)]


def _joined(alone: Iterable[tuple[Batch, int]]) -> list[Group]:
    """Join the batches that a collate_fn made of one sample each, where they are alike."""
    batches, samples, layouts = [], [], []
    for batch, index in alone:
        batch = map_leaves(_with_batch_axis, batch)
        if len(counts := {len(leaf) for leaf in leaves(batch)}) != 1:
            raise DataTypeError(
                "Every tensor that collate_fn returns must have the batch axis first."
            )
        batches.append(batch)
        samples.append(np.full(counts.pop(), index))
        layouts.append(
            repr(map_leaves(lambda t: t if t is None else (t.shape[1:], t.dtype), batch))
        )
    return [
        Group(_concatenated([batches[i] for i in at]), np.concatenate([samples[i] for i in at]))
        for at in _positions(layouts)
    ]


def _concatenated(batches: list[Batch]) -> Batch:
    joined = map(torch.cat, zip(*map(leaves, batches), strict=True))
    return map_leaves(lambda leaf: leaf if leaf is None else next(joined), batches[0])


def _with_batch_axis(leaf: Any) -> torch.Tensor | None:
    if leaf is not None and not getattr(leaf, "ndim", 0):
        raise DataTypeError(
            f"collate_fn returns a {type(leaf).__name__} with no batch axis. Under privacy it runs "
            "on one sample at a time, so it must return tensors with a batch axis first."
        )
    return leaf if leaf is None else torch.as_tensor(leaf)
