"""Every kind of model that can be measured. Each has `outputs`, with a column for each row."""

import dataclasses

import numpy as np

from ..rows import Rows
from .forest import Forest
from .model import Network, OwnModel
from .public import Public


@dataclasses.dataclass(frozen=True)
class Constant(Public):
    """The baseline, which gives everybody the same outputs."""

    values: np.ndarray

    @property
    def widest(self) -> int:
        return len(self.values)

    def outputs(self, rows: Rows) -> np.ndarray:
        return self.values[:, None].repeat(len(rows), axis=1)


@dataclasses.dataclass(frozen=True)
class HeldModel(Public):
    """A finished run's own torch model, of which each site holds a copy with this digest."""

    digest: str

    def outputs(self, rows: Rows) -> np.ndarray:
        if rows.own_model is None:
            raise ValueError("the site holds no such model")
        return rows.own_model(self, rows)


Predictor = HeldModel | Network | Forest | OwnModel | Constant
