"""Group and layer norms run in one native call, and their small gradients are summed at once."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from ..gradients import Full
from ..tape import NoRule, Tape, Weight


def _normalise(
    tape: Tape,
    input: torch.Tensor,
    axes: int,
    norm: Callable[..., torch.Tensor],
    total: Callable[[torch.Tensor], torch.Tensor],
    scale: Weight | None,
    shift: Weight | None,
) -> torch.Tensor:
    """`norm` works on the last `axes`, and `total` sums each item's values to a weight's shape."""
    if not input.numel():
        raise NoRule

    def compute(x: torch.Tensor) -> torch.Tensor:
        items = x.reshape(-1, *x.shape[-axes:])

        def by_sample(values: torch.Tensor) -> Full:
            return Full(total(values).unflatten(0, (len(x), -1)).sum(dim=1))

        def on_gradient(gradient: torch.Tensor) -> None:
            tape.add(scale, lambda: by_sample(norm(items.detach(), None, None).mul_(gradient)))
            tape.add(shift, lambda: by_sample(gradient))

        output = norm(items, scale and scale.value, shift and shift.value)
        if (scale and scale.name) or (shift and shift.name):
            output = tape.tap(output, items, on_gradient)
        return output.view(x.shape)

    return tape.together(compute, input)


def group_norm(
    tape: Tape,
    input: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    return _normalise(
        tape,
        input,
        input.ndim - 1,
        lambda x, scale, shift: F.group_norm(x, num_groups, scale, shift, eps),
        lambda values: values.reshape(*values.shape[:2], -1).sum(dim=2),
        tape.optional(weight),
        tape.optional(bias),
    )


def layer_norm(
    tape: Tape,
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    return _normalise(
        tape,
        input,
        len(normalized_shape),
        lambda x, scale, shift: F.layer_norm(x, normalized_shape, scale, shift, eps),
        lambda values: values,
        tape.optional(weight),
        tape.optional(bias),
    )


RULES = {F.group_norm: group_norm, F.layer_norm: layer_norm}
