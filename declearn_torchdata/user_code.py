"""Run the `module:function` or `file.py:function` that the user names.

A file whose own name is taken becomes a submodule of this one, with its path spelt in its name.
A spawned process that unpickles one of its classes can then import it too.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from .errors import MissingFileError, OptionError, show, warn

__path__: list[str] = []
_folders: set[Path] = set()  # that the user's code has come from


class _ByPath:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        parent, _, spelt = name.rpartition(".")
        if parent != __name__:
            return None
        return importlib.util.spec_from_file_location(name, os.fsdecode(bytes.fromhex(spelt)))


sys.meta_path.append(_ByPath)


def call(target: str) -> Any:
    with loaded(target) as function:
        return function()


@contextlib.contextmanager
def loaded(target: str) -> Iterator[Callable[..., Any]]:
    """Give the function. Inside the context, it can import the files beside its own."""
    module, _, function = target.rpartition(":")
    if not module or not function.isidentifier():
        raise OptionError(f"{show(target)} is neither a file nor module:function.")
    names_file = module.endswith(".py")
    file = Path(module if names_file else f"{module}.py").absolute()
    if names_file and not file.is_file():
        raise MissingFileError(f"There is no file {show(module)}.")
    folder = file.parent if names_file else Path.cwd()
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    if names_file or (file.is_file() and "." not in module):
        module = _module_name(file)
    shadowed = _shadowed_neighbours(file)
    for other in shadowed:
        warn(
            f"{show(str(other))} is already loaded, so import {other.stem} in {show(target)} "
            "gives that file and not the one beside it. Rename one of the two."
        )
    _folders.add(folder)
    yield getattr(importlib.import_module(module), function)
    if shadowed or module.startswith(__name__):
        # A spawned process must find, under each name, the file that this one found.
        sys.path.remove(str(folder))
        sys.path.append(str(folder))


def _module_name(file: Path) -> str:
    if "." not in file.stem and file.stem != "__main__":
        spec = importlib.util.find_spec(file.stem)
        if spec and spec.origin and Path(spec.origin).resolve() == file.resolve():
            return file.stem
    return f"{__name__}.{os.fsencode(file.resolve()).hex()}"


def _shadowed_neighbours(file: Path) -> list[Path]:
    """Return the user's loaded modules that have the name of another file beside `file`."""
    found = []
    for neighbour in set(file.parent.glob("*.py")) - {file}:
        loaded = Path(getattr(sys.modules.get(neighbour.stem), "__file__", None) or neighbour)
        if loaded.parent in _folders and loaded.resolve() != neighbour.resolve():
            found.append(loaded)
    return sorted(found)
