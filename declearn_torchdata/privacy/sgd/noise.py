"""Gaussian noise that nobody else can reproduce."""

import math

import numpy as np
import torch

from ...sampling.entropy import KeyStream, secret_key, secret_seed
from ...sampling.secret_rng import make_secret

_BLOCK = 2**15  # values that stay in the processor's cache while they are added in float64


class Noise:
    """Standard normal noise: seeded with 128 bits or more from the OS, or wholly cryptographic."""

    def __init__(self, *, cryptographic: bool) -> None:
        bits = np.random.SFC64(secret_seed(256))
        self._rng = None if cryptographic else np.random.Generator(bits)

    def add(self, total: torch.Tensor, noise_std: float, divisor: int) -> torch.Tensor:
        """Return `(total + noise_std * noise) / divisor`, which may use up `total`."""
        if not total.is_cpu and self._rng is not None:
            return _on_device(total).mul_(noise_std).add_(total).div_(divisor)
        flat = total.flatten().to("cpu", torch.promote_types(total.dtype, torch.float32))
        whole = flat.numpy()
        for values in (whole[at : at + _BLOCK] for at in range(0, len(whole), _BLOCK)):
            noise = self.sample(torch.Size(values.shape)).numpy()
            noise *= noise_std  # NumPy mixes two precisions much faster than torch does
            noise += values
            noise *= 1 / divisor
            values[:] = noise
        return flat.view(total.shape)

    def sample(self, shape: torch.Size) -> torch.Tensor:
        if self._rng is not None:
            return torch.from_numpy(self._rng.standard_normal(math.prod(shape))).view(shape)
        # Near 0 a float64 tells far more than 2**52 values apart, and the tails need them all.
        high, low = KeyStream(secret_key()).words(2 * math.prod(shape)).reshape(2, -1)
        tail = torch.from_numpy((high + (low + 0.5) * 2.0**-64) * 2.0**-65)
        return torch.special.ndtri(tail).mul_(torch.from_numpy((low & 1) * 2.0 - 1)).view(shape)


def _on_device(like: torch.Tensor) -> torch.Tensor:
    """An accelerator's generator takes a seed of 63 bits, so each draw has a new one."""
    dtype = torch.float32 if like.is_mps else torch.float64
    return torch.empty_like(like, dtype=dtype).normal_(generator=secret_generator(like.device))


def secret_generator(device: torch.device) -> torch.Generator:
    """Return a torch generator whose state comes from the OS."""
    return make_secret(torch.Generator(device))
