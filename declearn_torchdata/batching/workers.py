"""Worker processes that outlive the iterators which declearn starts and abandons."""

import os
from collections.abc import Iterator
from typing import Any, cast

from ..sampling.epoch import Epoch
from .collator import Batch
from .loader import Batches, Draw, build_loader, draws_of
from .restarting import RestartingIterator
from .transit import PREFETCH, Receiver, Sender


class _Feed:
    """A batch sampler whose draws are set from outside."""

    draws: Iterator[Draw] = iter(())

    def __iter__(self) -> Iterator[Draw]:
        return self.draws


class WorkerPool:
    def __init__(self, batches: Batches, num_workers: int, context: Any) -> None:
        self._feed = _Feed()
        self._loader = build_loader(
            batches,
            num_workers,
            context,
            batch_sampler=self._feed,
            collate_fn=Sender(),
            prefetch_factor=PREFETCH,
        )
        self._results = cast(RestartingIterator, self._loader._iterator)
        self._receive = Receiver(num_workers)
        self._served: object | None = None
        self.owner = os.getpid()

    def batches(self, epoch: Epoch, start: int) -> Iterator[Batch]:
        """Yield the epoch from `start`. Several such iterators can take turns."""
        me = object()
        for step in range(start, epoch.batching.steps):
            try:
                if self._served is not me:
                    self._served = me
                    self._feed.draws = draws_of(epoch, step, seeded=True)
                    iter(self._loader)  # resets `_results`
                batch = self._receive(next(self._results))
            except (ConnectionError, EOFError) as error:
                # torch misses a worker that dies while it hands over shared memory.
                workers = self._results.workers
                self.close()
                if codes := [worker.exitcode for worker in workers if worker.exitcode]:
                    raise RuntimeError(
                        f"A worker process died, with exit code {codes[0]}. If it ran out of "
                        "memory, lower num_workers or the batch size."
                    ) from error
                raise
            except BaseException:
                self.close()  # a worker may be dead: start afresh next time
                raise
            yield batch

    def close(self) -> None:
        self._served = None
        self._results.close()
