"""The `simulate` and `demo` commands: choose sites, a model and settings for `dt.simulate`."""

import dataclasses
import importlib.util
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..dataset import TorchDataset, options_of
from ..errors import OptionError, printable, show, warn
from ..federation.default_model import head
from ..federation.digits import digits
from ..federation.model_choice import default_model, loss_for
from ..federation.simulation import simulate
from ..federation.task import Task, task_of
from ..federation.trial import Sites, Training, make_clients, share_out
from .loading import call, check_output, load
from .options import DataOptions

_PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")


def run(
    options: DataOptions,
    sites: Sites,
    training: Training,
    *,
    model: str | None,
    regression: bool,
    plot: Path | None,
) -> None:
    if plot is not None:
        check_output(plot, options)
        _check_plot(plot)
    data = load(options)
    private = training.epsilon is not None
    if private and options_of(data).infers_classes:
        warn("The classes were read from the data, and ε does not cover that.")
    torch.manual_seed(sites.seed)
    module, loss = _users_model(model) if model else (None, None)
    task = task_of(data, regression, own_model=module is not None, own_loss=loss is not None)
    if module is None:
        module, loss = default_model(task, private)
    elif loss is None:
        loss = loss_for(module, task)
    _train(task, module, loss, sites, training, plot)


def run_demo(clients: int, epsilon: float | None, plot: Path | None) -> None:
    if plot is not None:
        _check_plot(plot)
    task = task_of(TorchDataset(digits(), classes=range(10)), regression=False)
    torch.manual_seed(0)
    module = head(64, 10, private=epsilon is not None)
    training = Training(15, 32, 0.3, None) if epsilon is None else Training(20, 96, 1.0, epsilon)
    _train(task, module, nn.CrossEntropyLoss(), Sites(clients), training, plot)


def _users_model(target: str) -> tuple[nn.Module, nn.Module | None]:
    made = call(target)
    module, loss = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not (isinstance(module, nn.Module) and isinstance(loss, nn.Module | None)):
        raise OptionError(f"{show(target)} must return a torch module, or (module, loss).")
    return module, loss


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise OptionError(f"--plot takes a file that ends in one of {', '.join(_PLOT_SUFFIXES)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise OptionError('--plot needs matplotlib: in the checkout, run pip install ".[plot]".')


def _train(
    task: Task,
    module: nn.Module,
    loss: nn.Module,
    sites: Sites,
    training: Training,
    plot: Path | None,
) -> None:
    parts, private = share_out(task, sites), training.epsilon is not None
    clients = make_clients(task, parts, training)
    print(
        f"A server and {len(clients)} clients train on loopback, in Poisson batches of "
        f"{training.batch_size}.\n",
        flush=True,
    )
    history = simulate(module, loss, clients, **dataclasses.asdict(training))
    last = history[-1]
    score = (
        f"loss {last['loss']:.4f}"
        if last["accuracy"] is None
        else f"accuracy {last['accuracy']:.1%}"
    )
    budget = (
        f", at ε={last['epsilon']:.2f} and δ={training.delta:g} per {last['unit']} at each client"
        if private
        else ""
    )
    print(f"\nFinal held-out {score}{budget}.")
    if plot is not None:
        from ..display.plot import plot_run

        counts = {
            n: np.bincount(task.codes[t], minlength=len(task.names)) for n, (t, _) in parts.items()
        }
        plot_run(history, counts, task.names, plot)
        print(f"Wrote {printable(str(plot))}.")
