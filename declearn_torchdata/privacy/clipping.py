"""The sum of a batch's clipped gradients, by the fastest method that equals a plain loop."""

import collections
import contextlib
import enum
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from ..columns.tree import leaves, map_leaves
from ..errors import PrivacyError
from ..sampling.global_rng import seeded_globals
from .gradients import Full, UnitRows, clip_and_sum
from .sample_loss import Rows, SampleLoss
from .vectorised import Vectorised

_SHAPES_REMEMBERED = 256
_FEWEST_ROWS = 4  # of one shape among others, below which a loop starts faster than vmap


class Method(enum.Enum):
    TAPPED = enum.auto()
    VECTORISED = enum.auto()
    LOOP = enum.auto()


Totals = dict[str, torch.Tensor]
OnError = Callable[[Exception], None]


class ClippedSum:
    on_error: OnError | None = None  # if set, a unit on which the model raises counts as zero

    def __init__(self, sample_loss: SampleLoss, clip_norm: float, method: Method) -> None:
        self._sample_loss, self._clip_norm, self.method = sample_loss, clip_norm, method
        self._by_shape: dict[str, Vectorised] = {}

    def __call__(self, rows: Rows) -> Totals:
        """Return the sum of the rows' clipped gradients."""
        return self.of_units([(rows, np.arange(_count(rows)))])

    def of_units(self, groups: Sequence[tuple[Rows, np.ndarray]]) -> Totals:
        """Return the sum over units of the clipped mean of each one's gradients.

        Each group has rows of one shape, and the number of the unit that each belongs to.
        """
        return self._add(self._by_group(groups))

    def _by_group(self, groups: Sequence[tuple[Rows, np.ndarray]]) -> Iterator[Totals]:
        present = collections.Counter(unit for _, owners in groups for unit in set(owners.tolist()))
        scattered: dict[int, list[Rows]] = {
            unit: [] for unit, count in present.items() if count > 1
        }
        for rows, owners in groups:
            apart = np.isin(owners, list(scattered))
            for row in np.flatnonzero(apart).tolist():
                scattered[owners[row]].append(rows.pick(row))
            order = np.flatnonzero(~apart)[owners[~apart].argsort(kind="stable")]
            if not np.array_equal(order, np.arange(len(owners))):
                rows = rows.pick(order.tolist())
            sizes = np.unique(owners[order], return_counts=True)[1]
            yield self._alike(
                rows, sizes, worth_vmap=len(groups) == 1 or len(order) >= _FEWEST_ROWS
            )
        yield from map(self._one_unit, scattered.values())

    def _alike(self, rows: Rows, sizes: np.ndarray, *, worth_vmap: bool) -> Totals:
        if self.method is not Method.LOOP and worth_vmap:
            # vmap cannot run every model on every input. If the data is at fault, the loop fails.
            with contextlib.suppress(Exception):
                return self.vectorised(rows, sizes)
        spans = itertools.pairwise([0, *sizes.cumsum().tolist()])
        return self._add(self._one_unit(list(map(rows.pick, range(*span)))) for span in spans)

    def vectorised(self, rows: Rows, sizes: np.ndarray | None = None) -> Totals:
        shape = repr(map_leaves(lambda t: t if t is None else (t.shape[1:], t.dtype), rows))
        if shape not in self._by_shape:
            if len(self._by_shape) >= _SHAPES_REMEMBERED:
                self._by_shape.clear()
            tap = self.method is Method.TAPPED
            self._by_shape[shape] = Vectorised(self._sample_loss, rows.pick(0), tap=tap)
        sizes = np.ones(_count(rows), np.int64) if sizes is None else sizes
        return self._add(self._chunks(self._by_shape[shape], rows, sizes))

    def _chunks(self, compute: Vectorised, rows: Rows, sizes: np.ndarray) -> Iterator[Totals]:
        ends, count = sizes.cumsum(), _count(rows)
        even = -(-count // -(-count // compute.chunk))  # with no small chunk at the end
        for units in np.split(
            np.arange(len(sizes)), np.flatnonzero(np.diff((ends - 1) // even)) + 1
        ):
            if sizes[first := units[0]] > 2 * compute.chunk:  # only a first unit can be this long
                yield self._one_unit(
                    list(map(rows.pick, range(ends[first] - sizes[first], ends[first])))
                )
                units = units[1:]
            if len(units):
                chunk = rows.pick(slice(ends[units[0]] - sizes[units[0]], ends[units[-1]]))
                several = sizes[units].max() > 1
                layout = UnitRows(sizes[units], next(leaves(chunk)).device) if several else None
                yield clip_and_sum(compute(chunk), self._clip_norm, layout)

    def _one_unit(self, samples: list[Rows]) -> Totals:
        trainable = self._sample_loss.trainable

        def gradients(sample: Rows) -> Totals:
            if not (loss := self._sample_loss(sample, {})).requires_grad:
                return {}
            found = torch.autograd.grad(
                loss / len(samples), list(trainable.values()), materialize_grads=True
            )
            return {name: g.to_dense() for name, g in zip(trainable, found, strict=True)}

        try:
            mean = self._add(map(gradients, samples))
        except Exception as error:
            if self.on_error is None or isinstance(error, PrivacyError):
                raise
            self.on_error(error)
            return {}
        return clip_and_sum({name: Full(g[None]) for name, g in mean.items()}, self._clip_norm)

    def _add(self, terms: Iterable[Totals]) -> Totals:
        total: Totals = {}
        for term in terms:
            total = (
                {name: total[name] + value for name, value in term.items()}
                if total and term
                else total or term
            )
        trainable = self._sample_loss.trainable
        return {n: total[n] if total else torch.zeros_like(p) for n, p in trainable.items()}


def _count(rows: Rows) -> int:
    counts = {len(tensor) for tensor in leaves(rows)}
    if len(counts) != 1:
        raise ValueError("Every tensor of a batch must have the batch axis first.")
    return counts.pop()


def fastest_exact(sample_loss: SampleLoss, clip_norm: float, trial: Rows | None) -> ClippedSum:
    """Choose a method by comparing it with the loop on made-up rows."""
    loop = ClippedSum(sample_loss, clip_norm, Method.LOOP)
    hooked = any(p._backward_hooks for p in sample_loss.trainable.values())  # which vmap skips
    if trial is None or hooked or _draws_outside_torch(loop, trial):
        return loop
    for method in (Method.TAPPED, Method.VECTORISED):
        with contextlib.suppress(Exception), seeded_globals(0):
            if _equals_loop(sample_loss, method, trial):
                return ClippedSum(sample_loss, clip_norm, method)
    return loop


def _draws_outside_torch(loop: ClippedSum, trial: Rows) -> bool:
    """Under vmap, the samples of a chunk would share one such random draw."""
    with seeded_globals(0):
        untouched = random.random(), np.random.rand()
    with seeded_globals(0), contextlib.suppress(Exception):
        loop(trial)
        return (random.random(), np.random.rand()) != untouched
    return True


def _equals_loop(sample_loss: SampleLoss, method: Method, trial: Rows) -> bool:
    # A norm so small that every row is clipped, so that the norms are compared too.
    loop, fast = (ClippedSum(sample_loss, 1e-6, which) for which in (Method.LOOP, method))
    modes = {layer: layer.training for layer in sample_loss.module.modules()}
    fast_attention = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # an evaluation shortcut that vmap cannot run
    try:
        for training in (True, False):  # dropout differs from run to run
            sample_loss.module.train(training)
            found, expected = fast.vectorised(trial), loop(trial)
            if any(map(torch.any, expected.values())) and agree(expected, loop(trial)):
                return agree(expected, found)
    finally:
        for layer, training in modes.items():
            layer.training = training
        torch.backends.mha.set_fastpath_enabled(fast_attention)
    return method is Method.VECTORISED  # always random or zero: trust vmap, and tap nothing


def agree(one: dict[str, torch.Tensor], other: dict[str, torch.Tensor]) -> bool:
    whole = max(float(value.norm()) for value in one.values())
    return all((one[k] - other[k]).norm() <= 1e-3 * one[k].norm() + 1e-5 * whole for k in one)
