"""The torch models that a site runs on its rows: its study's own, and those that it validates."""

import numpy as np

from ..errors import show, warn
from ..privacy.core.queries.model import OwnModel
from ..privacy.core.queries.predictors import HeldModel
from ..privacy.core.rows import Rows
from .definition import Study
from .models import build_model
from .own_model import OwnModelRunner, outputs_per_row, predicting, served, try_on
from .run_folder import load_model


class HeldModels:
    """A validated model comes from the site's own copy of its run. The server only names it."""

    def __init__(self, study: Study, columns: dict[str, np.ndarray]) -> None:
        self.own = OwnModelRunner(study, columns) if study.factory else None
        self._validated = {}
        for folder, model in study.models.items():
            if model.study.factory:
                warn(f"The model in {show(folder)} is code, which is run here on the rows.")
                schema = predicting(model.study.schema, model.study.target[0])
                module = load_model(model.study.folder)[1]
                assert module is not None
                try_on(columns, model.study, module, build_model(model.study)[1])
                self._validated[model.digest] = schema, module

    def outputs(self, model: OwnModel | HeldModel, rows: Rows) -> np.ndarray:
        if isinstance(model, HeldModel):
            schema, module = self._validated[model.digest]
            return outputs_per_row(module, served(schema, rows)[0]).double().numpy().T
        if self.own is None:
            raise ValueError("the study has no model of its own")
        return self.own.outputs(model, rows)
