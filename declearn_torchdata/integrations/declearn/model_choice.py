"""The model and the loss that the `simulate` command trains."""

import numpy as np
import torch
from torch import nn

from ...columns.tree import leaves
from ...dataset import plan_of
from ...errors import OptionError
from ...privacy.sgd.losses import ClassError, SquaredError
from ...specs.model import checked
from .default_model import DefaultModel, Features
from .preflight import trial_output
from .task import Task

_ROWS_FOR_SCALING = 1024


def loss_for(module: nn.Module, task: Task) -> nn.Module:
    """Choose a loss for a user's model, whose outputs must fit the labels."""
    scores = trial_output(module, task.data)[0].numel() / task.targets[0].numel()
    classes = int(task.targets.max()) + 1
    if task.classifies and max(scores, 2) < classes:
        raise OptionError(
            f"The model gives {scores:g} score(s) per label, and there are {classes} classes. "
            "Give one per class or, for a quantity, pass --regression."
        )
    if not task.classifies and scores != 1:
        raise OptionError(f"The label is a quantity, but the model gives {scores:g} values for it.")
    return ClassError() if task.classifies else SquaredError()


def default_model(task: Task, private: bool) -> tuple[nn.Module, nn.Module]:
    plan = plan_of(task.data)
    features = Features(checked(task.data.get_data_specs()).input_shapes or [])
    picked = np.random.default_rng(0).permutation(len(plan))[:_ROWS_FOR_SCALING]
    chunks = np.array_split(picked, -(-len(picked) // 64))
    example = torch.cat([features(*leaves(plan.read(chunk)[0])) for chunk in chunks])
    scaled = "Features" if task.classifies else "Features and the target"
    uncovered = ", and ε does not cover that" * private
    print(f"{scaled} are scaled by statistics of the pooled data{uncovered}.")
    if not task.classifies:
        print("The label is a quantity: the loss is squared error, 1 for guessing the mean.")
        loss = SquaredError(task.targets)
        return DefaultModel(features, example, 1, private, (loss.centre, loss.scale)), loss
    outputs = max(int(task.targets.max()) + 1, len(plan.class_names), 2)
    print(f"The label is a class, one of {len(task.names)}. For a quantity, pass --regression.")
    return DefaultModel(features, example, outputs, private), ClassError()
