"""declearn's training loop, with a standard DP-SGD step."""

from collections.abc import Callable
from typing import Any

from declearn import messaging
from declearn.model.torch import TorchModel, TorchVector
from declearn.training import TrainingManager

from ..dataset import TorchDataset, plan_of
from ..errors import PrivacyError
from .clipping import fastest_exact
from .model_checks import vet_model
from .noise import Noise
from .sample_loss import Rows
from .spending import Spending


def for_the_server(error: Exception) -> str:
    """Word an error for the server. Only our refusals are known to hold no data."""
    if isinstance(error, PrivacyError):
        return f"The client refuses: {error}"
    return "The client hit an error, whose details are in its own log."


class PrivateTrainingManager(TrainingManager):
    """Clips per sample, adds noise to the sum, and only then calls declearn's optimiser."""

    def __init__(
        self, plain: TrainingManager, data: TorchDataset, spending: Spending, *, use_csprng: bool
    ) -> None:
        model = plain.model
        if not isinstance(model, TorchModel):
            raise PrivacyError("PrivateClient trains a declearn TorchModel only.")
        super().__init__(
            model,
            plain.optim,
            plain.aggrg,
            data,
            plain.valid_data,
            plain.metrics,
            verbose=plain.verbose,
        )
        self.logger = plain.logger
        self.failure: Exception | None = None
        self._spending = spending
        self._noise = Noise(cryptographic=use_csprng)
        self._module = model._raw_model
        row = Rows.of(plan_of(data).synthetic_row, self._module.device)
        self._module.train()
        sample_loss, trial = vet_model(self._module, model._loss_fn, row)
        self._parameters = sample_loss.trainable
        self._clipped_sum = fastest_exact(sample_loss, spending.clip_norm, trial)
        self.logger.info(
            "DP-SGD with noise multiplier %.4g, the %s accountant and %s gradients.",
            spending.noise_multiplier,
            spending.accountant,
            self._clipped_sum.method.name.lower(),
        )

    def get_privacy_spent(self) -> tuple[float, float]:
        """Return `(epsilon, delta)` for the steps so far, the ledger's other runs included."""
        return self._spending.spent()

    def get_noise_multiplier(self) -> float:
        """Return the noise's standard deviation, in units of the clip norm."""
        return self._spending.noise_multiplier

    def run_train_step(self, batch: Any) -> None:
        spending = self._spending
        spending.take_step()
        self._module.train()
        totals = self._clipped_sum(Rows.of(batch, self._module.device))
        deviation = spending.noise_multiplier * spending.clip_norm
        gradients = {}
        for name, total in totals.items():
            noisy = self._noise.sample(total.shape).mul_(deviation).add_(total.cpu())
            # The expected size is public; the real one is not.
            gradients[name] = noisy.div_(spending.batching.batch_size).to(self._parameters[name])
        self.optim.apply_gradients(self.model, TorchVector(gradients))

    def training_round(self, message: messaging.TrainRequest) -> Any:
        return self._discreetly(self._private_round, message)

    def evaluation_round(self, message: messaging.EvaluationRequest) -> Any:
        return self._discreetly(self._evaluation_round, message)

    def _private_round(self, message: messaging.TrainRequest) -> messaging.TrainReply:
        n_samples = self.train_data.get_data_specs().n_samples
        self._spending.start_round(message.batches, n_samples, message.n_epoch, message.n_steps)
        reply = self._training_round(message)
        reply.t_spent = 0.0  # it follows the sizes of the secret batches
        return reply

    def _discreetly(self, run: Callable[[Any], Any], message: Any) -> Any:
        try:
            return run(message)
        except Exception as error:
            self.logger.error("Round %s failed: %s", message.round_i, error, exc_info=error)
            self.failure = error
            return messaging.Error(for_the_server(error))
