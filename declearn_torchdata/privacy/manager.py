"""declearn's training manager, as a thin adapter over `PrivateTrainer`."""

import math
import time
from collections.abc import Callable
from typing import Any

import tqdm
from declearn import messaging
from declearn.model.torch import TorchModel, TorchVector
from declearn.training import TrainingManager

from ..errors import PrivacyError
from .accounting import BOUNDING_ACCOUNTANTS, Budget, Spent
from .ledger import Ledger
from .requests import count, poisson_batching, steps_per_round
from .trainer import PrivateTrainer, private_step, spending_of
from .units import Units


def for_the_server(error: Exception) -> str:
    """Word an error for the server. Only our refusals are known to hold no data."""
    if isinstance(error, PrivacyError):
        return f"The client refuses: {error}"
    return "The client hit an error, whose details are in its own log."


class PrivateTrainingManager(TrainingManager):
    """Takes each gradient from a `PrivateTrainer`, and hands it to declearn's optimiser."""

    def __init__(
        self,
        plain: TrainingManager,
        request: messaging.PrivacyRequest,
        units: Units,
        cap: Budget | None,
        ledger: Ledger,
    ) -> None:
        model = plain.model
        if not isinstance(model, TorchModel):
            raise PrivacyError("PrivateClient trains a declearn TorchModel only.")
        parts = plain.optim, plain.aggrg, units.data, plain.valid_data, plain.metrics
        super().__init__(model, *parts, verbose=plain.verbose)
        self.logger = plain.logger
        self.failure: Exception | None = None
        self._module, self._units = model._raw_model, units
        self._budget = Budget.parse(request.budget, "The server's budget")
        if not 0 < request.sclip_norm < math.inf:
            raise PrivacyError("The server's sclip_norm must be a positive number.")
        self._batching = poisson_batching(request.batches, units.count)
        per_round = steps_per_round(self._batching, request.n_epoch, request.n_steps)
        self._trainer = PrivateTrainer(
            self._module,
            model._loss_fn,
            units,
            batch_size=self._batching.batch_size,
            max_grad_norm=request.sclip_norm,
            steps=count("rounds", request.rounds) * per_round,
            epsilon=self._budget.epsilon,
            delta=self._budget.delta,
            accountant=request.accountant if request.accountant in BOUNDING_ACCOUNTANTS else "rdp",
            max_budget=cap,
            ledger=ledger,
            use_csprng=bool(request.use_csprng),
        )
        noise = self._trainer.noise_multiplier
        self.logger.info(
            "DP-SGD at %s per %s, with noise multiplier %.4g.", self._budget, units.name, noise
        )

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
        if not (left := self._trainer.steps_left):
            raise PrivacyError(f"The privacy budget {self._budget} of this run is spent.")
        steps = min(steps_per_round(batching, n_epoch, n_steps), left)
        self._units.check_unchanged()
        spending_of(self._trainer).reserve(steps)  # one write for the round, and not one per step
        deadline, taken = time.monotonic() + (timeout or math.inf), 0
        for _ in tqdm.trange(steps, desc="Training round", unit=" steps", disable=not self.verbose):
            self.run_train_step(None)
            taken += 1
            if time.monotonic() > deadline:
                break
        # The time would follow the sizes of the secret batches.
        return {"n_epoch": -(-taken // batching.steps), "n_steps": taken, "t_spent": 0.0}

    def run_train_step(self, batch: Any) -> None:
        """Take one private step. The trainer draws its own batch, as the accounting assumes."""
        self._module.train()
        self.optim.apply_gradients(self.model, TorchVector(private_step(self._trainer)))

    def training_round(self, message: messaging.TrainRequest) -> Any:
        return self._discreetly(self._training_round, message)

    def evaluation_round(self, message: messaging.EvaluationRequest) -> Any:
        return self._discreetly(self._evaluation_round, message)

    def _discreetly(self, run: Callable[[Any], Any], message: Any) -> Any:
        try:
            return run(message)
        except Exception as error:
            self.logger.error("Round %s failed: %s", message.round_i, error, exc_info=error)
            self.failure = error
            return messaging.Error(for_the_server(error))
