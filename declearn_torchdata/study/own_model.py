"""A study's own torch model at a site: its outputs for each row alone, and its private steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ..batching.per_row import Group
from ..errors import PrivacyError, warn
from ..privacy.core.accounting import Steps
from ..privacy.core.queries.model import OwnModel
from ..privacy.core.rows import Rows
from ..privacy.sgd import sample_loss
from ..privacy.sgd.model_checks import vet_model
from ..privacy.sgd.trainer import PrivateTrainer, survive_errors
from ..privacy.sgd.units import Units
from ..sampling.by_person import Persons
from ..sampling.entropy import KeyStream, secret_key
from ..sampling.secret_rng import secret_globals
from ..schema.schema import Schema, rules_of
from .definition import Study
from .factory import example_inputs
from .messages import LocalSteps
from .methods.scaling import Scaling
from .models import build_model, load_weights, trainable_weights

_ROWS_DRAWN = 8  # of one person, in one step


class OwnModelRunner:
    """Numbers from the server can fill in the schema and the weights, and nothing else."""

    def __init__(self, study: Study, columns: dict[str, np.ndarray]) -> None:
        self._scaling, (self._module, self._loss) = Scaling(study.schema), build_model(study)
        self._target = study.target[0]
        self._fitted, self._loaded = (
            predicting(study.schema, self._target),
            OwnModel(np.zeros(0), np.zeros(0)),
        )
        try_on(columns, study, self._module, self._loss)

    def load(self, model: OwnModel) -> None:
        if model is not self._loaded:
            self._fitted = predicting(self._scaling.statistics(model.estimate).schema, self._target)
            load_weights(self._module, model.weights)
            self._loaded = model

    def outputs(self, model: OwnModel, rows: Rows) -> np.ndarray:
        self.load(model)
        return outputs_per_row(self._module, served(self._fitted, rows)[0]).double().numpy().T

    def train(self, request: LocalSteps, rows: Rows, steps: Steps) -> np.ndarray:
        self.load(request.model)
        self._loaded = OwnModel(np.zeros(0), np.zeros(0))
        trainer = PrivateTrainer(
            self._module.train(),
            self._loss,
            _Drawn(self._fitted, rows, request, steps.sample_rate),
            batch_size=min(request.batch_size, request.persons),
            max_grad_norm=1,
            steps=steps.steps,
            noise_multiplier=steps.noise_multiplier,
            use_csprng=True,
        )
        survive_errors(trainer, _warn_of_failure)
        for taken in trainer.gradients():
            with torch.no_grad():
                for weight in self._module.parameters():
                    if weight.requires_grad and weight.grad is not None:
                        weight.sub_(weight.grad, alpha=request.learning_rates[taken - 1])
        return np.nan_to_num(trainable_weights(self._module)).clip(-1e30, 1e30)


def try_on(
    columns: dict[str, np.ndarray], study: Study, module: nn.Module, loss: nn.Module
) -> None:
    """Refuse a model that fails on this export's types or mixes rows, before anything is spent."""
    schema, count = predicting(study.schema, y := study.target[0]), len(columns[f"y.{y}"])
    rows = Rows(columns, np.arange(count), np.ones(count, int))
    made_up = sample_loss.Rows(*_made_up(schema, rows))
    example_inputs(module, study, [part.dtype for part in made_up.inputs])
    vet_model(module, loss, made_up)
    # An id that the model has no embedding for is warned of.
    ids = [v for v in columns.values() if v.ndim > 1 and v.dtype.kind in "iu" and v.size]
    if extremes := [at // v[0].size for v in ids for at in (v.argmin(), v.argmax())]:
        outputs_per_row(module, served(schema, rows.take(np.array(extremes)))[0])


class _Drawn(Units):
    """Persons who are drawn at a public rate. Their true number shapes nothing."""

    def __init__(self, schema: Schema, rows: Rows, request: LocalSteps, rate: float) -> None:
        self._schema, self._rows, self._max_rows, self._rate = schema, rows, request.max_rows, rate
        self._persons = Persons(rows.persons, range(rows.persons.max(initial=0) + 1))
        self.name, self.count = "person", request.persons

    @property
    def synthetic_row(self) -> Any:
        return _made_up(self._schema, self._rows)

    def check_unchanged(self) -> None:
        pass

    def draws(self, batch_size: int, **_: Any) -> Iterator[list[Group]]:
        assert self._persons is not None
        while True:
            stream = KeyStream(secret_key())
            drawn = np.flatnonzero(stream.uniform(len(self._persons)) < self._rate)
            rows = self._rows.take(picked := self._persons.draw_rows(drawn, _ROWS_DRAWN, stream))
            x, y, w = served(self._schema, rows)
            w *= torch.from_numpy(np.minimum(rows.rows_of_person / self._max_rows, 1))
            yield [Group((x, y, w), picked)] * bool(len(rows))


def predicting(schema: Schema, target: str) -> Schema:
    table = schema.to_dict()
    return Schema(table | {"y": {target: table["y"][target]}})


def served(schema: Schema, rows: Rows) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]:
    """Return the batch that `TorchDataset` would serve, with a weight for every row."""
    inputs: list[list[np.ndarray]] = []
    scalars: list[np.ndarray] = []
    for name, rule in rules_of(schema, "x").items():
        values = rows.columns[f"x.{name}"]
        inputs += [[values]] if rule.shape else [scalars] * (not scalars)
        if rule.categories:
            scalars.append(values[:, None] == np.arange(len(rule.feature_names(name))))
        elif not rule.shape:
            scaled = np.nan_to_num((values[:, None] - rule.scaling[0]) / rule.scaling[1])
            scalars += [scaled, np.isnan(values[:, None])][: 1 + (rule.missing == "flag")]
    x = [np.hstack(p, dtype=np.float32) if p is scalars else p[0].copy() for p in inputs]
    ((name, rule),) = rules_of(schema, "y").items()
    y, w = torch.tensor(rows.columns[f"y.{name}"]), torch.ones(len(rows))
    if rule.is_quantity:
        y = ((y - rule.scaling[0]) / rule.scaling[1]).float()
    elif rule.weights:
        w = torch.tensor(rule.class_weights())[y]
    return list(map(torch.from_numpy, x)), y, w


