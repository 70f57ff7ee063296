"""The file that a command is asked to write."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from .. import storage
from ..errors import DataError, MissingFileError, OptionError, show

_HEAD_BYTES = 8192
_JSON_HEADER = re.compile(rb'\s*\{.*?"format":\s*"declearn-torchdata/(\w+)"', re.DOTALL)
_NOUNS = {
    "sent": "a log of sent messages",
    "run": "a file of the run",
    "cache": "a file of a cache",
}
# These have no header, and are known by where they lie.
_MODEL = ("study.toml", "weights.npz")
_IN_A_RUN = (*_MODEL, "progress", "study_model.py", "history.json", "report.html")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_output(path: Path, data: str = "") -> None:
    """Refuse a file that could not or must not be written later, and leave it as it is."""
    if not os.path.isdir(path.parent):
        raise MissingFileError(f"There is no folder {show(str(path.parent))} to write into.")
    name = show(str(path))
    if kind := _stored_kind(Path(os.path.realpath(path))):
        noun = _NOUNS.get(kind, f"a {kind} file")
        raise OptionError(f"{name} would overwrite {noun}. Choose another name.")
    if not os.path.exists(path):
        try:
            path.touch()
            path.resolve().unlink()
        except OSError as error:
            raise OptionError(
                f"{name} cannot be written: {error.strerror}. Choose another file."
            ) from None
    elif path.is_dir():
        raise OptionError(f"{name} is a folder. Name a file to write.")
    elif any(
        os.path.exists(file) and path.samefile(file) for file in (data, data.rpartition(":")[0])
    ):
        raise OptionError("The output would overwrite DATA. Choose another file.")
    elif not os.access(path, os.W_OK):
        raise OptionError(f"{name} is read-only. Choose another file.")


def _stored_kind(path: Path) -> str | None:
    """Name the stored format that a file is in, or is a part of."""
    if kind := _declared_kind(path):
        return kind
    if any(place.name in _IN_A_RUN and _is_run(place.parent) for place in (path, *path.parents)):
        return "run"
    if path.parent.name in ("results", "figures") and _is_of_an_analysis(path):
        return "run"
    if path.suffix == ".npy" and _declared_kind(path.with_name("manifest.json")) == "cache":
        return "cache"
    return "checkpoint" if path.name == "progress.npz" and os.path.isfile(path) else None


def _declared_kind(path: Path) -> str | None:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # reading a pipe would block
        return None
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if found := _JSON_HEADER.match(head):
        return found[1].decode()
    if head.startswith(b"-----BEGIN "):
        return "credentials"
    with contextlib.suppress(DataError):  # a study that was typed by hand has no header
        if "schema" in (content := storage.read_toml(path, "study")):
            return "study" if "sites" in content else "schema"
    return None


def _is_run(folder: Path) -> bool:
    """A site's copy of the model has no history, and an unfinished run has only its progress."""
    has_model = all(os.path.isfile(folder / name) for name in _MODEL)
    records = folder / "history.json", folder / "progress" / "run.json"
    return has_model or "run" in map(_declared_kind, records)


def _is_of_an_analysis(path: Path) -> bool:
    """A run names its tables and figures after its analyses. Other files there are the user's."""
    history = path.parent.with_name("history.json")
    names = storage.read_json(history).get("notes", ()) if _declared_kind(history) == "run" else ()
    return path.name.partition(".")[0] in names


@contextlib.contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    """Open a text file, which takes the place of an earlier one only once it is whole."""
    target = Path(os.path.realpath(path))  # a link stays a link
    in_place = _is_stream(path) or not os.access(target.parent, os.W_OK)
    try:
        if in_place:
            # A shell may have opened a stream to append to it.
            with path.open("a" if _is_stream(path) else "w", encoding="utf-8", newline="") as file:
                yield file
            return
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else _usual_mode()
        with (
            storage.replacing(target) as draft,
            open(draft.fileno(), "w", encoding="utf-8", newline="", closefd=False) as file,
        ):
            yield file
        with contextlib.suppress(OSError):  # some shared drives have no permissions
            target.chmod(mode)
    except OSError as error:
        fix = "Free some space, or choose" if error.errno in _FULL else "Choose"
        kept = " It is unchanged." * (not in_place and os.path.exists(target))
        raise OptionError(
            f"{show(str(path))} cannot be written: {error.strerror}.{kept} {fix} another file."
        ) from error


def is_stdout(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(1))
    except OSError:
        return False


def _is_stream(path: Path) -> bool:
    """Tell a device, a pipe, or a file that this process was given open."""
    is_descriptor = os.path.realpath(path.parent) in ("/dev", os.path.realpath("/dev/fd"))
    return is_descriptor or (path.exists() and not path.is_file())


def _usual_mode() -> int:
    os.umask(mask := os.umask(0o077))  # the only way to read it
    return 0o666 & ~mask
