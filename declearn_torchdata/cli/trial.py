"""The `simulate` and `demo` commands: choose sites, a model and settings for `dt.simulate`."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..dataset import TorchDataset, options_of
from ..errors import OptionError, printable, show, warn
from ..integrations.declearn.default_model import head
from ..integrations.declearn.digits import digits
from ..integrations.declearn.model_choice import default_model, loss_for
from ..integrations.declearn.simulation import simulate
from ..integrations.declearn.task import Task, task_of
from ..integrations.declearn.trial import Sites, Training, make_clients, share_out
from ..user_code import call
from .loading import check_output, load
from .options import DataOptions

_PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")
_FIGURES = {"auc": "AUC {:.3f}", "mae": "mean absolute error {:.4g}"}


def run(
    path: str,
    options: DataOptions,
    sites: Sites,
    training: Training,
    *,
    model: str | None,
    regression: bool,
    plot: Path | None,
) -> None:
    if plot is not None:
        _check_plot(plot, path)
    data = load(path, options)
    private = training.epsilon is not None
    if private and options_of(data).infers_classes:
        warn("The classes were read from the data, and ε does not cover that.")
    torch.manual_seed(sites.seed)
    module, loss = _users_model(model) if model else (None, None)
    task = task_of(data, regression, module=module, own_loss=loss is not None)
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


def _check_plot(path: Path, data: str = "") -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise OptionError(f"--plot takes a file that ends in one of {', '.join(_PLOT_SUFFIXES)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise OptionError('--plot needs matplotlib: in the checkout, run pip install ".[plot]".')
    check_output(path, data)


def _train(
    task: Task,
    module: nn.Module,
    loss: nn.Module,
    sites: Sites,
    training: Training,
    plot: Path | None,
) -> None:
    parts = share_out(task, sites)
    clients = make_clients(task, parts, training)
    print(
        f"A server and {len(clients)} clients train on loopback, in Poisson batches of "
        f"{training.batch_size}.\n",
        flush=True,
    )
    settings = {k: v for k, v in dataclasses.asdict(training).items() if v is not None}
    history = simulate(module, loss, clients, **settings)
    print(f"\n{_outcome(history, training)}.")
    if plot is not None:
        from ..display.plot import plot_run

        counts = {
            n: np.bincount(task.codes[t], minlength=len(task.names)) for n, (t, _) in parts.items()
        }
        plot_run(history, counts, task.names, plot)
        print(f"Wrote {printable(str(plot))}.")


def _outcome(history: list[dict[str, Any]], training: Training) -> str:
    kept = next((entry for entry in reversed(history) if entry.get("kept", True)), None)
    if kept is None:
        parts = ["No round ended with finite weights"]
    else:
        score = "loss {loss:.4f}" if kept["accuracy"] is None else "accuracy {accuracy:.1%}"
        parts = [f"Final held-out {score.format_map(kept)}"]
        parts += [form.format(kept[k]) for k, form in _FIGURES.items() if kept.get(k) is not None]
        parts.append(f"from round {kept['round']}")
    if training.epsilon is not None:
        last = history[-1]  # rounds that were not kept have spent too
        parts.append(
            f"at ε={last['epsilon']:.2f} and δ={training.delta:g} per {last['unit']} at each client"
        )
    return ", ".join(parts)
