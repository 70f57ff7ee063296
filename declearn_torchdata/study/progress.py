"""The finished steps of a server's run, kept in its folder so that a new start goes on."""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import filelock
import numpy as np

from .. import storage
from ..errors import OptionError, show, show_some
from . import run_folder
from .file import Study, differing_keys

Arrays = dict[str, np.ndarray]
RUN_BITS = 48
_FREE_TO_CHANGE = ("training.patience", "training.min_sites")


def run_name(number: int, study: Study) -> str:
    """Under other terms it is another run, even if a server gives it an earlier run's number."""
    terms = {key: value for key, value in study.terms().items() if key not in _FREE_TO_CHANGE}
    return hashlib.sha256(json.dumps([number, terms], sort_keys=True).encode()).hexdigest()[:12]


class Progress:
    def __init__(self, folder: Path, study: Study) -> None:
        self._folder, start = folder / "progress", folder / "progress" / "run.json"
        if not start.exists():
            run_folder.check_free(folder, None)
            self._folder.mkdir(exist_ok=True)
        elif (changed := self._read(start, study)) and not self.has("sizes"):
            start.unlink()  # nothing has happened yet
        elif changed:
            raise OptionError(
                f"{show(str(folder))} holds a run of a study that differs in {show_some(changed)}. "
                "Choose another folder with --out."
            )
        if not start.exists():
            self.run = secrets.randbits(RUN_BITS)
            facts = {"run": self.run, "study": study.terms()}
            storage.write_json(start, storage.header("run") | facts)

    def _read(self, start: Path, study: Study) -> list[str]:
        storage.check_header(stored := storage.read_json(start), "run", show(str(start)))
        self.run = stored["run"]
        return [
            k for k in differing_keys(study.terms(), stored["study"]) if k not in _FREE_TO_CHANGE
        ]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self._folder / "lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            folder = show(str(self._folder.parent))
            raise OptionError(f"Another server is running in {folder}. Stop it first.") from None
        try:
            yield
        finally:
            lock.release()

    def has(self, step: str) -> bool:
        return self._file(step).exists()

    def load(self, step: str) -> Arrays:
        return storage.read_arrays(self._file(step))

    def save(self, step: str, arrays: Arrays) -> None:
        storage.write_arrays(self._file(step), arrays)

    async def once(self, step: str, work: Callable[[], Awaitable[Arrays]]) -> Arrays:
        """Return what `work` gives, now or in an earlier start."""
        if not self.has(step):
            self.save(step, await work())
        return self.load(step)

    def _file(self, step: str) -> Path:
        return self._folder / f"{step}.npz"
