"""Read a study's model: its outputs for rows that are kept apart, and what they mean."""

import contextlib

import torch
from torch import nn

from ..errors import PrivacyError, warn
from ..privacy.sgd.sample_loss import Rows, SampleLoss
from ..sampling.secret_rng import secret_globals
from ..schema.rules import Rule

_VALUES_AT_ONCE = 2**18


def outputs_apart(module: nn.Module, inputs: list[torch.Tensor]) -> torch.Tensor:
    """Return a row of outputs for each row. The model never sees two rows, and keeps no trace.

    A row on which it raises gets NaN. A server could choose weights that fail on one person alone.
    """
    one = SampleLoss(module.eval(), nn.Identity(), copies=2)
    rows_at_once = max(1, _VALUES_AT_ONCE // sum(part.shape[1:].numel() for part in inputs))

    def output(*row: torch.Tensor) -> torch.Tensor:
        return one.output(Rows(list(row), None, None)).reshape(one.copies, -1)[0]

    mapped = torch.vmap(output, randomness="different", chunk_size=rows_at_once)
    with torch.no_grad(), secret_globals():
        unknown = output(*(part.new_zeros(part.shape[1:]) for part in inputs)) * torch.nan

        def forgiving(*row: torch.Tensor) -> torch.Tensor:
            try:
                return output(*row).view_as(unknown)
            except PrivacyError:
                raise
            except Exception as error:
                warn_of_failure(error)
                return unknown

        with contextlib.suppress(Exception):  # vmap lacks some layers, such as recurrent ones
            return mapped(*inputs)
        return torch.stack([unknown, *map(forgiving, *inputs)])[1:]


def warn_of_failure(error: Exception) -> None:
    warn(f"The model fails on some rows, which count for nothing: {type(error).__name__}: {error}")


def probabilities(output: torch.Tensor) -> torch.Tensor:
    """A single score is the logit of the second class."""
    logits = output.reshape(len(output), output.shape[1:].numel()).double()
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    return logits.softmax(dim=1)


def quantities(values: torch.Tensor, rule: Rule) -> torch.Tensor:
    """Turn served values back into the field's own unit, within its range."""
    assert rule.range
    (centre, scale), (low, high) = rule.scaling, rule.range
    plain = values.flatten().double() * scale + centre
    return (plain.expm1() + low if rule.log else plain).clamp(low, high)
