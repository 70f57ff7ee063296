"""Exact Poisson sampling, at a cost that follows the batch and not the dataset."""

import functools
import itertools
import math
import numbers
from collections.abc import Iterator

import numpy as np
import torch

from ..errors import OptionError, show, whole_number
from .entropy import KeyStream, derive_key, secret_key
from .strategy import WHOLE, Draws, Randomness, Shard, Strategy

MAX_RECORDS = 2**52  # positions are counted in doubles
_INDICES_PER_BLOCK = 8192


class Poisson(Strategy):
    """Each row joins each batch independently, with probability `batch_size / n_samples`."""

    secret = True

    def plan(self, randomness: Randomness) -> Draws:
        return functools.partial(self._draws, randomness.key)

    def _draws(self, key: bytes | None, start: int, shard: Shard) -> Iterator[np.ndarray]:
        # Independent draws over disjoint rows add up to one Poisson sample of them all.
        owned = len(range(shard.rank, self.n_samples, shard.world))
        rate = self.batch_size / self.n_samples
        draws = poisson_draws(owned, rate, self.steps, key and derive_key(key, *shard), start)
        return draws if shard == WHOLE else (d * shard.world + shard.rank for d in draws)


def poisson_draws(
    n: int, rate: float, steps: int, key: bytes | None, start: int = 0
) -> Iterator[np.ndarray]:
    """Yield draws `start` to `steps`, each holding every record independently with `rate`.

    Steps laid end to end form one run of coin flips, and the gaps between its successes are
    geometric. So a block of several steps is drawn at once. Each block has a key of its own:
    secret when `key` is None, and otherwise reachable without drawing the earlier ones.
    """
    if n == 0:  # a rank's share can be empty
        yield from (np.empty(0, np.int64) for _ in range(start, steps))
        return
    per_block = max(1, min(int(_INDICES_PER_BLOCK / max(n * rate, 1)), MAX_RECORDS // n))
    for first in range(start - start % per_block, steps, per_block):
        count = min(per_block, steps - first)
        stream = KeyStream(secret_key() if key is None else derive_key(key, first))
        hits = _successes(count * n, rate, stream)
        offsets = np.arange(count + 1) * n
        edges = hits.searchsorted(offsets)
        hits -= offsets[:-1].repeat(np.diff(edges))
        for low, high in itertools.pairwise(edges[max(start - first, 0) :].tolist()):
            yield hits[low:high]


def _successes(flips: int, rate: float, stream: KeyStream) -> np.ndarray:
    """Return the sorted positions of the successes among `flips` coin flips."""
    if rate == 1:
        return np.arange(flips)
    runs = []
    last = -1.0
    while last < flips:
        expected = (flips - last) * rate
        gaps = stream.uniform(int(expected + 3 * math.sqrt(expected)) + 8)
        np.log(gaps, out=gaps)
        gaps /= math.log1p(-rate)
        np.floor(gaps, out=gaps)
        gaps += 1
        gaps[0] += last
        runs.append(gaps.cumsum(out=gaps))
        last = runs[-1][-1]
    positions = np.concatenate(runs) if len(runs) > 1 else runs[0]
    return positions[: positions.searchsorted(flips)].astype(np.int64)


class PoissonSampler(torch.utils.data.Sampler[list[int]]):
    """A batch sampler in which every record joins every batch independently.

    Each batch is a list of indices, so its size varies and may be 0. This is the sampling that the
    analysis of DP-SGD assumes (Mironov et al., 2019, arXiv 1908.10530). That analysis also needs
    the draws to be secret, and none of them to be left out.

    Parameters
    ----------
    num_samples:
        The number of records, up to `2**52`.
    sample_rate:
        The probability that a record joins a batch. It is above 0 and at most 1.
    generator:
        A `torch.Generator` makes the draws repeatable, and so no longer secret. Without one, they
        come from a cryptographic source that `torch.manual_seed` does not affect.
    steps:
        The number of draws in an epoch. The default is `1 / sample_rate`, rounded down.
    skip_empty:
        If true, empty draws are left out, as declearn does.

    Examples
    --------
    >>> list(dt.PoissonSampler(12, 0.25, torch.Generator().manual_seed(0)))
    [[4, 7, 8, 9, 10], [7, 8], [0, 5], [4, 8, 9]]
    """

    def __init__(
        self,
        num_samples: int,
        sample_rate: float,
        generator: torch.Generator | None = None,
        *,
        steps: int | None = None,
        skip_empty: bool = False,
    ) -> None:
        self.num_samples = whole_number("num_samples", num_samples)
        if self.num_samples > MAX_RECORDS:
            raise OptionError(f"num_samples must be at most 2**52, not {num_samples}.")
        if not isinstance(sample_rate, numbers.Real) or not 0 < float(sample_rate) <= 1:
            raise OptionError(f"sample_rate must be in (0, 1], not {show(sample_rate)}.")
        if not isinstance(generator, torch.Generator | None):
            kind = type(generator)
            raise OptionError(
                f"generator must be a torch.Generator, not a {kind.__module__}.{kind.__name__}."
            )
        self.sample_rate: float = float(sample_rate)
        self.generator: torch.Generator | None = generator
        self.steps: int | None = None if steps is None else whole_number("steps", steps)
        self.skip_empty: bool = skip_empty

    def __len__(self) -> int:
        # The nudge undoes rounding: 1 / (32 / 2976) comes out just under 93.
        return self.steps or math.floor((1 + 1e-15) / self.sample_rate)

    def __iter__(self) -> Iterator[list[int]]:
        key = None
        if (generator := self.generator) is not None:
            # torch's own stream depends on only 32 bits of its seed.
            words = torch.randint(2**62, (4,), generator=generator, device=generator.device)
            key = derive_key(generator.initial_seed(), *words.tolist())
        for draw in poisson_draws(self.num_samples, self.sample_rate, len(self), key):
            if len(draw) or not self.skip_empty:
                yield draw.tolist()
