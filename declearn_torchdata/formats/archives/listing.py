"""Find the files of a folder or an archive that match a pattern."""

import fnmatch
import os
import re
import unicodedata
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path, PurePosixPath

from ...errors import DataError, MissingFileError, OptionError, show, show_some, warn
from ...sources.files import Container, FileSource, Member, naming_damage
from ...sources.sharing import file_fingerprint
from .base import Limits
from .folder import Folder, is_hidden
from .tar import COMPRESSIONS, CompressedTar, Tar
from .zip import Zip

_in_use: weakref.WeakValueDictionary[Hashable, Container] = weakref.WeakValueDictionary()


def find_files(root: str | os.PathLike[str], pattern: str, limits: Limits) -> FileSource:
    matches = _matcher(pattern)
    path, name = Path(root).expanduser().absolute(), show(os.fspath(root))
    members: dict[str, Member] = {}
    others: list[str] = []
    left_out = []
    with naming_damage(f"{name}, as a folder, a tar or a zip,"):
        container = _open_container(path, limits)
        for member in container.members():
            parts = [part for part in member.name.split("/") if part not in ("", ".")]
            if not parts or any(map(is_hidden, parts)):
                continue
            relative = "/".join(parts)
            key = unicodedata.normalize("NFC", relative)  # macOS spells accents otherwise
            linked_folder = member.position is None and "." not in parts[-1]
            if not (linked_folder or matches(key.split("/"))):
                others = others if len(others) > 3 else [*others, relative]
            elif member.position is None or ".." in parts:
                left_out.append(relative)
            elif key in members:
                raise DataError(f"{name} holds {show(relative)} twice. Keep one of the two.")
            else:
                members[key] = Member(relative, member.position)
    links = f"Links and paths that lead outside are left out: {show_some(sorted(left_out), 3)}."
    if not members:
        held = (
            f"It holds files such as {show_some(others)}." if others else "It has no visible file."
        )
        raise DataError(f"No file in {name} matches {show(pattern)}. {links if left_out else held}")
    if left_out:
        warn(f"In {name}: {links}")
    return FileSource(container, [members[key] for key in sorted(members)])


def _matcher(pattern: str) -> Callable[[list[str]], bool]:
    """Match a path's last parts, as `PurePath.match` does, in any letter case."""
    text = unicodedata.normalize("NFC", pattern) if isinstance(pattern, str) else ""
    wanted = PurePosixPath(text).parts
    if not wanted or wanted[0] == "/":
        raise OptionError("pattern must be one relative pattern such as '*.png' or 'images/*'.")
    tests = [re.compile(fnmatch.translate(part), re.IGNORECASE).match for part in reversed(wanted)]
    return lambda parts: (
        len(parts) >= len(tests)
        and all(test(part) for test, part in zip(tests, reversed(parts), strict=False))
    )


def _open_container(path: Path, limits: Limits) -> Container:
    if path.is_dir():
        return Folder(path, limits)
    if not path.is_file():
        raise MissingFileError(f"There is no folder or archive at {show(str(path))}.")
    key = (path, file_fingerprint(path), limits)
    if (archive := _in_use.get(key)) is None:
        archive = _in_use[key] = _open_archive(path, limits)
    return archive


def _open_archive(path: Path, limits: Limits) -> Container:
    with open(path, "rb") as file:
        magic = file.read(6)
    if magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return Zip(path, limits)
    for prefix, opener in COMPRESSIONS.items():
        if magic.startswith(prefix):
            return CompressedTar(path, limits, opener)
    return Tar(path, limits)
