"""A study's model and loss, which every party builds alike from its own copy of the study."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import user_code
from ..errors import OptionError, show
from ..integrations.declearn.default_model import ClassError, SquaredError
from ..privacy.sgd.losses import as_module
from ..sampling.global_rng import seeded_globals
from ..schema.schema import Schema, rules_of
from .file import Study
from .scaling import Scaling

MAX_WEIGHTS = 5_000_000
_HIDDEN = 32
_LEAST_VARIANCE = 0.04  # added to a field's, so that a rare category is not blown up without end
_FLATTEST = 0.1  # a class that is rare overall may be common at one site


class TableModel(nn.Module):
    """A linear model, with a hidden layer beside it if `hidden` is set.

    Features are capped at `limit` and standardised by `mean` and `gain`. The output starts from
    `offset`. `curvature` is about that of the mean loss along a weight, which bounds a safe step.
    """

    limit: torch.Tensor
    mean: torch.Tensor
    gain: torch.Tensor
    offset: torch.Tensor
    curvature: torch.Tensor

    def __init__(self, width: int, outputs: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("limit", torch.full([width], torch.finfo(torch.float32).max))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))
        self.register_buffer("offset", torch.zeros(outputs))
        self.register_buffer("curvature", torch.ones(()))
        self.linear = nn.Linear(width, outputs)
        nn.init.zeros_(self.linear.weight)
        # At exactly 0, the trainer's made-up rows give no gradient to check its fastest method on.
        nn.init.constant_(self.linear.bias, 1e-3)
        self.hidden = _hidden_layer(width, hidden, outputs) if hidden else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = (x.to(self.mean.dtype).clamp(-self.limit, self.limit) - self.mean) * self.gain
        output = self.linear(x) + self.offset
        if self.hidden is not None:
            output = output + self.hidden(x)
        # The value stays, and its gradient is divided by the row's length. Clipping would bound it
        # too, but by a factor that depends on the label, which biases the probabilities.
        shrink = (1 + x.square().sum(dim=1, keepdim=True)).rsqrt()
        return output.detach() + (output - output.detach()) * shrink


def _hidden_layer(width: int, hidden: int, outputs: int) -> nn.Module:
    first, last = nn.Linear(width, hidden), nn.Linear(hidden, outputs, bias=False)
    return nn.Sequential(first, nn.ReLU(), last)


class BoundedLogLoss(nn.Module):
    """A loss for two classes whose slope is 1 for every row on the wrong side, and never more.

    The slope is the log loss's divided by the larger probability. So the best output is still the
    log odds, and each row that has something to teach uses the whole clip norm.
    """

    def forward(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        margin = output.reshape(-1) * (2 * target.reshape(-1).to(output.dtype) - 1)
        return torch.where(margin > 0, (-margin.abs()).exp(), 1 - margin)


def build_model(study: Study, estimate: np.ndarray | None = None) -> tuple[nn.Module, nn.Module]:
    """Return the module and its loss. What follows from `estimate` is in the module's buffers."""
    classes = len(study.target[1].class_names)
    width, outputs = len(feature_names(study.schema)), classes if classes > 2 else 1
    loss = ClassError() if classes else SquaredError()
    with seeded_globals(0):
        if study.factory is not None:
            return _own_model(study, width, outputs, loss)
        module = TableModel(width, outputs, _HIDDEN * (study.kind == "mlp"))
    scaling = Scaling(study.schema)
    known = scaling.first_estimate() if estimate is None else estimate
    for name, values in _buffers(scaling, known).items():
        module.get_buffer(name).copy_(torch.as_tensor(values))
    return module, BoundedLogLoss() if classes == 2 else loss


