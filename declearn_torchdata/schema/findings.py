"""Gather all that is wrong with the data, so that one error can list it."""

import collections
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..columns.cells import Cells
from ..columns.types import ErrorLocation, plain
from ..errors import DataError, printable, show, warn

_MAX_PROBLEMS = 100
_MANY_OUTSIDE = 0.05
Wording = Callable[[Any], tuple[str, str]]  # from a bad value to what is wrong, and the fix


class Findings:
    """Counts by field, and the first case of each kind of problem."""

    def __init__(self, errors: Mapping[str, Exception] | None = None) -> None:
        self.rows_read, self.filled = collections.Counter[str](), collections.Counter[Hashable]()
        self.errors: dict[str, Exception] = dict(errors or {})
        self.problems: dict[tuple[str, str], tuple[str, str, int]] = {}
        self.guesses: dict[str, str] = {}
        self._outside: dict[tuple[str, str], tuple[int, int]] = {}

    def count_outside(self, field: str, bounds: str, count: int, among: int) -> None:
        before = self._outside.get((field, bounds), (0, 0))
        self._outside[field, bounds] = before[0] + count, before[1] + among

    def refuse(self) -> None:
        """Raise if anything was found."""
        errors = list(self.errors.values()) + [
            DataError(f"{case}; {count} of {self.rows_read[field]} rows do. {fix}.")
            for (field, _), (case, fix, count) in self.problems.items()
        ]
        if len(errors) == 1:
            raise errors[0]
        if errors:
            listed = "".join(f"\n- {error}" for error in errors[:_MAX_PROBLEMS])
            rest = "\n- and more." * (len(errors) > _MAX_PROBLEMS)
            kind = type(errors[0]) if len(set(map(type, errors))) == 1 else DataError
            raise kind(f"The data has {len(errors)} problems:{listed}{rest}")

    def conclude(self) -> None:
        """Refuse the data, or else say what was changed in it."""
        self.refuse()
        for guess in self.guesses.values():
            warn(guess)
        if self.filled:
            warn(f"Filled {self.filled.total()} missing value(s): {per_field(self.filled)}.")
        for (field, bounds), (count, among) in self._outside.items():
            if count > _MANY_OUTSIDE * among:
                warn(
                    f"{count} of {among} values of {field} lie outside {printable(bounds)}, and "
                    "are clipped. Check the unit, and missing_codes."
                )


class Reading(NamedTuple):
    """One field of some rows, and where its problems go."""

    cells: Cells
    missing: np.ndarray
    where: ErrorLocation
    findings: Findings

    def note(self, kind: str, bad: np.ndarray, word: Wording) -> None:
        if bad.any():
            value = plain(self.cells.values[int(bad.argmax())])
            self.note_rows(kind, self.cells.rows_with(bad), lambda: word(value))

    def note_rows(self, kind: str, rows: Any, word: Callable[[], tuple[str, str]]) -> None:
        key, problems = (self.where.field, kind), self.findings.problems
        if key not in problems:
            case, fix = word()
            problems[key] = f"{self.where.at(rows[0])} {case}", fix, 0
        case, fix, count = problems[key]
        problems[key] = case, fix, count + len(rows)


def per_field(counts: Mapping[Hashable, int]) -> str:
    listed = [f"{count} in {show(name)}" for name, count in counts.items()]
    return ", ".join(listed[:8]) + (", and more" if len(listed) > 8 else "")
