"""Catch what an ordinary training loop does, and a private one must not. No check reads a row."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...errors import OptionError, PrivacyError


@contextlib.contextmanager
def no_backward(parameters: Collection[torch.Tensor]) -> Iterator[None]:
    """Stop `backward` before it adds to a `.grad`. `torch.autograd.grad` adds to none."""

    def refuse(_: Any) -> None:
        raise PrivacyError(
            "backward() would add raw gradients to the private ones, outside the budget. Leave it "
            "out of the loop. For a term that reads no private data, use torch.autograd.grad, or "
            "backward(inputs=...) with the weights of another model."
        )

    # A weight holds its node weakly, so the nodes are kept here.
    nodes = [torch.autograd.graph.get_gradient_edge(weights).node for weights in parameters]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            stack.enter_context(node.register_prehook(refuse))
        yield


@contextlib.contextmanager
def no_lost_step(parameters: Collection[torch.Tensor]) -> Iterator[None]:
    """Stop the first optimiser that is about to apply these gradients, if they were cleared."""
    versions = {id(p): p.grad._version for p in parameters if p.grad is not None}

    def is_cleared(weights: torch.Tensor) -> bool:
        found = weights.grad
        return found is None or (found._version != versions[id(weights)] and not found.any())

    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        own = [p for group in optimizer.param_groups for p in group["params"] if id(p) in versions]
        if own and all(map(is_cleared, own)):
            raise OptionError(
                "zero_grad() has thrown away a step that was paid for, before optimizer.step() "
                "could apply it. Leave zero_grad out of the loop."
            )
        if own:
            versions.clear()

    with register_optimizer_step_pre_hook(check):
        yield
