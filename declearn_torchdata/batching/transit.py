"""Carry batches from workers through shared memory that is reused.

Fresh shared memory for each batch, as torch uses, costs a third as much as decoding the JPEGs
that fill it, and holds a file descriptor for as long as the batch lives.
"""

import collections
import dataclasses
from typing import Any

import torch

from ..columns.tree import leaves, map_leaves
from .collator import Batch

PREFETCH = 2
# A worker has at most PREFETCH batches waiting, while one more is being copied out.
_SLOTS = PREFETCH + 2
_ALIGNMENT = 64


@dataclasses.dataclass
class _Span:
    start: int
    dtype: torch.dtype
    shape: torch.Size

    def within(self, memory: torch.Tensor) -> torch.Tensor:
        size = self.shape.numel() * self.dtype.itemsize
        return memory[self.start : self.start + size].view(self.dtype).view(self.shape)


@dataclasses.dataclass
class Parcel:
    memory: torch.Tensor
    contents: Any  # the batch, with spans of `memory` in place of its tensors


class Sender:
    """Each worker has its own."""

    def __init__(self) -> None:
        self._slots: collections.deque[torch.Tensor] = collections.deque()

    def __call__(self, batch: Batch) -> Parcel:
        size = sum(_padded(leaf.nbytes) for leaf in leaves(batch) if _is_plain(leaf))
        memory = self._slots.popleft() if len(self._slots) == _SLOTS else None
        if memory is None or len(memory) < size:
            memory = torch.empty(size + size // 4 + 1, dtype=torch.uint8).share_memory_()
        self._slots.append(memory)
        end = 0

        def stow(leaf: Any) -> Any:
            nonlocal end
            if not _is_plain(leaf):
                return leaf
            span, end = _Span(end, leaf.dtype, leaf.shape), end + _padded(leaf.nbytes)
            span.within(memory).copy_(leaf)
            return span

        return Parcel(memory, map_leaves(stow, batch))


class Receiver:
    def __init__(self, num_workers: int) -> None:
        # While a slot is held here, torch finds it again instead of mapping it anew.
        self._mapped: collections.deque[torch.Tensor] = collections.deque(
            maxlen=_SLOTS * num_workers
        )

    def __call__(self, parcel: Parcel) -> Batch:
        self._mapped.append(parcel.memory)
        return map_leaves(
            lambda leaf: leaf.within(parcel.memory).clone() if isinstance(leaf, _Span) else leaf,
            parcel.contents,
        )


def _is_plain(leaf: Any) -> bool:
    if type(leaf) is not torch.Tensor or leaf.is_nested or leaf.is_quantized:
        return False
    return leaf.is_cpu and leaf.layout == torch.strided and not leaf.requires_grad


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
