"""The sum of a batch's clipped gradients, with its samples together or in a plain loop."""

import contextlib
import enum
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import nn

from ...columns.tree import leaves, map_leaves
from ...errors import PrivacyError, warn
from .branches import Diverged
from .gradients import Full, UnitRows, clip_and_sum
from .looped import SLOW, culprit, whole_loop
from .precision import fresh_casts
from .sample_loss import Rows, SampleLoss
from .vectorised import SharedDraw, Vectorised

_SHAPES_REMEMBERED = 256
_FEWEST_ROWS = 4  # of one shape among others, below which a loop starts faster than vmap


class Method(enum.Enum):
    TAPPED = enum.auto()
    LOOP = enum.auto()


Totals = dict[str, torch.Tensor]
OnError = Callable[[Exception], None]


class ClippedSum:
    on_error: OnError | None = None  # if set, a unit on which the model raises counts as zero

    def __init__(
        self,
        sample_loss: SampleLoss,
        clip_norm: float,
        method: Method,
        looped: Collection[nn.Module] = (),
    ) -> None:
        """The layers in `looped` run sample by sample, whatever the method."""
        self.looped, self._has_warned = looped, False
        self._sample_loss, self._clip_norm, self.method = sample_loss, clip_norm, method
        self._by_shape: dict[str, Vectorised] = {}

    def __call__(self, rows: Rows) -> Totals:
        """Return the sum of the rows' clipped gradients."""
        return self.of_units([(rows, np.arange(_count(rows)))])

    def of_units(self, groups: Sequence[tuple[Rows, np.ndarray]]) -> Totals:
        """Return the sum over units of the clipped mean of each one's gradients.

        Each group has rows of one shape, and the number of the unit that each belongs to.
        """
        with _attention_as_in_training(), fresh_casts():
            return self._completed(_add(self._by_group(groups)))

    def _by_group(self, groups: Sequence[tuple[Rows, np.ndarray]]) -> Iterator[Totals]:
        scattered: dict[int, list[Rows]] = {}  # units with rows in several groups
        if len(groups) > 1:
            present = np.concatenate([np.unique(owners) for _, owners in groups])
            units, counts = np.unique(present, return_counts=True)
            scattered = {unit: [] for unit in units[counts > 1].tolist()}
        for rows, owners in groups:
            rows, order = self._seeded(rows), owners.argsort(kind="stable")
            if scattered:
                apart = np.isin(owners, list(scattered))
                for row in np.flatnonzero(apart).tolist():
                    scattered[owners[row]].append(rows.pick(row))
                order = order[~apart[order]]
            if not np.array_equal(order, np.arange(len(owners))):
                rows = rows.pick(order.tolist())
            sizes = np.unique(owners[order], return_counts=True)[1]
            is_few = len(groups) > 1 and len(order) < _FEWEST_ROWS
            yield (self._in_a_loop if is_few else self._alike)(rows, sizes)
        yield from map(self._one_unit, scattered.values())

    def _seeded(self, rows: Rows) -> Rows:
        """Fix what looped layers will draw for each row, however often it is run.

        New draws after a failure would favour those on which samples agree, and so let one sample
        change another's gradient.
        """
        return rows._replace(seeds=torch.randint(2**62, (_count(rows),))) if self.looped else rows

    def _alike(self, rows: Rows, sizes: np.ndarray) -> Totals:
        """Only a unit that vmap cannot run goes to the loop, which raises if the data is bad."""
        if self.method is Method.LOOP or not len(sizes):
            return self._in_a_loop(rows, sizes)
        model = self._sample_loss.module
        try:
            return self._together(rows, sizes)
        except SharedDraw as error:
            self.method = Method.LOOP
            warn(f"{error}, {SLOW}")
            return self._in_a_loop(rows, sizes)
        except Exception as error:
            layer = culprit(error, model, self.looped)
        if len(sizes) > 1:
            first = np.arange(len(sizes)) < len(sizes) // 2
            return _add(self._alike(*_part(rows, sizes, half)) for half in (first, ~first))
        total = self._in_a_loop(rows, sizes)
        if not self._has_warned:
            self._has_warned = True
            warn(f"On some samples, {whole_loop(model, layer)}")
        return total

    def _in_a_loop(self, rows: Rows, sizes: np.ndarray) -> Totals:
        spans = itertools.pairwise([0, *sizes.cumsum().tolist()])
        return _add(self._one_unit(list(map(rows.pick, range(*span)))) for span in spans)

    def vectorised(self, rows: Rows, sizes: np.ndarray | None = None) -> Totals:
        """Return the sum by the fast method, with no fallback."""
        sizes = np.ones(_count(rows), np.int64) if sizes is None else sizes
        with _attention_as_in_training(), fresh_casts():
            return self._completed(self._together(self._seeded(rows), sizes))

    def _together(self, rows: Rows, sizes: np.ndarray) -> Totals:
        shape = repr(map_leaves(lambda t: t if t is None else (t.shape[1:], t.dtype), rows))
        if shape not in self._by_shape:
            if len(self._by_shape) >= _SHAPES_REMEMBERED:
                self._by_shape.clear()
            self._by_shape[shape] = Vectorised(self._sample_loss, rows.pick(slice(1)), self.looped)
        return _add(self._chunks(self._by_shape[shape], rows, sizes))

    def _chunks(self, compute: Vectorised, rows: Rows, sizes: np.ndarray) -> Iterator[Totals]:
        ends = sizes.cumsum()
        if (count := int(ends[-1])) <= compute.chunk:
            yield self._chunk(compute, rows, sizes)
            return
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
                yield self._chunk(compute, chunk, sizes[units])

    def _chunk(self, compute: Vectorised, rows: Rows, sizes: np.ndarray) -> Totals:
        layout = UnitRows(sizes, next(leaves(rows)).device) if sizes.max() > 1 else None
        try:
            return clip_and_sum(compute(rows), self._clip_norm, layout)
        except Diverged as branch:
            taken = np.add.reduceat(branch.sides.long().numpy(), sizes.cumsum() - sizes)
        sides = [side for side in (taken == 0, taken == sizes) if side.any()]
        totals = [self._chunk(compute, *_part(rows, sizes, side)) for side in sides]
        if (torn := (taken > 0) & (taken < sizes)).any():  # a person with rows on both sides
            totals.append(self._in_a_loop(*_part(rows, sizes, torn)))
        return _add(totals)

    def _one_unit(self, samples: list[Rows]) -> Totals:
        trainable = self._sample_loss.trainable

        def gradients(sample: Rows) -> Totals:
            if not (loss := self._sample_loss(sample, {})).requires_grad:
                return {}
            found = torch.autograd.grad(
                loss / len(samples), list(trainable.values()), materialize_grads=True
            )
            # Copies, since autograd may give two weights one tensor, and `_add` writes into it.
            return {
                name: g.detach().to_dense().clone()
                for name, g in zip(trainable, found, strict=True)
            }

        try:
            mean = _add(map(gradients, samples))
        except Exception as error:
            if self.on_error is None or isinstance(error, PrivacyError):
                raise
            self.on_error(error)
            return {}
        return clip_and_sum({name: Full(g[None]) for name, g in mean.items()}, self._clip_norm)

    def _completed(self, total: Totals) -> Totals:
        return {
            name: total[name]
            if name in total
            else torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
            for name, weight in self._sample_loss.trainable.items()
        }


def _add(terms: Iterable[Totals]) -> Totals:
    """A weight that a term lacks counts as zero. The terms' tensors are used up."""
    total: Totals = {}
    for term in terms:
        for name, value in term.items():
            total[name] = total[name].add_(value) if name in total else value
    return total


def _part(rows: Rows, sizes: np.ndarray, chosen: np.ndarray) -> tuple[Rows, np.ndarray]:
    return rows.pick(np.flatnonzero(chosen.repeat(sizes)).tolist()), sizes[chosen]


@contextlib.contextmanager
def _attention_as_in_training() -> Iterator[None]:
    """Turn off a shortcut for frozen layers, which vmap cannot run."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _count(rows: Rows) -> int:
    counts = {len(tensor) for tensor in leaves(rows)}
    if len(counts) != 1:
        raise ValueError("Every tensor of a batch must have the batch axis first.")
    return counts.pop()
