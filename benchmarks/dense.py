"""Tensors in memory, Poisson sampling, and a user's own class."""

import torch
from declearn.dataset import InMemoryDataset
from declearn.dataset.torch import TorchDataset as DeclearnDataset
from opacus.data_loader import DPDataLoader
from tensordict import TensorDict
from torch.utils.data import DataLoader, TensorDataset

import declearn_torchdata as dt

from .harness import Result, drain, epoch, gather, seconds


def tensors(n, width):
    return torch.randn(n, width), torch.randint(10, (n,))


def shuffled():
    for n, width in [(60_000, 784), (1_000_000, 32)]:
        x, y = tensors(n, width)
        dataset, work = TensorDataset(x, y), f"{n:,} × {width}, shuffled"
        best = {}
        for size, target in [(32, 0.8), (256, 0.95)]:
            jobs = {
                "ours": epoch(dt.TorchDataset(dataset), size, shuffle=True),
                "seeded": epoch(dt.TorchDataset(dataset, seed=0), size, shuffle=True),
                "gather": gather(x, y, size),
            }
            best = seconds(jobs, 25)
            label = work + ", batch 32" * (size == 32)
            yield Result(label, "speed ÷ gather's", best["gather"] / best["ours"], target)
            yield Result(
                label + ", seeded", "speed ÷ gather's", best["gather"] / best["seeded"], target
            )
        table = TensorDict({"x": x, "y": y}, [n])
        peers = {
            "declearn's": epoch(DeclearnDataset(dataset), 256, shuffle=True),
            "`DataLoader`'s": lambda d=dataset: drain(DataLoader(d, 256, True, drop_last=True)),
            "`InMemoryDataset`'s": epoch(InMemoryDataset(x.numpy(), y.numpy()), 256, shuffle=True),
            "tensordict's": lambda t=table: drain(t[i] for i in torch.randperm(len(t)).split(256)),
        }
        for name, time in seconds(peers, 3).items():
            yield Result(work, f"speed ÷ {name}", time / best["ours"])


def poisson():
    dataset, work = TensorDataset(*tensors(1_000_000, 32)), "1,000,000 × 32, Poisson, unseeded"
    data, steps, few = dt.TorchDataset(dataset), 1_000_000 // 256, 100
    own = seconds(
        {"poisson": epoch(data, 256, poisson=True), "shuffle": epoch(data, 256, shuffle=True)}, 15
    )
    yield Result(work, "speed ÷ our shuffle's", own["shuffle"] / own["poisson"], 0.7)
    peers = {
        "declearn's": epoch(DeclearnDataset(dataset), 256, few, poisson=True),
        "`DPDataLoader`'s": lambda: drain(DPDataLoader(dataset, sample_rate=256e-6), few),
    }
    for (name, time), target in zip(seconds(peers, 3).items(), [150, None], strict=True):
        yield Result(work, f"speed ÷ {name}", time / few / (own["poisson"] / steps), target)


def index_draws():
    samplers = {n: dt.PoissonSampler(10**n, 256 / 10**n, steps=5000) for n in range(4, 10)}
    best = seconds({n: lambda s=sampler: drain(s) for n, sampler in samplers.items()}).values()
    yield Result(
        "Poisson draws, n from 10⁴ to 10⁹", "slowest ÷ fastest", max(best) / min(best), at_most=2
    )


class Rows(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def own_class():
    x, y = tensors(60_000, 784)
    for kind, rows, target in [("NumPy", Rows(x.numpy(), y.numpy()), 2), ("tensor", Rows(x, y), 1)]:
        jobs = {k: epoch(k(rows), 256, shuffle=True) for k in (dt.TorchDataset, DeclearnDataset)}
        ours, theirs = seconds(jobs, 15).values()
        yield Result(
            f"a class returning {kind} rows of 784", "speed ÷ declearn's", theirs / ours, target
        )


BENCHMARKS = [shuffled, poisson, index_draws, own_class]
