"""Every kind of model that can be measured. Each has `outputs`, with a column for each row."""

import dataclasses

import numpy as np

from ..rows import Rows
from .model import Network, OwnModel
from .public import Public


@dataclasses.dataclass(frozen=True)
class Constant(Public):
    """The baseline, which gives everybody the same outputs."""

    values: np.ndarray

    def outputs(self, rows: Rows) -> np.ndarray:
        return self.values[:, None].repeat(len(rows), axis=1)


Predictor = Network | OwnModel | Constant
