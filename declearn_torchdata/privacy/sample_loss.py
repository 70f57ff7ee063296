"""The loss of one sample, computed with no other sample in sight."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..columns.tree import map_leaves


class Rows(NamedTuple):
    """A batch as a model takes it, or one sample of it without the batch axis."""

    inputs: list[Any]
    y: torch.Tensor | None
    w: torch.Tensor | None

    @classmethod
    def of(cls, batch: Any, device: torch.device) -> "Rows":
        x, y, w = map_leaves(lambda t: t if t is None else torch.as_tensor(t).to(device), batch)
        return cls(list(x) if isinstance(x, list | tuple) else [x], y, w)

    def pick(self, index: int | slice | list[int]) -> "Rows":
        return map_leaves(lambda tensor: tensor if tensor is None else tensor[index], self)


@dataclasses.dataclass(frozen=True)
class SampleLoss:
    """`copies` is 2 for a model that squeezes a batch axis of size 1 away.

    `sums` tells that the loss then adds the copies up.
    """

    module: nn.Module
    loss: nn.Module
    copies: int = 1
    sums: bool = False

    @functools.cached_property
    def trainable(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self.module.named_parameters() if p.requires_grad}

    @functools.cached_property
    def _layers(self) -> set[Any]:
        return {*self.module.modules(), *self.loss.modules()}

    def __call__(self, sample: Rows, parameters: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return the weighted loss, with `parameters` in place of the module's own."""
        inputs, y, w = map_leaves(self._with_batch_axis, sample)
        with self._stand_ins(parameters):
            loss = self.loss(self.module(*inputs), y)
        loss = loss / self.copies if self.sums else loss
        if w is None:
            return loss.mean()
        if w.numel() == self.copies:
            return loss.mean() * w.reshape(-1)[0]
        return (loss * w).mean()

    @contextlib.contextmanager
    def _stand_ins(self, parameters: dict[str, torch.Tensor]) -> Iterator[None]:
        """Swap parameters in, and buffers for copies. Afterwards put back those and every
        attribute, so that nothing of a sample stays behind for the next.

        `torch.func.functional_call` would leave a layer that is registered twice corrupted.
        """
        stand_ins = {id(p): parameters[n] for n, p in self.trainable.items() if n in parameters}
        layers = self._layers
        tables = [
            table for layer in layers for table in (layer._parameters, layer._buffers) if table
        ]
        attributes = [(vars(layer), dict(vars(layer))) for layer in layers]
        saved = [dict(table) for table in tables]
        buffers = (b for layer in layers for b in layer._buffers.values() if b is not None)
        stand_ins |= {id(buffer): buffer.clone() for buffer in buffers}
        try:
            for table in tables:
                table.update({key: stand_ins.get(id(old), old) for key, old in table.items()})
            yield
        finally:
            for table, before in zip(tables, saved, strict=True):
                table.update(before)
            for table, before in attributes:
                table.clear()
                table.update(before)

    def _with_batch_axis(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        # A copy, since a model may write into its input and a sample may be run twice.
        return None if tensor is None else torch.stack([tensor] * self.copies)
