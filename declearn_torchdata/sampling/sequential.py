"""Every row once, in the order in which they are stored."""

from collections.abc import Iterator

import numpy as np

from .strategy import Draws, Randomness, Shard, Strategy


class Sequential(Strategy):
    def plan(self, randomness: Randomness) -> Draws:
        return self._draws

    def _draws(self, start: int, shard: Shard) -> Iterator[np.ndarray]:
        n, size = self.n_samples, self.batch_size
        for first in range(start * size, self.steps * size, size):
            yield np.arange(first + shard.rank, min(first + size, n), shard.world)
