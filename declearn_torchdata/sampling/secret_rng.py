"""Run a user's code with random numbers that nobody can know, then put the generators back."""

import contextlib
import random
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from .entropy import secret_key, secret_seed
from .global_rng import seeded_globals

_STATE_HEADER_BYTES, _STATE_WORDS = 24, 624  # torch's Mersenne Twister, each word in 8 bytes
_SEED_BITS = 256


def make_secret(generator: torch.Generator) -> torch.Generator:
    """Give a torch generator a state from the operating system."""
    generator.manual_seed(secret_seed())
    if generator.device.type == "cpu":  # where only 32 bits of a seed count
        state = generator.get_state()
        words = state.numpy()[_STATE_HEADER_BYTES:][: 8 * _STATE_WORDS].view(np.uint64)
        words[:] = np.frombuffer(secret_key(4 * _STATE_WORDS), np.uint32)
        generator.set_state(state)
    return generator


def secret_words() -> np.ndarray:
    return np.frombuffer(secret_key(_SEED_BITS // 8), np.uint32)


@contextlib.contextmanager
def secret_globals(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Make the global generators of torch, NumPy and `random` secret, on `devices` too.

    With known draws, taking one record away would shift every later record's dropout mask.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeded_globals(0))
        make_secret(torch.default_generator)
        np.random.seed(secret_words())
        random.seed(secret_seed(_SEED_BITS))
        for device in {device for device in devices if device.type not in ("cpu", "meta")}:
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(make_secret(torch.Generator(device)).get_state(), device)
        yield
