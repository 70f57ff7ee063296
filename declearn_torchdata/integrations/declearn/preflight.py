"""Find what is wrong with a model, its loss or the labels, before anything is spent."""

import copy
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ...dataset import TorchDataset, plan_of
from ...errors import DataError, OptionError, warn
from ...privacy.sgd.sample_loss import Rows
from ...sampling.global_rng import seeded_globals
from ...sources.base import index_chunks, name_row
from .metrics import ELEMENTWISE_LOSSES, ONE_TENSOR_LOSSES

_ROWS_PER_READ = 256
_CPU = torch.device("cpu")


def check_sendable(module: nn.Module, loss: nn.Module, private: bool) -> None:
    _as_sent(nn.ModuleList([module, loss]))
    if not private and any(getattr(m, "track_running_stats", False) for m in module.modules()):
        warn(
            "declearn does not average running statistics, such as batch norm's, so the module "
            "will keep its untrained ones. Use GroupNorm or LayerNorm."
        )


def check_fit(module: nn.Module, loss: nn.Module, data: TorchDataset) -> Any:
    """Refuse labels whose shape the loss would misread. Return the model's output."""
    row = _first_rows(data)
    if row.y is None:
        raise OptionError("Each round is evaluated, which needs labels.")
    with torch.no_grad(), seeded_globals(0):
        output = copy.deepcopy(module).cpu().eval()(*row.inputs)
    if not isinstance(loss, ONE_TENSOR_LOSSES):
        return output
    if not (torch.is_tensor(output) and torch.is_tensor(row.y)):
        raise OptionError(
            f"{type(loss).__name__} takes one tensor of labels, and needs the model to return one "
            "tensor. For several, pass a loss of your own that takes (output, y)."
        )
    shapes = (
        f"Per sample, the model's output has shape {tuple(output.shape[1:])} and the label "
        f"{tuple(row.y.shape[1:])}. {type(loss).__name__}"
    )
    if isinstance(loss, ELEMENTWISE_LOSSES) and output.shape[1:] != row.y.shape[1:]:
        raise OptionError(
            f"{shapes} would broadcast one against the other. Give them one shape, as by ending "
            "the model with nn.Flatten(0)."
        )
    if _takes_class_indices(loss, row.y) and output.shape[2:] != row.y.shape[1:]:
        raise OptionError(
            f"{shapes} takes labels without the axis of classes. Drop that axis, as by "
            "y.squeeze(1) or by naming one column and not a list."
        )
    return output


def _first_rows(data: TorchDataset) -> Any:
    """Return a real batch of two, since a model may squeeze a batch axis of size 1 away."""
    return Rows.of(plan_of(data).read_seeded(np.zeros(2, np.int64), 0), _CPU)


def check_labels(module: nn.Module, loss: nn.Module, data: TorchDataset, role: str) -> None:
    """Refuse any label for which the model has no output."""
    output, plan = check_fit(module, loss, data), plan_of(data)
    if not _takes_class_indices(loss, _first_rows(data).y) or output.ndim < 2:
        return
    for labels, index in _labels(data):
        wrong = ((labels < 0) | (labels >= output.shape[1])) & (labels != loss.ignore_index)
        if wrong.any():
            at = index + int(wrong.nonzero()[0, 0]) if plan.collator.user_fn is None else index
            raise DataError(
                f"In the {role} data, {name_row(plan.source, at)} has a label that is out of "
                f"bounds for a model of {output.shape[1]} outputs. Number the classes from 0, "
                "or give the model more outputs."
            )


def _labels(data: TorchDataset) -> Iterator[tuple[torch.Tensor, int]]:
    """Yield runs of labels with their first index. Those that may be ragged come one by one."""
    plan = plan_of(data)
    is_plain = plan.collator.user_fn is None and not _first_rows(data).y.shape[1:]
    for indices in index_chunks(len(plan), _ROWS_PER_READ if is_plain else 1):
        with seeded_globals(0):
            labels = plan.labels(indices) if is_plain else plan.read(indices)[1]
        yield torch.as_tensor(labels).long(), int(indices[0])


def _takes_class_indices(loss: nn.Module, y: Any) -> bool:
    return isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and not y.is_floating_point()


def trial_output(module: nn.Module, data: TorchDataset) -> Any:
    """Run a copy of the model on two synthetic rows."""
    row = Rows.of(plan_of(data).synthetic_row, _CPU)
    with torch.no_grad():
        return _as_sent(module).eval()(*(torch.cat([x, x]) for x in row.inputs))


def _as_sent(module: nn.Module) -> nn.Module:
    sent = io.BytesIO()
    try:
        torch.save([module], sent)
    except Exception as error:
        raise OptionError(
            "declearn sends the model and the loss by pickling them, which failed. Define their "
            "classes and functions at the top of a module, without lambdas or TorchScript. "
            f"The cause: {error}"
        ) from error
    sent.seek(0)
    return torch.load(sent, map_location="cpu", weights_only=False)[0]