def _buffers(scaling: Scaling, estimate: np.ndarray) -> dict[str, Any]:
    schema, means = scaling.fitted(estimate), scaling.feature_means(estimate)
    gains: list[float] = []
    for name, rule in rules_of(schema, "x").items():
        gains += [1.0] * rule.is_quantity
        shares = means[len(gains) :][: len(rule.feature_names(name)) - rule.is_quantity]
        # A field's 0/1 features together get about the variance of one quantity.
        gains += [(shares @ (1 - shares) + _LEAST_VARIANCE) ** -0.5] * len(shares)
    offset, slope = np.zeros(1), 2.0
    (target,) = rules_of(schema, "y").values()
    if target.classes:
        masses = scaling.class_shares(estimate) * (target.class_weights() if target.weights else 1)
        logits = np.log(masses.clip(1e-9))
        offset = np.diff(logits) if len(logits) == 2 else logits - logits.max()
        slope = max(masses.min() if len(logits) == 2 else masses.max() / 2, _FLATTEST)
    return {
        "limit": scaling.feature_limits(),
        "mean": means,
        "gain": gains,
        "offset": offset,
        "curvature": slope / row_length(schema),
    }


def row_length(schema: Schema) -> float:
    """Return the usual norm of a standardised row, with the 1 that the bias multiplies."""
    return math.sqrt(len(rules_of(schema, "x")) + 1)


def linear_weights(module: nn.Module) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a linear model's weights and bias, which hold for features within their limits."""
    if not isinstance(module, TableModel) or module.hidden is not None:
        return None
    weights = module.linear.weight.detach().double() * module.gain
    bias = module.linear.bias.detach() + module.offset - weights @ module.mean.double()
    return weights.numpy(), bias.numpy()


def feature_names(schema: Schema) -> list[str]:
    """Return the names of the columns in the matrix of fields without a shape."""
    scalars = [(name, rule) for name, rule in rules_of(schema, "x").items() if not rule.shape]
    return [feature for name, rule in scalars for feature in rule.feature_names(name)]


def input_shapes(schema: Schema) -> list[tuple[int, ...]]:
    """Return the shape of a row in each input. The matrix stands where its first field does."""
    shapes = [tuple(rule.shape or ()) for rule in rules_of(schema, "x").values()]
    if () in shapes:
        shapes[shapes.index(())] = (len(feature_names(schema)),)
    return [shape for shape in shapes if shape]


def _own_model(
    study: Study, width: int, outputs: int, loss: nn.Module
) -> tuple[nn.Module, nn.Module]:
    name, function = show(study.factory), str(study.factory).rpartition(":")[2]
    target = f"{study.factory_file}:{function}"
    try:
        with user_code.loaded(target) as factory:
            made = factory(width, outputs) if _needs_arguments(factory) else factory()
    except Exception as error:
        raise OptionError(
            f"The factory {name} failed with {type(error).__name__}: {error}. It must be a "
            "function of no argument, or of (features, outputs)."
        ) from error
    module, own_loss = made if isinstance(made, tuple) and len(made) == 2 else (made, loss)
    if not (isinstance(module, nn.Module) and callable(own_loss)):
        raise OptionError(
            f"The factory {name} returned a {type(made).__name__}. "
            "Return a torch module, or (module, loss)."
        )
    _check_output(module, study, outputs)
    count = sum(p.numel() for p in module.parameters() if p.requires_grad)
    if not 0 < count <= MAX_WEIGHTS:
        raise OptionError(
            f"The model of {name} has {count:,} trainable weights, and a study takes from 1 to "
            f"{MAX_WEIGHTS:,}. Change its size, or the layers that are frozen."
        )
    return module, as_module(own_loss)


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def _check_output(module: nn.Module, study: Study, outputs: int) -> None:
    shapes, name = input_shapes(study.schema), show(study.factory)
    modes = {layer: layer.training for layer in module.modules()}
    try:
        with torch.no_grad():
            output = module.eval()(*(torch.zeros(2, *shape) for shape in shapes))
    except Exception as error:
        raise OptionError(
            f"The model of {name} fails on inputs of shape "
            f"{', '.join(str(['rows', *shape]) for shape in shapes)}: {error}"
        ) from error
    finally:
        for layer, training in modes.items():
            layer.training = training
    fitting = [(2, len(study.target[1].class_names) or 1), *[(2, 1), (2,)] * (outputs == 1)]
    if not isinstance(output, torch.Tensor) or output.shape not in fitting:
        found = list(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
        raise OptionError(
            f"For 2 rows, the model of {name} gives {found}, but the target needs "
            f"{[2, outputs]}. Change its last layer."
        )
