"""Decide whether a dataset's labels are classes or a quantity."""

import dataclasses
from typing import Any

import numpy as np
import torch

from ...batching.collator import Batch, Collator
from ...columns.stacking import Stacker
from ...columns.types import IN_BATCH, ObjectColumn
from ...dataset import TorchDataset, options_of, plan_of, served_rows, with_rows
from ...errors import OptionError
from ...pipes.pipe import Pipe
from ...schema.encode import PositionalSchema
from .preflight import trial_output

_MAX_CLASSES = 20  # more distinct whole numbers than this are classes only if they count from 0
_MAX_SPARE_OUTPUTS = 20
_EXACT_IN_FLOAT32 = 2**24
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
    data: TorchDataset,
    regression: bool,
    *,
    module: torch.nn.Module | None = None,
    own_loss: bool = False,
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
        if module is None:
            raise OptionError("The default model takes one label per sample. Pass --model.")
        whole = not regression and not targets.is_floating_point()
        return Task(rows, data, targets, whole, np.zeros(len(rows), np.int64), ["all"])
    values, codes = np.unique(_exact(targets).flatten(), return_inverse=True)
    few = len(values) <= _MAX_CLASSES and (values == values.round()).all()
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
    spelling = ".15g" if targets.is_floating_point() else "d"
    names = [named[int(value)] if named else format(value, spelling) for value in values]
    are_codes = not targets.is_floating_point() and from_zero
    renumbered = None
    if not (own_loss or named or are_codes):
        if _reads_classes_by_spelling(data, values):
            renumbered = with_rows(data, data.dataset, classes=names)
        elif not _fit_as_they_are(values, module, data):
            renumbered = _renumbered(data, values)
    if renumbered is not None:
        data, targets = renumbered, torch.from_numpy(codes)
        print(f"The labels {', '.join(names[:_MAX_CLASSES])} are served as classes from 0.")
    elif label is not None and options_of(data).infers_classes:
        data = with_rows(data, data.dataset, classes=label.vocabulary.values)
    return Task(rows, data, targets, True, codes, names)


def _exact(labels: torch.Tensor) -> np.ndarray:
    return (labels.double() if labels.is_floating_point() else labels.long()).numpy()


def _reads_classes_by_spelling(data: TorchDataset, values: np.ndarray) -> bool:
    """Whether spelt-out classes give the codes 0 to k-1, as they do for a table's column."""
    plan = plan_of(data)
    return (
        plan.schema.x is not None
        and not getattr(plan.schema.y, "is_array", True)
        and plan.collator.user_fn is None
        and options_of(data).schema is None
        and bool(np.abs(values).max() < _EXACT_IN_FLOAT32)
    )


def _fit_as_they_are(
    values: np.ndarray, module: torch.nn.Module | None, data: TorchDataset
) -> bool:
    if module is None:
        outputs = len(values) + _MAX_SPARE_OUTPUTS
    else:
        outputs = max(trial_output(module, data)[0].numel(), 2)
    return bool(values[0] >= 0 and values[-1] < outputs and (values == values.round()).all())


def _renumbered(data: TorchDataset, values: np.ndarray) -> TorchDataset:
    plan = plan_of(data)
    stack = plan.encoder.stack if isinstance(plan.encoder, PositionalSchema) else Stacker()
    classes = plan.schema.label.vocabulary.values if plan.schema.label else None
    changes: dict[str, Any] = {"classes": classes} if options_of(data).infers_classes else {}
    other = with_rows(data, data.dataset, **changes)
    other.collate_fn = _Renumbering(PositionalSchema(stack=stack), plan.collator, values)
    return other


@dataclasses.dataclass(eq=False)
class _Renumbering:
    """Collates as the dataset did, and then replaces each label by its position in `values`."""

    encoder: PositionalSchema
    collator: Collator
    values: np.ndarray

    def __call__(self, samples: list[Any]) -> Batch:
        if self.collator.user_fn is not None:
            x, y, w = self.collator.call_user(samples, None)
        else:
            parts = self.encoder.encode(ObjectColumn(samples), IN_BATCH)
            x, y, w = self.collator(parts, len(samples), IN_BATCH, None)
        return x, torch.from_numpy(self.values.searchsorted(_exact(y))), w
