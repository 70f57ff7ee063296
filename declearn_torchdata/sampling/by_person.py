"""Sample persons with any strategy, and then some rows of each person who is drawn."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from .entropy import KeyStream, derive_key, secret_key
from .epoch import Epoch
from .strategy import Shard


class Persons:
    """`codes` has, for each row, the position of its person in `ids`."""

    def __init__(self, codes: np.ndarray, ids: Sequence[Hashable]) -> None:
        present, self.codes, self._sizes = np.unique(codes, return_inverse=True, return_counts=True)
        self.ids = [ids[code] for code in present.tolist()]
        self._rows = self.codes.argsort(kind="stable")
        self._starts = self._sizes.cumsum() - self._sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def draw_rows(self, drawn: np.ndarray, most: int, stream: KeyStream) -> np.ndarray:
        """Return up to `most` rows of each drawn person, each such choice being equally likely."""
        sizes = self._sizes[drawn]
        counts = np.minimum(sizes, most)
        within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        if (large := sizes > most).any():
            within[large.repeat(counts)] = _distinct_below(sizes[large], most, stream).ravel()
        return self._rows[self._starts[drawn].repeat(counts) + within]


def _distinct_below(sizes: np.ndarray, count: int, stream: KeyStream) -> np.ndarray:
    """Floyd's algorithm, whose cost does not grow with the number of a person's rows."""
    chosen = np.empty((len(sizes), count), np.int64)
    for turn in range(count):
        highest = sizes - count + turn
        picks = np.minimum(stream.uniform(len(sizes)) * (highest + 1), highest).astype(np.int64)
        taken = (chosen[:, :turn] == picks[:, None]).any(axis=1)
        chosen[:, turn] = np.where(taken, highest, picks)
    return chosen


def rows_of_persons(epoch: Epoch, persons: Persons, most: int) -> Epoch:
    """Turn an epoch that draws persons into one that gives up to `most` rows of each."""
    return dataclasses.replace(epoch, planned=functools.partial(_draws, epoch, persons, most))


def _draws(
    epoch: Epoch, persons: Persons, most: int, start: int, shard: Shard
) -> Iterator[np.ndarray]:
    for step, drawn in enumerate(epoch.draws(start, shard), start):
        key = secret_key() if epoch.key is None else derive_key(epoch.key, "rows", step, *shard)
        yield persons.draw_rows(drawn, most, KeyStream(key))
