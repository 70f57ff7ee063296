"""What every way of choosing an epoch's batches has in common."""

import abc
import dataclasses
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

import numpy as np
import torch


class Shard(NamedTuple):
    """One process's place among those that share each batch."""

    rank: int = 0
    world: int = 1


WHOLE = Shard()


class Randomness(NamedTuple):
    """What one epoch may draw from."""

    generator: torch.Generator
    reused: bool  # later epochs go on with this generator
    key: bytes | None  # None: fresh secret draws


# Yields a shard's indices for each step from a given one on. It must be picklable.
Draws = Callable[[int, Shard], Iterator[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Strategy(abc.ABC):
    """Chooses `steps` batches from `range(n_samples)`."""

    n_samples: int
    batch_size: int
    steps: int

    uses_generator: ClassVar[bool] = False  # so all ranks need the same one
    secret: ClassVar[bool] = False  # so no seed of an unseeded epoch may be saved

    @abc.abstractmethod
    def plan(self, randomness: Randomness) -> Draws:
        """Settle one epoch, taking now all that it needs from the generator."""
