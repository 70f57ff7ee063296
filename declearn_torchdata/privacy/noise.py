"""Gaussian noise that nobody else can reproduce."""

import math

import numpy as np
import torch

from ..sampling.entropy import KeyStream, secret_key, secret_seed
from ..sampling.secret_rng import make_secret


class Noise:
    """Standard normal noise: seeded with 128 bits or more from the OS, or wholly cryptographic."""

    def __init__(self, *, cryptographic: bool) -> None:
        bits = np.random.SFC64(secret_seed(256))
        self._rng = None if cryptographic else np.random.Generator(bits)

    def sample(self, shape: torch.Size) -> torch.Tensor:
        if self._rng is not None:
            return torch.from_numpy(self._rng.standard_normal(math.prod(shape))).view(shape)
        uniform = KeyStream(secret_key()).uniform(math.prod(shape))
        return torch.special.ndtri(torch.from_numpy(uniform)).view(shape)


def secret_generator(device: torch.device) -> torch.Generator:
    """Return a torch generator whose state comes from the OS."""
    return make_secret(torch.Generator(device))
