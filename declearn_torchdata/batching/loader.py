"""A real torch `DataLoader` that fetches each batch in one call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed

from ..errors import OptionError
from ..sampling.by_person import Persons, rows_of_persons
from ..sampling.entropy import derive_key, secret_seed
from ..sampling.epoch import Batching, Epoch
from ..sampling.held_rng import HeldGenerators
from ..sampling.schedule import Schedule
from ..sampling.strategy import WHOLE, Shard
from ..sources.arrays import TensorSource
from ..sources.base import walk
from . import empty
from .collator import Batch
from .plan import BatchPlan
from .restarting import RestartingIterator


class Draw(list):
    """A batch's indices, with the seed for its random transforms."""

    seed: int | None = None


def draws_of(epoch: Epoch, start: int, *, seeded: bool, shard: Shard = WHOLE) -> Iterator[Draw]:
    for step, indices in enumerate(epoch.draws(start, shard), start):
        draw = Draw(indices.tolist())
        draw.seed = epoch.step_seed(step, shard) if seeded else None
        yield draw


class Batches(torch.utils.data.Dataset[Any]):
    """`__getitems__` gives a finished batch, which `collate` lets through.

    Opacus's `BatchMemoryManager` rebuilds a loader from its dataset, batch sampler and
    collate_fn, so everything has to happen in those three.
    """

    def __init__(
        self, plan: BatchPlan, when_empty: Callable[[Batch], Batch] = empty.weightless
    ) -> None:
        self.plan, self._when_empty = plan, when_empty

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: int) -> Any:
        return self.plan.source.rows(np.array([range(len(self))[index]]))[0]

    def __getitems__(self, indices: list[int]) -> Batch:
        if not len(indices):
            return self._when_empty(self.plan.synthetic_row)
        seed = getattr(indices, "seed", None)
        if self.plan.runs_user_code and torch.utils.data.get_worker_info() is not None:
            # BatchMemoryManager drops a draw's seed, but torch seeds each worker differently.
            self._held.seed(int(torch.randint(2**62, ())) if seed is None else seed)
        return self.plan.read_seeded(np.array(indices), seed)

    @functools.cached_property
    def _held(self) -> HeldGenerators:
        """Found in each worker, which has its own copy of the user's objects."""
        return HeldGenerators(self.plan)

    def collate(self, fetched: Any) -> Batch:
        return fetched if isinstance(fetched, tuple) else self.plan.collate_samples(fetched)


def build_loader(
    batches: Batches, num_workers: int, context: Any, seed: int | None = None, **options: Any
) -> torch.utils.data.DataLoader[Any]:
    parts = walk(batches.plan.source)
    on_gpu = any(isinstance(part, TensorSource) and not part.tensor.is_cpu for part in parts)
    if on_gpu and (num_workers or options.get("pin_memory")):
        raise OptionError(
            "The data is on a GPU already: leave num_workers at 0 and pin_memory off."
        )
    # Without a generator of its own, a DataLoader draws from the global one.
    own_seed = secret_seed() if seed is None else int.from_bytes(derive_key(seed)[:7])
    loader = torch.utils.data.DataLoader(
        batches,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        multiprocessing_context=context if num_workers else None,
        generator=torch.Generator().manual_seed(own_seed),
        **options,
    )
    if num_workers:
        loader._iterator = RestartingIterator()  # type: ignore[assignment]
    return loader


class EpochSampler(torch.utils.data.Sampler[list[int]]):
    """A batch sampler that starts the dataset's next epoch each time it is iterated."""

    def __init__(
        self,
        schedule: Schedule,
        batching: Batching,
        persons: Persons | None,
        *,
        workers: bool,
        sharded: bool,
    ) -> None:
        self._schedule, self.batching, self._workers = schedule, batching, workers
        self._persons = persons
        self._shard = _join_ranks(batching, schedule.seed) if sharded else WHOLE

    def __len__(self) -> int:
        return self.batching.steps

    def __iter__(self) -> Iterator[list[int]]:
        entropy = [self._schedule.fresh_entropy(self.batching, workers=self._workers)]
        if self._shard.world > 1 and self.batching.strategy.uses_generator:
            distributed.broadcast_object_list(entropy, src=0)  # ranks cut up one permutation
        epoch = self._schedule.begin_untracked(self.batching, entropy[0])
        epoch = rows_of_persons(epoch, self._persons, 1) if self._persons else epoch
        seeded = self._workers or self._schedule.seed is not None
        yield from draws_of(epoch, 0, seeded=seeded, shard=self._shard)


def _join_ranks(batching: Batching, seed: int | None) -> Shard:
    if not (distributed.is_available() and distributed.is_initialized()):
        raise OptionError("distributed=True needs torch.distributed.init_process_group first.")
    shard = Shard(distributed.get_rank(), distributed.get_world_size())
    settings: list[Any] = [None] * shard.world
    shared_seed = seed if batching.strategy.uses_generator else None
    distributed.all_gather_object(settings, (batching, shared_seed))
    if len(set(settings)) > 1:
        raise OptionError(
            "Every rank must hold the whole dataset and pass the same batch options and shuffle "
            f"seed, but they have: {[batching for batching, _ in settings]}."
        )
    return shard
