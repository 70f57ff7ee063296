"""The default losses, and a wrapper by which any loss means the same alone as within a batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...errors import OptionError


class _KeepClassWeights(TorchFunctionMode):
    """A weighted mean divides by the total weight, which on one sample cancels its weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        weighted = (
            func in (functional.cross_entropy, functional.nll_loss)
            and kwargs.get("weight") is not None
        )
        if not weighted or kwargs.get("reduction") != "mean" or args[1].is_floating_point():
            return func(*args, **kwargs)
        counted = (args[1] != kwargs["ignore_index"]).sum()
        return func(*args, **kwargs | {"reduction": "sum"}) / counted


class GivenLoss(nn.Module):
    def __init__(self, loss: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, output: Any, y: Any) -> torch.Tensor:
        with _KeepClassWeights():
            return self.loss(output, y)


def as_module(loss: Any) -> nn.Module:
    if isinstance(loss, type) or not callable(loss):
        raise OptionError(
            "loss must be a function of (output, y), or a module such as CrossEntropyLoss(), with "
            "the parentheses."
        )
    return GivenLoss(loss)


class SquaredError(nn.Module):
    """With `targets`, it works in their standard units, so that one learning rate fits all."""

    def __init__(self, targets: torch.Tensor | None = None) -> None:
        super().__init__()
        self.centre, self.scale = 0.0, 1.0
        if targets is not None:
            self.centre = float(targets.double().mean())
            self.scale = float(targets.double().std(correction=0)) or 1.0

    def forward(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        error = (output - target.reshape(output.shape).to(output.dtype)) / self.scale
        return error.square().reshape(len(target), -1).mean(dim=1)


class ClassError(nn.Module):
    """Cross-entropy for labels of any dtype. A single score is the logit of class 1."""

    def forward(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if output.numel() == target.numel():
            losses = nn.functional.binary_cross_entropy_with_logits(
                output, target.reshape(output.shape).to(output.dtype), reduction="none"
            )
        else:
            labels = target.reshape(len(output), *output.shape[2:]).long()
            losses = nn.functional.cross_entropy(output, labels, reduction="none")
        return losses.reshape(len(target), -1).mean(dim=1)
