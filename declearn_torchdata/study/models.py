"""A study's model and loss, which every party builds alike from its own copy of the study."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import user_code
from ..errors import OptionError, show
from ..privacy.sgd.losses import ClassError, SquaredError, as_module
from ..sampling.global_rng import seeded_globals
from ..schema.schema import Schema, rules_of
from .definition import Study

MAX_WEIGHTS = 5_000_000
HIDDEN = 32


class TableModel(nn.Module):
    """A linear model, with a hidden layer beside it if `hidden` is set.

    Features are capped at `limit` and standardised by `mean` and `gain`. `offset` is a second bias.
    """

    limit: torch.Tensor
    mean: torch.Tensor
    gain: torch.Tensor
    offset: torch.Tensor

    def __init__(self, width: int, outputs: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("limit", torch.full([width], torch.finfo(torch.float32).max))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))
        self.register_buffer("offset", torch.zeros(outputs))
        self.linear, self.hidden = nn.Linear(width, outputs), None
        if hidden:
            first, last = nn.Linear(width, hidden), nn.Linear(hidden, outputs, bias=False)
            self.hidden = nn.Sequential(first, nn.ReLU(), last)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = (x.to(self.mean.dtype).clamp(-self.limit, self.limit) - self.mean) * self.gain
        output = self.linear(x) + self.offset
        return output if self.hidden is None else output + self.hidden(x)


def build_model(study: Study) -> tuple[nn.Module, nn.Module]:
    """Return the module as it starts, and the loss that a study's own model is trained by."""
    classes = len(study.target[1].class_names)
    width, outputs = len(feature_names(study.schema)), classes if classes > 2 else 1
    loss = ClassError() if classes else SquaredError()
    with seeded_globals(0):
        if study.factory is not None:
            return _own_model(study, width, outputs, loss)
        return TableModel(width, outputs, HIDDEN * (study.kind == "mlp")), loss


def trainable_weights(module: nn.Module) -> np.ndarray:
    return torch.cat([part.flatten().double() for part in _trainable(module)]).numpy()


def load_weights(module: nn.Module, weights: np.ndarray) -> None:
    parts = _trainable(module)
    if weights.shape != (sum(sizes := [part.numel() for part in parts]),):
        raise ValueError("the weights are not those of this model")
    for part, values in zip(parts, torch.tensor(weights).split(sizes), strict=True):
        part.copy_(values.view(part.shape))


def _trainable(module: nn.Module) -> list[torch.Tensor]:
    return [weights.detach() for weights in module.parameters() if weights.requires_grad]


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
