"""One epoch's index arrays: sequential, shuffled, with replacement or Poisson."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..errors import OptionError, whole_number
from .entropy import derive_key
from .poisson import poisson_draws

# Up to this size, torch.randperm(n) uses exactly n - 1 words of its generator.
_ONE_WORD_PER_SWAP = (2**32 - 1) // 20


@dataclasses.dataclass(frozen=True)
class Batching:
    """The public settings of an epoch. Options that have no effect are stored as False."""

    n_samples: int
    batch_size: int
    shuffle: bool = False
    drop_remainder: bool = True
    replacement: bool = False
    poisson: bool = False

    def __post_init__(self) -> None:
        shuffle = bool(self.shuffle and not self.poisson)
        for name, value in [
            ("batch_size", whole_number("batch_size", self.batch_size)),
            ("shuffle", shuffle),
            ("drop_remainder", bool(self.drop_remainder)),
            ("replacement", bool(self.replacement and shuffle)),
            ("poisson", bool(self.poisson)),
        ]:
            object.__setattr__(self, name, value)
        if self.batch_size > self.n_samples and (self.poisson or self.drop_remainder):
            effect = "the Poisson rate would be over 1" if self.poisson else "an epoch has no batch"
            other = "" if self.poisson else ", or pass drop_remainder=False"
            raise OptionError(
                f"batch_size is {self.batch_size} but there are only {self.n_samples} samples, "
                f"so {effect}. Lower batch_size{other}."
            )

    @property
    def rate(self) -> float:
        return self.batch_size / self.n_samples

    @property
    def steps(self) -> int:
        full, rest = divmod(self.n_samples, self.batch_size)
        return full + bool(rest and not self.drop_remainder)


class Shard(NamedTuple):
    """One process's place among those that share each batch."""

    rank: int = 0
    world: int = 1


WHOLE = Shard()


@dataclasses.dataclass(frozen=True)
class Epoch:
    """An epoch whose randomness is settled, so that any step is reachable directly."""

    batching: Batching
    order: np.ndarray | None  # None: rows in sequence, or Poisson
    poisson_key: bytes | None  # None: fresh secret draws
    transform_seed: int

    def draws(self, start: int = 0, shard: Shard = WHOLE) -> Iterator[np.ndarray]:
        """Yield the shard's indices for each step from `start` on."""
        batching = self.batching
        if not batching.poisson:
            batches = self._batches(start)
            return batches if shard == WHOLE else (b[shard.rank :: shard.world] for b in batches)
        # Independent draws over disjoint rows add up to one Poisson sample of them all.
        owned = len(range(shard.rank, batching.n_samples, shard.world))
        key = self.poisson_key and derive_key(self.poisson_key, *shard)
        draws = poisson_draws(owned, batching.rate, batching.steps, key, start)
        return draws if shard == WHOLE else (d * shard.world + shard.rank for d in draws)

    def step_seed(self, step: int, shard: Shard = WHOLE) -> int:
        """Return the seed for one batch's transforms, whichever process reads that batch."""
        return int.from_bytes(derive_key(self.transform_seed, step, shard.rank)[:8])

    def _batches(self, start: int) -> Iterator[np.ndarray]:
        n, size, steps = self.batching.n_samples, self.batching.batch_size, self.batching.steps
        if self.order is None:
            return (np.arange(i * size, min((i + 1) * size, n)) for i in range(start, steps))
        full = n // size
        remainder = [self.order[full * size :]] if start <= full < steps else []
        return itertools.chain(self.order[: full * size].reshape(-1, size)[start:], remainder)


def random_order(batching: Batching, generator: torch.Generator, *, reused: bool) -> np.ndarray:
    """Draw the order that torch's `RandomSampler` would.

    That sampler throws away a second permutation after each epoch. A generator that will be
    `reused` is moved past it, so that later epochs match too.
    """
    n = batching.n_samples
    if batching.replacement:
        return torch.randint(n, (n,), generator=generator, device="cpu").numpy()
    order = torch.randperm(n, generator=generator, device="cpu").numpy()
    if reused and n < _ONE_WORD_PER_SWAP:
        torch.empty(n - 1, dtype=torch.int32, device="cpu").random_(generator=generator)
    elif reused:
        torch.randperm(n, generator=generator, device="cpu")
    return order
