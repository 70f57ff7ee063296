"""Per-sample gradients for many samples at once, with `vmap` keeping the samples apart.

The weights of linear and embedding layers are "tapped": their gradients stay as two thin factors,
the layer's input and the gradient at its output. That is what makes the step fast.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..columns.tree import leaves, map_leaves
from .gradients import EmbeddingFactors, Full, LinearFactors, PerSample
from .sample_loss import Rows, SampleLoss

CHUNK_BYTES = 2**25


class _Call(NamedTuple):
    layer: Any
    name: str  # of the layer's weight
    zeros: torch.Tensor  # added to the output, so that its gradient is the output's


class Vectorised:
    """Fitted to one shape of sample by a trial run. `chunk` samples fit in bounded memory."""

    def __init__(self, sample_loss: SampleLoss, sample: Rows, *, tap: bool) -> None:
        self._sample_loss = sample_loss
        trainable = sample_loss.trainable
        self._calls, activation_bytes = _trace(
            sample_loss, sample, _tappable(sample_loss) if tap else {}
        )
        self._tapped = {call.name for call in self._calls}
        full_bytes = sum(p.nbytes for name, p in trainable.items() if name not in self._tapped)
        self.chunk = max(1, CHUNK_BYTES // (full_bytes + 2 * activation_bytes + 1))

    def __call__(self, rows: Rows) -> dict[str, PerSample]:
        trainable = self._sample_loss.trainable
        full = {name: p.detach() for name, p in trainable.items() if name not in self._tapped}
        zeros = [call.zeros for call in self._calls]

        def of_one_sample(*tensors: torch.Tensor) -> Any:
            # Only flat tuples cross into torch.func, which is slow to walk anything else.
            remaining = iter(tensors)
            sample = map_leaves(lambda leaf: leaf if leaf is None else next(remaining), rows)

            def loss(*values: torch.Tensor) -> Any:
                return self._loss(
                    dict(zip(full, values, strict=False)), values[len(full) :], sample
                )

            wanted = tuple(range(len(full) + len(zeros)))
            gradients, inputs = torch.func.grad(loss, wanted, has_aux=True)(*full.values(), *zeros)
            return *gradients, *inputs

        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            found = torch.vmap(of_one_sample, randomness="different")(*leaves(rows))
        parts: dict[str, PerSample] = {name: Full(g) for name, g in zip(full, found, strict=False)}
        backprops, inputs = found[len(full) :][: len(zeros)], found[len(full) + len(zeros) :]
        for name in self._tapped:
            uses = zip(self._calls, inputs, backprops, strict=True)
            parts[name] = _factors([use for use in uses if use[0].name == name])
        return parts

    def _loss(self, full: Any, zeros: Any, sample: Rows) -> tuple[torch.Tensor, list[torch.Tensor]]:
        inputs: list[torch.Tensor] = []
        calls = self._calls

        def tap(layer: nn.Module, args: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
            position = len(inputs)
            if calls[position].layer is not layer or output.shape != zeros[position].shape:
                raise RuntimeError("The model took another path than in its trial run.")
            inputs.append(args[0].clone())
            return output + zeros[position]

        with _hooked({call.layer for call in calls}, tap):
            loss = self._sample_loss(sample, full)
        return loss, inputs


def _factors(uses: list[tuple[_Call, torch.Tensor, torch.Tensor]]) -> PerSample:
    """Line up every use of one weight, as further positions."""
    inputs, backprops = [], []
    for call, given, backprop in uses:
        backprop = backprop.reshape(len(backprop), -1, backprop.shape[-1])
        if isinstance(call.layer, nn.Embedding):
            given = given.reshape(backprop.shape[:2])
            if call.layer.padding_idx is not None:
                backprop = backprop.masked_fill((given == call.layer.padding_idx)[..., None], 0)
        else:
            given = given.reshape(*backprop.shape[:2], given.shape[-1])
        inputs.append(given)
        backprops.append(backprop)
    given, backprop = (torch.cat(x, dim=1) if len(x) > 1 else x[0] for x in (inputs, backprops))
    if isinstance(call.layer, nn.Embedding):
        return EmbeddingFactors(given.long(), backprop, call.layer.num_embeddings)
    return LinearFactors(given, backprop)


def _tappable(sample_loss: SampleLoss) -> dict[nn.Module, str]:
    """Return the stock layers whose weight is trained, with that weight's name."""
    names = {id(parameter): name for name, parameter in sample_loss.trainable.items()}
    return {
        layer: names[id(layer.weight)]
        for layer in sample_loss.module.modules()
        if type(layer) in (nn.Linear, nn.Embedding)
        and id(layer.weight) in names
        and not getattr(layer, "scale_grad_by_freq", False)
        and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))
    }


def _trace(
    sample_loss: SampleLoss, sample: Rows, layers: dict[nn.Module, str]
) -> tuple[list[_Call], int]:
    """Run one sample. Return the calls that are worth tapping, and the size of its activations."""
    calls: list[_Call] = []
    trainable = sample_loss.trainable
    stored = {p.untyped_storage().data_ptr() for p in sample_loss.module.parameters()}
    saved_bytes = 0

    def cut_off_weight(layer: Any, args: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        calls.append(_Call(layer, layers[layer], torch.zeros_like(output)))
        if isinstance(layer, nn.Embedding):
            return output.detach().requires_grad_().clone()
        return nn.functional.linear(args[0], layer.weight.detach(), layer.bias) + 0 * anchor

    def measure(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal saved_bytes
        saved_bytes += tensor.nbytes * (tensor.untyped_storage().data_ptr() not in stored)
        return tensor

    anchor = torch.zeros((), requires_grad=True)
    measured = torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor)
    with _hooked(layers, cut_off_weight), measured:
        loss = sample_loss(sample, {})
    # A weight that still gets a gradient is also used outside its layers.
    names = list({call.name for call in calls})
    weights = [trainable[name] for name in names]
    leaks = torch.autograd.grad(loss, weights, allow_unused=True) if weights else ()
    kept = {
        name
        for name, leak in zip(names, leaks, strict=True)
        if leak is None and _pays([call for call in calls if call.name == name])
    }
    return [call for call in calls if call.name in kept], saved_bytes


def _pays(calls: list[_Call]) -> bool:
    """Tell whether the uses of one weight are of one kind, and cheaper kept as factors."""
    layer = calls[0].layer
    positions = sum(call.zeros.numel() // call.zeros.shape[-1] for call in calls)
    if not positions or any(type(call.layer) is not type(layer) for call in calls):
        return False
    rows, columns = layer.weight.shape
    return isinstance(layer, nn.Embedding) or positions * (rows + columns) <= rows * columns


@contextlib.contextmanager
def _hooked(layers: Iterable[nn.Module], hook: Callable[..., torch.Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(hook))
        yield
