"""Keep a `DataLoader`'s workers between epochs, and start new ones if any has died."""

import os
from multiprocessing.process import BaseProcess
from typing import Any, Self

from torch.utils.data import DataLoader


class RestartingIterator:
    """Stands in for the iterator that a loader keeps, and calls `_reset` on for each epoch.

    That leaves the loader a plain `DataLoader`, and not a subclass.
    """

    _running: Any = None  # torch's own iterator
    _owner: int | None = None  # the process that started the workers

    def _reset(self, loader: DataLoader[Any]) -> None:
        if not self._resumed(loader):
            self.close()
            self._running, self._owner = loader._get_iterator(), os.getpid()

    def _resumed(self, loader: DataLoader[Any]) -> bool:
        if not self._all_alive():
            return False
        try:
            self._running._reset(loader)
        except BaseException as error:
            # An interrupted worker lives on until its last batches have been collected.
            lost = isinstance(error, RuntimeError) and not self._all_alive()
            if lost or isinstance(error, OSError | EOFError):
                return False
            self.close()
            raise
        return True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._running)

    def __len__(self) -> int:
        return len(self._running)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._running, name)

    @property
    def workers(self) -> list[BaseProcess]:
        return self._running._workers if self._owner == os.getpid() else []

    def _all_alive(self) -> bool:
        return bool(self.workers) and all(worker.is_alive() for worker in self.workers)

    def close(self) -> None:
        running, owned = self._running, self._owner == os.getpid()
        self._running = self._owner = None
        if owned:
            running._shutdown_workers()
        elif running is not None:
            running._shutdown = True  # or collecting this forked copy stops the owner's workers
