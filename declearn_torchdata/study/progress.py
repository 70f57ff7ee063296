"""The finished steps of a server's run, kept in its folder so that a new start goes on."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from .. import storage
from ..errors import OptionError, show, show_some
from ..sampling.entropy import secret_seed
from . import run_folder
from .definition import FREE_TO_CHANGE, FROZEN, RUN_BITS, Study
from .transport import differing_keys

Arrays = dict[str, np.ndarray]


class Progress:
    """With no folder, the steps are kept in memory."""

    def __init__(self, folder: Path | None, study: Study) -> None:
        self.run, self._folder = secret_seed(RUN_BITS), folder and folder / "progress"
        self._memory: dict[str, Arrays] = {}
        if self._folder is None:
            return
        if not (start := self._folder / "run.json").exists():
            run_folder.check_free(self._folder.parent, None)
            self._folder.mkdir(exist_ok=True)
        else:
            storage.check_header(stored := storage.read_json(start), "run", show(str(start)))
            began = {FROZEN: study.frozen} | stored["study"]  # which earlier releases did not keep
            changed = set(differing_keys(study.terms(), began)) - set(FREE_TO_CHANGE)
            if not changed:
                self.run = stored["run"]
            elif self.has_begun:
                raise OptionError(
                    f"{show(str(folder))} holds a run of a study that differs in "
                    f"{show_some(sorted(changed))}. Choose another folder with --out."
                )
        storage.write_json(start, storage.header("run") | {"run": self.run, "study": study.terms()})

    @property
    def has_begun(self) -> bool:
        return bool(self._folder and any(self._folder.glob("*.npz")))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                if self._folder:
                    stack.enter_context(filelock.FileLock(self._folder / "lock", timeout=0))
            except filelock.Timeout:
                folder = show(str(self._folder and self._folder.parent))
                raise OptionError(
                    f"Another server is running in {folder}. Stop it first."
                ) from None
            yield

    def has(self, step: str) -> bool:
        return (self._folder / f"{step}.npz").exists() if self._folder else step in self._memory

    def load(self, step: str) -> Arrays:
        if self._folder is None:
            return self._memory[step]
        return storage.read_arrays(self._folder / f"{step}.npz")

    def save(self, step: str, arrays: Arrays) -> None:
        if self._folder is None:
            self._memory[step] = arrays
        else:
            storage.write_arrays(self._folder / f"{step}.npz", arrays)
