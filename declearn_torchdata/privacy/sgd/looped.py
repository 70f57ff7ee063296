"""Run a layer that vmap cannot, sample by sample, while the rest of the model runs together."""

import contextlib
import functools
import itertools
import random
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...columns.tree import leaves
from ...errors import printable
from ...sampling.global_rng import seeded_globals
from .held_state import state_of
from .sample_loss import standing_in
from .tape import Tape

SLOW = "so the whole model runs on one sample after another. This is exact, but much slower."
_CONSTANTS = int | float | str | slice | torch.dtype | torch.device | None


def culprit(error: Exception, model: nn.Module, looped: Collection[nn.Module]) -> nn.Module | None:
    """Return the innermost layer that was running, other than those that are looped already."""
    layers = set(model.modules()) - {part for layer in looped for part in layer.modules()}
    running = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((s for s in reversed([*running]) if isinstance(s, nn.Module) and s in layers), None)


def title_of(model: nn.Module, layer: nn.Module) -> str:
    name = next(name for name, part in model.named_modules() if part is layer)
    place = f" at '{printable(name.removeprefix('module.'))}'" * (layer is not model)
    return f"{type(layer).__name__}{place}"


def whole_loop(model: nn.Module, layer: nn.Module | None) -> str:
    cause = title_of(model, layer) if layer else "this model's loss or backward pass exactly"
    return f"vmap cannot run {cause}, {SLOW}"


@contextlib.contextmanager
def looping(layers: Collection[nn.Module], tape: Tape, seeds: Any) -> Iterator[None]:
    """If there are `layers`, `seeds` is a tensor with one for each sample."""
    streams = list(map(random.Random, seeds.tolist())) if layers else []
    own = [(layer, vars(layer).get("forward")) for layer in layers]
    for layer in layers:
        vars(layer)["forward"] = functools.partial(_one_by_one, tape, streams, layer, layer.forward)
    try:
        yield
    finally:
        for layer, forward in own:
            del vars(layer)["forward"]
            vars(layer).update({"forward": forward} if forward else {})


def _one_by_one(
    tape: Tape,
    streams: list[random.Random],
    layer: nn.Module,
    forward: Callable[..., Any],
    /,
    *arguments: Any,
    **options: Any,
) -> Any:
    if tape.is_outside_vmap:
        return forward(*arguments, **options)
    if any(part._forward_hooks or part._forward_pre_hooks for part in [*layer.modules()][1:]):
        raise RuntimeError("A hook inside the layer may pass a result to the rest of the model.")
    inputs, rebuild = _tensors_of((arguments, options))
    weights = list(filter(tape.is_trained, layer.parameters()))
    rebuilders = []

    def of_sample(sample: int, *own: torch.Tensor) -> list[torch.Tensor]:
        views = dict(zip(map(id, weights), own[len(inputs) :], strict=True))
        seed = streams[sample].getrandbits(64)
        with standing_in(set(layer.modules()), views), seeded_globals(seed):
            copies = [tensor.clone() for tensor in own[: len(inputs)]]
            for tensor in [*copies, *views.values()]:
                tape.of_one_sample[tensor] = sample
            given, named = rebuild(copies)
            before = state_of([layer, given, named], apart_from=[tape, streams])
            with _Noting(tape, sample):
                outputs, rebuild_output = _tensors_of(forward(*given, **named))
            if state_of([layer, given, named], apart_from=[tape, streams]) != before:
                raise RuntimeError("The layer keeps a result that the rest of the model may read.")
        rebuilders.append(rebuild_output)
        return outputs

    def compute(*batches: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = list(map(of_sample, itertools.count(), *(batch.unbind() for batch in batches)))
        shells = [again([None] * len(outputs[0])) for again in rebuilders]
        if any(shell != shells[0] for shell in shells):
            raise RuntimeError("The layer returns plain values that differ between samples.")
        return tuple(map(torch.stack, zip(*outputs, strict=True)))

    found = tape.together(compute, *inputs, *weights)
    return rebuilders[0](found)


class _Noting(TorchFunctionMode):
    """Notes whose each new or overwritten tensor is, so that no other sample uses it."""

    def __init__(self, tape: Tape, sample: int) -> None:
        super().__init__()
        self._owners, self._sample = tape.of_one_sample, sample

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(filter(torch.is_tensor, leaves([args, kwargs])))
        if any(self._owners.get(tensor, self._sample) != self._sample for tensor in given):
            raise RuntimeError("A looped layer uses a tensor of another sample.")
        versions = {id(tensor): tensor._version for tensor in given}
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, [*leaves(result), *given]):
            if versions.get(id(tensor)) != tensor._version:
                self._owners[tensor] = self._sample
                if id(tensor) in versions and tensor._base is not None:
                    self._owners[tensor._base] = self._sample
        return result


def _tensors_of(tree: Any) -> tuple[list[torch.Tensor], Callable[[Any], Any]]:
    """Return the tensors in `tree`, and a function that puts others in their places."""
    flat, structure = tree_flatten(tree)
    if not all(isinstance(leaf, torch.Tensor | _CONSTANTS) for leaf in flat):
        raise RuntimeError("The layer takes or gives an object that samples would share.")

    def rebuild(tensors: Any) -> Any:
        others = iter(tensors)
        return tree_unflatten([next(others) if torch.is_tensor(v) else v for v in flat], structure)

    return list(filter(torch.is_tensor, flat)), rebuild
