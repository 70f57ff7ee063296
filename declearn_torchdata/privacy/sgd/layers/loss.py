"""Cross-entropy in one native call, where vmap would spell it out in a dozen."""

import torch
import torch.nn.functional as F

from ..tape import NoRule, Tape


def cross_entropy(
    tape: Tape,
    input: torch.Tensor,
    target: torch.Tensor,
    *,
    ignore_index: int,
    reduction: str,
    **others: object,
) -> torch.Tensor:
    """Torch passes every option by name."""
    is_plain = not others.pop("label_smoothing") and all(v is None for v in others.values())
    has_labels = target.ndim == input.ndim - 1 > 0 and not target.is_floating_point()
    if not (is_plain and has_labels and len(input) == len(target) and reduction in _REDUCTIONS):
        raise NoRule

    def compute(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        joined = scores.flatten(0, 1), labels.flatten(0, 1)
        losses = F.cross_entropy(*joined, ignore_index=ignore_index, reduction="none")
        if reduction == "none":
            return losses.view(labels.shape)
        totals = losses.view(len(labels), -1).sum(dim=1)
        return totals if reduction == "sum" else totals / (labels != ignore_index).flatten(1).sum(1)

    return tape.together(compute, input, target)


_REDUCTIONS = "none", "sum", "mean"
RULES = {F.cross_entropy: cross_entropy}
