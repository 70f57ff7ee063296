"""Refuse a criterion, called by the user's loop, that scales one sample's loss by the others'."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...errors import PrivacyError

_DEFAULT_IGNORED = -100
_SHARED_TOTAL = (
    "With class weights or ignored targets, the criterion's mean divides by a total that depends "
    'on the batch, so one record would rescale the others\' gradients. Give it reduction="sum" and '
    'pass loss_reduction="sum", or use PrivateTrainer.'
)


class CriterionGuard:
    """Checks the criterion's settings at once, and its targets in each step.

    Ghost clipping needs none of this, because it asks the criterion for a loss per sample.
    """

    def __init__(self, criterion: Any, loss_reduction: str, y: torch.Tensor | None) -> None:
        self._total_was_shared = False
        own = _settings(criterion).get("reduction")
        reduction = "mean" if own == "batchmean" else own
        if reduction in ("mean", "sum") and reduction != loss_reduction:
            raise PrivacyError(
                f'The criterion has reduction="{own}" and loss_reduction is "{loss_reduction}", so '
                f'the batch size would scale each gradient. Pass loss_reduction="{reduction}".'
            )
        parts = criterion.modules() if isinstance(criterion, nn.Module) else [criterion]
        self._means = [part for part in parts if _is_mean_over_classes(part)]
        if y is None or not y.is_floating_point():  # probabilities are averaged over the rows
            for settings in map(_settings, self._means):
                ignored = settings.get("ignore_index", _DEFAULT_IGNORED)
                if _is_weighted(settings) or ignored not in (_DEFAULT_IGNORED, None):
                    raise PrivacyError(_SHARED_TOTAL)

    def watch(self) -> None:
        for part in self._means:
            if isinstance(part, nn.Module):
                part.register_forward_hook(self._see_targets, with_kwargs=True)

    def check(self) -> None:
        """Refuse in the private step, so that the criterion still serves anywhere else."""
        shared, self._total_was_shared = self._total_was_shared, False
        if shared:
            raise PrivacyError(_SHARED_TOTAL)

    def _see_targets(self, part: Any, args: Any, kwargs: Any, loss: Any) -> None:
        y = args[1] if len(args) > 1 else kwargs.get("target")
        if not torch.is_tensor(y) or y.is_floating_point() or not _is_mean_over_classes(part):
            return
        if getattr(loss, "requires_grad", False) and (
            _is_weighted(_settings(part)) or bool(torch.as_tensor(y == part.ignore_index).any())
        ):
            loss.register_hook(lambda _: setattr(self, "_total_was_shared", True))


def _settings(criterion: Any) -> Mapping[str, Any]:
    """Read a loss module, or a `functools.partial` of a loss function."""
    names = ("reduction", "weight", "ignore_index")
    found = {name: getattr(criterion, name) for name in names if hasattr(criterion, name)}
    return getattr(criterion, "keywords", found)


def _is_mean_over_classes(criterion: Any) -> bool:
    if getattr(criterion, "func", None) in (nn.functional.cross_entropy, nn.functional.nll_loss):
        return _settings(criterion).get("reduction", "mean") == "mean"
    return hasattr(criterion, "ignore_index") and getattr(criterion, "reduction", None) == "mean"


def _is_weighted(settings: Mapping[str, Any]) -> bool:
    weight = settings.get("weight")
    return torch.is_tensor(weight) and len(weight.unique()) > 1
