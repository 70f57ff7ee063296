"""One run's budget: the noise that it allows, and the steps taken against it."""

import math
import secrets
from collections.abc import Mapping
from typing import Any

from declearn.messaging import PrivacyRequest

from ..errors import OptionError, PrivacyError
from ..sampling.epoch import Batching
from .accounting import BOUNDING_ACCOUNTANTS, Budget, Steps, calibrate, epsilon_of
from .ledger import Ledger


class Spending:
    """Checks a server's request against the site's limits, and then counts every step."""

    def __init__(
        self, request: PrivacyRequest, n_samples: int, cap: Budget | None, ledger: Ledger
    ) -> None:
        self.budget = Budget.parse(request.budget, "The server's budget")
        if cap and (self.budget.epsilon > cap.epsilon or self.budget.delta > cap.delta):
            raise PrivacyError(
                f"The server asks for the budget {self.budget}, over this client's "
                f"max_budget {cap}."
            )
        if not 0 < request.sclip_norm < math.inf:
            raise PrivacyError("The server's sclip_norm must be a positive number.")
        self.clip_norm = float(request.sclip_norm)
        self.accountant = (
            request.accountant if request.accountant in BOUNDING_ACCOUNTANTS else "rdp"
        )
        self.batching = _batching(request.batches, n_samples)
        self._cap, self._ledger = cap, ledger
        self._run = secrets.token_hex(8)
        self._taken = self._recorded = 0
        self._planned = _count("rounds", request.rounds) * _steps_per_round(
            self.batching, request.n_epoch, request.n_steps
        )
        self.noise_multiplier = calibrate(
            self.budget, self.batching.rate, self._planned, self.accountant
        )
        self.earlier = ledger.others(self._run)
        self._approve(self.earlier, self._planned)
        self._record(0)  # find out now if the ledger cannot be written

    @property
    def steps_left(self) -> int:
        return self._planned - self._taken

    def _steps(self, count: int) -> Steps:
        return Steps(self.noise_multiplier, self.batching.rate, count)

    def spent(self) -> tuple[float, float]:
        history = [*self.earlier, self._steps(self._taken)]
        return epsilon_of(history, self.budget.delta, self.accountant), self.budget.delta

    def start_round(
        self, batches: Mapping[str, Any], n_samples: int, n_epoch: int | None, n_steps: int | None
    ) -> None:
        """Refuse a round that the accounting does not describe, and record one that it does."""
        batching = _batching(batches, n_samples)
        if (batching.n_samples, batching.rate) != (self.batching.n_samples, self.batching.rate):
            raise PrivacyError(
                "The batch size or the number of samples differs from the one that the noise was "
                "calibrated for."
            )
        if not self.steps_left:
            raise PrivacyError(f"The privacy budget {self.budget} of this run is spent.")
        steps = _steps_per_round(batching, n_epoch, n_steps)
        self._record(self._taken + min(steps, self.steps_left))

    def take_step(self) -> None:
        if not self.steps_left:
            # This is how declearn's loop is told to end the round.
            raise StopIteration("Another step would pass the privacy budget.")
        if self._taken == self._recorded:
            self._record(self._taken + 1)
        self._taken += 1

    def _record(self, count: int) -> None:
        def approve(others: list[Steps]) -> None:
            self.earlier = others  # another client may be spending from the same ledger
            self._approve(others, count)

        self._ledger.record(self._run, self._steps(count), approve)
        self._recorded = count

    def _approve(self, others: list[Steps], count: int) -> None:
        if self._cap is None or not any(entry.steps for entry in others):
            return
        total = epsilon_of([*others, self._steps(count)], self._cap.delta, self.accountant)
        if not total <= self._cap.epsilon:
            raise PrivacyError(
                f"With what its ledger shows as spent already, this run would reach "
                f"epsilon={total:.3g}, over this client's max_budget {self._cap}."
            )


def _batching(batches: Mapping[str, Any], n_samples: int) -> Batching:
    if batches.get("poisson") is not True:
        raise PrivacyError(
            "The privacy accounting holds for Poisson sampling only, but the server set "
            "poisson=False. Set poisson=True in its training section."
        )
    try:
        return Batching(n_samples, **batches)
    except OptionError as error:
        raise PrivacyError(str(error)) from None


def _count(name: str, value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise PrivacyError(f"The server's {name} must be a positive integer.")
    return value


def _steps_per_round(batching: Batching, n_epoch: int | None, n_steps: int | None) -> int:
    limits = [_count("n_epoch", n_epoch) * batching.steps] if n_epoch else []
    limits += [_count("n_steps", n_steps)] if n_steps else []
    if not limits:
        raise PrivacyError(
            "Noise cannot be calibrated to a timeout alone. Set n_epoch or n_steps in the "
            "server's training section."
        )
    return min(limits)
