"""Hold Opacus's optimiser to one clip norm a sample: finite, and the norm that the noise is for."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...errors import OptionError, PrivacyError, show

_ROUNDING = 1e-6  # Opacus totals per-layer norms in single precision


def check_clip_norms(given: Any, optimizer: torch.optim.Optimizer, clipping: str) -> None:
    if clipping != "per_layer":
        _clip_norm(given)
        return
    count = sum(p.requires_grad for group in optimizer.param_groups for p in group["params"])
    if not hasattr(given, "__len__") or len(given) != count:
        raise OptionError(
            f'With clipping="per_layer", max_grad_norm must be a list of {count} norms, one for '
            "each trainable parameter."
        )
    for norm in given:
        _clip_norm(norm)


def _clip_norm(value: Any) -> float:
    try:
        if not isinstance(value, bool) and 0 < value < math.inf:
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise OptionError(f"max_grad_norm must be a positive, finite number, not {show(value)}.")


class ClipNorm:
    """Keeps the clipping in step with `optimizer.max_grad_norm`, which sets the noise.

    Ghost and per-layer clipping read copies of that norm, which Opacus's schedulers miss.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._add_noise = optimizer, optimizer.add_noise
        self._followed, self._largest = float(optimizer.max_grad_norm), 0.0
        optimizer.add_noise = self._add_enough_noise

    def follow(self, norms: Any) -> list[float]:
        """Return the norms to clip to now, given those that the clipping holds."""
        wanted, norms = _clip_norm(self._optimizer.max_grad_norm), [_clip_norm(n) for n in norms]
        if wanted != self._followed:
            self._followed, total = wanted, math.hypot(*norms)
            norms = [norm / total * wanted for norm in norms]
        self._largest = max(self._largest, math.hypot(*norms))
        return norms

    def _add_enough_noise(self) -> None:
        if self._largest > _clip_norm(self._optimizer.max_grad_norm) * (1 + _ROUNDING):
            raise PrivacyError(
                "This batch was clipped to a larger norm than its noise is set for. Change only "
                "optimizer.max_grad_norm, and only after the last optimizer.step() of a batch."
            )
        self._largest = 0.0
        self._add_noise()


def guard_clipping(optimizer: Any, check_loss: Callable[[], None]) -> None:
    """For the modes that keep a gradient per sample, which are all but ghost clipping."""
    clip_norm, clip = ClipNorm(optimizer), optimizer.clip_and_accumulate

    def clip_and_accumulate() -> None:
        check_loss()
        if hasattr(optimizer, "max_grad_norms"):
            optimizer.max_grad_norms = clip_norm.follow(optimizer.max_grad_norms)
        else:
            clip_norm.follow([optimizer.max_grad_norm])
        _zero_non_finite(optimizer)
        clip()

    optimizer.clip_and_accumulate = clip_and_accumulate


def _zero_non_finite(optimizer: Any) -> None:
    gradients = optimizer.grad_samples
    # A sum is finite only if its terms are, and needs no mask as large as the gradients.
    sums = [
        g.unsqueeze(-1).flatten(1).sum(1, dtype=torch.promote_types(g.dtype, torch.float32))
        for g in gradients
    ]
    if all(total.isfinite().all() for total in sums):
        return
    bad = ~torch.stack([total.isfinite().cpu() for total in sums]).all(0)
    for parameter, gradient in zip(optimizer.params, gradients, strict=True):
        clean = gradient.index_fill(0, bad.nonzero()[:, 0].to(gradient.device), 0)
        if isinstance(parameter.grad_sample, list):  # the accountant counts its entries
            clean = list(clean.split([len(part) for part in parameter.grad_sample]))
        parameter.grad_sample = clean
