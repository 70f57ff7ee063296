"""A dataset's run of epochs: its random state, and how far delivery has come."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

import torch

from .. import storage
from ..errors import DataError, OptionError, show
from .entropy import derive_key, secret_seed
from .epoch import Batching, Epoch
from .strategy import Randomness


@dataclasses.dataclass
class Progress:
    """An epoch under way, with what it takes to plan that epoch again."""

    batching: Batching
    generator_state: torch.Tensor | None
    entropy: list[int] | None
    delivered: int = 0


class Schedule:
    """Plans epoch after epoch, and saves or restores the position among them."""

    def __init__(self, seed: int | None) -> None:
        try:
            self.seed = None if seed is None else operator.index(seed)
        except TypeError:
            raise OptionError(f"seed must be an integer or None, not {show(seed)}.") from None
        generator = torch.Generator()
        self.generator = None if self.seed is None else generator.manual_seed(self.seed % 2**64)
        self._epochs = 0
        self._progress: Progress | None = None
        self._restored: Epoch | None = None

    def begin(self, batching: Batching, *, workers: bool) -> tuple[Epoch, Progress]:
        """Start an epoch, or go on with the one that `load` restored."""
        self._check_resumes_with(batching)
        if self._restored is not None and self._progress is not None:
            epoch, self._restored = self._restored, None
            if self._progress.delivered < batching.steps:
                return epoch, self._progress
        entropy = self.fresh_entropy(batching, workers=workers)
        self._progress = Progress(batching, self._generator_state(), entropy)
        return self._plan(batching, entropy), self._progress

    def begin_untracked(self, batching: Batching, entropy: list[int] | None) -> Epoch:
        """Start an epoch for a consumer that prefetches, whose deliveries we cannot count."""
        self._check_resumes_with(batching)
        self._progress = self._restored = None
        return self._plan(batching, entropy)

    def _check_resumes_with(self, batching: Batching) -> None:
        if self._restored is not None and self._progress and self._progress.batching != batching:
            raise OptionError(
                f"The loaded state was saved with {self._progress.batching}, and cannot go on "
                f"with {batching}. Pass the same batch options."
            )

    def fresh_entropy(self, batching: Batching, *, workers: bool) -> list[int] | None:
        """Take an unseeded epoch's transform and shuffle seeds from torch's global generator."""
        if self.seed is not None or not (batching.strategy.uses_generator or workers):
            return None
        return torch.empty(2, dtype=torch.int64, device="cpu").random_().tolist()

    def _plan(self, batching: Batching, entropy: list[int] | None) -> Epoch:
        number, self._epochs = self._epochs, self._epochs + 1
        key = None
        transform_seed = entropy[0] if entropy else secret_seed()
        if self.seed is not None:
            key = derive_key("poisson", self.seed, number)
            transform_seed = int.from_bytes(derive_key("transforms", self.seed, number)[:8])
        order_seed = entropy[1] if entropy else transform_seed
        generator = self.generator or torch.Generator().manual_seed(order_seed)
        randomness = Randomness(generator, generator is self.generator, key)
        return Epoch(batching, batching.strategy.plan(randomness), transform_seed, key)

    def save(self, n_samples: int) -> dict[str, Any]:
        state = storage.header("state") | {"n_samples": n_samples, "seed": self._seed_digest()}
        if (progress := self._progress) is None:
            return state | {"epoch": self._epochs, "generator": self._generator_state()}
        return state | {
            "epoch": self._epochs - 1,
            "generator": progress.generator_state,
            "batching": dataclasses.asdict(progress.batching),
            "entropy": None if progress.batching.strategy.secret else progress.entropy,
            "step": progress.delivered,
        }

    def load(self, state: Mapping[str, Any], n_samples: int) -> None:
        storage.check_header(state, "state", "This state")
        try:
            self._check_fits(state, n_samples)
            epochs = operator.index(state["epoch"])
            progress = None
            if "batching" in state:
                batching = Batching(**state["batching"])
                progress = Progress(batching, state["generator"], state["entropy"], state["step"])
                if not 0 <= progress.delivered <= batching.steps:
                    raise KeyError("step")
            if self.generator is not None:
                self.generator.set_state(state["generator"].cpu())
        except (KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise DataError(f"This state is damaged ({error!r}). Load an intact one.") from None
        self._epochs, self._progress = epochs, progress
        self._restored = self._plan(progress.batching, progress.entropy) if progress else None

    def _check_fits(self, state: Mapping[str, Any], n_samples: int) -> None:
        if state["n_samples"] != n_samples:
            raise OptionError(
                f"This state was saved for {state['n_samples']} samples, but the dataset has "
                f"{n_samples}. Load it into the dataset that it came from."
            )
        if state["seed"] != self._seed_digest():
            saved = "no seed" if state["seed"] is None else "another seed"
            raise OptionError(f"This state was saved with {saved}. Build the dataset the same way.")

    def _seed_digest(self) -> str | None:
        return None if self.seed is None else derive_key("state", self.seed)[:8].hex()

    def _generator_state(self) -> torch.Tensor | None:
        return None if self.generator is None else self.generator.get_state()
