"""Reseed the generators that a user's objects hold, as MONAI's transforms do.

Each worker starts with a copy of them, and so would repeat the other workers' draws.
"""

import collections
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .entropy import derive_key, secret_seed
from .reachable import Generator, attributes_of, entries_in
from .secret_rng import make_secret

_DATA = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor)
_SECRET_BITS = 256
_LONG = 1000  # a longer container is searched only if its first entry holds a generator


class HeldGenerators:
    """The generators that can be reached from `root`."""

    def __init__(self, root: object) -> None:
        # Generators that were seeded alike, as for an image and its mask, must stay in step.
        alike = collections.defaultdict(list)
        for generator in _search(root, {}):
            alike[_state_of(generator)].append(generator)
        self._groups = list(alike.values())

    def seed(self, seed: int) -> None:
        for number, group in enumerate(self._groups):
            own_seed = int.from_bytes(derive_key("held", seed, number)[:8])
            for generator in group:
                _seed(generator, own_seed)

    def states_outside_torch(self) -> list[Any]:
        """Return what changes with any draw from these or the global generators, but torch's."""
        own = [g for group in self._groups for g in group if not isinstance(g, torch.Generator)]
        return [random.getstate(), *map(_state_of, [np.random.mtrand._rand, *own])]

    def make_secret(self) -> None:
        for first, *others in self._groups:
            if isinstance(first, torch.Generator):
                state = make_secret(first).get_state()
                for generator in others:
                    generator.set_state(state)  # type: ignore[union-attr, arg-type]
                continue
            seed = secret_seed(_SECRET_BITS)
            for generator in (first, *others):
                _seed(generator, seed)


def _state_of(generator: Generator) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.state)


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(bits := generator._bit_generator, np.random.MT19937):
        generator.seed(
            [seed >> shift & 0xFFFFFFFF for shift in range(0, max(seed.bit_length(), 64), 32)][::-1]
        )
    else:  # RandomState.seed refuses other bit generators
        generator.set_state(dict(type(bits)(seed).state))


def _search(root: object, seen: dict[int, object]) -> Iterator[Generator]:
    waiting: list[Any] = [root]
    while waiting:
        node = waiting.pop()
        # `isinstance` would ask a lazy proxy for its class, and so run its code.
        kind = type(node)
        if issubclass(kind, (*_DATA, random.SystemRandom)) or id(node) in seen:
            continue
        seen[id(node)] = node
        if issubclass(kind, Generator):
            yield node
            continue
        waiting += attributes_of(node)
        count, entries = entries_in(node)
        if count > _LONG:
            if not (found := list(_search(next(entries), seen))):
                continue
            yield from found
        waiting += entries
