"""Attention's weights are those of four linear maps, and the rest of it has none."""

import inspect
import math
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from ..tape import NoRule, Tape
from .linear import linear, project

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


def dot_product(
    tape: Tape,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *arguments: Any,
    **options: Any,
) -> torch.Tensor:
    """Torch's fused kernels are out of vmap's reach, and take the samples as a longer batch."""
    if not (query.ndim == key.ndim == value.ndim == 4 and len(query) == len(key) == len(value)):
        raise NoRule
    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)].expand(len(query), -1, -1, -1)

    def compute(*parts: Any) -> torch.Tensor:
        joined: Any = [part if part is None else part.flatten(0, 1) for part in parts]
        output = F.scaled_dot_product_attention(*joined, *arguments, **options)
        return output.unflatten(0, parts[0].shape[:2])

    return tape.together(compute, query, key, value, attn_mask)


def multi_head(tape: Tape, *arguments: Any, **options: Any) -> Any:
    """The rule of `nn.MultiheadAttention`. Tensors are `(positions, sequences, features)`."""
    bound = _SIGNATURE.bind(*arguments, **options)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    unusual = call.bias_k, call.static_k, call.static_v
    if call.add_zero_attn or call.query.ndim != 3 or any(part is not None for part in unusual):
        raise NoRule
    if call.is_causal and call.attn_mask is None:  # an error, which torch words
        raise NoRule
    query, key, value = (
        part.unflatten(-1, (call.num_heads, -1)).permute(1, 2, 0, 3)
        for part in _projected(tape, call)
    )
    mask, dropout, attention = _mask(call, query), call.dropout_p * call.training, None
    if call.need_weights:
        scores = query @ key.mT / math.sqrt(query.shape[-1])
        attention = F.dropout((scores if mask is None else scores + mask).softmax(dim=-1), dropout)
        mixed = attention @ value
        attention = attention.mean(dim=1) if call.average_attn_weights else attention
    else:
        mixed = dot_product(tape, query, key, value, mask, dropout)
    mixed = mixed.permute(2, 0, 1, 3).flatten(2)
    return linear(tape, mixed, call.out_proj_weight, call.out_proj_bias), attention


def _projected(tape: Tape, call: Any) -> Any:
    inputs = call.query, call.key, call.value
    if call.use_separate_proj_weight:
        weights = call.q_proj_weight, call.k_proj_weight, call.v_proj_weight
        biases = [0] * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
        return [linear(tape, x, w) + b for x, w, b in zip(inputs, weights, biases, strict=True)]
    if call.query is call.key is call.value:
        return linear(tape, call.query, call.in_proj_weight, call.in_proj_bias).chunk(3, dim=-1)
    shared = tape.weight(call.in_proj_weight), tape.optional(call.in_proj_bias)
    width = call.embed_dim_to_check

    def compute(*parts: torch.Tensor) -> tuple[torch.Tensor, ...]:
        thirds = (slice(at * width, (at + 1) * width) for at in range(3))
        return tuple(project(tape, x, *shared, rows) for x, rows in zip(parts, thirds, strict=True))

    return tape.together(compute, *inputs)


def _mask(call: Any, query: torch.Tensor) -> torch.Tensor | None:
    """Return what both masks add to the scores."""

    def added(mask: torch.Tensor) -> torch.Tensor:
        return (torch.where(mask, -math.inf, 0) if mask.dtype == torch.bool else mask).to(
            query.dtype
        )

    masks = []
    if (mask := call.attn_mask) is not None:
        masks.append(added(mask if mask.ndim == 2 else mask.unflatten(0, query.shape[:2])))
    if call.key_padding_mask is not None:
        masks.append(added(call.key_padding_mask)[:, None, None])
    return sum(masks[1:], masks[0]) if masks else None


RULES = {F.scaled_dot_product_attention: dot_product, F.multi_head_attention_forward: multi_head}
