"""A site's rows, and the two sides on which its persons stand."""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from ...errors import DataError
from ...sampling.entropy import points_of
from .sums import MAX_ROWS

Side = Literal["all", "trained", "held_out", "screened"]
STAGE = "stage"
_MAX_TOGETHER = 2**12  # rows of one person
_BYTES_AT_ONCE = 2**24
_NOBODY = np.zeros(0, int)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A number is NaN where it is missing, and a category is its position, or -1.

    `own_model` gives the outputs of the study's own torch model, for each row alone.
    """

    columns: dict[str, np.ndarray]
    persons: np.ndarray
    rows_of_person: np.ndarray
    own_model: Callable[[Any, "Rows"], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.persons)

    def take(self, rows: slice | np.ndarray) -> "Rows":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Rows(columns, self.persons[rows], self.rows_of_person[rows], self.own_model)

    def chunks(self, size: int) -> Iterator["Rows"]:
        """Yield about `size` rows at a time. Where a person is cut depends on their rows alone."""
        is_sorted = (self.persons[1:] >= self.persons[:-1]).all()
        rows = self if is_sorted else self.take(self.persons.argsort(kind="stable"))
        starts = np.append(rows._starts(), len(rows))
        cuts = np.unique(
            starts[starts.searchsorted(np.append(np.arange(0, len(rows), size), len(rows)))]
        )
        return (rows.take(slice(*span)) for span in itertools.pairwise(cuts))

    def by_person(self, values: np.ndarray) -> np.ndarray:
        """Give each row of a chunk the total of its person's values."""
        if len(starts := self._starts()) == len(self):
            return values
        return np.add.reduceat(values, starts, axis=1).repeat(np.diff(starts, append=len(self)), 1)

    def _starts(self) -> np.ndarray:
        firsts = np.flatnonzero(np.diff(self.persons, prepend=-1))
        if self.rows_of_person.max(initial=0) <= _MAX_TOGETHER:
            return firsts
        within = np.arange(len(self)) - firsts.repeat(np.diff(firsts, append=len(self)))
        return np.flatnonzero(within % _MAX_TOGETHER == 0)

    def numbers(self, fields: Sequence[str]) -> np.ndarray:
        values = [self._column(field, "f") for field in fields]
        return np.array(values, float).reshape(len(fields), len(self))

    def codes(self, field: str) -> np.ndarray:
        return self._column(field, "i")

    def vectors(self, field: str) -> np.ndarray:
        if (values := self.columns[field]).ndim != 2:
            raise TypeError(f"{field} is no vector")
        return np.array(_typeless(values).T, float, order="C")

    def _column(self, field: str, kind: str) -> np.ndarray:
        if (values := self.columns[field]).ndim != 1 or values.dtype.kind != kind:
            raise TypeError(f"{field} is of another kind")
        return values


class Cohort:
    """`ids` names each person of `persons`. Without them, each row is a person.

    `stages` says how far each person of the export came through the cohort's rules. Those persons,
    with that alone, are the side "screened". Nothing here depends on the order of the rows.
    """

    def __init__(
        self,
        columns: dict[str, np.ndarray],
        persons: np.ndarray | None = None,
        ids: Sequence[Hashable] = (),
        own_model: Callable[[Any, Rows], np.ndarray] | None = None,
        stages: np.ndarray = _NOBODY,
    ) -> None:
        if max(len(next(iter(columns.values()))), len(stages)) > MAX_ROWS:
            raise DataError(f"A site takes up to {MAX_ROWS:,} rows. Split the export in two sites.")
        contents = list(_digests(list(columns.values())))
        self._order = np.arange(len(contents))
        if persons is None:
            persons, ids = np.arange(len(contents)), _numbered(contents)
        else:  # a person's rows are added up as floats, so their order must be fixed too
            self._order = np.array(contents, "S32").argsort()
            contents = [c + repr(ids[p]).encode() for c, p in zip(contents, persons, strict=True)]
        flow = repr(np.bincount(stages).tolist()).encode()
        self.digest = hashlib.sha256(b"".join([flow, *sorted(contents)])).digest()
        each = np.arange(len(stages)), np.ones(len(stages), int)
        self.screened = Rows({STAGE: stages.astype(int)}, *each)
        self._rows = Rows(columns, persons, np.bincount(persons)[persons], own_model)
        self._ids, self._trained = ids, len(persons)

    def __len__(self) -> int:
        return len(np.unique(self._rows.persons))

    def hold_out(self, share: float, key: bytes) -> None:
        """Each person's side follows from their own id and the key, whoever else is there."""
        points = points_of(self._ids, key) if share else np.ones(len(self._ids))
        is_held_out = (points < share)[self._rows.persons]
        places = self._rows.persons + len(points) * is_held_out  # which keeps the persons sorted
        order = self._order[places[self._order].argsort(kind="stable")]
        self._rows = dataclasses.replace(self._rows, persons=places).take(order)
        self._trained = int((~is_held_out).sum())

    def side(self, side: Side) -> Rows:
        spans = {"trained": slice(self._trained), "held_out": slice(self._trained, None)}
        whole = {"all": self._rows, "screened": self.screened}
        return whole[side] if side in whole else self._rows.take(spans[side])


def _typeless(values: np.ndarray) -> np.ndarray:
    """One person's fraction turns all arrays from integers to float32, which must not show."""
    return values.astype(np.float32, copy=False) if values.ndim > 1 else values


def _digests(columns: list[np.ndarray]) -> Iterator[bytes]:
    step = max(1, _BYTES_AT_ONCE // sum(values[:1].nbytes for values in columns))
    for start in range(0, len(columns[0]), step):
        parts = (
            np.ascontiguousarray(_typeless(values[start : start + step])) for values in columns
        )
        table = np.hstack([part.reshape(len(part), -1).view(np.uint8) for part in parts])
        yield from (hashlib.sha256(row).digest() for row in table)


def _numbered(contents: list[bytes]) -> list[Hashable]:
    """Tell equal rows apart by number. One more such row gets a new number, and moves no other."""
    seen, ids = collections.Counter[bytes](), list[Hashable]()
    for content in contents:
        seen[content] += 1
        ids.append(f"{content[:16].hex()}/{seen[content]}")
    return ids
