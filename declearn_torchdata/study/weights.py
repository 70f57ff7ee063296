"""All the tensors that a module's outputs depend on, as they are stored and compared."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

_IN_NUMPY = (torch.float16, torch.float32, torch.float64)


def arrays_of(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: _array(values) for name, values in _tensors(module).items()}


def load_arrays(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    tensors = {name: torch.tensor(values) for name, values in arrays.items()}
    # Earlier releases stored the state dict alone.
    for name, built in _beside_state(module).items():
        if name in tensors:
            layer, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(layer), attribute, tensors.pop(name).to(built))
    module.load_state_dict(tensors)


def frozen_digest(module: nn.Module) -> str | None:
    """Return a hash of the tensors that training leaves as they are, if there are any."""
    frozen = {name: values for name, values in _tensors(module).items() if not values.requires_grad}
    digest = hashlib.sha256()
    for name, values in sorted(frozen.items()):
        digest.update(f"{name} {values.dtype} {list(values.shape)}".encode())
        digest.update(_array(values).tobytes())
    return digest.hexdigest() if frozen else None


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return module.state_dict(keep_vars=True) | _beside_state(module)


def _beside_state(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the buffers and the plain attributes that a state dict leaves out."""
    state = module.state_dict()
    held = {
        f"{path}.{name}".removeprefix("."): values
        for path, layer in module.named_modules()
        for name, values in [*layer.named_buffers(recurse=False), *vars(layer).items()]
        if isinstance(values, torch.Tensor)
    }
    return {name: values for name, values in held.items() if name not in state}


def _array(values: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16 or float8, and float32 holds each of their values."""
    is_narrow = values.is_floating_point() and values.dtype not in _IN_NUMPY
    return (values.float() if is_narrow else values).numpy(force=True)
