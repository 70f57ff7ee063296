"""The model that a study's factory makes, and the checks that it fits the schema."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .. import user_code
from ..errors import OptionError, show
from ..privacy.sgd.losses import as_module
from ..schema.rules import Rule
from ..schema.schema import Schema, rules_of
from .definition import Study
from .weights import frozen_digest

MAX_WEIGHTS = 5_000_000


def own_model(
    study: Study, width: int, outputs: int, loss: nn.Module
) -> tuple[nn.Module, nn.Module]:
    name, function = show(study.factory), str(study.factory).rpartition(":")[2]
    target = f"{study.factory_file}:{function}"
    try:
        with user_code.loaded(target) as factory:
            made = factory(width, outputs) if _needs_arguments(factory) else factory()
    except Exception as error:
        raise OptionError(
            f"The factory {name} failed with {type(error).__name__}: {error}. It must be a "
            "function of no argument, or of (features, outputs)."
        ) from error
    module, own_loss = made if isinstance(made, tuple) and len(made) == 2 else (made, loss)
    if not (isinstance(module, nn.Module) and callable(own_loss)):
        raise OptionError(
            f"The factory {name} returned a {type(made).__name__}. "
            "Return a torch module, or (module, loss)."
        )
    with torch.no_grad(), _in_eval_mode(module):
        output = module(*example_inputs(module, study))
    fitting = [(2, len(study.target[1].class_names) or 1), *[(2, 1), (2,)] * (outputs == 1)]
    if not isinstance(output, torch.Tensor) or output.shape not in fitting:
        found = list(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
        raise OptionError(
            f"For 2 rows, the model of {name} gives {found}, but the target needs "
            f"{[2, outputs]}. Change its last layer."
        )
    count = sum(p.numel() for p in module.parameters() if p.requires_grad)
    if not 0 < count <= MAX_WEIGHTS:
        raise OptionError(
            f"The model of {name} has {count:,} trainable weights, and a study takes from 1 to "
            f"{MAX_WEIGHTS:,}. Change its size, or the layers that are frozen."
        )
    if study.frozen and frozen_digest(module) != study.frozen:
        raise OptionError(
            f"The factory {name} now gives other frozen weights than it did at first. Put back "
            "the file that it loads, or seed what it draws, and run the same command again."
        )
    return module, as_module(own_loss)


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def input_fields(schema: Schema) -> list[dict[str, Rule]]:
    """Return the fields of each input. Those of the matrix stand where the first of them does."""
    inputs: dict[str | None, dict[str, Rule]] = {}
    for name, rule in rules_of(schema, "x").items():
        inputs.setdefault(name if rule.shape else None, {})[name] = rule
    return list(inputs.values())


def example_inputs(
    module: nn.Module, study: Study, dtypes: Sequence[torch.dtype] | None = None
) -> list[torch.Tensor]:
    """Return two rows that the module runs on. Without `dtypes`, any that a site could have."""
    shapes, choices = [], []
    for fields in input_fields(study.schema):
        rule, width = next(iter(fields.values())), sum(map(_width, fields.values()))
        shapes.append((2, *(rule.shape or [width])))
        choices.append([torch.float32, torch.int64][: 1 + is_served_as_stored(rule)])
    failures = []
    for kinds in [dtypes] if dtypes else itertools.product(*choices):
        inputs = [torch.zeros(size, dtype=kind) for size, kind in zip(shapes, kinds, strict=True)]
        try:
            with torch.no_grad(), _in_eval_mode(module):
                module(*(part.clone() for part in inputs))
        except Exception as error:
            sizes = (f"{['rows', *part.shape[1:]]} of {part.dtype}" for part in inputs)
            failures.append((f"inputs of shape {', '.join(sizes)}: {error}", error))
        else:
            return inputs
    fix = "\nThose are the types of this export. Convert them in forward, or in the data."
    raise OptionError(
        f"The model of {show(study.factory)} fails on "
        + "\nIt also fails on ".join(text for text, _ in failures[:4])
        + fix * bool(dtypes)
    ) from failures[0][1]


def _width(rule: Rule) -> int:
    return len(rule.feature_names(""))


def is_served_as_stored(rule: Rule) -> bool:
    """An array that is not scaled keeps its integers, such as token ids."""
    return bool(rule.shape) and (rule.range, rule.centre, rule.scale) == (None, None, None)


@contextlib.contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training
