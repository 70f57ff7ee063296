"""Per-sample gradients for many samples at once, from one backward pass.

The model sees a batch of one, under `vmap`, which keeps the samples apart. Calls of common layers
go to the rules in `layers/`, which keep what both the norms and the clipped sum need. This is
book-keeping (Bu, Wang, Zha and Karypis, 2023, arXiv 2210.00038).
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch._C._functorch import get_unwrapped, is_batchedtensor
from torch.overrides import TorchFunctionMode

from ...columns.tree import leaves, map_leaves
from .branches import Certain, Diverged
from .gradients import Full, PerSample, combined
from .layers import RULES
from .looped import looping
from .sample_loss import Rows, SampleLoss
from .tape import NoRule, Tape, Weight

CHUNK_BYTES = 2**26
_REQUIRES_GRAD = torch.Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_SMALL_MODEL_BYTES = 2**25  # a larger model gets larger chunks, as each passes over all weights


class SharedDraw(Exception):
    """The samples of a chunk shared a random number, so their gradients must not be used."""


class Vectorised:
    """Fitted to one shape of sample by a trial run. `chunk` samples fit in bounded memory."""

    def __init__(
        self, sample_loss: SampleLoss, one_row: Rows, looped: Collection[nn.Module]
    ) -> None:
        self._sample_loss, self._looped = sample_loss, looped
        weights = _storages(sample_loss.module.parameters())
        held: dict[int, int] = {}

        def measure(tensor: torch.Tensor) -> torch.Tensor:
            held.update(_storages([tensor]))
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
            parts = self(one_row)
        saved = sum(size for address, size in held.items() if address not in weights)
        kept = sum(_storages(_tensors_in(list(parts.values()))).values())
        room = CHUNK_BYTES * max(1, sum(weights.values()) / _SMALL_MODEL_BYTES)
        self.chunk = max(1, int(room / (saved + kept + 1)))

    def __call__(self, rows: Rows) -> dict[str, PerSample]:
        seeds, rows = rows.seeds, rows._replace(seeds=None)
        trainable, tensors = self._sample_loss.trainable, list(leaves(rows))
        shared = [Weight(parameter.detach(), name) for name, parameter in trainable.items()]
        count, anchor = len(tensors[0]), torch.zeros((), requires_grad=True)
        views = [value.expand(count, *value.shape).requires_grad_() for value, _ in shared]
        tapes, before = [], self._sample_loss.generators.states_outside_torch()

        def of_one_sample(*flat: torch.Tensor) -> torch.Tensor:
            # Only flat tuples cross into vmap, which is slow to walk anything else.
            own, values = flat[: len(views)], iter(flat[len(views) :])
            sample = map_leaves(lambda leaf: leaf if leaf is None else next(values), rows)
            tape = Tape(anchor, count, dict(zip(map(id, own), shared, strict=True)))
            tapes.append(tape)
            with looping(self._looped, tape, seeds), _Dispatch(tape, Certain(leaves(sample))):
                return self._sample_loss(sample, dict(zip(trainable, own, strict=True)))

        with torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            loss = torch.vmap(of_one_sample, randomness="different")(*views, *tensors).sum()
        if self._sample_loss.generators.states_outside_torch() != before:
            raise SharedDraw("The model draws random numbers from outside torch")
        uses = tapes[0].uses
        if loss.requires_grad:
            wanted = [*views, anchor, *trainable.values()]
            found = torch.autograd.grad(loss, wanted, allow_unused=True)
            if any(gradient is not None for gradient in found[len(views) + 1 :]):
                raise RuntimeError("A weight is used through a reference from outside the model.")
            for name, gradients in zip(trainable, found, strict=False):
                if gradients is not None:
                    uses[name].append(Full(gradients))
        return {name: combined(uses.pop(name)) for name in list(uses)}


class _Dispatch(TorchFunctionMode):
    def __init__(self, tape: Tape, certain: Certain) -> None:
        super().__init__()
        self._tape, self._certain = tape, certain

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._tape.is_outside_vmap:
            return func(*args, **kwargs)
        apart = self._tape.of_one_sample
        if apart and any(tensor in apart for tensor in _tensors_in([args, kwargs])):
            raise RuntimeError("A looped layer has left one sample's tensor for all to use.")
        if func == _REQUIRES_GRAD and is_batchedtensor(args[0]):  # which vmap would deny
            return get_unwrapped(args[0]).requires_grad
        if func is torch.Tensor.requires_grad_ and is_batchedtensor(args[0]):
            if all([*args[1:], *kwargs.values()]):  # checkpointing asks, and no weight needs it
                return args[0]
        if func is torch.Tensor.__bool__ and args[0] in self._certain:
            return self._side(args[0])
        if rule := RULES.get(func):
            with contextlib.suppress(NoRule):
                return rule(self._tape, *args, **kwargs)
        result = func(*args, **kwargs)
        self._certain.note(func, args, kwargs, result)
        return result

    def _side(self, condition: torch.Tensor) -> bool:
        found = []

        def compare(conditions: torch.Tensor) -> torch.Tensor:
            sides = conditions.reshape(len(conditions)).bool()
            if sides.any() and not sides.all():
                raise Diverged(sides.cpu())
            found.append(bool(sides[0]))
            return conditions

        self._tape.together(compare, condition)
        return found[0]


def _tensors_in(parts: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    for part in leaves(parts):
        found += (
            _tensors_in(vars(part))
            if dataclasses.is_dataclass(part) and not isinstance(part, type)
            else [part]
        )
    return [part for part in found if torch.is_tensor(part)]


def _storages(tensors: Any) -> dict[int, int]:
    """Return the bytes at each address, so that views count once."""
    stored = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return {storage.data_ptr(): storage.nbytes() for storage in stored}
