"""The sum of a batch's clipped gradients, by the fastest method that equals a plain loop."""

import contextlib
import enum
import random
from collections.abc import Iterator

import numpy as np
import torch

from ..columns.tree import leaves, map_leaves
from ..sampling.global_rng import seeded_globals
from .gradients import Full, PerSample, clip_and_sum
from .sample_loss import Rows, SampleLoss
from .vectorised import Vectorised

_SHAPES_REMEMBERED = 256


class Method(enum.Enum):
    TAPPED = enum.auto()
    VECTORISED = enum.auto()
    LOOP = enum.auto()


class ClippedSum:
    def __init__(self, sample_loss: SampleLoss, clip_norm: float, method: Method) -> None:
        self._sample_loss, self._clip_norm, self.method = sample_loss, clip_norm, method
        self._by_shape: dict[str, Vectorised] = {}

    def __call__(self, rows: Rows) -> dict[str, torch.Tensor]:
        if rows.w is not None and not rows.w.any():  # the stand-in for an empty draw
            return self._sum(iter(()))
        if self.method is not Method.LOOP:
            # vmap cannot run every model on every input. If the data is at fault, the loop fails.
            with contextlib.suppress(Exception):
                return self.vectorised(rows)
        return self._sum(self._one_by_one(rows))

    def vectorised(self, rows: Rows) -> dict[str, torch.Tensor]:
        shape = repr(map_leaves(lambda t: t if t is None else (t.shape[1:], t.dtype), rows))
        if shape not in self._by_shape:
            if len(self._by_shape) >= _SHAPES_REMEMBERED:
                self._by_shape.clear()
            tap = self.method is Method.TAPPED
            self._by_shape[shape] = Vectorised(self._sample_loss, rows.pick(0), tap=tap)
        compute, count = self._by_shape[shape], _count(rows)
        size = -(-count // -(-count // compute.chunk))  # even chunks, with no small one at the end
        return self._sum(compute(rows.pick(slice(i, i + size))) for i in range(0, count, size))

    def _one_by_one(self, rows: Rows) -> Iterator[dict[str, PerSample]]:
        trainable = self._sample_loss.trainable
        for row in range(_count(rows)):
            loss = self._sample_loss(rows.pick(row), {})
            if loss.requires_grad:
                found = torch.autograd.grad(loss, list(trainable.values()), materialize_grads=True)
                yield {n: Full(g.to_dense()[None]) for n, g in zip(trainable, found, strict=True)}

    def _sum(self, chunks: Iterator[dict[str, PerSample]]) -> dict[str, torch.Tensor]:
        total: dict[str, torch.Tensor] = {}
        for parts in chunks:
            for name, value in clip_and_sum(parts, self._clip_norm).items():
                total[name] = total[name].add_(value) if name in total else value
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
    if trial is None or _draws_outside_torch(loop, trial):
        return loop
    for method in (Method.TAPPED, Method.VECTORISED):
        with contextlib.suppress(Exception):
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
    fast_attention = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # an evaluation shortcut that vmap cannot run
    try:
        for training in (True, False):  # dropout differs from run to run
            sample_loss.module.train(training)
            found, expected = fast.vectorised(trial), loop(trial)
            if agree(expected, loop(trial)):
                return agree(expected, found)
    finally:
        sample_loss.module.train()
        torch.backends.mha.set_fastpath_enabled(fast_attention)
    return method is Method.VECTORISED  # always random: trust vmap, and tap nothing


def agree(one: dict[str, torch.Tensor], other: dict[str, torch.Tensor]) -> bool:
    whole = max(float(value.norm()) for value in one.values())
    return all((one[k] - other[k]).norm() <= 1e-3 * one[k].norm() + 1e-5 * whole for k in one)
