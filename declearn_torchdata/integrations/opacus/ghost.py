"""Make ghost clipping, which happens in the loss's two backward passes, bound every sample."""

import functools
from typing import Any

import torch
from opacus.layers.dp_rnn import RNNLinear
from torch import nn

from ...errors import PrivacyError
from .clipping import ClipNorm


class LossPerSample(nn.Module):
    """Gives ghost clipping one loss per sample.

    Opacus multiplies the losses by a `(batch,)` vector of clip factors. Against a `(batch, 1)`
    loss that broadcasts to a square, and the gradients are no longer clipped.
    """

    def __init__(self, criterion: Any) -> None:
        super().__init__()
        self.criterion = criterion
        self.reduction = self._own_reduction = getattr(criterion, "reduction", "mean")
        self.ignore_index = getattr(criterion, "ignore_index", None)

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.criterion.reduction = self.reduction
        try:
            loss = self.criterion(*args, **kwargs)
        finally:
            self.criterion.reduction = self._own_reduction
        if self.reduction != "none" or loss.ndim == 1:
            return loss
        if loss.ndim == 0:
            raise PrivacyError('With reduction="none", the criterion must give a loss per sample.')
        return loss.flatten(1).sum(1) if self._own_reduction == "sum" else loss.flatten(1).mean(1)


def survive_empty_draws(private_module: Any) -> None:
    """Some of ghost clipping's norm functions fail on zero rows."""
    if samplers := getattr(private_module, "NORM_SAMPLERS", None):
        private_module.NORM_SAMPLERS = {
            kind: functools.partial(_norms_or_none, sampler) for kind, sampler in samplers.items()
        }


def _norms_or_none(sampler: Any, layer: nn.Module, inputs: Any, backprops: torch.Tensor) -> Any:
    if len(backprops):
        return sampler(layer, inputs, backprops)
    return {p: backprops.new_zeros(0) for p in layer.parameters(recurse=False)}


class _Tape:
    """Keeps each layer's inputs and output gradient from the first backward pass.

    It is stored on the module, so it holds nothing that would stop a copy or a pickle.
    """

    def __init__(self, private: Any) -> None:
        self._private = private
        self.calls: list[tuple[nn.Module, list[torch.Tensor], torch.Tensor]] = []

    def __call__(self, *, module: nn.Module, **options: Any) -> Any:
        rearrange = type(self._private).rearrange_grad_samples
        inputs, backprops = rearrange(self._private, module=module, **options)
        self.calls.append((module, inputs, backprops))
        return inputs, backprops


class GhostClipping:
    """Stands in for the module in Opacus's criterion, which calls it around the second pass."""

    def __init__(self, private: Any, optimizer: Any, criterion: Any) -> None:
        self._private, self._clip_norm = private, ClipNorm(optimizer)
        self._tape = private.rearrange_grad_samples = _Tape(private)
        self._finite_sum: dict[torch.Tensor, torch.Tensor] | None = None
        self._clipped = False
        self._accumulate, optimizer.accumulate = optimizer.accumulate, self._accumulate_if_clipped
        criterion.module = self
        criterion.criterion.register_forward_pre_hook(lambda *_: self._tape.calls.clear())
        survive_empty_draws(private)

    def get_clipping_coef(self) -> torch.Tensor:
        private = self._private
        (private.max_grad_norm,) = self._clip_norm.follow([private.max_grad_norm])
        factors = private.get_clipping_coef()
        finite = private.per_sample_gradient_norms.isfinite()
        factors = factors.where(finite, 0)
        # A factor of zero is not enough, since zero times NaN is NaN.
        self._finite_sum = None if finite.all() else self._sum_by_layer(factors)
        self._tape.calls.clear()
        return factors

    def disable_hooks(self) -> None:
        self._private.disable_hooks()

    def enable_hooks(self) -> None:
        self._private.enable_hooks()
        if self._finite_sum is not None:
            for parameter, gradient in self._finite_sum.items():
                parameter.grad = gradient
        self._finite_sum, self._clipped = None, True

    def _accumulate_if_clipped(self) -> None:
        if not self._clipped or self._tape.calls:
            raise PrivacyError(
                "Ghost clipping happens in the criterion that make_private returned. Compute "
                "the whole loss with that one."
            )
        self._clipped = False
        self._accumulate()

    @torch.enable_grad()
    def _sum_by_layer(self, factors: torch.Tensor) -> dict[torch.Tensor, torch.Tensor]:
        """Redo each layer's share of the second pass, without the samples whose factor is zero."""
        total = {p: torch.zeros_like(p) for p in self._private.trainable_parameters}
        for layer, inputs, backprops in self._tape.calls if factors.any() else ():
            scale = factors.to(backprops.device)
            axis = 0 if self._private.batch_first or type(layer) is RNNLinear else 1
            parameters = [p for p in layer.parameters() if p.requires_grad]
            backprops = torch.einsum("i,i...->i...", scale, backprops.to(scale.dtype))
            if isinstance(layer, nn.EmbeddingBag):  # its inputs have no batch axis, and no NaN
                backprops[scale == 0] = 0
            else:
                inputs = [x[scale > 0].movedim(0, axis) for x in inputs]
                backprops = backprops[scale > 0].movedim(0, axis)
            dtype = parameters[0].dtype  # the first pass may have run under autocast
            output = layer.forward(*(x.to(dtype) if x.is_floating_point() else x for x in inputs))
            found = torch.autograd.grad(output, parameters, backprops, materialize_grads=True)
            for parameter, gradient in zip(parameters, found, strict=True):
                total[parameter] += gradient
        return total
