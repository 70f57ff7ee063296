"""Make any ordinary loss mean, on one sample, what it means for that sample within a batch."""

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


class _Loss(nn.Module):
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
    return _Loss(loss)
