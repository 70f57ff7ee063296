"""Run a layer that vmap cannot, sample by sample, while the rest of the model runs together."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..columns.tree import leaves
from ..errors import printable
from .sample_loss import TORCHS_OWN, standing_in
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
def looping(layers: Collection[nn.Module], tape: Tape) -> Iterator[None]:
    own = [(layer, vars(layer).get("forward")) for layer in layers]
    for layer in layers:
        vars(layer)["forward"] = functools.partial(_one_by_one, tape, layer, layer.forward)
    try:
        yield
    finally:
        for layer, forward in own:
            del vars(layer)["forward"]
            vars(layer).update({"forward": forward} if forward else {})


def _one_by_one(
    tape: Tape, layer: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    if tape.is_outside_vmap:
        return forward(*arguments, **options)
    if any(part._forward_hooks or part._forward_pre_hooks for part in [*layer.modules()][1:]):
        raise RuntimeError("A hook inside the layer may pass a result to the rest of the model.")
    inputs, rebuild = _tensors_of((arguments, options))
    weights = list(filter(tape.is_trained, layer.parameters()))
    rebuilders = []

    def of_sample(*own: torch.Tensor) -> list[torch.Tensor]:
        views = dict(zip(map(id, weights), own[len(inputs) :], strict=True))
        with standing_in(set(layer.modules()), views), _Noting(tape):
            given, named = rebuild([tensor.clone() for tensor in own[: len(inputs)]])
            before = _state(layer)
            outputs, rebuild_output = _tensors_of(forward(*given, **named))
            if _state(layer) != before:
                raise RuntimeError(
                    "The layer keeps a result, which the rest of the model may read."
                )
        rebuilders.append(rebuild_output)
        return outputs

    def compute(*batches: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = list(map(of_sample, *(batch.unbind() for batch in batches)))
        shells = [again([None] * len(outputs[0])) for again in rebuilders]
        if any(shell != shells[0] for shell in shells):
            raise RuntimeError("The layer returns plain values that differ between samples.")
        return tuple(map(torch.stack, zip(*outputs, strict=True)))

    found = tape.together(compute, *inputs, *weights)
    return rebuilders[0](found)


class _Noting(TorchFunctionMode):
    """Notes each tensor that is made, so that none is used outside the loop."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = func(*args, **kwargs or {}), set(map(id, leaves([args, kwargs])))
        for made in leaves(result):
            if torch.is_tensor(made) and id(made) not in given:
                self._tape.of_one_sample[made] = True
        return result


def _state(layer: nn.Module) -> list[Any]:
    """Return what changes when a part of the layer sets, or writes into, an attribute."""
    own = [[v for k, v in vars(part).items() if k not in TORCHS_OWN] for part in layer.modules()]
    values = leaves([own, list(layer.buffers())])
    return [(id(v), v._version if torch.is_tensor(v) else _plain(v)) for v in values]


def _plain(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else None


def _tensors_of(tree: Any) -> tuple[list[torch.Tensor], Callable[[Any], Any]]:
    """Return the tensors in `tree`, and a function that puts others in their places."""
    flat, structure = tree_flatten(tree)
    if not all(isinstance(leaf, torch.Tensor | _CONSTANTS) for leaf in flat):
        raise RuntimeError("The layer takes or gives an object that samples would share.")

    def rebuild(tensors: Any) -> Any:
        others = iter(tensors)
        return tree_unflatten([next(others) if torch.is_tensor(v) else v for v in flat], structure)

    return list(filter(torch.is_tensor, flat)), rebuild
