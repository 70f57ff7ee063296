"""Embed a column once, and keep the vectors in a cache that only its owner can read."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from .. import storage
from ..errors import DataError, show
from ..schema.rules import Rule
from .folder import files_of, identity_of, require
from .network import Encoder, device

_AT_ONCE = 64  # rows between two writes to the cache
_THINNEST = 100  # times as long as wide. Enlarging a thinner picture's short side fills the memory.


def embed(
    name: str, rule: Rule, cells: Sequence[str], read: Callable[[str], Any]
) -> dict[str, np.ndarray | Exception]:
    """Return each cell's vector, or why it has none. `read` gives its text or its picture."""
    require("transformers")
    identity_of(rule, files := files_of(rule))
    found, encoder = dict[str, np.ndarray | Exception](), None
    bar = tqdm(desc=f"Embedding {show(name)}", total=len(cells), unit="row", delay=1, disable=None)
    with _cache(rule) as cache, _workers() as workers, bar:
        for start in range(0, len(cells), _AT_ONCE):
            jobs = {}
            for cell in cells[start : start + _AT_ONCE]:
                try:
                    key = _key(item := read(cell))
                    if not (rule.text or rule.size) and max(item.size) > _THINNEST * min(item.size):
                        raise DataError(f"{show(cell)} is too thin for the encoder. Set size.")
                except (DataError, OSError) as error:
                    found[cell] = error.with_traceback(None)
                    continue
                if kept := cache.execute(
                    "SELECT vector FROM vectors WHERE key=?", [key]
                ).fetchone():
                    found[cell] = np.frombuffer(kept[0], np.float32)
                else:
                    encoder = encoder or Encoder(rule, files)
                    jobs[cell] = key, workers.submit(encoder.vector, encoder.inputs(item))
            found |= (made := {cell: job.result() for cell, (_, job) in jobs.items()})
            with cache:
                rows = [(key, made[cell].tobytes()) for cell, (key, _) in jobs.items()]
                cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
            bar.update(len(found) - bar.n)
    return found


def _key(item: Any) -> bytes:
    """Hash what the encoder sees, so that a file that has changed is embedded again."""
    if isinstance(item, str):
        return hashlib.sha256(item.encode()).digest()
    return hashlib.sha256(repr((item.mode, item.size)).encode() + item.tobytes()).digest()


@contextlib.contextmanager
def _workers() -> Iterator[ThreadPoolExecutor]:
    """Each row has one thread, since a sum that is shared out rounds by the number of threads."""
    threads = torch.get_num_threads()
    count = threads if device().type == "cpu" else 1
    workers = ThreadPoolExecutor(count, initializer=_keep_to_one_thread)
    try:
        yield workers
    finally:
        workers.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _keep_to_one_thread() -> None:
    torch.get_num_threads()  # a thread's first call would otherwise reset its count later
    torch.set_num_threads(1)


@contextlib.contextmanager
def _cache(rule: Rule) -> Iterator[sqlite3.Connection]:
    """Other arithmetic has another file, so that a vector that is kept equals one made anew."""
    on_gpu = device().type == "cuda"
    processor = torch.cuda.get_device_name() if on_gpu else torch.backends.cpu.get_cpu_capability()
    libraries = list(map(version, ("torch", "transformers", "tokenizers", "numpy", "pillow")))
    precision = torch.get_float32_matmul_precision()
    about = repr([rule.sha256, bool(rule.size), processor, libraries, precision]).encode()
    home = Path(os.environ.get("DECLEARN_TORCHDATA_CACHE", "~/.cache/declearn-torchdata"))
    folder = home.expanduser() / f"vectors-{storage.VERSIONS['vectors']}"
    path = folder / f"{hashlib.sha256(about).hexdigest()[:32]}.sqlite"
    try:
        with storage.naming(path):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600)
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
            yield cache
    except sqlite3.Error as error:
        raise DataError(
            f"The cache {show(str(path))} cannot be used: {error}. Delete it, or set "
            "DECLEARN_TORCHDATA_CACHE to another folder."
        ) from None
