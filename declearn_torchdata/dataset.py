"""`TorchDataset`: joins a source, a sampler and a collator behind declearn's interface."""

import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from declearn.dataset import Dataset, DataSpecs

from .batching import empty
from .batching.collator import Batch, CollateFn
from .batching.loader import Batches, EpochSampler, build_loader
from .batching.per_row import PerRowPlan
from .batching.plan import BatchPlan, make_plan
from .batching.workers import WorkerPool
from .columns.types import plain
from .errors import whole_number
from .pipes.calls import names_fields
from .pipes.persons import person_codes
from .pipes.pipe import Pipe
from .sampling.by_person import Persons, rows_of_persons
from .sampling.epoch import Batching, Epoch
from .sampling.schedule import Progress, Schedule
from .schema.options import HasOptions, Missing, Options
from .schema.options import options_of as options_of
from .schema.schema import Schema
from .sources.adapt import as_source
from .sources.base import Source
from .sources.combine import View
from .sources.sharing import Shared
from .sources.wiring import Wiring
from .specs import describe, description, model


class TorchDataset(HasOptions, Dataset):
    """Serves a dataset to declearn, or to a torch loop, as `(X, y, w)` batches.

    `X` holds the model's inputs, `y` the labels and `w` the samples' weights. `y` and `w` are None
    where the data has none. This class is a declearn `Dataset`, and its Poisson sampling is exactly
    the one that privacy accountants assume. docs/topics/batches.md and docs/topics/tables.md
    describe the data that it accepts.

    Parameters
    ----------
    dataset:
        A map-style dataset, a tensor, an array, a table or a `Pipe`. A sample that is a tuple is
        read as `(x, y, w)`, where `y` and `w` may be None or left out. A sample that is a list is
        read as several inputs.
    collate_fn:
        What makes a batch of a list of samples. It may be a `Pad`, `collate_with_padding` or your
        own function. By default, the samples are stacked.
    seed:
        A seed makes shuffles, Poisson draws and random transforms repeatable. Leave it out for
        private training, whose draws must be secret.
    x, y, w:
        The fields of dict samples, or the columns of a table, to serve. One name gives one tensor,
        a list of scalar fields gives one matrix, and any other list gives one input per entry. If
        only `y` or `w` is given, `x` is all the other fields.
    classes:
        The classes, in order. If they are text, a text label is served as its position, and an
        integer label gets that name. If they are numbers, the labels are only checked against them.
        `"infer"` takes them from the data, which private training refuses.
    categories:
        A dict that gives, for each text feature, the values to one-hot encode, in order.
    dtype:
        The dtype of floating fields. A table's default is float32.
    num_workers:
        The number of processes that read batches. They are kept from epoch to epoch.
    missing:
        What to do about missing values in the named fields. `"error"` refuses them, `"drop"` leaves
        their rows out, a number fills them in numeric features, and a dict gives one such number
        per field.
    multiprocessing_context:
        How workers start, such as `"spawn"`. The default is Python's.
    schema:
        A `Schema`, which declares every field. It takes the place of `x`, `y`, `w`, `classes`,
        `categories` and `missing`.
    columns:
        This site's names for the schema's fields, such as `{"age": "AGE_YRS"}`. In place of a name,
        a dict may give `column`, `values`, `factor`, `offset` and `date_format`, which
        docs/topics/cohort.md explains.
    exclude:
        Fields, such as ids, to leave out when `x` is all the other fields.
    person:
        Whom each row belongs to, as a column's name or any other key that `Pipe` accepts. Poisson
        sampling then draws persons, `n_samples` counts them, and epsilon protects all of a person's
        rows together.
    rows_per_person:
        The most rows of a drawn person that `PrivateTrainer` averages. The default is 8.
    tables:
        The other tables that the schema names, such as `{"labs": frame}`.

    Attributes
    ----------
    dataset, collate_fn:
        These are the arguments of the same names. You may assign new ones.

    Examples
    --------
    >>> table = {"age": [61, 47], "sex": ["f", "m"], "outcome": ["ill", "well"]}
    >>> data = dt.TorchDataset(
    ...     table, y="outcome", classes=["well", "ill"], categories={"sex": ["f", "m"]}
    ... )
    >>> x, y, w = next(data.generate_batches(2))
    >>> x.tolist(), y.tolist(), w
    ([[61.0, 1.0, 0.0], [47.0, 0.0, 1.0]], [1, 0], None)
    """

    typekey = "declearn_torchdata"

    def __init__(
        self,
        dataset: Any,
        collate_fn: CollateFn | None = None,
        seed: int | None = None,
        *,
        x: Any = None,
        y: Any = None,
        w: Any = None,
        classes: Sequence[Any] | str | None = None,
        categories: Mapping[Any, Sequence[Any]] | None = None,
        dtype: torch.dtype | None = None,
        num_workers: int = 0,
        missing: Missing = "error",
        multiprocessing_context: Any = None,
        schema: Schema | None = None,
        columns: Mapping[str, Any] | None = None,
        exclude: Any = None,
        person: Any = None,
        rows_per_person: int | None = None,
        tables: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.dataset = dataset
        self.collate_fn = torch.utils.data.default_collate if collate_fn is None else collate_fn
        self._schedule = Schedule(seed)
        self._options = Options(
            x,
            y,
            w,
            classes,
            categories,
            dtype,
            missing,
            exclude,
            schema,
            columns,
            person,
            rows_per_person,
            tables,
        )
        self._num_workers = whole_number("num_workers", num_workers, least=0)
        self._context = multiprocessing_context
        self._pool: WorkerPool | None = None
        self._per_row = False
        self._build()

    def _build(self) -> None:
        self.close()
        plan = make_plan(source := as_source(self.dataset), self._options, self.collate_fn)
        self._built = PerRowPlan.of(plan) if self._per_row else plan
        self._persons = _find_persons(source, self._options, plan)
        self._built_with = self.collate_fn
        self._wiring: Wiring | None = Wiring(self.dataset)
        self._described: description.Description | None = None
        self._built_length = len(self._built)

    @property
    def _plan(self) -> BatchPlan:
        """The plan, rebuilt if the user has swapped the dataset, its parts or the collate_fn."""
        if (
            self._wiring is None
            or not self._wiring.matches(self.dataset)
            or self._built_with is not self.collate_fn
            or len(self._built) != self._built_length
        ):
            self._build()
        return self._built

    @property
    def seed(self) -> int | None:
        """This is the seed of the draws, or None. Assigning one starts the epochs afresh."""
        return self._schedule.seed

    @seed.setter
    def seed(self, seed: int | None) -> None:
        self._schedule = Schedule(seed)

    @property
    def gen(self) -> torch.Generator | None:
        """This is the `torch.Generator` behind seeded shuffles, or None without a seed."""
        return self._schedule.generator

    @gen.setter
    def gen(self, generator: torch.Generator | None) -> None:
        self.seed = None if generator is None else generator.initial_seed()
        self._schedule.generator = generator

    def get_data_specs(self) -> DataSpecs:
        """Return a `DataSpecs` with the dataset's size, shapes, dtypes, features and classes.

        If the wrapped dataset has a `get_data_specs` of its own, the fields that it states take
        precedence.

        Examples
        --------
        >>> specs = dt.TorchDataset(torch.zeros(100, 3, 8)).get_data_specs()
        >>> specs.n_samples, specs.features_shape, specs.data_type
        (100, (3, 8), 'float32')
        """
        plan = self._plan
        stated = describe.own_specs(self.dataset, len(plan))
        self._described = self._described or describe.describe(plan)
        stated["n_samples"] = len(self._persons or plan)
        specs = model.checked(description.as_dict(self._described) | stated)
        if isinstance(stated.get("classes"), tuple):  # as declearn does, give it back in its order
            specs.classes = tuple(map(plain, stated["classes"]))
        return specs

    @staticmethod
    def check_dataset_specs(specs: Mapping[str, Any] | DataSpecs) -> None:
        """Raise a `ValueError` if `specs` has a field that `DataSpecs` does not."""
        description.as_dict(specs)

    def collate_to_batch(self, samples: list[Any]) -> Batch:
        """Collate a list of `samples` into one `(X, y, w)` batch, as `generate_batches` does."""
        return self._plan.collate_samples(samples)

    def generate_batches(
        self,
        batch_size: int,
        shuffle: bool = False,
        drop_remainder: bool = True,
        replacement: bool = False,
        poisson: bool = False,
    ) -> Iterator[Batch]:
        """Return an iterator over one epoch of `(X, y, w)` batches.

        Parameters
        ----------
        batch_size:
            The number of samples in a batch. With `poisson`, it is the expected number.
        shuffle:
            If true, each epoch has a new random order.
        drop_remainder:
            If true, the number of batches is rounded down, and otherwise up.
        replacement:
            If true, and with `shuffle`, each sample is drawn independently of the others.
        poisson:
            If true, each of the `n` samples joins each batch independently, with probability
            `batch_size / n`. An empty draw gives one made-up row of weight 0. With `person`,
            persons are drawn, and the batch has one random row of each.

        Examples
        --------
        >>> data = dt.TorchDataset(torch.arange(5))
        >>> [x.tolist() for x, y, w in data.generate_batches(2, drop_remainder=False)]
        [[0, 1], [2, 3], [4]]
        """
        plan = self._plan
        if poisson:  # refuse a false count, which an accountant would use
            describe.own_specs(self.dataset, len(plan))
        persons = self._persons if poisson else None
        count = len(persons or plan)
        batching = Batching(count, batch_size, shuffle, drop_remainder, replacement, poisson)
        epoch, progress = self._schedule.begin(batching, workers=self._num_workers > 0)
        epoch = rows_of_persons(epoch, persons, 1) if persons else epoch
        if self._num_workers:
            if self._pool is None or self._pool.owner != os.getpid():
                self._pool = WorkerPool(Batches(plan), self._num_workers, self._context)
            return _count(self._pool.batches(epoch, progress.delivered), progress)
        return _read_here(plan, epoch, progress, seeded=self.seed is not None)

    def dataloader(
        self,
        batch_size: int,
        shuffle: bool = False,
        drop_remainder: bool = True,
        replacement: bool = False,
        poisson: bool = False,
        *,
        distributed: bool = False,
        pin_memory: bool = False,
    ) -> torch.utils.data.DataLoader[Any]:
        """Return a torch `DataLoader` of the batches that `generate_batches` gives.

        An empty Poisson draw gives tensors of zero rows here, as Opacus expects.

        Parameters
        ----------
        batch_size, shuffle, drop_remainder, replacement, poisson:
            These are as in `generate_batches`.
        distributed:
            If true, each batch is shared among the ranks of `torch.distributed`, which must all
            hold the whole dataset and make this call. `batch_size` then counts the samples of all
            ranks together.
        pin_memory:
            If true, batches are put in page-locked memory, from which a GPU copies faster.

        Examples
        --------
        >>> loader = dt.TorchDataset(torch.arange(6)).dataloader(3)
        >>> [x.tolist() for x, y, w in loader]
        [[0, 1, 2], [3, 4, 5]]
        """
        plan = self._plan
        persons = self._persons if poisson else None
        count = len(persons or plan)
        batching = Batching(count, batch_size, shuffle, drop_remainder, replacement, poisson)
        workers = self._num_workers
        sampler = EpochSampler(
            self._schedule, batching, persons, workers=workers > 0, sharded=distributed
        )
        batches = Batches(plan, empty.zero_rows)
        return build_loader(
            batches,
            workers,
            self._context,
            self.seed,
            batch_sampler=sampler,
            collate_fn=batches.collate,
            pin_memory=pin_memory,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that `generate_batches` delivered.

        `torch.save` can store it. Without a seed it holds no key to the Poisson draws, so a resumed
        run draws afresh.
        """
        return self._schedule.save(len(self._plan))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `generate_batches` go on from a `state` that `state_dict` returned.

        A seeded run then matches an unbroken one. A state that was saved for another length, seed
        or batch options is refused.

        Examples
        --------
        >>> data, resumed = dt.TorchDataset(torch.arange(6)), dt.TorchDataset(torch.arange(6))
        >>> first = next(data.generate_batches(2))
        >>> resumed.load_state_dict(data.state_dict())
        >>> [x.tolist() for x, y, w in resumed.generate_batches(2)]
        [[2, 3], [4, 5]]
        """
        self._schedule.load(state, len(self._plan))

    def close(self) -> None:
        """Stop the workers now, instead of when this object is collected. They restart on use."""
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def __getstate__(self) -> dict[str, Any]:
        mapped = isinstance(self.dataset, np.memmap)  # pickling one would copy its data
        dataset = Shared(self.dataset) if mapped else self.dataset
        return vars(self) | {
            "dataset": dataset,
            "_built": None,
            "_persons": None,
            "_wiring": None,
            "_pool": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_apart" in state:  # its name in older pickles
            self._per_row = vars(self).pop("_apart")
        if isinstance(self.dataset, Shared):
            self.dataset = self.dataset.array


def as_dataset(data: Any) -> TorchDataset:
    return data if isinstance(data, TorchDataset) else TorchDataset(data)


def plan_of(data: TorchDataset) -> BatchPlan:
    return data._plan


def persons_of(data: TorchDataset) -> Persons | None:
    return data._persons if data._plan else None


def workers_of(data: TorchDataset) -> tuple[int, Any]:
    return data._num_workers, data._context


def read_per_row(data: TorchDataset) -> TorchDataset:
    """Return the same dataset, with the same run of epochs, read as private training needs."""
    plan, other = data._plan, copy.copy(data)
    other._per_row, other._built = True, PerRowPlan.of(plan)
    other._persons, other._wiring, other._described = data._persons, data._wiring, None
    return other


def poisson_epoch(data: TorchDataset, batch_size: int, rows_per_person: int) -> Epoch:
    """Start the dataset's next epoch of Poisson draws, for a consumer that reads them itself."""
    persons = data._persons
    batching = Batching(len(persons or data._built), batch_size, poisson=True)
    epoch = data._schedule.begin_untracked(batching, None)
    return rows_of_persons(epoch, persons, rows_per_person) if persons else epoch


def _find_persons(source: Source, options: Options, plan: BatchPlan) -> Persons | None:
    if (key := plan.schema.person if options.person is None else options.person) is None:
        return None
    codes, ids = person_codes(source, key)
    return Persons(codes if plan.kept is None else codes[plan.kept], ids)


def subset(data: TorchDataset, indices: np.ndarray) -> TorchDataset:
    """Return a dataset of some of the samples that `data` serves, with the same options."""
    persons, key, changes = persons_of(data), data._options.person, dict[str, Any]()
    source = as_source(served_rows(data))
    one_per_sample = hasattr(key, "__len__") and not (
        isinstance(key, str) or names_fields(source, key)
    )
    if persons and one_per_sample:
        changes["person"] = [persons.ids[code] for code in persons.codes[indices].tolist()]
    return with_rows(data, Pipe(View(source, indices)), **changes)


def served_rows(data: TorchDataset) -> Pipe:
    """Return the raw samples, less any that are dropped for missing values."""
    source, kept = as_source(data.dataset), data._plan.kept
    return Pipe(source if kept is None else View(source, kept))


def with_rows(
    data: TorchDataset, dataset: Any, *, keep_schedule: bool = False, **changes: Any
) -> TorchDataset:
    """Return a dataset that serves other rows with the same options, some of them changed."""
    other = copy.copy(data)
    other.dataset = dataset
    if not keep_schedule:
        other.seed = data.seed
    other._options = dataclasses.replace(data._options, **changes)
    return other


def _count(batches: Iterator[Batch], progress: Progress) -> Iterator[Batch]:
    for batch in batches:
        progress.delivered += 1
        yield batch


def _read_here(
    plan: BatchPlan, epoch: Epoch, progress: Progress, *, seeded: bool
) -> Iterator[Batch]:
    seeded = seeded and plan.runs_user_code
    for indices in epoch.draws(progress.delivered):
        if not len(indices):
            batch = empty.weightless(plan.synthetic_row)
        elif seeded:
            batch = plan.read_seeded(indices, epoch.step_seed(progress.delivered))
        else:
            batch = plan.read(indices)
        progress.delivered += 1
        yield batch
