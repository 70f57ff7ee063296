"""The processes that take one private step together. They trust one another."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from ...errors import OptionError, warn
from ...sampling.strategy import WHOLE, Shard

Value = TypeVar("Value")


class OneRank:
    shard = WHOLE

    def agree(self, settings: dict[str, Any]) -> None:
        pass

    def share_weights(self) -> None:
        pass

    def from_first(self, value: Value) -> Value:
        return value

    def each(self, work: Callable[[], Value]) -> Value:
        return work()

    def add_up(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return tensors


class Ranks(OneRank):
    """Every rank must make the same calls, in the same order."""

    def __init__(self, group: Any, module: nn.Module) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise OptionError("distributed=True needs torch.distributed.init_process_group first.")
        self._group = cast(Any, group or dist.group.WORLD)
        self._module = module
        self.shard = Shard(dist.get_rank(self._group), dist.get_world_size(self._group))
        self._first = dist.get_global_rank(self._group, 0)

    @property
    def _device(self) -> torch.device:
        return next((weights.device for weights in self._module.parameters()), torch.device("cpu"))

    def agree(self, settings: dict[str, Any]) -> None:
        found = self._gathered(settings)
        if odd := [key for key in settings if any(own[key] != found[0][key] for own in found)]:
            raise OptionError(
                f"The ranks differ in: {', '.join(odd)}. Give each the same model and settings, "
                "and the whole dataset in the same order."
            )

    def share_weights(self) -> None:
        """Give every rank the first one's weights, unless their sums show that it has them."""
        state = [
            tensor.detach() for tensor in (*self._module.parameters(), *self._module.buffers())
        ]
        sums = repr([(float(t.sum()), float(t.flatten()[::2].sum())) for t in state])
        if len(set(self._gathered(sums))) > 1:
            for tensor in state:
                dist.broadcast(shared := tensor.contiguous(), self._first, self._group)
                tensor.copy_(shared)

    def _gathered(self, value: Value) -> list[Value]:
        dist.all_gather_object(found := [value] * self.shard.world, value, self._group)
        return found

    def from_first(self, value: Value) -> Value:
        dist.broadcast_object_list(box := [value], self._first, self._group)
        return box[0]

    def each(self, work: Callable[[], Value]) -> Value:
        """Run `work`, and raise on every rank if it fails on one, so that none is left waiting."""
        try:
            result = work()
        except Exception:
            self.add_up([torch.ones(1)])
            raise
        if self.add_up([torch.zeros(1)])[0].item():
            raise RuntimeError("Another rank failed, so this one stops too. Its log has the cause.")
        return result

    def add_up(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        flat = torch.cat([tensor.flatten().to(self._device) for tensor in tensors])
        dist.all_reduce(flat, group=self._group)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def ranks_of(module: nn.Module, distributed: bool) -> tuple[nn.Module, OneRank]:
    """A wrapper, torch's or Opacus's, implies ranks. Its own averaging is never used."""
    if _is_wrapper(module):
        inner = module.get_submodule("module")
        return inner, Ranks(getattr(module, "process_group", None), inner)
    if any(map(_is_wrapper, module.modules())):
        raise OptionError(
            "A part of the model is in a DistributedDataParallel. Take that wrapper off, and pass "
            "distributed=True."
        )
    if (
        not distributed
        and dist.is_available()
        and dist.is_initialized()
        and dist.get_world_size() > 1
    ):
        warn(
            "This process is one of several ranks, but trains alone, and counts only its own "
            "steps. If the ranks share a model or their data, pass distributed=True."
        )
    return module, Ranks(None, module) if distributed else OneRank()


def _is_wrapper(module: nn.Module) -> bool:
    return any(kind.__name__.endswith("DistributedDataParallel") for kind in type(module).__mro__)
