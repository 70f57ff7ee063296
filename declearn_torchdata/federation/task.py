"""Decide whether a dataset's labels are classes or a quantity."""

import dataclasses

import numpy as np
import torch

from ..dataset import TorchDataset, options_of, plan_of, served_rows, with_rows
from ..errors import OptionError
from ..pipes.pipe import Pipe

_MOST_CLASSES = 20  # more distinct whole numbers than this are classes only if they count from 0
_TARGET_BINS = 5


@dataclasses.dataclass
class Task:
    """The rows to share out, how to serve any part of them, and their labels."""

    rows: Pipe
    data: TorchDataset
    targets: torch.Tensor
    classifies: bool
    codes: np.ndarray  # each row's class, or for a quantity its bin
    names: list[str]


def task_of(
    data: TorchDataset, regression: bool, *, own_model: bool = False, own_loss: bool = False
) -> Task:
    plan = plan_of(data)
    if not torch.is_tensor(plan.synthetic_row[1]):
        raise OptionError("Training needs one label per sample. For a table, pass --y.")
    rows, label = served_rows(data), plan.schema.label
    chunks = np.array_split(np.arange(len(plan)), -(-len(plan) // 256))
    collated = plan.collator.user_fn is not None  # which may change the labels
    labels = (plan.read(chunk)[1] if collated else plan.labels(chunk) for chunk in chunks)
    targets = torch.cat(list(map(torch.as_tensor, labels)))
    if targets.ndim > 1 and targets[0].numel() > 1:
        if not own_model:
            raise OptionError("The default model takes one label per sample. Pass --model.")
        whole = not regression and not targets.is_floating_point()
        return Task(rows, data, targets, whole, np.zeros(len(rows), np.int64), ["all"])
    values, codes = np.unique(targets.flatten().double().numpy(), return_inverse=True)
    few = len(values) <= _MOST_CLASSES and (values == values.round()).all()
    from_zero = np.array_equal(values, np.arange(len(values)))
    if regression or not (label or plan.class_names or few or from_zero):
        edges = np.unique(
            np.quantile(targets.double().numpy(), np.linspace(0, 1, _TARGET_BINS + 1))
        )
        names = [f"from {edge:.4g}" for edge in edges[:-1]] or ["all"]
        return Task(
            rows, data, targets, False, edges[1:-1].searchsorted(values[codes], "right"), names
        )
    named = plan.class_names
    names = [named[int(value)] if named else f"{value:.15g}" for value in values]
    are_codes = not targets.is_floating_point() and from_zero
    if plan.schema.x is not None and not (own_loss or named or are_codes or collated):
        # Spelt-out classes give the codes 0 to k-1, whatever numbers the table uses.
        data = with_rows(data, data.dataset, classes=names)
        targets = torch.from_numpy(codes)
        print(f"The labels {', '.join(names[:_MOST_CLASSES])} are served as classes from 0.")
    elif label is not None and options_of(data).infers_classes:
        data = with_rows(data, data.dataset, classes=label.vocabulary.values)
    return Task(rows, data, targets, True, codes, names)
