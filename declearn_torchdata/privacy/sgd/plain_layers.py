"""Turn off those of torch's economies that a private step cannot follow. No result changes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint


@contextlib.contextmanager
def without_checkpoints() -> Iterator[None]:
    """Run a checkpointed function as any other. Chunks of samples bound the memory instead.

    It would run again in the backward pass, outside vmap and on the model's own state. Models
    import `checkpoint` by name, so it is the two functions behind it that are replaced.
    """
    names = vars(checkpoint)
    own = {name: names[name] for name in _RUN_ONCE}
    names.update(_RUN_ONCE)
    try:
        yield
    finally:
        names.update(own)


_RUN_ONCE = {
    "CheckpointFunction": SimpleNamespace(apply=lambda function, _, *given: function(*given)),
    "_checkpoint_without_reentrant_generator": lambda *_, **__: iter([None]),
}


def without_cudnn(layer: nn.RNNBase) -> dict[str, Callable[..., Any]]:
    """Return the methods that keep a recurrent layer from cuDNN.

    cuDNN needs each weight's address, which vmap hides, and has no backward pass in eval mode.
    """
    methods = "forward", "flatten_parameters"
    return {name: functools.partial(_call_natively, getattr(layer, name)) for name in methods}


def _call_natively(method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return method(*arguments, **options)
    finally:
        torch.backends.cudnn.enabled = before
