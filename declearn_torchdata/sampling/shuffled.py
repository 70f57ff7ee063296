"""Every row once, in the order that torch's `RandomSampler` would draw."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch

from .strategy import WHOLE, Draws, Randomness, Shard, Strategy

# Up to this size, torch.randperm(n) uses exactly n - 1 words of its generator.
_ONE_WORD_PER_SWAP = (2**32 - 1) // 20


class Shuffled(Strategy):
    uses_generator = True

    def plan(self, randomness: Randomness) -> Draws:
        return functools.partial(self._cut, self._order(randomness).numpy())

    def _order(self, randomness: Randomness) -> torch.Tensor:
        n, generator = self.n_samples, randomness.generator
        order = torch.randperm(n, generator=generator, device="cpu")
        # RandomSampler throws away a second permutation. Move past it, so that later epochs match.
        if randomness.reused and n < _ONE_WORD_PER_SWAP:
            torch.empty(n - 1, dtype=torch.int32, device="cpu").random_(generator=generator)
        elif randomness.reused:
            torch.randperm(n, generator=generator, device="cpu")
        return order

    def _cut(self, order: np.ndarray, start: int, shard: Shard) -> Iterator[np.ndarray]:
        size, full = self.batch_size, self.n_samples // self.batch_size
        remainder = [order[full * size :]] if start <= full < self.steps else []
        batches = itertools.chain(order[: full * size].reshape(-1, size)[start:], remainder)
        return batches if shard == WHOLE else (b[shard.rank :: shard.world] for b in batches)
