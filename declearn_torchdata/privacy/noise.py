"""Gaussian noise that nobody else can reproduce."""

import math

import numpy as np
import torch

from ..sampling.entropy import KeyStream, secret_key, secret_seed

_STATE_HEADER_BYTES, _STATE_WORDS = 24, 624  # torch's Mersenne Twister, each word in 8 bytes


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
    generator = torch.Generator(device).manual_seed(secret_seed())
    if device.type == "cpu":  # where only 32 bits of a seed count
        state = generator.get_state()
        words = state.numpy()[_STATE_HEADER_BYTES:][: 8 * _STATE_WORDS].view(np.uint64)
        words[:] = np.frombuffer(secret_key(4 * _STATE_WORDS), np.uint32)
        generator.set_state(state)
    return generator
