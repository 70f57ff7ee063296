"""declearn's training manager, with true metrics and a step that any model can take."""

from collections.abc import Callable
from typing import Any

import torch
from declearn import messaging
from declearn.dataset import Dataset
from declearn.model.torch import TorchModel, TorchVector
from declearn.training import TrainingManager

from ...columns.tree import map_leaves
from ...errors import OptionError
from ...privacy.sgd.sample_loss import Rows
from .declearn_hooks import HookedManager, loss_of, loss_on_device, module_of
from .metrics import HeldOutMetrics, Loss, per_row


class Manager(HookedManager):
    """Its client sets `between_steps`, which may raise to end a round, and `on_failure`."""

    model: TorchModel

    def __init__(self, plain: TrainingManager, train_data: Dataset) -> None:
        parts = plain.model, plain.optim, plain.aggrg, train_data, plain.valid_data, plain.metrics
        super().__init__(*parts, verbose=plain.verbose)
        self.logger = plain.logger
        self.between_steps: Callable[[], None] = lambda: None
        self.on_failure: Callable[[Exception], None] = lambda _: None
        self._module = module_of(self.model)
        # declearn's own takes one tensor of labels, and one of outputs.
        self.model.compute_batch_predictions = self._predictions  # type: ignore[method-assign]
        asked = [metric for metric in self.metrics.metrics if metric.name != Loss.name]
        self.metrics.metrics = [*asked, Loss(loss_of(self.model))]

    def add_metrics(self, score_bins: int) -> None:
        data = self.valid_data or self.train_data
        self.metrics.metrics.append(HeldOutMetrics(self.model, data, score_bins))

    def _predictions(self, batch: Any) -> Any:
        inputs, y, w, _ = Rows.of(batch, self._module.device)
        if y is None:
            raise OptionError("Each round is evaluated, which needs labels.")
        with torch.no_grad():
            output = self._module.eval()(*inputs)
        return map_leaves(lambda t: t if t is None else t.numpy(force=True), (y, output, w))

    def run_train_step(self, batch: Any) -> None:
        self.between_steps()
        self.optim.apply_gradients(self.model, TorchVector(self._gradients(batch)))

    def _gradients(self, batch: Any) -> dict[str, torch.Tensor]:
        inputs, y, w, _ = Rows.of(batch, self._module.device)
        losses = loss_on_device(self.model)(self._module.train()(*inputs), y)
        if w is not None:
            losses = (losses * per_row(w, losses)).to(losses.dtype)
        self._module.zero_grad()
        losses.mean().backward()
        return {  # a layer that this batch does not use has no gradient
            name: torch.zeros_like(p) if p.grad is None else p.grad.detach()
            for name, p in self._module.named_parameters()
            if p.requires_grad
        }

    def training_round(self, message: messaging.TrainRequest) -> Any:
        return self._reporting(self._train, message)

    def evaluation_round(self, message: messaging.EvaluationRequest) -> Any:
        return self._reporting(self._evaluate, message)

    def _reporting(self, run: Callable[[Any], Any], message: Any) -> Any:
        try:
            return run(message)
        except Exception as error:
            self.logger.error("Round %s failed: %s", message.round_i, error, exc_info=error)
            self.on_failure(error)
            return messaging.Error(self._for_the_server(error))

    def _for_the_server(self, error: Exception) -> str:
        return repr(error)
