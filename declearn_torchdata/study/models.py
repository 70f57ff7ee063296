"""A study's model and loss, which every party builds alike from its own copy of the study."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import user_code
from ..errors import OptionError, show
from ..federation.default_model import ClassError, SquaredError
from ..privacy.losses import as_module
from ..sampling.global_rng import seeded_globals
from ..schema.schema import Schema, rules_of
from .file import Study
from .scaling import Scaling, features_of

MOST_WEIGHTS = 5_000_000
_HIDDEN = 32


class TableModel(nn.Module):
    """A linear model that starts from `offset`, with a hidden layer beside it if `hidden` is set.

    Features are capped at `limit`, so that an outlier cannot swamp a person's clipped gradient,
    and centred on `mean`, which takes the part that all persons share out of that gradient.
    """

    mean: torch.Tensor
    limit: torch.Tensor
    offset: torch.Tensor

    def __init__(self, width: int, outputs: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("limit", torch.full([width], torch.finfo(torch.float32).max))
        self.register_buffer("offset", torch.zeros(outputs))
        self.linear = nn.Linear(width, outputs)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        self.hidden = _hidden_layer(width, hidden, outputs) if hidden else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.to(self.mean.dtype).clamp(-self.limit, self.limit) - self.mean
        output = self.linear(x) + self.offset
        return output if self.hidden is None else output + self.hidden(x)


def _hidden_layer(width: int, hidden: int, outputs: int) -> nn.Module:
    first, last = nn.Linear(width, hidden), nn.Linear(hidden, outputs, bias=False)
    nn.init.zeros_(last.weight)
    return nn.Sequential(first, nn.ReLU(), last)


def build_model(study: Study, estimate: np.ndarray | None = None) -> tuple[nn.Module, nn.Module]:
    """Return the module and its loss. What follows from `estimate` is in the module's buffers."""
    classes = len(study.target[1].class_names)
    width, outputs = len(feature_names(study.schema)), classes if classes > 2 else 1
    loss = ClassError() if classes else SquaredError()
    with seeded_globals(0):
        if study.factory is not None:
            return _own_model(study, width, outputs, loss)
        module = TableModel(width, outputs, _HIDDEN * (study.kind == "mlp"))
    if estimate is not None:
        scaling = Scaling(study.schema)
        module.mean.copy_(torch.from_numpy(scaling.feature_means(estimate)))
        module.limit.copy_(torch.from_numpy(scaling.feature_limits()))
        if classes:
            module.offset.copy_(torch.from_numpy(_prior_logits(scaling, estimate)))
    return module, loss


def _prior_logits(scaling: Scaling, estimate: np.ndarray) -> np.ndarray:
    """The best guess without features. A rare class would spend many steps on reaching it."""
    shares, (rule,) = (
        scaling.class_shares(estimate),
        rules_of(scaling.fitted(estimate), "y").values(),
    )
    logits = np.log(np.maximum(shares * (rule.class_weights() if rule.weights else 1), 1e-9))
    return np.diff(logits) if len(logits) == 2 else logits - logits.max()


def linear_weights(module: nn.Module) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a linear model's weights and bias, which hold for features within their limits."""
    if not isinstance(module, TableModel) or module.hidden is not None:
        return None
    weights = module.linear.weight.detach().double()
    bias = module.linear.bias.detach() + module.offset - weights @ module.mean.double()
    return weights.numpy(), bias.numpy()


def feature_names(schema: Schema) -> list[str]:
    """Return the names of the columns in the matrix of fields without a shape."""
    scalars = [(name, rule) for name, rule in rules_of(schema, "x").items() if not rule.shape]
    return [feature for name, rule in scalars for feature in features_of(name, rule)]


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
    if not 0 < count <= MOST_WEIGHTS:
        raise OptionError(
            f"The model of {name} has {count:,} trainable weights, and a study takes from 1 to "
            f"{MOST_WEIGHTS:,}. Change its size, or the layers that are frozen."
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
    fitting = {outputs, len(study.target[1].class_names) or 1}
    if not isinstance(output, torch.Tensor) or output.shape not in [(2, n) for n in fitting]:
        found = list(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
        raise OptionError(
            f"For 2 rows, the model of {name} gives {found}, but the target needs "
            f"{[2, outputs]}. Change its last layer."
        )
