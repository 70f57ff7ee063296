import gc
import os
import signal

import psutil
import pytest
import torch
from helpers import Augmented, ByRow, assert_same, numbered, row_numbers

import declearn_torchdata as dt


class Pids(ByRow):
    def __getitem__(self, index):
        if self.rows[index] == "raise":
            raise KeyError("bad row")
        if self.rows[index] == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid()


def epochs(data, **options):
    return [list(data.generate_batches(2, **options)) for _ in range(2)]


@pytest.mark.parametrize(("workers", "context"), [(1, "fork"), (2, "fork"), (2, "spawn")])
def test_seeded_batches_do_not_depend_on_the_workers(workers, context):
    here = dt.TorchDataset(Augmented(range(21)), seed=1)
    there = dt.TorchDataset(
        Augmented(range(21)), seed=1, num_workers=workers, multiprocessing_context=context
    )
    for options in ({}, {"shuffle": True, "drop_remainder": False}, {"poisson": True}):
        assert_same(epochs(there, **options), epochs(here, **options))


def test_spawned_workers_read_caches_and_shared_arrays(tmp_path):
    cached = dt.Pipe(numbered(40_000)).cache(tmp_path).shuffle(0)
    data = dt.TorchDataset(cached, num_workers=1, multiprocessing_context="spawn")
    assert_same(
        list(data.generate_batches(9000)), list(dt.TorchDataset(cached).generate_batches(9000))
    )


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("method", ["generate_batches", "dataloader"])
def test_random_transforms_differ_between_workers_and_epochs(seed, method):
    data = dt.TorchDataset(Augmented(range(8)), seed=seed, num_workers=2)
    values = torch.cat([x for _ in range(2) for x, _, _ in getattr(data, method)(2)])
    assert len(values.unique()) == values.numel() == 48


def test_abandoned_iterators_reuse_the_workers_and_leak_nothing():
    data, me = dt.TorchDataset(Pids(range(40)), num_workers=2), psutil.Process()
    pids, descriptors = set(), []
    for _ in range(30):
        for (x, _, _), _ in zip(data.generate_batches(2, shuffle=True), range(3), strict=False):
            pids.update(x.tolist())
        descriptors.append(me.num_fds())
    assert len(pids) == 2 and max(descriptors[15:]) <= max(descriptors[:15]) + 6
    del data
    gc.collect()
    assert not any(map(psutil.pid_exists, pids))


def test_two_iterators_can_take_turns():
    data = dt.TorchDataset(numbered(12), num_workers=2)
    one, other = zip(
        *zip(data.generate_batches(2), data.generate_batches(3), strict=False), strict=True
    )
    assert sum(row_numbers(one), []) == list(range(8)) and sum(row_numbers(other), []) == list(
        range(12)
    )


@pytest.mark.parametrize(("fault", "words"), [("raise", "bad row"), ("die", "worker")])
def test_a_failing_worker_is_an_error_and_the_next_epoch_starts_afresh(fault, words):
    source = Pids([0] * 5 + [fault])
    data = dt.TorchDataset(source, num_workers=2)
    with pytest.raises((KeyError, RuntimeError), match=words):
        list(data.generate_batches(2))
    source.rows[5] = 0
    assert len(list(data.generate_batches(2))) == 3
    data.close()


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
def test_gpu_tensors_are_gathered_there():
    on_cpu = numbered(30)
    on_gpu = torch.utils.data.TensorDataset(*(tensor.cuda() for tensor in on_cpu.tensors))
    batches = [
        dt.TorchDataset(d + d, seed=0).generate_batches(1, poisson=True) for d in (on_gpu, on_cpu)
    ]
    for found, expected in zip(*batches, strict=True):
        assert found[0].is_cuda and torch.equal(found[0].cpu(), expected[0])


@needs_gpu
def test_pin_memory():
    x, y, w = next(iter(dt.TorchDataset(numbered(8)).dataloader(4, pin_memory=True)))
    assert x.is_pinned() and y.is_pinned() and w is None
