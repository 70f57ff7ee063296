"""`FairnessDataset`: sensitive groups over a `TorchDataset`, for declearn's fairness algorithms."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from declearn.dataset import DataSpecs
from declearn.fairness import api

from ...batching.collator import Batch
from ...batching.plan import BatchPlan
from ...cohort.local import local_of
from ...columns.names import as_names
from ...dataset import (
    TorchDataset,
    as_dataset,
    options_of,
    persons_of,
    plan_of,
    served_rows,
    workers_of,
)
from ...errors import DataError, OptionError, show, show_some
from ...pipes.calls import keys_of, members_of
from ...sources.adapt import as_source
from ...sources.base import Source, index_chunks, name_row
from .metrics import per_row

Group = tuple[Any, ...]
_LABELS_PER_READ = 1024


class FairnessDataset(api.FairnessDataset):
    """Serves a `TorchDataset` to declearn's fairness algorithms: FairGrad, FairBatch and FairFed.

    Each row belongs to one group. A group is a tuple of a label, as batches hold it, and a value of
    each sensitive field. These algorithms send each group's exact size to the server, which no
    epsilon covers, so `PrivateClient` refuses this class.

    Parameters
    ----------
    data:
        A `TorchDataset` whose samples have named fields.
    sensitive:
        The fields that define the groups. Each holds text or integers, and need not be a feature.
    sensitive_target:
        If true, a group begins with the label, as most of declearn's measures of fairness need.

    Examples
    --------
    >>> table = {"age": [61, 47, 35, 52], "sex": ["f", "m", "f", "f"], "ill": [1, 0, 0, 1]}
    >>> data = dt.FairnessDataset(dt.TorchDataset(table, x=["age"], y="ill"), sensitive=["sex"])
    >>> data.get_sensitive_group_counts()
    {(0, 'f'): 1, (0, 'm'): 1, (1, 'f'): 2}
    """

    typekey = "declearn_torchdata_fairness"

    def __init__(
        self, data: TorchDataset, sensitive: str | Sequence[str], *, sensitive_target: bool = True
    ) -> None:
        names = as_names(sensitive)
        if not (names and all(isinstance(name, str) for name in names)):
            raise OptionError(f'sensitive must name fields, as ["sex"] does, not {show(names)}.')
        self._data = data = as_dataset(data)
        self._plan, source = plan_of(data), as_source(served_rows(data))
        renamed = options_of(data).columns or {}
        columns = [_labels(self._plan, source)] if sensitive_target else []
        for name in names:
            column = local_of(name, renamed.get(name)).column or name
            values = keys_of(source, column, f"sensitive field {show(name)}")
            columns.append(_categorical(values, source, f"The sensitive field {show(name)}"))
        of_rows = list(zip(*columns, strict=True))
        code_of = {group: code for code, group in enumerate(sorted(set(of_rows)))}
        self._codes = np.array([code_of[group] for group in of_rows])
        self._members = dict(zip(code_of, members_of(self._codes, len(code_of)), strict=True))
        persons = persons_of(data)
        self._whole = self._serving(np.arange(len(of_rows)), persons.codes if persons else None)
        # They are kept, or FairBatch would get the same seeded shuffle in every epoch.
        self._subsets = {group: self._serving(rows) for group, rows in self._members.items()}

    def _serving(self, rows: np.ndarray, person: np.ndarray | None = None) -> TorchDataset:
        """Sample row numbers, so that a batch can be weighted by the groups of its rows."""
        workers, context = workers_of(self._data)
        return TorchDataset(
            rows,
            _ReadRows(self._plan),
            self._data.seed,
            num_workers=workers,
            multiprocessing_context=context,
            person=person,
        )

    def get_data_specs(self) -> DataSpecs:
        """Describe the data as its `TorchDataset` does."""
        return self._data.get_data_specs()

    def generate_batches(
        self,
        batch_size: int,
        shuffle: bool = False,
        drop_remainder: bool = True,
        replacement: bool = False,
        poisson: bool = False,
    ) -> Iterator[Batch]:
        """Return an iterator over one epoch of batches, with the groups' weights in `w`.

        `batch_size`, `shuffle`, `drop_remainder`, `replacement` and `poisson` are as in
        `TorchDataset.generate_batches`.
        """
        options = batch_size, shuffle, drop_remainder, replacement, poisson
        return self._whole.generate_batches(*options)

    def get_sensitive_group_definitions(self) -> list[Group]:
        """Return the groups that have a row here, sorted."""
        return list(self._members)

    def get_sensitive_group_counts(self) -> dict[Group, int]:
        """Return each group's number of rows."""
        return {group: len(rows) for group, rows in self._members.items()}

    def get_sensitive_group_subset(self, group: Group) -> TorchDataset:
        """Return the rows of one `group`, with their own weights and not the group's."""
        return self._subsets[group]

    def set_sensitive_group_weights(
        self, weights: Mapping[Group, float], adjust_by_counts: bool = False
    ) -> None:
        """Multiply each row's own weight by its group's, in place of any earlier group weights.

        `weights` must have a number for every group. With `adjust_by_counts`, each is also
        multiplied by its group's number of rows.
        """
        if absent := [group for group in self._members if group not in weights]:
            raise KeyError(f"No weight was given for the groups {show_some(absent)}.")
        factors = np.array([weights[group] for group in self._members], np.float32)
        if adjust_by_counts:
            factors *= np.bincount(self._codes)
        self._whole.collate_fn = _ReadRows(self._plan, factors[self._codes])


@dataclasses.dataclass(frozen=True, eq=False)
class _ReadRows:
    """A `collate_fn` from row numbers to the batch of those rows."""

    plan: BatchPlan
    weights: np.ndarray | None = None

    def __call__(self, samples: list[Any]) -> Batch:
        rows = np.array([int(row) for (row,) in samples])
        x, y, w = self.plan.read(rows)
        if self.weights is None:
            return x, y, w
        factors = torch.from_numpy(self.weights[rows])
        if w is not None:
            return x, y, per_row(factors, w) * torch.as_tensor(w)
        # declearn multiplies in place, so labels in a column need their weights in one.
        return x, y, factors[:, None] if getattr(y, "shape", ())[1:] == (1,) else factors


def _labels(plan: BatchPlan, source: Source) -> list[Any]:
    advice = " Or pass sensitive_target=False, to leave the label out of the groups."
    if plan.probe(0)[1] is None:
        raise OptionError(f"A group begins with the label, but the data has none. Pass y.{advice}")
    labels = []
    for rows in index_chunks(len(plan), _LABELS_PER_READ):
        chunk = plan.labels(rows)
        if not torch.is_tensor(chunk) or chunk.numel() != len(rows):
            raise DataError(f"A group needs one class for each sample. Pass such a y.{advice}")
        labels += chunk.flatten().tolist()
    return _categorical(labels, source, "The label", advice)


def _categorical(values: list[Any], source: Source, title: str, advice: str = "") -> list[Any]:
    """Return plain text or ints, which sort and can be sent. A measurement would be sent too."""
    if all(isinstance(value, str) for value in values):
        return list(map(str, values))
    for index, value in enumerate(values):
        if not (isinstance(value, int) or (isinstance(value, float) and value.is_integer())):
            raise DataError(
                f"{title} must be all text or all integers to define groups, but "
                f"{name_row(source, index)} has {show(value)}. Bin it with Pipe.map.{advice}"
            )
    return list(map(int, values))
