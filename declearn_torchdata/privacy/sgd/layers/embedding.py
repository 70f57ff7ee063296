"""An embedding's gradient is its ids, and the gradient at its output."""

import functools

import torch
import torch.nn.functional as F

from ..gradients import EmbeddingFactors
from ..tape import Tape


def embedding(
    tape: Tape,
    input: torch.Tensor,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    if scale_grad_by_freq:  # vmap would count each id over the whole chunk
        raise RuntimeError("scale_grad_by_freq needs one sample at a time.")
    tape.together(functools.partial(_within, len(weight)), input)
    if not tape.is_trained(weight) or max_norm is not None or not input.numel():
        output = F.embedding(input, weight, None, max_norm, norm_type)
        if padding_idx is None:
            return output
        # vmap would keep the gradient from the padding row of the first sample's table alone.
        is_padding = input == padding_idx % len(weight)
        return torch.where(is_padding[..., None], output.detach(), output)
    table = tape.weight(weight)
    vocabulary, width = table.value.shape

    def compute(given: torch.Tensor) -> torch.Tensor:
        ids = given.reshape(len(given), -1)

        def on_gradient(gradient: torch.Tensor) -> None:
            gradient = gradient.reshape(*ids.shape, width)
            if padding_idx is not None:
                gradient = gradient.masked_fill((ids == padding_idx % vocabulary)[..., None], 0)
            tape.add(table, lambda: EmbeddingFactors(ids.long(), gradient, vocabulary))

        output = tape.tap(table.value.index_select(0, ids.flatten()), ids, on_gradient)
        return output.view(*given.shape, width)

    return tape.together(compute, input)


def _within(vocabulary: int, ids: torch.Tensor) -> torch.Tensor:
    """vmap lays the samples' tables end to end, where a stray id would reach a neighbour's."""
    if ((ids < 0) | (ids >= vocabulary)).any():
        raise IndexError("An id is outside its embedding.")
    return ids


def _native(
    tape: Tape,
    weight: torch.Tensor,
    indices: torch.Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return embedding(tape, indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq)


RULES = {F.embedding: embedding, torch.embedding: _native}
