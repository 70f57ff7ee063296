"""Choose the fastest way to a clipped sum that equals a plain loop on made-up rows."""

import torch
from torch import nn

from ...errors import printable, warn
from .clipping import ClippedSum, Method
from .looped import SLOW, culprit, title_of, whole_loop
from .model_checks import same_draws
from .sample_loss import Rows, SampleLoss
from .vectorised import SharedDraw

_ROWS_COMPARED = 3
_KINK_TOLERANCE = 0.02  # rounding can put one of a large model's units on the other side of a ReLU


def fastest_exact(sample_loss: SampleLoss, clip_norm: float, trial: Rows | None) -> ClippedSum:
    """Choose a method by comparing it with the loop on made-up rows, and say what is slow."""
    loop, model = ClippedSum(sample_loss, clip_norm, Method.LOOP), sample_loss.module
    if trial is None:  # the user has been told that the model does not run on made-up rows
        return loop
    trial = trial.pick(slice(_ROWS_COMPARED))
    if hooked := [name for name, p in sample_loss.trainable.items() if p._backward_hooks]:
        warn(f"The weight '{printable(hooked[0])}' has a hook, {SLOW}")  # which vmap would skip
        return loop
    for layer in model.modules():  # the rules, and their checks, cannot see into TorchScript
        is_script = isinstance(layer, torch.jit.ScriptModule)
        if is_script and any(weight.requires_grad for weight in layer.parameters()):
            warn(f"{title_of(model, layer)} is TorchScript, {SLOW}")
            return loop
    try:
        is_exact, layers = _loop_what_fails(sample_loss, trial)
    except SharedDraw as error:
        warn(f"{error}, {SLOW}")
        return loop
    if not is_exact:
        warn(whole_loop(model, layers[-1] if layers else None))
        return loop
    if layers:
        warn(
            f"{title_of(model, layers[-1])} cannot run on many samples at once, so it runs on one "
            "after another, which is slower. The rest of the model stays fast."
        )
    return ClippedSum(sample_loss, clip_norm, Method.TAPPED, layers)


def _loop_what_fails(sample_loss: SampleLoss, trial: Rows) -> tuple[bool, list[nn.Module]]:
    """Return whether the fast method equals the loop, and the layers that it could not run."""
    model, looped = sample_loss.module, list[nn.Module]()
    while True:
        try:
            with same_draws(model):
                return _equals_loop(sample_loss, looped, trial), looped
        except SharedDraw:
            raise
        except Exception as error:
            if (layer := culprit(error, model, looped)) is None:
                return False, looped
        alike = (other for other in model.modules() if type(other) is type(layer))
        looped += [other for other in alike if other not in looped and not _nests(other, layer)]
        looped.append(layer)
        if set(sample_loss.trainable.values()) <= set(layer.parameters()):
            return False, looped


def _nests(one: nn.Module, other: nn.Module) -> bool:
    return one in set(other.modules()) or other in set(one.modules())


def _equals_loop(sample_loss: SampleLoss, looped: list[nn.Module], trial: Rows) -> bool:
    # A norm so small that every row is clipped, so that the norms are compared too.
    loop, fast = (
        ClippedSum(sample_loss, 1e-6, which, looped) for which in (Method.LOOP, Method.TAPPED)
    )
    model = sample_loss.module
    # Frozen TorchScript has no mode.
    modes = {layer: getattr(layer, "training", False) for layer in model.modules()}
    try:
        model.train()
        for without_dropout in (False, True):  # it differs from run to run
            for layer in modes if without_dropout else ():
                layer.training = False  # `eval` may do more, such as merge LoRA's weights
            found, before = fast.vectorised(trial), torch.get_rng_state()
            expected, is_random = loop(trial), not before.equal(torch.get_rng_state())
            if not any(map(torch.any, expected.values())):
                continue
            if agree(expected, found, _KINK_TOLERANCE):
                return True
            if not is_random and agree(expected, loop(trial)):
                return False
    finally:
        model.train(modes[model])
        for layer, training in modes.items():
            layer.training = training
    return True  # always random or zero, so there is nothing to compare


def agree(
    one: dict[str, torch.Tensor], other: dict[str, torch.Tensor], tolerance: float = 1e-3
) -> bool:
    whole = max(float(value.norm()) for value in one.values())
    return all((one[k] - other[k]).norm() <= tolerance * (one[k].norm() + whole / 100) for k in one)
