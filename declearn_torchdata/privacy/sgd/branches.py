"""Let a model branch on a mask, as Hugging Face's do, while its samples run together."""

from collections.abc import Iterable
from typing import Any

import torch

from ...columns.tree import leaves

_PURE = {"stack", "to", "bool", "long", "clone", "contiguous", "view", "reshape", "expand", "pad"}
_PURE |= {"unsqueeze", "squeeze", "__getitem__", "all", "any", "sum", "numel", "__invert__"}
_PURE |= {spelt for name in ("eq", "ne", "gt", "lt", "ge", "le") for spelt in (name, f"__{name}__")}
_PURE |= {"__and__", "__or__"}


class Diverged(Exception):
    """Samples take different sides of a branch, so each side must be run on its own."""

    def __init__(self, sides: torch.Tensor) -> None:
        self.sides = sides


class Certain:
    """The integer and boolean tensors that follow from a sample's inputs, with no random draw.

    Only these may decide a branch. Running samples again after a random one would favour the draws
    on which they agree, and so let one sample change another's gradient.
    """

    def __init__(self, inputs: Iterable[torch.Tensor]) -> None:
        self._known = {id(tensor): tensor for tensor in inputs if not tensor.is_floating_point()}

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._known

    def note(self, function: Any, arguments: Any, options: Any, result: Any) -> None:
        name = getattr(function, "__name__", "")
        if not self._known or not _is_discrete(arguments[0] if name == "__setitem__" else result):
            return
        given = [part for part in leaves((arguments, options)) if isinstance(part, torch.Tensor)]
        if name in _PURE and "out" not in options:
            if given and all(map(self.__contains__, given)):
                self._known[id(result)] = result
        elif name == "__setitem__" or any(result is part for part in given):  # it may have written
            self._known.clear()


def _is_discrete(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_floating_point()
