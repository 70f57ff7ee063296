"""Tramèr and Boneh's end-to-end CNN on Fashion-MNIST (arXiv 2011.11660): 86.0% at ε=3."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import declearn_torchdata as dt

from .harness import Result, fashion_mnist


def images(part):
    pixels, labels = map(torch.from_numpy, fashion_mnist(part))
    return pixels.view(-1, 1, 28, 28) / 255, labels


def end_to_end_cnn():
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )
    plan = {"batch_size": 2048, "max_grad_norm": 0.1, "epochs": 40, "epsilon": 3}
    trainer = dt.PrivateTrainer(
        model, nn.CrossEntropyLoss(), TensorDataset(*images("train")), **plan
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=4, momentum=0.9)
    for _ in trainer.gradients():
        optimizer.step()
    x, y = images("t10k")
    with torch.no_grad():
        accuracy = (model(x).argmax(dim=1) == y).float().mean().item()
    yield Result(
        "Fashion-MNIST, Tramèr and Boneh's CNN, ε=3", "test accuracy, %", 100 * accuracy, 85.5
    )


BENCHMARKS = [end_to_end_cnn]
