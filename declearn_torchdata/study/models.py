"""A study's model and loss, which every party builds alike from its own copy of the study."""

import numpy as np
import torch
from torch import nn

from ..privacy.sgd.losses import ClassError, SquaredError
from ..sampling.global_rng import seeded_globals
from ..schema.schema import Schema, rules_of
from .definition import Study
from .factory import own_model
from .methods.trees import TreeModel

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
            return own_model(study, width, outputs, loss)
        if study.kind == "trees":
            return TreeModel(study, outputs), loss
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
