"""A small model that runs on any batch, for trying a federation out."""

import math
from collections.abc import Sequence

import torch
from torch import nn

_HIDDEN = 64
_IMAGE_SIDE = 16
_MAX_FEATURES = 1024
_SIGNAL_POINTS = 64

Shape = tuple[int | None, ...]


class Features(nn.Module):
    """Flattens each input to a fixed width, by averaging where it is large or varies."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.shapes = list(shapes)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.cat(list(map(_flatten, inputs, self.shapes)), dim=1)


def _flatten(values: torch.Tensor, shape: Shape) -> torch.Tensor:
    values = values.float()
    sizes = [size for size in shape if size is not None]
    if len(sizes) == len(shape) and (len(shape) < 2 or math.prod(sizes) <= _MAX_FEATURES):
        return values.reshape(len(values), -1)
    if len(shape) == 3 and shape[0] is not None:
        return nn.functional.adaptive_avg_pool2d(values, _IMAGE_SIDE).flatten(1)
    return nn.functional.adaptive_avg_pool1d(values.flatten(1)[:, None], _SIGNAL_POINTS)[:, 0]


class DefaultModel(nn.Module):
    """Standardises features as `example` has them. Then one layer under DP, and two otherwise.

    Noise grows with the number of weights, so a small private run learns more with fewer.
    `unit` is a quantity's centre and scale, which put the output in the quantity's own unit.
    """

    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self,
        features: Features,
        example: torch.Tensor,
        outputs: int,
        private: bool,
        unit: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        self.features, self.unit = features, unit
        self.register_buffer("centre", example.mean(dim=0))
        deviation = example.std(dim=0, correction=0)
        self.register_buffer("scale", torch.where(deviation > 0, deviation, 1))
        self.head = head(example.shape[1], outputs, private=private)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        output = self.head((self.features(*inputs) - self.centre) / self.scale)
        if self.unit is None:
            return output
        centre, scale = self.unit
        return output.double() * scale + centre  # float32 would lose a small spread around it


def head(width: int, outputs: int, *, private: bool) -> nn.Module:
    if not private:
        return nn.Sequential(nn.Linear(width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, outputs))
    layer = nn.Linear(width, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
