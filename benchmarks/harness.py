"""Time rivals side by side, and report each ratio against its target."""

import dataclasses
import gzip
import inspect
import itertools
import multiprocessing
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class Unavailable(Exception):
    """This machine lacks what a benchmark needs."""


@dataclasses.dataclass
class Result:
    work: str
    measure: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def missed(self):
        most = np.inf if self.at_most is None else self.at_most
        return bool(self.value < (self.at_least or -np.inf) or self.value > most)

    def __str__(self):
        target = (
            f"{self.at_least:g} to {self.at_most:g}"
            if self.at_least and self.at_most
            else f"≥ {self.at_least:g}"
            if self.at_least
            else f"≤ {self.at_most:g}"
            if self.at_most is not None
            else ""
        )
        value = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        return f"| {self.work} | {self.measure} | {value} | {target}{' **missed**' * self.missed} |"


def seconds(jobs, repeats=5):
    """Return each job's best time. Jobs take turns, so that drift affects them alike."""
    best = dict.fromkeys(jobs, np.inf)
    for _ in range(repeats):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def drain(batches, most=None):
    for _ in itertools.islice(batches, most):
        pass


def epoch(data, size, most=None, **options):
    """Return a job that takes one epoch, or only its first batches, from a declearn dataset."""
    return lambda: drain(data.generate_batches(size, **options), most)


def gather(x, y, size):
    """The yardstick: a bare loop of index_select over a permutation."""

    def job():
        order = torch.randperm(len(x))
        for start in range(0, len(x) - size + 1, size):
            indices = order[start : start + size]
            x.index_select(0, indices), y.index_select(0, indices)

    return job


def run(benchmark):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        return list(benchmark(*[Path(folder)] * len(inspect.signature(benchmark).parameters)))


def in_fresh_process(function, *arguments):
    """Keep one benchmark's heap from speeding up, or weighing on, the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _fork_workers) as pool:
        return pool.submit(function, *arguments).result()


def _fork_workers():
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)


def status_bytes(name):
    """Read a memory figure of this process from Linux."""
    if not Path("/proc/self/status").exists():
        raise Unavailable("memory figures need Linux")
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def fashion_mnist(part="train"):
    if not FASHION_MNIST.is_dir():
        raise Unavailable("install Debian's dataset-fashion-mnist")

    def read(name, offset):
        content = gzip.decompress((FASHION_MNIST / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=offset).copy()

    return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8).astype(np.int64)
