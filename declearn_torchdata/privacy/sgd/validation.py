"""The sum over units of a metric, to which each unit adds a bounded amount."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ...batching.per_row import PerRowPlan
from ...dataset import plan_of
from ...errors import OptionError, warn
from ...sampling.secret_rng import secret_globals
from ...sampling.strategy import Shard
from ..core.sums import Dense, bounded_sum
from .losses import as_module
from .sample_loss import Rows, SampleLoss
from .units import Units

_ROWS_AT_ONCE = 256


class MetricSum:
    """It is tried on a made-up row first, so a metric that cannot work costs no budget."""

    def __init__(self, model: SampleLoss, metric: Callable[[Any, Any], Any], units: Units) -> None:
        self._units, self._device = units, next(model.module.parameters()).device
        scorer = as_module(lambda output, y: metric(output, y).float())
        self._one = SampleLoss(model.module, scorer, model.copies)
        row = Rows.of(units.synthetic_row, self._device)._replace(w=None).pick([0, 0])
        with _evaluating(model.module):
            try:
                self._in_a_loop(row)
            except Exception as error:
                raise OptionError(
                    f"metric(output, y) must give a tensor, but fails on a made-up row with "
                    f"{type(error).__name__}: {error}"
                ) from error
            self._values = self._in_a_loop
            with contextlib.suppress(Exception):  # vmap lacks some layers
                self._together(row)
                self._values = self._together

    def __call__(self, shard: Shard) -> int:
        """Return the sum of each unit's mean, stretched to [-1, 1], in steps of the grid."""
        self._one.generators.make_secret()
        plan, total, is_clipped = PerRowPlan.of(plan_of(self._units.data)), 0, False
        owners = self._units.owners(np.arange(len(plan)))
        sizes, own = np.bincount(owners), np.flatnonzero(owners % shard.world == shard.rank)
        with _evaluating(self._one.module), secret_globals([self._device]):
            for start in range(0, len(own), _ROWS_AT_ONCE):
                for batch, at in plan.groups(own[start : start + _ROWS_AT_ONCE]):
                    rows = Rows.of(batch, self._device)._replace(w=None)
                    values = 2 * self._values(rows).cpu().double().numpy() - 1
                    is_clipped |= not (np.abs(values) <= 1).all()
                    block = Dense(np.nan_to_num(values, nan=-1).clip(-1, 1)[None])
                    total += int(bounded_sum([block], 1 / sizes[owners[at]])[0])
        if is_clipped:
            warn("The metric is not always from 0 to 1, so it was clipped. NaN counts as 0.")
        return total

    def _in_a_loop(self, rows: Rows) -> torch.Tensor:
        return torch.stack([self._one(rows.pick(row), {}) for row in range(len(rows.inputs[0]))])

    def _together(self, rows: Rows) -> torch.Tensor:
        def one(inputs: list[Any], y: Any) -> torch.Tensor:
            return self._one(Rows(inputs, y, None), {})

        axes = 0, None if rows.y is None else 0
        return torch.vmap(one, axes, randomness="different")(rows.inputs, rows.y)


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in module.modules()}
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        module.train(modes[module])  # a layer may do more than set its flag
        for layer, training in modes.items():
            layer.training = training
