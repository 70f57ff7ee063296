"""The units that privacy protects, which are persons or else rows, and Poisson draws of them."""

import contextlib
import dataclasses
import hashlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...batching.loader import Batches
from ...batching.per_row import Group, PerRowPlan
from ...batching.workers import WorkerPool
from ...columns.tree import leaves
from ...dataset import (
    TorchDataset,
    as_dataset,
    options_of,
    persons_of,
    plan_of,
    poisson_epoch,
    read_per_row,
    with_rows,
    workers_of,
)
from ...errors import PrivacyError
from ...pipes.pipe import Pipe
from ...sampling.entropy import derive_key
from ...sampling.epoch import Epoch
from ...sampling.held_rng import HeldGenerators
from ...sampling.strategy import WHOLE, Shard
from ...sources.adapt import as_source
from .data_checks import vet_training_data
from .refill import refilled


class Units:
    """Training data that has been vetted, and that is read with its rows apart."""

    def __init__(self, data: Any) -> None:
        self._given = as_dataset(data)
        vet_training_data(self._given)
        self._vetted, self._persons = plan_of(self._given), persons_of(self._given)
        data, source = self._given, as_source(self._given.dataset)
        if (remade := refilled(source, fix_order=bool(self._persons))) is not source:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Dropped|Filled")  # said once already
                data = with_rows(data, Pipe(remade), keep_schedule=True)
                self._persons = persons_of(data)
        self.data: TorchDataset = read_per_row(data)
        self.name = "person" if self._persons else "row"
        self.count = len(self._persons or plan_of(data))

    @property
    def synthetic_row(self) -> Any:
        return plan_of(self.data).synthetic_row

    def check_unchanged(self) -> None:
        if plan_of(self._given) is not self._vetted:
            raise PrivacyError(
                "The training data was replaced or resized, so it differs from the one that was "
                "checked and that the noise was calibrated for."
            )

    def digest(self) -> bytes:
        """Tell apart, as far as is cheap, datasets that differ in their persons or their order."""
        plan, persons = self._vetted, self._persons
        HeldGenerators([plan.source, plan.collator]).seed(0)  # each private read makes them secret
        probes = [leaf for index in plan.probes for leaf in leaves(plan.probe(index))]
        values = [torch.as_tensor(leaf).to_dense().cpu().double().numpy() for leaf in probes]
        owners = (persons.ids, persons.codes.tobytes()) if persons else self.count
        return derive_key(repr(owners), *(hashlib.sha256(v.tobytes()).digest() for v in values))

    def owners(self, samples: np.ndarray) -> np.ndarray:
        return self._persons.codes[samples] if self._persons else samples

    def draws(
        self, batch_size: int, *, ignore_seed: bool, shard: Shard = WHOLE
    ) -> Iterator[list[Group]]:
        """Yield the rows of one Poisson draw after another, without end."""
        data, (count, context) = self.data, workers_of(self.data)
        if ignore_seed:
            data.seed = None
        plan, most = PerRowPlan.of(plan_of(data)), options_of(data).most_rows
        with contextlib.ExitStack() as stack:
            pool = count and stack.enter_context(
                contextlib.closing(WorkerPool(_Groups(plan), count, context))
            )
            while True:
                epoch = _of_shard(poisson_epoch(data, batch_size, most), shard)
                yield from pool.batches(epoch, 0) if pool else map(plan.groups, epoch.draws())  # type: ignore[misc]


def _of_shard(epoch: Epoch, shard: Shard) -> Epoch:
    return dataclasses.replace(epoch, planned=lambda start, _: epoch.draws(start, shard))


class _Groups(Batches):
    plan: PerRowPlan

    def __getitems__(self, indices: list[int]) -> Any:
        return self.plan.groups(np.array(indices, np.int64))
