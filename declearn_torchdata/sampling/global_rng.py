"""Run a user's random transforms under a seed, without disturbing the global generators."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

# Swapping NumPy's bit generator takes a two-hundredth of the time of saving its state.
_spare_bits = [np.random.MT19937(0)]
_small_bits = np.random.SFC64(0)
_small_state = _small_bits.state


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, NumPy's and `random`; put all three back afterwards."""
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    numpy_bits, normal = get_bit_generator(), _reserved_normal()
    own_bits = _spare_bits.pop() if _spare_bits else np.random.MT19937(0)
    set_bit_generator(own_bits)
    # All three are Mersenne Twisters, which one seed would make repeat each other.
    torch.default_generator.manual_seed(seed % 2**32)
    np.random.seed((seed >> 32) % 2**32)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        random.setstate(python_state)
        set_bit_generator(numpy_bits)
        _spare_bits.append(own_bits)
        if normal is not None:
            _with_small_bits(np.random.set_state, {**_small_state, "has_gauss": 1, "gauss": normal})


def _reserved_normal() -> float | None:
    """NumPy draws normals in pairs and keeps the second, which a swap of bit generators drops."""
    state = _with_small_bits(np.random.get_state, False)
    return state["gauss"] if state["has_gauss"] else None


def _with_small_bits(access: Callable[[Any], Any], argument: object) -> Any:
    """Get or set NumPy's global state, without the cost of copying the Twister's 624 words."""
    numpy_global = np.random.mtrand._rand
    bits, numpy_global._bit_generator = numpy_global._bit_generator, _small_bits
    try:
        return access(argument)
    finally:
        numpy_global._bit_generator = bits
