"""Memory: data larger than the process may hold, and workers that must not copy."""

import multiprocessing
import resource
import zipfile

import numpy as np
import psutil
import torch

import declearn_torchdata as dt

from .harness import Result, drain, in_fresh_process, status_bytes

CAP = int(1.5e9)


def serve_under_a_cap(path):
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))  # counts all but read-only maps
    torch.set_num_threads(1)
    rows = dt.Pipe(range(2**16)).map(lambda i: (np.full(2**14, i, np.float32), i))
    data, peak = dt.TorchDataset(rows.cache(path)), 0
    for options in ({"shuffle": True}, {"poisson": True}):
        for x, y, _ in data.generate_batches(256, **options):
            assert torch.equal(x[:, -1].long(), y)
            peak = max(peak, status_bytes("RssAnon"))
    return peak


def larger_than_memory(folder):
    peak = in_fresh_process(serve_under_a_cap, str(folder / "cache"))
    work = "a 4 GiB cache, built and served under a 1.5 GB cap"
    yield Result(work, "own memory while serving, GB", peak / 1e9, at_most=1.5)


def name_length(file):
    return len(file.path.name)


def added_per_worker(pipe, context):
    """Return a worker's private bytes after an epoch, beyond those of a worker with no data."""

    def private_bytes(source):
        data = dt.TorchDataset(source, num_workers=2, multiprocessing_context=context)
        drain(data.generate_batches(min(len(source), 256), shuffle=True))
        workers = [psutil.Process(child.pid) for child in multiprocessing.active_children()]
        maps = [m for worker in workers for m in worker.memory_maps()]
        data.close()
        return sum(m.private_dirty for m in maps if m.path.startswith("[")) / len(workers)

    return private_bytes(pipe) - private_bytes(dt.Pipe(np.zeros((25_600, 64), np.float32)))


def workers(folder):
    with zipfile.ZipFile(folder / "names.zip", "w") as archive:
        for i in range(10**6):
            archive.writestr(f"patients/{i:07}/scan-{i:07}.png", b"")
    del archive
    names = dt.list_files(folder / "names.zip").map(name_length)
    cached = dt.Pipe(np.ones((10**6, 64), np.float32)).cache(folder / "cache")
    for work, pipe in [("a million file names", names), ("a mapped cache of 256 MB", cached)]:
        for context in ("fork", "spawn"):
            added = added_per_worker(pipe, context) / 1e6
            yield Result(f"{work}, {context}", "added memory per worker, MB", max(added, 0))


BENCHMARKS = [larger_than_memory, workers]
