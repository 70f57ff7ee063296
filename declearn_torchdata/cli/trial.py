"""The `simulate` and `demo` commands: choose sites, a model and settings for `dt.simulate`."""

import dataclasses
import importlib.util
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..dataset import TorchDataset
from ..errors import OptionError, printable, warn
from ..federation.default_model import head
from ..federation.digits import digits
from ..federation.simulation import VALIDATION_SHARE, simulate
from ..pipes.partitioning import partition
from .loading import check_output, load
from .models import default_model, loss_for, users_model
from .options import DataOptions
from .task import Task, task_of

_PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")


@dataclasses.dataclass
class Sites:
    clients: int
    scheme: str = "iid"
    by: str | None = None
    alpha: float = 0.5
    seed: int = 0


@dataclasses.dataclass
class Training:
    rounds: int
    batch_size: int | None
    learning_rate: float | None
    epsilon: float | None
    delta: float = 1e-5
    max_grad_norm: float = 1.0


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
    if private and data._selection.infers_classes:
        warn("The classes were read from the data, and ε does not cover that.")
    torch.manual_seed(sites.seed)
    module, loss = users_model(model) if model else (None, None)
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
    parts = _share_out(task, sites)
    private = training.epsilon is not None
    smallest = min(len(train) for train, _ in parts.values())
    # Larger batches drown less in noise.
    usual = max(32, min(smallest // 5, 512)) if private else 32
    training.batch_size = training.batch_size or min(usual, smallest)
    if training.learning_rate is None:
        # Squared error has no bound on its gradient, and can diverge where cross-entropy does not.
        plain_rate, private_rate = (0.1, 0.5) if task.classifies else (0.03, 0.2)
        training.learning_rate = private_rate if private else plain_rate
    clients = {
        name: tuple(task.data._over(task.rows._view(indices)) for indices in pair)
        for name, pair in parts.items()
    }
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
    budget = f", at ε={last['epsilon']:.2f} and δ={training.delta:g} per client" if private else ""
    print(f"\nFinal held-out {score}{budget}.")
    if plot is not None:
        from ..display.plot import plot_run

        counts = {
            n: np.bincount(task.codes[t], minlength=len(task.names)) for n, (t, _) in parts.items()
        }
        plot_run(history, counts, task.names, plot)
        print(f"Wrote {printable(str(plot))}.")


def _share_out(task: Task, sites: Sites) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each client's training and validation rows."""
    if sites.scheme == "column" and sites.by is None:
        raise OptionError("--partition column needs --by, the field that names each row's site.")
    source = task.rows._source
    by = task.codes if sites.by is None and sites.scheme != "iid" else sites.by
    shares = partition(source, sites.clients, sites.scheme, by, sites.alpha, sites.seed)
    parts = {}
    for number, share in enumerate(shares, start=1):
        if len(share) < 2:
            raise OptionError(
                f"client-{number} has one sample, and needs two. Lower --clients, or raise --alpha."
            )
        held = max(1, round(len(share) * VALIDATION_SHARE))
        share = np.random.default_rng(sites.seed).permutation(share)
        parts[f"client-{number}"] = share[held:], share[:held]
    return parts
