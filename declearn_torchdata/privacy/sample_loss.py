"""The loss of one sample, computed with no other sample in sight."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import nn

from ..collate.columns import map_leaves


class Rows(NamedTuple):
    """A batch as a model takes it, or one sample of it without the batch axis."""

    inputs: list[Any]
    y: torch.Tensor | None
    w: torch.Tensor | None

    @classmethod
    def of(cls, batch: Any, device: torch.device) -> "Rows":
        x, y, w = map_leaves(lambda t: t if t is None else torch.as_tensor(t).to(device), batch)
        return cls(list(x) if isinstance(x, list | tuple) else [x], y, w)

    def pick(self, index: Any) -> "Rows":
        return map_leaves(lambda tensor: tensor if tensor is None else tensor[index], self)


@dataclasses.dataclass(frozen=True)
class SampleLoss:
    """`copies` is 2 for a model that squeezes a batch axis of size 1 away."""

    module: nn.Module
    loss: nn.Module
    copies: int = 1

    @property
    def trainable(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self.module.named_parameters() if p.requires_grad}

    def __call__(self, sample: Rows, parameters: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return the weighted loss, with `parameters` in place of the module's own."""
        inputs, y, w = map_leaves(self._with_batch_axis, sample)
        # Buffers are copies, so that nothing of this sample stays in the model.
        buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        if parameters or buffers:
            output = torch.func.functional_call(self.module, parameters | buffers, tuple(inputs))
        else:
            output = self.module(*inputs)
        loss = self.loss(output, y)
        if w is None:
            return loss.mean()
        if w.numel() == self.copies:
            return loss.mean() * w.reshape(-1)[0]
        return (loss * w).mean()

    def _with_batch_axis(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        # A copy, since a model may write into its input and a sample may be run twice.
        return None if tensor is None else torch.stack([tensor] * self.copies)
