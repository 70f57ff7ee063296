"""A file that remembers what a site has spent, across restarts and runs."""

import math
import secrets
from collections.abc import Callable
from pathlib import Path

import filelock

from .. import storage
from ..errors import DataError, show
from .accounting import Steps


class Ledger:
    """One entry per run. Several clients may share the file; each edits only its own entry."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._run = secrets.token_hex(8)
        self._read()  # refuse a damaged file before anyone connects

    def others(self) -> list[Steps]:
        """Return what every run but this one has recorded."""
        return [steps for run, steps in self._read().items() if run != self._run]

    def record(self, own: Steps, approve: Callable[[list[Steps]], None]) -> None:
        """Set this run's entry durably, unless `approve` raises at the other runs' entries."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{self._path}.lock", mode=0o600):
            runs = self._read()
            approve([steps for run, steps in runs.items() if run != self._run])
            entries = {run: steps._asdict() for run, steps in (runs | {self._run: own}).items()}
            storage.write_json(self._path, storage.header("ledger") | {"runs": entries})

    def _read(self) -> dict[str, Steps]:
        if not self._path.exists():
            return {}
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
