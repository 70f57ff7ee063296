"""What a site has spent, across restarts and runs."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from ...errors import OptionError, PrivacyError, show, warn
from .accounting import Budget, Spent, epsilon_of, gaussian
from .accounting.terms import positive
from .ledger_file import UNITS, Entry, LedgerFile

MIXED_UNITS = "Runs per row give no total per person, and the two are never added."


class Ledger:
    """The record of every private run on one dataset, across restarts.

    Steps are recorded before they are taken, so a crash can overstate the total and never
    understates it. Several processes on one machine may share the file. Keep one ledger for each
    set of records, and pass it to every `PrivateTrainer` and `PrivateClient` that trains on them.

    Parameters
    ----------
    path:
        The ledger's JSON file. One that does not exist has spent nothing, and a damaged one is
        refused. With None, the record lives in memory.

    Examples
    --------
    >>> data = dt.TorchDataset({"x": torch.randn(500, 4), "y": torch.randn(500, 1)}, y="y")
    >>> model, loss = torch.nn.Linear(4, 1), torch.nn.MSELoss()
    >>> plan = {"batch_size": 50, "max_grad_norm": 1, "steps": 10, "noise_multiplier": 2}
    >>> for _ in dt.PrivateTrainer(model, loss, data, ledger="site.json", **plan).gradients():
    ...     pass
    >>> ledger = dt.Ledger("site.json")
    >>> round(ledger.spent(1e-5).epsilon, 1), round(ledger.remaining((3, 1e-5)).epsilon, 1)
    (0.8, 2.1)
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
        """Return an `(epsilon, delta)` at which all the recorded steps together are private.

        Epsilon is an upper bound for differential privacy against adding or removing one unit. It
        is found by composing the steps' privacy loss distributions (Doroshenko et al., 2022, arXiv
        2207.04380). It takes each run's settings as fixed in advance, and not as chosen from
        earlier results. The pair also has the attributes `epsilon`, `delta` and `unit`.

        Parameters
        ----------
        delta:
            The delta at which epsilon is computed.
        unit:
            `"row"` or `"person"`. By default, it is the unit of the recorded runs. A ledger with
            runs of both units has no one total, and `"row"` then gives that of the runs per row
            alone, with a warning.
        """
        delta = positive("delta", delta, below=1)
        unit, history, has_other_unit = self._history(unit)
        if has_other_unit:
            warn(f"This total leaves out the ledger's runs per person. {MIXED_UNITS}")
        return Spent(total_epsilon(history, delta), delta, unit)

    def remaining(self, budget: tuple[float, float], *, unit: str | None = None) -> Spent:
        """Return an `(epsilon, delta)` that any one further run can spend within `budget`.

        If that run is differentially private at the returned pair, then it and the recorded steps
        are together private at `budget`, whatever its rate and steps. This is basic composition
        (Dwork and Roth, 2014, "The Algorithmic Foundations of Differential Privacy"). Half of the
        budget's delta goes to each, and epsilon is what the recorded steps leave at their half, or
        0. An unused ledger leaves the whole budget.

        A trainer's `max_budget` knows the run's rate and steps, and so usually admits a larger
        epsilon. Steps that unfinished runs have yet to record are not counted.

        Parameters
        ----------
        budget:
            The `(epsilon, delta)` that all runs together must stay within.
        unit:
            `"row"` or `"person"`. By default, it is the unit of the recorded runs. A ledger with
            runs of both units is refused.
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
        return Spent(max(0.0, epsilon - total_epsilon(history, delta)), delta, unit)

    def _history(self, unit: str | None) -> tuple[str, list[Entry], bool]:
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
        history = [entry for entry in entries if entry.unit == unit and entry.steps]
        return unit, history, bool(used - {unit})


def total_epsilon(entries: Sequence[Entry], delta: float, *, alone: bool = False) -> float:
    """Taken `alone`, a site trusts no other to add its part of a shared noise."""
    entries = [entry.alone for entry in entries] if alone else entries
    if (delta := delta - total_slack(entries)) <= 0:
        return math.inf
    if any(e.account for e in entries) and all(e.sample_rate == 1 for e in entries):
        mu = math.sqrt(sum(entry.steps / entry.noise_multiplier**2 for entry in entries))
        return gaussian.epsilon_of(mu, delta)
    return epsilon_of([entry.history for entry in entries], delta, "prv")


def total_slack(entries: Sequence[Entry]) -> float:
    return sum(entry.account.slack for entry in entries if entry.account and entry.steps)


def entries_of(ledger: Ledger) -> dict[str, Entry]:
    with ledger._file.reading():
        return dict(ledger._file.runs)


def copy_into(ledger: Ledger, entries: dict[str, Entry]) -> None:
    with ledger._file.writing():
        for run, entry in entries.items():
            ledger._file.put(run, entry)


def has_run(ledger: Ledger, run: str | None) -> bool:
    return run in entries_of(ledger)
