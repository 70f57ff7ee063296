"""A file that remembers what a site has spent, across restarts and runs."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import filelock

from .. import storage
from ..errors import DataError, show
from .accounting import Steps


class Ledger:
    """One entry per run, in a file or else in memory. Several clients may share a file."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = None if path is None else Path(path).expanduser().resolve()
        self._runs: dict[str, Steps] = {}
        self._read()  # refuse a damaged file before anyone connects

    def others(self, run: str) -> list[Steps]:
        """Return what every run but this one has recorded."""
        return [steps for name, steps in self._read().items() if name != run]

    def record(self, run: str, own: Steps, approve: Callable[[list[Steps]], None]) -> None:
        """Set a run's entry durably, unless `approve` raises at the other runs' entries."""
        if self._path is None:
            approve(self.others(run))
            self._runs[run] = own
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{self._path}.lock", mode=0o600):
            approve(self.others(run))
            self._runs = self._read() | {run: own}
            entries = {name: steps._asdict() for name, steps in self._runs.items()}
            storage.write_json(self._path, storage.header("ledger") | {"runs": entries})

    def _read(self) -> dict[str, Steps]:
        if self._path is None or not self._path.exists():
            return self._runs
        name = f"The ledger {show(str(self._path))}"
        content = storage.read_json(self._path)
        storage.check_header(content, "ledger", name)
        try:
            runs = {run: Steps(**entry) for run, entry in content["runs"].items()}
            if all(map(_is_possible, runs.values())):
                return runs
        except (KeyError, TypeError, AttributeError):
            pass
        raise DataError(f"{name} is damaged, so the budget spent is unknown. Restore it.")


def _is_possible(entry: Steps) -> bool:
    counted = isinstance(entry.steps, int) and entry.steps >= 0
    return counted and 0 < entry.noise_multiplier < math.inf and 0 < entry.sample_rate <= 1
