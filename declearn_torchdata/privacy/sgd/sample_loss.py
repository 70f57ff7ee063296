"""The loss of one sample, computed with no other sample in sight."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from ...columns.tree import map_leaves
from ...errors import PrivacyError
from ...sampling.held_rng import HeldGenerators
from .plain_layers import without_checkpoints, without_cudnn

_COPIED_UP_TO = 4096  # entries of a frozen parameter or a container, as for a running statistic
_TORCHS_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}


class Rows(NamedTuple):
    """A batch as a model takes it, or one sample of it without the batch axis."""

    inputs: list[Any]
    y: torch.Tensor | None
    w: torch.Tensor | None
    seeds: torch.Tensor | None = None  # of what looped layers draw for each row

    @classmethod
    def of(cls, batch: Any, device: torch.device) -> "Rows":
        x, y, w = map_leaves(lambda t: t if t is None else torch.as_tensor(t).to(device), batch)
        return cls(list(x) if isinstance(x, list | tuple) else [x], y, w)

    def pick(self, index: int | slice | list[int]) -> "Rows":
        return map_leaves(lambda tensor: tensor if tensor is None else tensor[index], self)


@dataclasses.dataclass(frozen=True)
class SampleLoss:
    """`copies` is 2 for a model that squeezes a batch axis of size 1 away.

    `sums` tells that the loss then adds the copies up.
    """

    module: nn.Module
    loss: nn.Module
    copies: int = 1
    sums: bool = False

    @functools.cached_property
    def trainable(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self.module.named_parameters() if p.requires_grad}

    @functools.cached_property
    def generators(self) -> HeldGenerators:
        return HeldGenerators([self.module, self.loss])

    @functools.cached_property
    def _layers(self) -> set[Any]:
        return {*self.module.modules(), *self.loss.modules()}

    def __call__(self, sample: Rows, parameters: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return the weighted loss, with `parameters` in place of the module's own."""
        inputs, y, w = map_leaves(self._with_batch_axis, sample[:3])
        with self._stand_ins(parameters):
            loss = self.loss(self.module(*inputs), y)
        loss = loss / self.copies if self.sums else loss
        if w is None:
            return loss.mean()
        if w.numel() == self.copies:
            return loss.mean() * w.reshape(-1)[0]
        return (loss * w).mean()

    def output(self, sample: Rows) -> torch.Tensor:
        """Return what the module gives for the sample's copies."""
        with self._stand_ins({}):
            return self.module(*map(self._with_batch_axis, sample.inputs))

    def _stand_ins(self, parameters: dict[str, torch.Tensor]) -> Any:
        by_id = {
            id(p): parameters[name] for name, p in self.trainable.items() if name in parameters
        }
        return standing_in(self._layers, by_id)

    def _with_batch_axis(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        # A copy, since a model may write into its input and a sample may be run twice.
        return None if tensor is None else torch.stack([tensor] * self.copies)


@contextlib.contextmanager
def standing_in(layers: set[Any], by_id: dict[int, torch.Tensor]) -> Iterator[None]:
    """Swap parameters in, and the model's other state for copies, so that none is left changed.

    `torch.func.functional_call` would leave a layer that is registered twice corrupted.
    """
    stand_ins = dict(by_id)
    watched = []
    saved: dict[int, tuple[Any, Any]] = {}

    def stand_in(value: Any) -> Any:
        if isinstance(value, nn.Parameter) and id(value) not in stand_ins:
            if value.requires_grad or value.numel() > _COPIED_UP_TO:
                watched.append((value, value._version))
                return value
        if isinstance(value, torch.Tensor):
            if id(value) not in stand_ins:
                stand_ins[id(value)] = value.clone()
            return stand_ins[id(value)]
        # A container stays itself, since other layers or a hook may hold it too.
        if type(value) is list and len(value) <= _COPIED_UP_TO and id(value) not in saved:
            saved[id(value)] = value, value.copy()
            value[:] = map(stand_in, value)
        elif type(value) in (dict, SimpleNamespace):
            table = value if type(value) is dict else vars(value)
            if len(table) <= _COPIED_UP_TO and id(table) not in saved:
                stand_in_for_all(table)
        return value

    def stand_in_for_all(table: Any) -> None:
        saved[id(table)] = table, (before := dict(table.items()))
        for key in before.keys() - _TORCHS_OWN:
            if (other := stand_in(before[key])) is not before[key]:
                table[key] = other

    try:
        for layer in layers:
            for table in (layer._parameters, layer._buffers, vars(layer)):
                if id(table) not in saved:
                    stand_in_for_all(table)
            if isinstance(layer, nn.RNNBase):
                vars(layer).update(without_cudnn(layer))
        with without_checkpoints():
            yield
    finally:
        for container, before in saved.values():
            _put_back(container, before)
        # `stand_in` refers to itself, so what it holds would wait for the collector.
        stand_ins.clear()
        saved.clear()
    if any(parameter._version != version for parameter, version in watched):
        raise PrivacyError(
            "The model writes into its own parameters as it runs, so they could keep a "
            "statistic outside the privacy budget. Remove that, and start from fresh weights."
        )


def _put_back(container: Any, before: Any) -> None:
    if isinstance(container, list):
        container[:] = before
    elif isinstance(container, dict):
        container.clear()
        container.update(before)
    else:  # the table of a TorchScript module, whose keys are fixed
        for key, value in before.items():
            container[key] = value
