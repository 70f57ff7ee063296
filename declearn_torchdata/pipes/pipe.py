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
    """A dataset with an exact length and random access, to which steps can be chained.

    A step never changes its Pipe, but returns a new one. A Pipe can be indexed, sliced and iterated
    over, and goes straight into a `TorchDataset` or a torch `DataLoader`.

    Several steps take a key, in the arguments `key`, `by`, `stratify` and `group`. A key is a field
    name or a list of them, a position in tuple samples, a function of a sample, or an array with
    one value per sample.

    Parameters
    ----------
    dataset:
        Anything that `TorchDataset` accepts. It may also be a finite stream, such as a generator,
        whose first step must then be `cache`.

    Examples
    --------
    >>> visits = dt.Pipe({"age": [61, 17, 47], "pulse": [72, 90, 64]})
    >>> adults = visits.filter(lambda row: row["age"] >= 18)
    >>> len(adults), adults[1]
    (2, {'age': 47, 'pulse': 64})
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
        """Apply `fn` to each sample, every time that the sample is read.

        Examples
        --------
        >>> list(dt.Pipe([1, 2, 3]).map(lambda n: n * n))
        [1, 4, 9]
        """
        return Pipe(Map(self._sized, fn))

    def map_batches(self, fn: Function) -> "Pipe":
        """Apply `fn` to a whole batch at once, every time that one is read.

        `fn` gets one argument, shaped like a sample but with a batch axis on each field. Text and
        rows of unequal shape come as lists. It must treat each row apart from the others. Private
        training makes sure of that by calling it on one row at a time.

        Examples
        --------
        >>> pixels = dt.Pipe(torch.tensor([[0, 255], [51, 102]]))
        >>> list(pixels.map_batches(lambda batch: batch / 255))
        [tensor([0., 1.]), tensor([0.2000, 0.4000])]
        """
        return Pipe(MapBatches(self._sized, fn))

    def filter(self, fn: Function) -> "Pipe":
        """Keep the samples for which `fn` is true. Each sample is tested once, during this call.

        Examples
        --------
        >>> list(dt.Pipe(range(10)).filter(lambda n: n % 3 == 0))
        [0, 3, 6, 9]
        """
        source = self._sized
        samples = enumerate(each_row(source))
        kept = call_each(step_name("filter", fn), lambda row: bool(fn(row)), source, samples)
        return self._view(np.flatnonzero(np.fromiter(kept, bool, len(source))))

    def zip(self, *others: Any) -> "Pipe":
        """Make a tuple of each sample and those at the same index in the datasets `others`.

        All of them must have the same length.

        Examples
        --------
        >>> list(dt.Pipe(["a.png", "b.png"]).zip([0, 1]))
        [('a.png', 0), ('b.png', 1)]
        """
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
        """Pair each sample, in order, with the one sample of `other` that has the same key.

        Samples of `other` that nothing is paired with are named in a warning.

        Parameters
        ----------
        other:
            A dataset in which no key is repeated.
        key, other_key:
            The keys of this Pipe and of `other`. By default, `key` serves for both.
        unmatched:
            With `"error"`, a sample that has no partner is an error. With `"drop"`, it is left out.

        Examples
        --------
        >>> visits = dt.Pipe({"id": [2, 1], "pulse": [72, 90]})
        >>> visits.join({"id": [1, 2], "age": [61, 47]}, "id")[0]
        ({'id': 2, 'pulse': 72}, {'id': 2, 'age': 47})
        """
        other_key = key if other_key is None else other_key
        return Pipe(joining.join(self._sized, as_source(other), key, other_key, unmatched))

    def rolling(self, size: int, step: int = 1, *, horizon: int = 0, by: Any = None) -> "Pipe":
        """Make windows of consecutive samples, without copying the series.

        Parameters
        ----------
        size:
            The number of samples in a window.
        step:
            The distance from the start of one window to the start of the next.
        horizon:
            If it is above 0, each sample is a pair of a window and that many next values.
        by:
            A key, such as a patient's id. No window spans two of its values.

        Examples
        --------
        >>> list(dt.Pipe(torch.arange(6)).rolling(3, step=2, horizon=1))
        [(tensor([0, 1, 2]), tensor([3])), (tensor([2, 3, 4]), tensor([5]))]
        """
        return Pipe(Windows(self._sized, size, step, horizon, by))

    def shuffle(self, seed: int) -> "Pipe":
        """Put the samples in one random order, which the integer `seed` fixes.

        Examples
        --------
        >>> list(dt.Pipe(range(5)).shuffle(seed=0))
        [2, 4, 3, 0, 1]
        """
        return self._view(splitting.seeded(seed).permutation(len(self)))

    def batch(self, size: int) -> "Pipe":
        """Group consecutive samples into lists of `size`. The last list may be shorter.

        Examples
        --------
        >>> list(dt.Pipe(range(5)).batch(2))
        [[0, 1], [2, 3], [4]]
        """
        return Pipe(Groups(self._sized, size))

    def apply(self, step: Callable[["Pipe"], Any]) -> "Pipe":
        """Chain your own `step`, which is a function from a Pipe to a Pipe or to any dataset.

        Examples
        --------
        >>> list(dt.Pipe(range(10)).apply(lambda pipe: pipe[::4]))
        [0, 4, 8]
        """
        step_name("apply", step)
        result = step(self)
        if result is None:
            raise OptionError("The step given to apply returned None. Return a Pipe or a dataset.")
        return result if isinstance(result, Pipe) else Pipe(result)

    def cache(
        self, path: str | os.PathLike[str] | None = None, *, version: str | float | None = None
    ) -> "Pipe":
        """Read every sample once, and keep the results in columns that are fast to read.

        Random transforms before this step are frozen, so put them after it.

        Parameters
        ----------
        path:
            A folder in which the columns are kept, memory-mapped, for later runs. It is rebuilt
            when the length, a listed file, a table's values or `version` change. Without a path,
            the columns are kept in memory.
        version:
            A label for the content. Change it when your own code changes, or a file that only your
            code reads.

        Examples
        --------
        >>> squares = dt.Pipe((n, n * n) for n in range(100)).cache("squares", version=1)
        >>> len(squares), squares[9]
        (100, (9, 81))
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
        """Cut the Pipe into a list of Pipes, so that every sample is in exactly one of them.

        The parts keep the samples' order, and are the same in every process.

        Parameters
        ----------
        fractions:
            The share of the samples that each part gets.
        seed:
            The integer that fixes the choice.
        stratify:
            A key. Each part gets its share of each of its values.
        group:
            A key. Samples with the same value stay in one part, and the sizes are then as close as
            the groups allow.
        key:
            A key, such as a patient's id, in place of `stratify` and `group`. A sample's part then
            follows from its key and the seed alone, so it stays there when the data grows. The
            sizes match the fractions only on average.

        Examples
        --------
        >>> visits = dt.Pipe({"patient": [1, 1, 2, 2, 3, 3, 4, 4]})
        >>> parts = visits.split([0.75, 0.25], group="patient")
        >>> [[row["patient"] for row in part] for part in parts]
        [[1, 1, 2, 2, 4, 4], [3, 3]]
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
        """Return a list of `k` pairs `(train, valid)`, for cross-validation.

        Every sample is in exactly one `valid`, and in the `train` of every other pair. `group`,
        `stratify` and `seed` are as in `split`.

        Examples
        --------
        >>> [list(valid) for train, valid in dt.Pipe(range(6)).folds(3)]
        [[3, 4], [0, 2], [1, 5]]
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
        """Deal the samples out to simulated sites, and return a list with a Pipe for each.

        Every sample goes to exactly one site, and no site is empty.

        Parameters
        ----------
        n_clients:
            The number of sites.
        scheme:
            `"iid"` deals at random. `"dirichlet"` shares each value of `by` unevenly. `"shards"`
            gives each site two runs of the samples sorted by `by`. `"column"` makes one site of
            each value of `by`, in sorted order.
        by:
            A key. For tuple samples, the default is the label. For `"dirichlet"`, a quantity is cut
            into ten bins of equal counts.
        alpha:
            The smaller it is, the more uneven the shares of `"dirichlet"` are.
        seed:
            The integer that fixes the choice.
        group:
            A key. Samples with the same value go to one site, by their commonest class or their
            median.

        Examples
        --------
        >>> visits = dt.Pipe({"city": ["lyon", "lille", "lyon"], "age": [61, 47, 35]})
        >>> sites = visits.partition(2, "column", by="city")
        >>> [[row["age"] for row in site] for site in sites]
        [[47], [61, 35]]
        """
        parts = partitioning.partition(self._sized, n_clients, scheme, by, alpha, seed, group)
        return list(map(self._view, parts))
