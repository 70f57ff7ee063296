"""`Pipe`: an immutable dataset with chainable steps. Each step's logic is in its own module."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..cache.building import cache_in_memory
from ..cache.folder import cache_on_disk
from ..errors import DataError, DataTypeError, OptionError
from ..sources.adapt import MAX_WRAPPERS, HasSource, as_source
from ..sources.base import Source, each_row
from ..sources.combine import View, Zip
from ..sources.rows import StreamSource
from ..sources.table import Table
from . import joining, partitioning, splitting
from .calls import Function, call_each, step_name
from .grouping import Groups
from .mapping import Map, MapBatches
from .rolling import Windows


class Pipe(HasSource, torch.utils.data.Dataset[Any]):
    """A dataset with an exact length and random access. Each step returns a new Pipe.

    Wherever a step takes a key (`key`, `by`, `stratify`, `group`), that is a field name or a
    list of them, a position in tuple samples, a function of a sample, or an array with one value
    per sample.

    Parameters
    ----------
    dataset:
        Anything that `TorchDataset` accepts; or a finite stream, on which only `cache` works.
    """

    def __init__(self, dataset: Any) -> None:
        self._source = as_source(dataset)
        if isinstance(dataset, Source) and dataset.info.depth > MAX_WRAPPERS:
            raise DataError(
                f"Steps are chained more than {MAX_WRAPPERS} levels deep. Put several in one "
                "function, or cache() the Pipe halfway."
            )

    @property
    def _sized(self) -> Source:
        source = as_source(self)  # a subclass may have its own indexing
        if isinstance(source, StreamSource):
            source.refuse()
        return source

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._view(np.arange(*index.indices(len(self))))
        if not hasattr(index, "__index__"):
            raise DataTypeError(
                f"A Pipe takes an integer or a slice, not a {type(index).__name__}. Pick a field "
                "with map, and rows with filter or torch's Subset."
            )
        return Pipe.__getitems__(self, [index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        n = len(self._source)
        wanted = [operator.index(index) for index in indices]
        for index in wanted:
            if not -n <= index < n:
                raise IndexError(f"Index {index} is out of range for a Pipe of {n} samples.")
        return self._source.rows(np.array(wanted) % n) if wanted else []

    def __iter__(self) -> Iterator[Any]:
        return each_row(as_source(self))

    def __repr__(self) -> str:
        stream = isinstance(self._source, StreamSource)
        return "Pipe(a stream)" if stream else f"Pipe({len(self)} samples)"

    def _view(self, indices: np.ndarray) -> "Pipe":
        return Pipe(View(self._sized, indices))

    def map(self, fn: Function) -> "Pipe":
        """Apply `fn` to each sample, every time that it is read."""
        return Pipe(Map(self._sized, fn))

    def map_batches(self, fn: Function) -> "Pipe":
        """Apply `fn` to whole batches, every time that one is read.

        `fn` gets one argument, shaped like a sample but with a batch axis on each field. Text and
        rows of unequal shape come as lists. It must treat each row apart from the others.
        """
        return Pipe(MapBatches(self._sized, fn))

    def filter(self, fn: Function) -> "Pipe":
        """Keep the samples for which `fn` is true. Each is tested once, now."""
        source = self._sized
        samples = enumerate(each_row(source))
        kept = call_each(step_name("filter", fn), lambda row: bool(fn(row)), source, samples)
        return self._view(np.flatnonzero(np.fromiter(kept, bool, len(source))))

    def zip(self, *others: Any) -> "Pipe":
        """Make tuples of the samples at the same index. Lengths must be equal."""
        parts = [self._sized, *map(as_source, others)]
        if len(set(lengths := list(map(len, parts)))) > 1:
            raise DataError(
                f"zip needs equal lengths, but they are {lengths}. Pair by key with join, which "
                "names the samples that have no partner."
            )
        return Pipe(Zip(parts))

    def join(
        self, other: Any, key: Any, other_key: Any = None, *, unmatched: str = "error"
    ) -> "Pipe":
        """Pair each sample, in order, with the one sample of `other` that has its key.

        `other_key` defaults to `key`. A sample with no partner is an error, unless `unmatched` is
        `"drop"`. Samples of `other` that nothing is paired with are named in a warning.
        """
        other_key = key if other_key is None else other_key
        return Pipe(joining.join(self._sized, as_source(other), key, other_key, unmatched))

    def rolling(self, size: int, step: int = 1, *, horizon: int = 0, by: Any = None) -> "Pipe":
        """Make windows of `size` samples, one every `step`, without copying the series.

        With a `horizon`, each is a pair: the window, and that many next values. No window spans
        two values of `by`.
        """
        return Pipe(Windows(self._sized, size, step, horizon, by))

    def shuffle(self, seed: int) -> "Pipe":
        """Put the samples in one random order, fixed by `seed`."""
        return self._view(splitting.seeded(seed).permutation(len(self)))

    def batch(self, size: int) -> "Pipe":
        """Group consecutive samples into lists of `size`. The last may be shorter."""
        return Pipe(Groups(self._sized, size))

    def apply(self, step: Callable[["Pipe"], Any]) -> "Pipe":
        """Chain your own step: a function from a Pipe to a Pipe, or to any dataset."""
        step_name("apply", step)
        result = step(self)
        if result is None:
            raise OptionError("The step given to apply returned None. Return a Pipe or a dataset.")
        return result if isinstance(result, Pipe) else Pipe(result)

    def cache(
        self, path: str | os.PathLike[str] | None = None, *, version: str | float | None = None
    ) -> "Pipe":
        """Read every sample once, into columns that are then gathered.

        Random transforms before this step are frozen: put them after it.

        Parameters
        ----------
        path:
            A folder in which to keep the columns, memory-mapped, for later runs. It is rebuilt
            when the length, a listed file, a table's values or `version` change.
        version:
            Change it when your own code, or a file that only your code reads, changes.
        """
        source = as_source(self)
        if path is not None:
            return Pipe(cache_on_disk(source, Path(path).expanduser(), version))
        return self if isinstance(source, Table) else Pipe(cache_in_memory(source))

    def split(
        self,
        fractions: Sequence[float],
        *,
        seed: int = 0,
        stratify: Any = None,
        group: Any = None,
        key: Any = None,
    ) -> list["Pipe"]:
        """Cut into disjoint parts that hold every sample, the same in every process.

        Each part gets its share of each value of `stratify`. Samples with the same `group` stay
        in one part, so that sizes are then as close as the groups allow.

        With `key`, such as a patient's id, a sample's part follows from its key and the seed alone.
        It then stays there when the data grows, and sizes match the fractions only on average.
        """
        if key is None:
            parts = splitting.split(self._sized, fractions, seed, stratify, group)
        elif stratify is None and group is None:
            parts = splitting.split_by_key(self._sized, fractions, seed, key)
        else:
            raise OptionError("key places each sample on its own, so leave out stratify and group.")
        return list(map(self._view, parts))

    def folds(
        self, k: int, group: Any = None, stratify: Any = None, seed: int = 0
    ) -> list[tuple["Pipe", "Pipe"]]:
        """Return `k` pairs `(train, valid)`, for cross-validation.

        Every sample is in exactly one `valid`, and in the `train` of every other pair. `group` and
        `stratify` are as in `split`.
        """
        pairs = splitting.folds(self._sized, k, seed, stratify, group)
        return [(self._view(train), self._view(valid)) for train, valid in pairs]

    def partition(
        self,
        n_clients: int,
        scheme: str = "iid",
        *,
        by: Any = None,
        alpha: float = 0.5,
        seed: int = 0,
        group: Any = None,
    ) -> list["Pipe"]:
        """Simulate sites: disjoint parts that hold every sample, none of them empty.

        `"iid"` deals at random. `"dirichlet"` shares each value of `by` unevenly, the more so the
        smaller `alpha` is. `"shards"` gives each client two runs of the samples sorted by `by`.
        `"column"` makes one client of each value of `by`, in sorted order. For tuple samples, `by`
        defaults to the label. For `"dirichlet"`, a quantity is cut into ten bins of equal counts.

        Samples with the same `group` go to one client, by their commonest class or their median.
        """
        parts = partitioning.partition(self._sized, n_clients, scheme, by, alpha, seed, group)
        return list(map(self._view, parts))
