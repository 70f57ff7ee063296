"""An epoch's settings, the strategy that they name, and its index arrays."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from ..errors import OptionError, whole_number
from .entropy import derive_key
from .poisson import Poisson
from .replacement import WithReplacement
from .sequential import Sequential
from .shuffled import Shuffled
from .strategy import WHOLE, Draws, Shard, Strategy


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

    @property
    def strategy(self) -> Strategy:
        sizes = self.n_samples, self.batch_size, self.steps
        if self.poisson:
            return Poisson(*sizes)
        if self.replacement:
            return WithReplacement(*sizes)
        return Shuffled(*sizes) if self.shuffle else Sequential(*sizes)


@dataclasses.dataclass(frozen=True)
class Epoch:
    """An epoch whose randomness is settled, so that any step is reachable directly."""

    batching: Batching
    planned: Draws
    transform_seed: int
    key: bytes | None = None  # None: further draws are secret

    def draws(self, start: int = 0, shard: Shard = WHOLE) -> Iterator[np.ndarray]:
        """Yield the shard's indices for each step from `start` on."""
        return self.planned(start, shard)

    def step_seed(self, step: int, shard: Shard = WHOLE) -> int:
        """Return the seed for one batch's transforms, whichever process reads that batch."""
        return int.from_bytes(derive_key(self.transform_seed, step, shard.rank)[:8])
