"""A linear map's gradient is two thin factors: its input, and the gradient at its output."""

from typing import Any

import torch
import torch.nn.functional as F

from ..gradients import Full, LinearFactors, PerSample
from ..tape import NoRule, Tape, Weight

_COST_OF_AN_ENTRY = 30  # of a full gradient, in the products that the factors' norms take


def project(
    tape: Tape, x: torch.Tensor, weight: Weight, bias: Weight | None, rows: slice = slice(None)
) -> torch.Tensor:
    """Apply some `rows` of a linear map to all the samples along the first axis of `x`."""
    flat = x.reshape(-1, x.shape[-1])
    output = F.linear(flat, weight.value[rows], bias and bias.value[rows])

    def on_gradient(gradient: torch.Tensor) -> None:
        first, last, _ = rows.indices(len(weight.value))
        if last - first < len(weight.value):
            gradient = F.pad(gradient, (first, len(weight.value) - last))
        given = flat.detach().view(len(x), -1, flat.shape[1])
        record(tape, given, gradient.reshape(len(x), -1, gradient.shape[1]), weight, bias)

    if weight.name or (bias and bias.name):
        output = tape.tap(output, flat, on_gradient)
    return output.view(*x.shape[:-1], -1)


def record(
    tape: Tape, given: torch.Tensor, gradient: torch.Tensor, weight: Weight, bias: Weight | None
) -> None:
    """Both tensors are `(samples, positions, features)`."""
    tape.add(weight, lambda: _quickest(given, gradient))
    tape.add(bias, lambda: Full(gradient.sum(dim=1)))


def _quickest(given: torch.Tensor, gradient: torch.Tensor) -> PerSample:
    """The factors' norms take time as the square of the positions, however small they are."""
    (positions, inner), outer = given.shape[1:], gradient.shape[2]
    factors = LinearFactors(given, gradient)
    if positions**2 * (inner + outer) > _COST_OF_AN_ENTRY * inner * outer:
        return Full(factors.dense())
    return factors.cheapest()


def linear(
    tape: Tape, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    if weight.ndim != 2 or not input.numel():
        raise NoRule
    shared = tape.weight(weight), tape.optional(bias)
    return tape.together(lambda x: project(tape, x, *shared), input)


def transposed(tape: Tape, bias: torch.Tensor, input: Any, weight: Any, **scales: Any) -> Any:
    """The rule of `addmm` with a weight of shape `(in, out)`, as GPT-2 has."""
    if scales or bias.ndim != 1 or not input.numel() or not tape.is_trained(weight):
        raise NoRule
    matrix, shift = tape.weight(weight), tape.weight(bias)
    if shift.value.shape != matrix.value.shape[1:]:
        raise NoRule

    def compute(x: torch.Tensor) -> torch.Tensor:
        def on_gradient(gradient: torch.Tensor) -> None:
            back = gradient.unflatten(0, x.shape[:2])
            tape.add(matrix, lambda: _quickest(back, x.detach()))
            tape.add(shift, lambda: Full(back.sum(dim=1)))

        output = torch.addmm(shift.value, x.flatten(0, 1), matrix.value)
        return tape.tap(output, x, on_gradient).unflatten(0, x.shape[:2])

    return tape.together(compute, input)


RULES = {F.linear: linear, torch.addmm: transposed}
