"""What a site has spent, across restarts and runs."""

import os
from pathlib import Path

from ..errors import OptionError, PrivacyError, show, warn
from .accounting import Budget, Spent, Steps, epsilon_of
from .accounting.terms import positive
from .ledger_file import UNITS, Entry, LedgerFile

MIXED_UNITS = "Runs per row give no total per person, and the two are never added."


class Ledger:
    """The record of every private run on one dataset. Several processes may share its file.

    Steps are recorded before they are taken, so a crash can overstate the total and never
    understates it. A file that does not exist has spent nothing. With `path=None`, the record
    lives in memory.

    Example
    -------
    After one run with `epsilon=3` and `ledger="site.json"`::

        ledger = dt.Ledger("site.json")
        ledger.spent(1e-5)           # (2.99..., 1e-05) per row
        ledger.remaining((8, 1e-5))  # (4.8..., 5e-06) per row
    """

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise OptionError(f"A ledger must be the path of a file, not {show(path)}.")
        file = None if path is None else Path(path).expanduser().resolve()
        if file is not None and file.is_dir():
            raise OptionError("The ledger's path is a folder. Name a file, such as ledger.json.")
        self._file = LedgerFile(file)
        with self._file.reading():  # refuse a damaged file before anyone connects
            pass

    def spent(self, delta: float = 1e-5, *, unit: str | None = None) -> Spent:
        """Return `(epsilon, delta)` for all recorded steps together, by the "prv" accountant.

        A ledger with runs of both units has no one total. `unit="row"` then gives that of the
        runs per row alone, with a warning.
        """
        delta = positive("delta", delta, below=1)
        unit, history, has_other_unit = self._history(unit)
        if has_other_unit:
            warn(f"This total leaves out the ledger's runs per person. {MIXED_UNITS}")
        return Spent(epsilon_of(history, delta, "prv"), delta, unit)

    def remaining(self, budget: tuple[float, float], *, unit: str | None = None) -> Spent:
        """Return an `(epsilon, delta)` that any one further run can spend within `budget`.

        If that run is (epsilon, delta)-DP at the returned pair, then it and the recorded steps
        are together DP at `budget`, whatever its rate and steps. This is basic composition: half
        of the budget's delta goes to each, and epsilon is what the recorded steps leave at their
        half, or 0. An unused ledger leaves the whole budget. `max_budget` knows a run's rate and
        steps, and so usually admits a larger epsilon. Steps that unfinished runs have yet to
        record are not counted.
        """
        epsilon, delta = Budget.parse(budget, "budget")
        unit, history, has_other_unit = self._history(unit)
        if has_other_unit:
            raise PrivacyError(
                f"The ledger has runs per person, so what remains per row is unknown. "
                f"{MIXED_UNITS} Keep to one unit in a ledger."
            )
        if history:
            delta /= 2
        return Spent(max(0.0, epsilon - epsilon_of(history, delta, "prv")), delta, unit)

    def _history(self, unit: str | None) -> tuple[str, list[Steps], bool]:
        """Return the unit, its steps, and whether the other unit has any."""
        if unit is not None and unit not in UNITS:
            raise OptionError(f'unit must be "row" or "person", not {show(unit)}.')
        entries = list(entries_of(self).values())
        used = {entry.unit for entry in entries if entry.steps}
        if "row" in used and (unit == "person" or (unit is None and "person" in used)):
            raise PrivacyError(
                f"The ledger has runs per row, and so no total that covers persons. {MIXED_UNITS} "
                'Ask with unit="row" for the total of those runs alone.'
            )
        unit = unit or next(iter(used), entries[-1].unit if entries else "row")
        history = [entry.history for entry in entries if entry.unit == unit and entry.steps]
        return unit, history, bool(used - {unit})


def entries_of(ledger: Ledger) -> dict[str, Entry]:
    with ledger._file.reading():
        return dict(ledger._file.runs)


def has_run(ledger: Ledger, run: str | None) -> bool:
    return run in entries_of(ledger)
