"""A study's model and loss, which every party builds alike from its own copy of the study."""

from collections.abc import Sequence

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

    It takes the inputs as the schema serves them. `sizes` has that of each vector among them, and 0
    for the matrix of `width` features. A vector is scaled to a norm of 1, moved by its part of
    `centre`, and scaled to 1 again. Its features come after the matrix's.
    """

    limit: torch.Tensor
    mean: torch.Tensor
    gain: torch.Tensor
    offset: torch.Tensor
    centre: torch.Tensor

    def __init__(self, width: int, outputs: int, hidden: int, sizes: Sequence[int] = (0,)) -> None:
        super().__init__()
        self.sizes, width = tuple(sizes), width + sum(sizes)
        if any(sizes):
            self.register_buffer("centre", torch.zeros(sum(sizes)))
        self.register_buffer("limit", torch.full([width], torch.finfo(torch.float32).max))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))
        self.register_buffer("offset", torch.zeros(outputs))
        self.linear, self.hidden = nn.Linear(width, outputs), None
        if hidden:
            first, last = nn.Linear(width, hidden), nn.Linear(hidden, outputs, bias=False)
            self.hidden = nn.Sequential(first, nn.ReLU(), last)

    def forward(self, x: torch.Tensor, *more: torch.Tensor) -> torch.Tensor:
        parts, start = list[torch.Tensor](), 0
        for size, given in zip(self.sizes, (x, *more), strict=True):
            values = given.to(self.mean.dtype)
            if size:
                offsets = _unit(values) - self.centre[start : (start := start + size)]
                parts.append(_unit(offsets) * values.abs().amax(-1, keepdim=True).sign())
            else:
                parts.insert(0, values)
        x = (torch.cat(parts, -1).clamp(-self.limit, self.limit) - self.mean) * self.gain
        output = self.linear(x) + self.offset
        return output if self.hidden is None else output + self.hidden(x)


def _unit(values: torch.Tensor) -> torch.Tensor:
    return nn.functional.normalize(values, dim=-1, eps=1e-30)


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
        rules = rules_of(study.schema, "x").values()
        sizes = [rule.shape[0] if rule.shape else 0 for rule in rules]
        sizes = [size for at, size in enumerate(sizes) if size or at == sizes.index(0)]
        return TableModel(width, outputs, HIDDEN * (study.kind == "mlp"), sizes), loss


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
    """Return a linear model's weights and bias, which hold for features within their limits.

    Those of vectors mean nothing one by one, and are left out.
    """
    if not isinstance(module, TableModel) or module.hidden is not None:
        return None
    weights = module.linear.weight.detach().double() * module.gain
    bias = module.linear.bias.detach() + module.offset - weights @ module.mean.double()
    return weights[:, : weights.shape[1] - sum(module.sizes)].numpy(), bias.numpy()


def vector_sizes(schema: Schema) -> dict[str, int]:
    return {name: rule.shape[0] for name, rule in rules_of(schema, "x").items() if rule.shape}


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
