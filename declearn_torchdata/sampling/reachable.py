"""What a user's object refers to, found without running any of its code."""

import collections
import contextlib
import functools
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

Generator = np.random.RandomState | np.random.BitGenerator | random.Random | torch.Generator

# Their classes and globals hold nothing of the user's, and lead on to much of the interpreter.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "pandas", "pyarrow", "torch", "declearn_torchdata"}
_SEQUENCES: tuple[Any, ...] = (list, tuple, collections.deque)


def entries_in(node: Any) -> tuple[int, Iterator[object]]:
    """Read a container as its base class does: a subclass may load samples on iteration."""
    if issubclass(type(node), dict):
        return dict.__len__(node), iter(dict.values(node))
    for base in _SEQUENCES:
        if issubclass(type(node), base):
            return base.__len__(node), base.__iter__(node)
    return 0, iter(())


def attributes_of(node: Any) -> Iterable[object]:
    """For a function, these are its closure, its defaults and the globals that it names."""
    kind: Any = type(node)
    if issubclass(kind, type):  # MONAI's default generator is an attribute of a class
        return [*vars(node).values(), *node.__bases__] if _is_users(node) else ()
    if issubclass(kind, types.ModuleType):  # such as a `config.rng`
        own = vars(node).values() if node.__name__.partition(".")[0] not in _LIBRARIES else ()
        return [value for value in own if issubclass(type(value), Generator | np.random.Generator)]
    if issubclass(kind, np.random.Generator):
        return [node.bit_generator]
    if kind is types.FunctionType:
        return _used_by(node)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [node.__self__, getattr(node, "__func__", None)]
    found: list[object] = [kind]
    with contextlib.suppress(AttributeError, TypeError):
        found += object.__getattribute__(node, "__dict__").values()
    for slot in _slots(kind):  # also the parts of a partial, a property or a static method
        with contextlib.suppress(AttributeError):
            found.append(slot.__get__(node))
    return found


@functools.cache
def _slots(kind: type) -> list[types.MemberDescriptorType]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def _used_by(function: types.FunctionType) -> Iterator[object]:
    yield function.__defaults__
    yield function.__kwdefaults__
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    codes = [function.__code__] if _is_users(function) else []
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        yield from map(function.__globals__.get, code.co_names)


def _is_users(code: object) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] not in _LIBRARIES
