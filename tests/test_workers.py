import functools
import gc
import multiprocessing.reduction
import os
import random
import signal
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from helpers import Augmented, ByRow, assert_same, numbered, row_numbers
from opacus.utils.batch_memory_manager import wrap_data_loader

import declearn_torchdata as dt


class Pids(ByRow):
    def __getitem__(self, index):
        if self.rows[index] == "raise":
            raise KeyError("bad row")
        if self.rows[index] == "disconnect":
            raise ConnectionError("no database")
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


@pytest.fixture
def unnoticed_deaths():
    """Silence torch's SIGCHLD handler, which can fire too late, or in the user's own code."""
    list(torch.utils.data.DataLoader([0], num_workers=1))  # the handler is set once, on first use
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGCHLD, handler)


def test_a_worker_that_dies_while_it_hands_over_a_batch(unnoticed_deaths, monkeypatch):
    data = dt.TorchDataset(Pids(range(20)), num_workers=1)
    batches = data.generate_batches(2)
    pid = int(next(batches)[0][0])
    receive = multiprocessing.reduction.recv_handle

    def receive_too_late(connection):
        os.kill(pid, signal.SIGKILL)  # torch may find it still alive, though its socket is gone
        monkeypatch.setattr(multiprocessing.process.BaseProcess, "is_alive", lambda _: True)
        receive(connection)
        return receive(connection)

    monkeypatch.setattr(multiprocessing.reduction, "recv_handle", receive_too_late)
    with pytest.raises(RuntimeError, match="worker process died, with exit code -9"):
        next(batches)


def test_a_worker_that_died_between_epochs_is_replaced(unnoticed_deaths):
    data = dt.TorchDataset(Pids(range(4)), num_workers=1)
    pid = int(list(data.generate_batches(2))[0][0][0])
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert [pid in x for x, _, _ in data.generate_batches(2)] == [False, False]


def test_a_datasets_own_connection_error_is_not_taken_for_a_death():
    data = dt.TorchDataset(Pids([0, 0, 0, "disconnect"]), num_workers=1)
    with pytest.raises(ConnectionError, match="no database"):
        list(data.generate_batches(2))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_dataloader_replaces_dead_workers_and_skips_no_epoch(unnoticed_deaths, how):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # for the workers to inherit
    loader, expected = (
        dt.TorchDataset(numbered(20), seed=0, num_workers=n).dataloader(5, shuffle=True)
        for n in (2, 0)
    )
    try:
        assert row_numbers(loader) == row_numbers(expected)
    finally:
        signal.signal(signal.SIGINT, before)
    for worker in loader._iterator.workers:
        os.kill(worker.pid, how)
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    assert row_numbers(loader) == row_numbers(expected)
    assert type(loader) is torch.utils.data.DataLoader


def test_spawned_workers_read_the_parents_rows_of_a_replaced_file(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((4, 2)))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    data = dt.TorchDataset(x, num_workers=1, multiprocessing_context="spawn")
    np.save(tmp_path / "new.npy", np.ones((4, 2)))
    os.replace(tmp_path / "new.npy", tmp_path / "x.npy")
    assert next(data.generate_batches(4))[0].tolist() == [[0, 0]] * 4
    data.close()


class Randomizable:
    """Holds its generator as MONAI's transforms do: in the class, until it is seeded."""

    R = np.random.RandomState(0)

    def __init__(self, seed=None):
        if seed is not None:
            self.R = np.random.RandomState(seed)

    def __call__(self, _):
        return self.R.rand()


MODULE_RNG = np.random.default_rng(0)


def held_transforms():
    python, torch_rng = random.Random(0), torch.Generator().manual_seed(0)
    modern = np.random.RandomState(np.random.PCG64(1))
    return [
        Randomizable(),
        Randomizable(1),
        lambda _: MODULE_RNG.random(),
        lambda _: python.random(),
        lambda _, rng=modern: rng.rand(),
        functools.partial(lambda rng, _: torch.rand((), generator=rng).item(), torch_rng),
    ]


def held_draws(transforms, **options):
    pipe = dt.Pipe(range(8)).map(lambda i: torch.tensor([fn(i) for fn in transforms]))
    return dt.TorchDataset(pipe, **options)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("route", ["generate_batches", "dataloader", "memory manager"])
def test_generators_that_transforms_hold_draw_anew_for_each_batch(seed, route):
    data = held_draws(held_transforms(), seed=seed, num_workers=2)

    def epoch():
        if route != "memory manager":
            return getattr(data, route)(2)
        return wrap_data_loader(data_loader=loader, max_batch_size=2, optimizer=mock.Mock())

    loader = data.dataloader(4)
    values = torch.cat([x for _ in range(2) for x, _, _ in epoch()])
    assert len(values.unique()) == values.numel() == 96


def test_held_generators_follow_the_seed_and_stay_paired():
    def draws(workers):
        transforms = [Randomizable(workers), Randomizable(workers), Randomizable(7)]
        data = held_draws(transforms, seed=0, num_workers=workers)
        return torch.cat([x for x, _, _ in data.generate_batches(2)])

    one, two = draws(1), draws(2)
    assert torch.equal(one, two) and torch.equal(one[:, 0], one[:, 1])
    assert len(one.unique()) == 16


def test_monai_transforms_draw_anew_for_each_batch():
    monai = pytest.importorskip("monai")
    shift = monai.transforms.RandShiftIntensityd("image", offsets=10.0, prob=1.0)
    rows = [{"image": torch.zeros(1, 2, 2), "label": 0} for _ in range(8)]
    scans = monai.data.Dataset(rows, monai.transforms.Compose([shift]))
    data = dt.TorchDataset(scans, x="image", y="label", num_workers=2, seed=0)
    assert len({float(x[0, 0, 0, 0]) for x, _, _ in data.generate_batches(2)}) == 4


@pytest.mark.parametrize("before", [1, 2])
def test_a_seeded_batch_leaves_the_normals_held_in_reserve(before):
    data = dt.TorchDataset(dt.Pipe(range(4)).map(lambda _: np.random.randn()), seed=0)

    def normals(between):
        np.random.seed(0)
        random.seed(0)
        drawn = [(np.random.randn(), random.gauss()) for _ in range(before)]
        between()
        return drawn + [(np.random.randn(), random.gauss()) for _ in range(3)]

    assert normals(lambda: next(data.generate_batches(3))) == normals(lambda: None)


@pytest.mark.gpu
def test_gpu_tensors_are_gathered_there():
    on_cpu = numbered(30)
    on_gpu = torch.utils.data.TensorDataset(*(tensor.cuda() for tensor in on_cpu.tensors))
    batches = [
        dt.TorchDataset(d + d, seed=0).generate_batches(1, poisson=True) for d in (on_gpu, on_cpu)
    ]
    for found, expected in zip(*batches, strict=True):
        assert found[0].is_cuda and torch.equal(found[0].cpu(), expected[0])


@pytest.mark.gpu
def test_pin_memory():
    x, y, w = next(iter(dt.TorchDataset(numbered(8)).dataloader(4, pin_memory=True)))
    assert x.is_pinned() and y.is_pinned() and w is None
