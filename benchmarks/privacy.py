"""The DP-SGD step, and what a private federation learns."""

import copy

import torch
from declearn import messaging
from declearn.aggregator import AveragingAggregator
from declearn.main import FederatedClient
from declearn.model.torch import TorchModel
from declearn.optimizer import Optimizer
from declearn.training import TrainingManager
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import declearn_torchdata as dt

from .harness import Result, fashion_mnist, seconds


def declearn_step(kind, module, x, y):
    train, valid = (dt.TorchDataset(TensorDataset(x.clone(), y)) for _ in range(2))
    client = kind(
        {"protocol": "websockets", "server_uri": "ws://127.0.0.1:1", "name": "a"}, train, valid
    )
    model = TorchModel(copy.deepcopy(module), nn.CrossEntropyLoss())
    client.trainmanager = TrainingManager(
        model, Optimizer(0.01), AveragingAggregator(), train, valid
    )
    batches = {"batch_size": len(x), "poisson": True}
    client.make_private(
        messaging.PrivacyRequest((3.0, 1e-5), 1.0, "rdp", False, None, 1, batches, None, 100)
    )
    return lambda: client.trainmanager.run_train_step((x, y, None))


def opacus_step(mode, module, x, y):
    module, loss = copy.deepcopy(module), nn.CrossEntropyLoss()
    module, optimizer, *ghost_loss, _ = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), 0.01),
        data_loader=DataLoader(TensorDataset(x, y), len(x)),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
        poisson_sampling=False,
    )

    def step():
        optimizer.zero_grad()
        (ghost_loss[0] if ghost_loss else loss)(module(x), y).backward()
        optimizer.step()

    return step


def strided_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, 3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


def trainer_step(module, data, batch_size):
    plan = {"max_grad_norm": 1, "steps": 10**4, "noise_multiplier": 1}
    trainer = dt.PrivateTrainer(module, nn.CrossEntropyLoss(), data, batch_size=batch_size, **plan)
    return trainer.gradients().__next__


def persons():
    x, y = torch.rand(256, 784), torch.randint(10, (256,))
    mlp = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    uneven = torch.arange(256).repeat_interleave(torch.arange(256) % 8 + 1)[:256]
    for name, module, x_as in [
        ("784-128-10", mlp, x),
        ("a small CNN", strided_cnn(), x.view(-1, 1, 28, 28)),
    ]:
        data = TensorDataset(x_as, y)
        by_person = dt.TorchDataset(data, person=uneven)
        jobs = {
            "row": trainer_step(module, data, 256),
            "person": trainer_step(module, by_person, len(uneven.unique())),
        }
        best = seconds(jobs, 30)
        work = f"a DP step per person of 1 to 8 rows, {name}"
        yield Result(work, "time ÷ per row's", best["person"] / best["row"], at_most=1.3)


def scaled_by_map_batches():
    images, labels = (torch.from_numpy(part[:256]) for part in fashion_mnist())
    images = images.view(-1, 1, 28, 28)
    scaled = dt.Pipe(TensorDataset(images, labels)).map_batches(lambda b: (b[0] / 255, b[1]))
    ready = TensorDataset(images / 255, labels)
    best = seconds(
        {n: trainer_step(strided_cnn(), d, 256) for n, d in enumerate([scaled, ready])}, 30
    )
    work = "a DP step, a CNN on Fashion-MNIST scaled by `map_batches`"
    yield Result(work, "time ÷ on ready floats'", best[0] / best[1], at_most=1.15)


def steps():
    x, y = torch.rand(256, 784), torch.randint(10, (256,))
    mlp = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    jobs = {kind: declearn_step(kind, mlp, x, y) for kind in (dt.PrivateClient, FederatedClient)}
    ours, theirs, ghost = seconds(jobs | {"ghost": opacus_step("ghost", mlp, x, y)}, 20).values()
    yield Result("a DP step, 784-128-10", "speed ÷ declearn's", theirs / ours, 8)
    yield Result(
        "a DP step, 784-128-10", "time ÷ Opacus's ghost clipping's", ours / ghost, at_most=0.9
    )
    plain = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )
    x = x.view(-1, 1, 28, 28)
    for name, module in [("strided", strided_cnn()), ("3 × 3", plain)]:
        jobs = {
            mode: opacus_step(mode, module, x, y) for mode in ("hooks", "ghost", "ew", "functorch")
        }
        *modes, ours = seconds(
            jobs | {"ours": declearn_step(dt.PrivateClient, module, x, y)}, 8
        ).values()
        yield Result(
            f"a DP step, a small {name} CNN",
            "time ÷ Opacus's fastest mode's",
            ours / min(modes),
            at_most=1,
        )


def federation():
    def sites(part):
        images, labels = map(torch.from_numpy, fashion_mnist(part))
        return dt.Pipe(TensorDataset(images / 255, labels)).partition(3)

    history = dt.simulate(
        nn.Linear(784, 10),
        nn.CrossEntropyLoss(),
        list(zip(sites("train"), sites("t10k"), strict=True)),
        rounds=5,
        batch_size=256,
        learning_rate=4.0,
        epsilon=3.0,
        verbose=False,
    )
    yield Result(
        "Fashion-MNIST, 3 clients, ε=3", "test accuracy, %", 100 * history[-1]["accuracy"], 81
    )


BENCHMARKS = [steps, persons, scaled_by_map_batches, federation]
