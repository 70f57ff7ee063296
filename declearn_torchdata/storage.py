"""What every stored format shares: a versioned header, and writes that survive a crash."""

import contextlib
import json
import os
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .errors import DataError, MissingFileError, show

VERSIONS = {
    "cache": 1,
    "checkpoint": 1,
    "credentials": 1,
    "key": 1,
    "keypair": 1,
    "ledger": 3,
    "run": 2,
    "schema": 1,
    "sent": 2,
    "site": 1,
    "specs": 2,
    "state": 1,
    "study": 1,
    "trainer": 1,
    "vectors": 1,
}
MAX_TOML_BYTES = 16 * 2**20


def header(kind: str) -> dict[str, Any]:
    return {"format": f"declearn-torchdata/{kind}", "version": VERSIONS[kind]}


def check_header(content: Any, kind: str, name: str) -> None:
    """Refuse content that is not a `kind`, or that a later release wrote."""
    if not isinstance(content, Mapping) or content.get("format") != header(kind)["format"]:
        raise DataError(f"{name} is not in declearn_torchdata's {kind} format.")
    if content.get("version") not in range(1, VERSIONS[kind] + 1):
        raise DataError(
            f"{name} has {kind} format version {show(content.get('version'))}, and this release "
            f"reads up to version {VERSIONS[kind]}. Upgrade declearn_torchdata."
        )


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{show(str(path))} is not valid JSON: {error}.") from None


def read_toml(path: str | os.PathLike[str], kind: str) -> dict[str, Any]:
    file, name = Path(path).expanduser(), show(os.fspath(path))
    if not file.is_file():
        raise MissingFileError(f"There is no {kind} file at {name}.")
    if file.stat().st_size > MAX_TOML_BYTES:
        raise DataError(f"{name} is over {MAX_TOML_BYTES} bytes, too large for a {kind}.")
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is not TOML in UTF-8: {error}.") from None


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=1).encode())


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            return dict(stored)
    except Exception as error:  # a damaged archive fails in many ways
        raise DataError(f"{show(str(path))} is damaged or unreadable. Restore it.") from error


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        np.savez(file, **arrays)  # before NumPy 2.2, an allow_pickle here is stored as an array


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Say which file could not be written, and what to do."""
    try:
        yield
    except OSError as error:
        advice = "Make room there, or choose another place, and run the same command again."
        error.add_note(f"{show(str(path))} could not be written. {advice}")
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Replace `path` in one step, on disk before returning, readable by its owner only."""
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with naming(path), open(handle, "wb") as file:
            yield file
            file.flush()
            os.fsync(handle)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    if os.name == "posix":  # the rename is durable only once the folder is
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
