"""What the server and each site build alike from their own copy of the study."""

import dataclasses

import numpy as np
import torch

from ..privacy.sgd.model_checks import vet_model
from ..privacy.sgd.sample_loss import Rows
from .file import Study
from .messages import Message
from .models import build_model, input_shapes
from .scaling import Scaling


class Party:
    """Numbers from another party can fill in the schema and the weights, and nothing else."""

    def __init__(self, study: Study) -> None:
        self.study = self.fitted = study
        self.scaling = Scaling(study.schema)
        self.module, self.loss = build_model(study)
        row = [torch.zeros(1, *shape) for shape in input_shapes(study.schema)]
        y = torch.zeros(1, dtype=torch.float32 if study.target[1].is_quantity else torch.int64)
        vet_model(self.module, self.loss, Rows(row, y, None))  # before anything is spent
        self._estimate: np.ndarray | None = None

    def fit(self, estimate: np.ndarray) -> bool:
        """Take up the statistics. Return whether they are new, and so the module is too."""
        if self._estimate is not None and np.array_equal(estimate, self._estimate):
            return False
        self.fitted = dataclasses.replace(self.study, schema=self.scaling.fitted(estimate))
        (self.module, self.loss), self._estimate = build_model(self.study, estimate), estimate
        return True

    def _trainable(self) -> list[torch.Tensor]:
        return [weights.detach() for weights in self.module.parameters() if weights.requires_grad]

    def weights(self) -> np.ndarray:
        return torch.cat([part.flatten().double() for part in self._trainable()]).numpy()

    def load(self, weights: np.ndarray) -> None:
        parts = self._trainable()
        for part, values in zip(
            parts, torch.tensor(weights).split([part.numel() for part in parts]), strict=True
        ):
            part.copy_(values.view(part.shape))

    def read_weights(self, message: Message) -> np.ndarray:
        return message.numbers("weights", sum(part.numel() for part in self._trainable()))

    def read_estimate(self, message: Message) -> np.ndarray:
        return message.numbers("estimate", len(self.scaling.first_estimate()))
