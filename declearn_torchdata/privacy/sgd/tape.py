"""What a layer's rule works with: the whole chunk of samples, and a record of their gradients."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C._functorch import (
    _add_batch_dim,
    _remove_batch_dim,
    current_level,
    is_batchedtensor,
)
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.utils.weak import WeakIdKeyDictionary

from .gradients import PerSample


class Weight(NamedTuple):
    """A tensor that all samples share. It has a `name` if it is trained."""

    value: torch.Tensor
    name: str | None


class NoRule(Exception):
    """A rule leaves this call to vmap."""


class Tape:
    """The model holds each sample's own view of every weight, so any use of one gets a gradient.

    A rule takes the shared weight in its place, and records that use's gradient more cheaply.
    """

    def __init__(self, anchor: torch.Tensor, count: int, weights: dict[int, Weight]) -> None:
        self.uses: dict[str, list[PerSample]] = collections.defaultdict(list)
        self.is_outside_vmap = False
        self.of_one_sample = WeakIdKeyDictionary()  # each tensor of a looped layer, and its sample
        self._anchor, self._weights = anchor, weights
        self._level, self._count = current_level(), count

    def weight(self, view: torch.Tensor) -> Weight:
        if id(view) in self._weights:
            return self._weights[id(view)]
        if is_batchedtensor(view):  # it was computed, and may differ from sample to sample
            raise NoRule
        return Weight(view, None)

    def optional(self, view: torch.Tensor | None) -> Weight | None:
        return None if view is None else self.weight(view)

    def is_trained(self, view: torch.Tensor) -> bool:
        return id(view) in self._weights

    def together(self, compute: Callable[..., Any], *tensors: torch.Tensor | None) -> Any:
        """Call `compute` with the samples along a new first axis, which it must keep apart."""
        level, count = self._level, self._count
        if current_level() != level:
            raise RuntimeError("The model has a vmap of its own.")
        self.is_outside_vmap = True
        try:
            # An autograd function's `vmap` method does the same, at many times the cost.
            with temporarily_pop_interpreter_stack():
                found = compute(
                    *(t if t is None else _remove_batch_dim(t, level, count, 0) for t in tensors)
                )
        finally:
            self.is_outside_vmap = False
        if isinstance(found, tuple):
            return tuple(_add_batch_dim(part, 0, level) for part in found)
        return _add_batch_dim(found, 0, level)

    def tap(
        self, output: torch.Tensor, given: torch.Tensor, record: Callable[[torch.Tensor], None]
    ) -> torch.Tensor:
        """Have `record` called with the gradient at `output`, which must be no view of another."""
        if not torch.is_grad_enabled():
            return output
        version = given._version

        def hook(gradient: torch.Tensor) -> None:
            if given._version != version:
                raise RuntimeError("The model wrote into a layer's input after using it.")
            record(gradient)

        if not output.requires_grad:
            output = output.add_(self._anchor)
        output.register_hook(hook)
        return output

    def add(self, weight: Weight | None, gradients: Callable[[], PerSample]) -> None:
        if weight is not None and weight.name is not None:
            self.uses[weight.name].append(gradients())
