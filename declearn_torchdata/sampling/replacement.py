"""As many rows as there are, each drawn independently, as torch's `RandomSampler` would."""

import torch

from .shuffled import Shuffled
from .strategy import Randomness


class WithReplacement(Shuffled):
    def _order(self, randomness: Randomness) -> torch.Tensor:
        n = self.n_samples
        return torch.randint(n, (n,), generator=randomness.generator, device="cpu")
