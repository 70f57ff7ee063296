"""Choose the fastest way to a clipped sum that equals a plain loop on made-up rows."""

import contextlib
import random

import numpy as np
import torch
from torch import nn

from ..errors import printable, warn
from ..sampling.global_rng import seeded_globals
from .clipping import ClippedSum, Method
from .looped import SLOW, culprit, title_of, whole_loop
from .sample_loss import Rows, SampleLoss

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
    if _draws_outside_torch(sample_loss, trial):
        warn(f"The model draws random numbers from outside torch, {SLOW}")
        return loop
    cause = None
    for method in (Method.TAPPED, Method.VECTORISED):
        is_exact, layers = _loop_what_fails(sample_loss, method, trial)
        if is_exact:
            if layers:
                warn(
                    f"{title_of(model, layers[-1])} cannot run on many samples at once, so it runs "
                    "on one after another, which is slower. The rest of the model stays fast."
                )
            return ClippedSum(sample_loss, clip_norm, method, layers)
        cause = layers[-1] if layers and method is Method.TAPPED else cause
    warn(whole_loop(model, cause))
    return loop


def _loop_what_fails(
    sample_loss: SampleLoss, method: Method, trial: Rows
) -> tuple[bool, list[nn.Module]]:
    """Return whether `method` equals the loop, and the layers that it could not run."""
    model, looped = sample_loss.module, list[nn.Module]()
    while True:
        try:
            with seeded_globals(0):
                return _equals_loop(sample_loss, method, looped, trial), looped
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


def _draws_outside_torch(sample_loss: SampleLoss, trial: Rows) -> bool:
    """Under vmap, the samples of a chunk would share one such random draw."""
    with seeded_globals(0):
        untouched = random.random(), np.random.rand()
    with seeded_globals(0), contextlib.suppress(Exception):
        for row in range(_ROWS_COMPARED):
            sample_loss(trial.pick(row), {})
        return (random.random(), np.random.rand()) != untouched
    return True


def _equals_loop(
    sample_loss: SampleLoss, method: Method, looped: list[nn.Module], trial: Rows
) -> bool:
    # A norm so small that every row is clipped, so that the norms are compared too.
    loop, fast = (ClippedSum(sample_loss, 1e-6, which, looped) for which in (Method.LOOP, method))
    modes = {layer: layer.training for layer in sample_loss.module.modules()}
    fast_attention = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # an evaluation shortcut that vmap cannot run
    try:
        for training in (True, False):  # dropout differs from run to run
            sample_loss.module.train(training)
            found, expected = fast.vectorised(trial), loop(trial)
            if not any(map(torch.any, expected.values())):
                continue
            if agree(expected, found, _KINK_TOLERANCE):
                return True
            if agree(expected, loop(trial)):
                return False
    finally:
        for layer, training in modes.items():
            layer.training = training
        torch.backends.mha.set_fastpath_enabled(fast_attention)
    return method is Method.VECTORISED  # always random or zero: trust vmap, and tap nothing


def agree(
    one: dict[str, torch.Tensor], other: dict[str, torch.Tensor], tolerance: float = 1e-3
) -> bool:
    whole = max(float(value.norm()) for value in one.values())
    return all((one[k] - other[k]).norm() <= tolerance * (one[k].norm() + whole / 100) for k in one)
