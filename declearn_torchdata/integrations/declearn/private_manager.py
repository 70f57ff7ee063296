"""declearn's training manager, as a thin adapter over `PrivateTrainer`."""

import math
import time
from typing import Any

import torch
import tqdm
from declearn import messaging
from declearn.model.torch import TorchModel
from declearn.training import TrainingManager

from ...dataset import TorchDataset
from ...errors import PrivacyError
from ...privacy.core.accounting import BOUNDING_ACCOUNTANTS, Budget, Spent
from ...privacy.core.ledger import Ledger
from ...privacy.sgd.trainer import PrivateTrainer, accountant_of, private_step
from ...privacy.sgd.units import Units
from ...sampling.global_rng import seeded_globals
from .declearn_hooks import loss_of, loss_on_device
from .manager import Manager
from .preflight import check_labels
from .requests import count, poisson_batching, steps_per_round


def for_the_server(error: Exception) -> str:
    """Word an error for the server. Only our refusals are known to hold no data."""
    if isinstance(error, PrivacyError):
        return f"The client refuses: {error}"
    return "The client hit an error, whose details are in its own log."


class PrivateTrainingManager(Manager):
    """Takes each gradient from a `PrivateTrainer`, and hands it to declearn's optimiser.

    With `may_idle`, a round after the budget is spent gets a reply of no steps, and not an error.
    """

    def __init__(
        self,
        plain: TrainingManager,
        request: messaging.PrivacyRequest,
        units: Units,
        cap: Budget | None,
        ledger: Ledger,
        *,
        run: str | None = None,
        may_idle: bool = False,
    ) -> None:
        if not isinstance(plain.model, TorchModel):
            raise PrivacyError("PrivateClient trains a declearn TorchModel only.")
        super().__init__(plain, units.data)
        self._units, self._may_idle = units, may_idle
        self._budget = Budget.parse(request.budget, "The server's budget")
        if not 0 < request.sclip_norm < math.inf:
            raise PrivacyError("The server's sclip_norm must be a positive number.")
        self._batching = poisson_batching(request.batches, units.count)
        per_round = steps_per_round(self._batching, request.n_epoch, request.n_steps)
        # Before the trainer's own check of the loss, whose advice is less exact.
        for role, data in [("training", plain.train_data), ("validation", self.valid_data)]:
            if isinstance(data, TorchDataset):
                check_labels(self._module.module, loss_of(self.model), data, role)
        self._trainer = PrivateTrainer(
            self._module,
            loss_on_device(self.model),
            units,
            batch_size=self._batching.batch_size,
            max_grad_norm=request.sclip_norm,
            steps=count("rounds", request.rounds) * per_round,
            epsilon=self._budget.epsilon,
            delta=self._budget.delta,
            accountant=request.accountant if request.accountant in BOUNDING_ACCOUNTANTS else "rdp",
            max_budget=cap,
            ledger=ledger,
            run=run,
            use_csprng=bool(request.use_csprng),
        )
        self._rehearse()
        noise = self._trainer.noise_multiplier
        self.logger.info(
            "DP-SGD at %s per %s, with noise multiplier %.4g.", self._budget, units.name, noise
        )

    def _rehearse(self) -> None:
        """Meet now the faults that would end the run after it has spent some of its budget."""
        with seeded_globals(0):
            self.evaluate_under_constraints({"batch_size": 2, "drop_remainder": False}, n_steps=1)

    def get_privacy_spent(self) -> Spent:
        """Return `(epsilon, delta)` so far, with the ledger's other runs, and its `unit`."""
        return self._trainer.spent()

    def get_noise_multiplier(self) -> float:
        """Return the noise's standard deviation, in units of the clip norm."""
        return self._trainer.noise_multiplier

    def train_under_constraints(
        self,
        batch_cfg: dict[str, Any],
        n_epoch: int | None = 1,
        n_steps: int | None = None,
        timeout: int | None = None,
    ) -> dict[str, float]:
        batching = poisson_batching(batch_cfg, self._units.count)
        if batching.rate != self._batching.rate:
            raise PrivacyError(
                "The batch size differs from the one that the noise was calibrated for."
            )
        if not ((left := self._trainer.steps_left) or self._may_idle):
            raise PrivacyError(f"The privacy budget {self._budget} of this run is spent.")
        steps = min(steps_per_round(batching, n_epoch, n_steps), left)
        self._units.check_unchanged()
        accountant_of(self._trainer).reserve(steps)  # one write for the round, and not one per step
        deadline, taken = time.monotonic() + (timeout or math.inf), 0
        for _ in tqdm.trange(steps, desc="Training round", unit=" steps", disable=not self.verbose):
            self.run_train_step(None)
            taken += 1
            if time.monotonic() > deadline:
                break
        # The time would follow the sizes of the secret batches.
        return {"n_epoch": -(-taken // batching.steps), "n_steps": taken, "t_spent": 0.0}

    def _gradients(self, batch: Any) -> dict[str, torch.Tensor]:
        """The trainer draws its own batch, as the accounting assumes."""
        self._module.train()
        return private_step(self._trainer)

    def _for_the_server(self, error: Exception) -> str:
        return for_the_server(error)