def _made_up(schema: Schema, rows: Rows) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]:
    """Return one row of the types that `rows` have, and with none of their values."""
    x, y, w = served(schema, rows.take(np.zeros(0, int)))
    return [part.new_ones(1, *part.shape[1:]) for part in x], y.new_zeros(1), w.new_ones(1)


def outputs_per_row(module: nn.Module, inputs: list[torch.Tensor]) -> torch.Tensor:
    """Return a row of outputs for each row. The model never sees two rows, and keeps no trace.

    A row on which it raises gets NaN. A server could choose weights that fail on one person alone.
    Under `vmap` it would be faster, but a row's rounding would depend on the rows beside it.
    """
    one = sample_loss.SampleLoss(module.eval(), nn.Identity(), copies=2)

    def output(*row: torch.Tensor) -> torch.Tensor:
        return one.output(sample_loss.Rows(list(row), None, None)).reshape(one.copies, -1)[0]

    with torch.no_grad(), secret_globals():
        unknown = output(*(part.new_zeros(part.shape[1:]) for part in inputs)) * torch.nan

        def forgiving(*row: torch.Tensor) -> torch.Tensor:
            try:
                return output(*row).view_as(unknown)
            except PrivacyError:
                raise
            except Exception as error:
                _warn_of_failure(error)
                return unknown

        return torch.stack([unknown, *map(forgiving, *inputs)])[1:]


def _warn_of_failure(error: Exception) -> None:
    warn(
        "The model fails on some rows, which teach it nothing and distort its measures: "
        f"{type(error).__name__}: {error}"
    )
