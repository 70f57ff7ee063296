"""What a server needs to go on with a run, and the file that keeps it."""

import dataclasses
import json
import secrets
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from declearn.utils.serialize import msgpack_deserialize, msgpack_serialize

from ...errors import DataError, OptionError, show
from ...storage import check_header, header, write_arrays

FILE_NAME = "progress.npz"
Round = dict[str, Any]
Arrays = dict[str, np.ndarray]


@dataclasses.dataclass
class Progress:
    """`settings` is a digest of the run's, and `best` the weights of the lowest loss so far.

    `members` are the clients that may have been asked to train.
    """

    settings: str
    run: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    members: list[str] = dataclasses.field(default_factory=list)
    history: list[Round] = dataclasses.field(default_factory=list)
    is_finished: bool = False
    weights: Arrays = dataclasses.field(default_factory=dict)
    best: Arrays = dataclasses.field(default_factory=dict)
    optimizer: Any = None

    def save(self, folder: Path) -> None:
        facts = {name: getattr(self, name) for name in _FACTS}
        facts["names"] = {"weights": list(self.weights), "best": list(self.best)}
        text = json.dumps(header("checkpoint") | {"round": len(self.history)} | facts)
        arrays: dict[str, Any] = {
            "progress": np.frombuffer(text.encode(), np.uint8),
            "optimizer": np.frombuffer(msgpack_serialize(self.optimizer), np.uint8),
            **{f"weights/{name}": values for name, values in self.weights.items()},
            **{f"best/{name}": values for name, values in self.best.items()},
        }
        write_arrays(folder / FILE_NAME, arrays)

    @classmethod
    def load(cls, folder: Path) -> "Progress | None":
        path = folder / FILE_NAME
        if not path.exists():
            return None
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                facts = json.loads(stored["progress"].tobytes())
                check_header(facts, "checkpoint", show(str(path)))
                return cls(
                    **{name: facts[name] for name in _FACTS},
                    # Not by the archive's own index, which damage can shorten unnoticed.
                    weights={n: stored[f"weights/{n}"] for n in facts["names"]["weights"]},
                    best={n: stored[f"best/{n}"] for n in facts["names"]["best"]},
                    optimizer=msgpack_deserialize(stored["optimizer"].tobytes()),
                )
        except DataError:
            raise
        except Exception as error:  # a damaged archive fails in many ways
            raise DataError(
                f"The checkpoint {show(str(path))} is damaged or unreadable. Restore it, or use "
                "another folder to start a new run."
            ) from error

    def set_aside(self, folder: Path) -> None:
        (folder / FILE_NAME).rename(folder / f"progress-{self.run}.npz")


_FACTS = ("settings", "run", "members", "history", "is_finished")


def members_of(folder: Path) -> list[str]:
    return stored.members if (stored := Progress.load(folder)) else []


def writable_folder(folder: str) -> Path:
    path = Path(folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise OptionError(
            f"The checkpoint folder {show(folder)} cannot be written: {error.strerror}. "
            "Choose another."
        ) from error
    return path
