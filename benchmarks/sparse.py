"""SciPy sparse features. A batch is dense, so the peer is `matrix[rows].toarray()`."""

import numpy as np
import torch
from scipy import sparse

import declearn_torchdata as dt

from .harness import Result, drain, epoch, in_fresh_process, seconds, status_bytes

N, PER_ROW, STEPS = 100_000, 100, 50
WORK = "100,000 × 100,000 sparse at 0.1%"


def features():
    """Built in place, so that the peak of memory is not that of making the matrix."""
    rng, stride = np.random.default_rng(0), N // PER_ROW
    columns = rng.integers(stride, size=(N, PER_ROW), dtype=np.int32)
    columns += np.arange(0, N, stride, dtype=np.int32)
    starts = np.arange(0, N * PER_ROW + 1, PER_ROW, dtype=np.int32)
    values = rng.random(N * PER_ROW, np.float32)
    return sparse.csr_array((values, columns.ravel(), starts), shape=(N, N)), rng.integers(
        2, size=N
    )


def datasets(matrix, labels):
    return {
        "zipped": dt.TorchDataset(dt.Pipe(matrix).zip(labels)),
        "named": dt.TorchDataset({"x": matrix, "y": labels}, x="x", y="y"),
    }


def indexing(matrix, labels, size, finish):
    def job():
        draws = np.random.default_rng().permutation(N)[: STEPS * size].reshape(STEPS, size)
        drain((finish(matrix[rows]), labels[rows]) for rows in draws)

    return job


def speed():
    matrix, labels = features()
    for size in (64, 256):
        ours = {k: epoch(d, size, STEPS, shuffle=True) for k, d in datasets(matrix, labels).items()}
        dense = indexing(matrix, labels, size, sparse.csr_array.toarray)
        best = seconds(ours | {"dense": dense, "bare": indexing(matrix, labels, size, id)})
        for kind in ours:
            work = f"{WORK}, {kind}, batch {size}"
            yield Result(work, "speed ÷ `m[rows].toarray()`'s", best["dense"] / best[kind], 0.7)
        yield Result(work, "speed ÷ `m[rows]`'s, which stays sparse", best["bare"] / best["named"])


def peak_over_matrix(size):
    torch.set_num_threads(1)
    datasets(sparse.eye_array(2), np.zeros(2))  # the first use imports the library
    before = status_bytes("VmRSS")
    matrix, labels = features()
    for data in datasets(matrix, labels).values():
        drain(data.generate_batches(size, shuffle=True), STEPS)
        drain(data.generate_batches(size, poisson=True), STEPS)
    stored = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes
    return (status_bytes("VmHWM") - before) / stored


def memory():
    for size in (64, 256):
        ratio, work = in_fresh_process(peak_over_matrix, size), f"{WORK}, batch {size}"
        yield Result(work, "peak memory, with the matrix ÷ the matrix", ratio, at_most=3)


BENCHMARKS = [speed, memory]
