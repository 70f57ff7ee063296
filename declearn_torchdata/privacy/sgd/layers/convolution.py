"""A convolution is a linear map of patches. Its gradient stays as factors where that is cheaper.

This is mixed ghost clipping (Bu, Mao and Xu, 2022, arXiv 2205.10683).
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..gradients import Full, LinearFactors, PerSample, UnitRows, keeps_factors
from ..tape import NoRule, Tape, Weight

_COST_OF_PATCHES = 3  # against plain factors, since they must first be copied out of the image
_FEW_POSITIONS = 64  # up to which a product of patches beats a grouped convolution
_CHANNELS_A_POSITION = 32  # from which it beats a plain one too


class _Geometry(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def weight_gradient(self, x: torch.Tensor, back: torch.Tensor, shape: Sequence[int]) -> Any:
        like, zeros = x.new_empty(1).expand(*shape), [0] * len(self.stride)
        return torch.ops.aten.convolution_backward(
            back, x, like, None, *self[:3], False, zeros, self.groups, [False, True, False]
        )[1]


@dataclasses.dataclass
class ConvolutionFactors:
    x: torch.Tensor  # (batch, images of a sample, channels, *space)
    backprops: torch.Tensor  # likewise
    shape: torch.Size
    geometry: _Geometry

    def cheapest(self) -> PerSample:
        positions = self.backprops[0, :, 0].numel()
        if self.geometry.groups > 1:
            return Full(self.dense())
        if keeps_factors(_COST_OF_PATCHES * positions, self.shape[1:].numel(), self.shape[0]):
            return self
        if positions > _FEW_POSITIONS:
            return Full(self.dense())
        gradients = self._as_linear(self.x).dense().unflatten(2, (*self.shape[2:], -1))
        return Full(gradients.movedim(-1, 2).contiguous())

    def dense(self) -> torch.Tensor:
        """Each sample is one group of a wider convolution."""
        x, back = (part.transpose(0, 1).flatten(1, 2) for part in (self.x, self.backprops))
        wider = self.geometry._replace(groups=self.geometry.groups * len(self.x))
        shape = len(self.x) * self.shape[0], *self.shape[1:]
        return wider.weight_gradient(x, back.to(x.dtype), shape).unflatten(0, (len(self.x), -1))

    def _as_linear(self, x: torch.Tensor) -> LinearFactors:
        """A patch has its channels last, which is the quickest to copy."""
        stride, padding, dilation, _ = self.geometry
        sides = [0, 0, *(side for width in reversed(padding) for side in (width, width))]
        patches = F.pad(x.movedim(2, -1), sides).contiguous()
        for axis, size in enumerate(self.shape[2:]):
            reach = dilation[axis] * (size - 1) + 1
            patches = patches.unfold(2 + axis, reach, stride[axis])[..., :: dilation[axis]]
        patches = patches.movedim(2 + len(stride), -1).reshape(len(x), -1, self.shape[1:].numel())
        return LinearFactors(patches, self.backprops.movedim(2, -1).flatten(1, -2))

    def squared_norms(self, units: UnitRows | None = None) -> torch.Tensor:
        return self._as_linear(self.x).squared_norms(units)

    def weighted_sum(self, scales: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        if _CHANNELS_A_POSITION * self.backprops[0, :, 0].numel() <= self.shape[0]:
            linear = self._as_linear(self.x)
            patches = linear.activations.unflatten(2, (-1, self.shape[1])).mT.flatten(2)
            return (
                LinearFactors(patches, linear.backprops).weighted_sum(scales, rows).view(self.shape)
            )
        kind = torch.promote_types(self.x.dtype, torch.float32)
        scales = scales.to(kind).view(-1, *[1] * (self.x.ndim - 1))
        x, back = self.x[rows].to(kind), self.backprops[rows] * scales
        if not len(x):
            return x.new_zeros(self.shape)
        return self.geometry.weight_gradient(x.flatten(0, 1), back.flatten(0, 1), self.shape)


def convolution(
    convolve: Any,
    tape: Tape,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> torch.Tensor:
    """A layer with another padding mode has padded its input already."""
    kernel, shift, axes = tape.weight(weight), tape.optional(bias), weight.ndim - 2
    stride, dilation = _per_axis(stride, axes), _per_axis(dilation, axes)
    if padding == "same":
        totals = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        padding, odd = [total // 2 for total in totals], [total % 2 for total in totals]
        if any(odd):
            input = F.pad(input, [side for more in reversed(odd) for side in (0, more)])
    geometry = _Geometry(
        stride, _per_axis(0 if padding == "valid" else padding, axes), dilation, groups
    )

    return _tapped(tape, input, kernel, shift, geometry, lambda *given: convolve(*given, *geometry))


def transposed(
    convolve: Any,
    tape: Tape,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> torch.Tensor:
    """Its weight's gradient is a convolution's, with the input and the backprops swapped."""
    kernel, shift = tape.weight(weight), tape.optional(bias)
    stride, padding, extra, dilation = (
        _per_axis(value, weight.ndim - 2) for value in (stride, padding, output_padding, dilation)
    )
    if any(map(operator.ge, extra, stride)):  # that convolution would have a position too many
        raise NoRule

    def apply(*given: Any) -> torch.Tensor:
        return convolve(*given, stride, padding, extra, groups, dilation)

    geometry = _Geometry(stride, padding, dilation, groups)
    return _tapped(tape, input, kernel, shift, geometry, apply, order=reversed)


def _tapped(
    tape: Tape,
    input: torch.Tensor,
    kernel: Weight,
    shift: Weight | None,
    geometry: _Geometry,
    apply: Callable[..., torch.Tensor],
    order: Callable[..., Any] = tuple,
) -> torch.Tensor:
    if not input.numel() or not (kernel.name or (shift and shift.name)):
        raise NoRule
    axes = len(geometry.stride)

    def compute(x: torch.Tensor) -> torch.Tensor:
        images = x.reshape(-1, *x.shape[-axes - 1 :])

        def on_gradient(gradient: torch.Tensor) -> None:
            given, back = (part.unflatten(0, (len(x), -1)) for part in (images.detach(), gradient))
            wide, narrow = order((given, back))
            factors = ConvolutionFactors(wide, narrow, kernel.value.shape, geometry)
            tape.add(kernel, factors.cheapest)
            tape.add(shift, lambda: Full(back.sum(dim=(1, *range(3, back.ndim)))))

        output = apply(images, kernel.value, shift and shift.value)
        output = output.clone() if output._is_view() else output
        return tape.tap(output, images, on_gradient).unflatten(0, x.shape[: -axes - 1])

    return tape.together(compute, input)


def _per_axis(value: int | Sequence[int], axes: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * (axes // len(values))


RULES: dict[Any, Any] = {
    f: functools.partial(convolution, f) for f in (F.conv1d, F.conv2d, F.conv3d)
}
RULES |= {
    f: functools.partial(transposed, f)
    for f in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
}
