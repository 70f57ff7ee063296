"""A cache on disk: `.npy` files, published by the atomic arrival of their manifest."""

import contextlib
import hashlib
import itertools
import os
import re
import secrets
from collections.abc import Sized
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from .. import storage
from ..errors import DataError, OptionError, show
from ..sources.base import Source, walk
from ..sources.rows import StreamSource
from .building import write_samples
from .cached import Cached
from .layout import build_columns
from .writers import Store

MANIFEST = "manifest.json"
_MARKER = ".declearn-torchdata-cache"
_DATA_FILE = re.compile(r"[0-9a-f]{16}-\d+\.npy")
_MAX_MAPS, _ALWAYS_MAP = 128, 2**22
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, EOFError, RecursionError)


def cache_on_disk(source: Source, folder: Path, version: str | int | float | None) -> Source:
    """Open the cache in `folder` if it holds these very samples, and otherwise build it."""
    if not isinstance(version, str | int | float | None):
        raise OptionError(f"version must be a text or a number, not {show(version)}.")
    folder = folder.absolute()
    fingerprint = _fingerprint(source, version)
    if cached := _open_if_current(source, folder, fingerprint):
        return cached
    _claim(folder)
    with filelock.FileLock(folder / ".lock", mode=0o600):
        # Another process may have built it while we waited.
        return _open_if_current(source, folder, fingerprint) or _build(source, folder, fingerprint)


def is_cache(folder: Path) -> bool:
    if (folder / _MARKER).exists():
        return True
    with contextlib.suppress(*_DAMAGE):
        return storage.read_json(folder / MANIFEST)["format"] == storage.header("cache")["format"]
    return False


def open_cache(folder: Path) -> Source:
    """Open a cache as it is, without comparing it to its source."""
    try:
        manifest = storage.read_json(folder / MANIFEST)
        storage.check_header(manifest, "cache", show(str(folder)))
        return Cached.from_traits(manifest["traits"], *_open(folder.absolute(), manifest))
    except _DAMAGE as error:
        raise DataError(f"The cache {show(str(folder))} cannot be opened: {error}") from None


def _fingerprint(source: Source, version: Any) -> str | None:
    """Hash all that can be checked without reading samples. None means that nothing can."""
    digest = hashlib.sha256(repr(version).encode())
    if isinstance(source, StreamSource):
        if isinstance(source.stream, Sized):
            digest.update(repr(len(source.stream)).encode())
        elif version is None:
            return None
    else:
        for part in walk(source):
            for piece in part.fingerprint():
                digest.update(ascii(piece).encode())
    return digest.hexdigest()


def _open_if_current(source: Source, folder: Path, fingerprint: str | None) -> Source | None:
    try:
        manifest = storage.read_json(folder / MANIFEST)
        if manifest["format"] != storage.header("cache")["format"]:
            return None
    except _DAMAGE:
        return None
    storage.check_header(manifest, "cache", show(str(folder)))  # never rebuild over a later format
    with contextlib.suppress(*_DAMAGE):
        if fingerprint is not None and manifest["fingerprint"] == fingerprint:
            return Cached.of(source, *_open(folder, manifest))
    return None


def _open(folder: Path, manifest: dict[str, Any]) -> tuple[Source, str]:
    opened = itertools.count()

    def load(entry: dict[str, Any]) -> np.ndarray:
        if not _DATA_FILE.fullmatch(entry["file"]):
            raise ValueError("the manifest names a file that is not the cache's")
        array = np.load(folder / entry["file"], mmap_mode="r", allow_pickle=False)
        if (array.dtype.str, array.shape) != (entry["dtype"], (entry["size"],)):
            raise ValueError(f"{entry['file']} is not what the manifest describes")
        # Each map holds a file descriptor, of which a wide table would run out.
        return array if next(opened) < _MAX_MAPS or array.nbytes > _ALWAYS_MAP else np.array(array)

    columns = build_columns(manifest["layout"], load)
    if len(columns) != manifest["length"]:
        raise ValueError("its length is not the one in the manifest")
    return columns, os.path.realpath(folder)


def _claim(folder: Path) -> None:
    """Make `folder` ours, unless it holds somebody else's files."""
    if not folder.is_file():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.is_file() or (any(folder.iterdir()) and not is_cache(folder)):
        raise DataError(
            f"{show(str(folder))} exists and is not a cache, so it is left untouched. "
            "Choose a new or empty folder."
        )
    folder.chmod(0o700)
    (folder / _MARKER).touch(mode=0o600)


def _build(source: Source, folder: Path, fingerprint: str | None) -> Source:
    token = secrets.token_hex(8)
    _sweep(folder)
    try:
        layout, length = write_samples(source, Store(folder / token))
        manifest = storage.header("cache") | {
            "fingerprint": fingerprint,
            "token": token,
            "length": length,
            "layout": layout,
        }
        cached = Cached.of(source, *_open(folder, manifest))
        storage.write_json(folder / MANIFEST, manifest | {"traits": cached.traits()})
    finally:
        _sweep(folder)
    return cached


def _sweep(folder: Path) -> None:
    """Remove our files that the manifest does not name: an older build, or an unfinished one."""
    token = None
    with contextlib.suppress(*_DAMAGE):
        token = storage.read_json(folder / MANIFEST)["token"]
    for name in os.listdir(folder):
        unused = _DATA_FILE.fullmatch(name) and not name.startswith(f"{token}-")
        if unused or name.startswith(f".{MANIFEST}."):
            with contextlib.suppress(PermissionError):  # Windows keeps a mapped file
                (folder / name).unlink()
