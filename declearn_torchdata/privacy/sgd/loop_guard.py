"""Catch what an ordinary training loop does, and a private one must not. No check reads a row."""

import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...errors import OptionError, PrivacyError


class LoopGuard:
    """Watches private gradients from when they are set until an optimiser applies them."""

    def __init__(self, parameters: Collection[torch.Tensor]) -> None:
        self._parameters = parameters
        self._versions: dict[int, int] = {}
        self._saw_backward = False
        guard = weakref.proxy(self)
        # A weight holds its node weakly. `torch.autograd.grad` adds to no `.grad`, and runs none.
        self._nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in parameters]
        hooks = [node.register_prehook(lambda _: guard._note_backward()) for node in self._nodes]
        hooks.append(register_optimizer_step_pre_hook(lambda one, *_: guard._before_step(one)))
        weakref.finalize(self, _remove, hooks)

    def arm(self) -> None:
        self._versions = {id(p): p.grad._version for p in self._parameters if p.grad is not None}
        self._saw_backward = False

    def release(self) -> None:
        """A loop that updates the weights by hand is caught here, one step late."""
        is_tainted, self._versions, self._saw_backward = self._saw_backward, {}, False
        if is_tainted:
            raise PrivacyError(
                "backward() has added raw gradients to the private ones, outside the budget. Leave "
                "it out of the loop. For a term that reads no private data, use autograd.grad."
            )

    def _note_backward(self) -> None:
        self._saw_backward = bool(self._versions)

    def _before_step(self, optimizer: Any) -> None:
        groups = optimizer.param_groups if self._versions else ()
        if own := [p for group in groups for p in group["params"] if id(p) in self._versions]:
            are_cleared = all(map(self._is_cleared, own))
            self.release()
            if are_cleared:
                raise OptionError(
                    "zero_grad() has thrown away a step that was paid for, before optimizer.step() "
                    "could apply it. Leave zero_grad out of the loop."
                )

    def _is_cleared(self, weights: torch.Tensor) -> bool:
        found = weights.grad
        return found is None or (found._version != self._versions[id(weights)] and not found.any())


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
