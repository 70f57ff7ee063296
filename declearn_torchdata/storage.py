"""What every stored format shares: a versioned header, and writes that survive a crash."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from .errors import DataError, show

VERSIONS = {"cache": 1, "checkpoint": 1, "ledger": 2, "schema": 1, "specs": 2, "state": 1}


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


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=1).encode())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Replace `path` in one step, on disk before returning, readable by its owner only."""
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(handle, "wb") as file:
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
