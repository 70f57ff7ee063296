"""`simulate`: a real declearn server and clients, as processes on this machine."""

import math
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

from ...dataset import (
    TorchDataset,
    as_dataset,
    options_of,
    persons_of,
    plan_of,
    served_rows,
    subset,
    with_rows,
)
from ...errors import OptionError, positive_number, show, warn, whole_number
from ...pipes.pipe import Pipe
from ...pipes.splitting import split
from ...privacy.sgd.losses import as_module
from ...sources.adapt import as_source
from .checkpoint import Round
from .history import History
from .preflight import check_fit, check_sendable
from .processes import Processes
from .roles import HOST, ClientJob, ServerJob
from .server import check_weighting, divergence

VALIDATION_SHARE = 0.2
# The checks and the metrics know torch's losses by their classes.
_CLASS_OF: dict[Any, type[nn.Module]] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.mse_loss: nn.MSELoss,
    functional.l1_loss: nn.L1Loss,
    functional.smooth_l1_loss: nn.SmoothL1Loss,
    functional.huber_loss: nn.HuberLoss,
}


def simulate(
    module: nn.Module,
    loss: Callable[..., torch.Tensor],
    clients: Sequence[Any] | Mapping[str, Any],
    *,
    rounds: int = 10,
    batch_size: int = 32,
    learning_rate: float = 0.1,
    epochs: int = 1,
    epsilon: float | None = None,
    delta: float = 1e-5,
    max_grad_norm: float = 1.0,
    accountant: str = "rdp",
    verbose: bool = True,
    weighting: Literal["steps", "size"] = "steps",
    patience: float | None = None,
) -> list[Round]:
    """Train `module` in place by federated averaging, with a process for each client.

    A real declearn server and its clients run on this machine's CPU, and talk over websockets on
    the loopback address. With an `epsilon`, each client is a `PrivateClient` and has that class's
    guarantee. Without one, nothing is private.

    Batches are Poisson samples, which `torch.manual_seed` fixes unless there is an `epsilon`. If
    any process fails, all stop, and the cause is raised. The module then holds the last finished
    round, and the error has the rounds so far as its attribute `history`.

    Parameters
    ----------
    module, loss:
        The model, and its loss as a module or a function of `(output, y)`. Either argument may
        hold several tensors. Both are pickled, so a lambda will not do.
    clients:
        A list, or a dict by name. Each client is a `(train, valid)` pair, or one dataset of which a
        fifth is held out. A dataset is a `TorchDataset` or anything that one accepts.
    rounds, epochs, batch_size, learning_rate:
        In each of the rounds, every client runs `epochs` epochs of SGD with these settings.
    epsilon, delta:
        The budget of each client for the whole run.
    max_grad_norm, accountant:
        These are as in `PrivateTrainer`, and are used only with an `epsilon`.
    verbose:
        If true, the clients' specs are printed, and then a line for each round.
    weighting, patience:
        These are as in `InspectingServer`.

    Returns
    -------
    The result is a list with one dict for each round, as in `InspectingServer.history`. Each also
    has `epsilon`, which is the most that a client has spent, `client_epsilon` by name, and the
    `unit` that they protect.

    Examples
    --------
    >>> x = torch.randn(1000, 4)
    >>> sites = dt.Pipe(x).zip((x[:, 0] > 0).long()).partition(2)
    >>> model, loss = torch.nn.Linear(4, 2), torch.nn.CrossEntropyLoss()
    >>> history = dt.simulate(model, loss, sites, rounds=2, epsilon=3, verbose=False)
    >>> history[-1]["clients"], round(history[-1]["epsilon"], 1)
    (['client-1', 'client-2'], 3.0)
    """
    if not isinstance(loss, nn.Module):
        known = (kind() for function, kind in _CLASS_OF.items() if function is loss)
        loss = next(known, as_module(loss))
    learning_rate = positive_number("learning_rate", learning_rate)
    max_grad_norm = positive_number("max_grad_norm", max_grad_norm)
    batch_size = whole_number("batch_size", batch_size)
    options = {
        "weighting": check_weighting(weighting),
        "patience": None if patience is None else positive_number("patience", patience),
    }
    sites = _sites(clients, private=epsilon is not None)
    config: dict[str, Any] = {
        "rounds": whole_number("rounds", rounds),
        "register": {"min_clients": len(sites), "max_clients": len(sites)},
        "training": {
            "batch_size": batch_size,
            "n_epoch": whole_number("epochs", epochs),
            "poisson": True,
        },
        "evaluate": {"batch_size": max(batch_size, 256)},
    }
    unit = None
    if epsilon is not None:
        # The largest epsilon over clients means nothing if their units differ.
        unit, *others = {"person" if persons_of(train) else "row" for train, _ in sites.values()}
        if others:
            raise OptionError("Some clients have persons and others do not. Pass person to all.")
        config["privacy"] = _privacy(sites, (epsilon, delta), max_grad_norm, accountant)
    elif (delta, max_grad_norm, accountant) != (1e-5, 1, "rdp"):
        warn("Without epsilon nothing is private: delta, max_grad_norm and accountant go unused.")
    port = _free_port()
    check_sendable(module, loss, epsilon is not None)
    for train, _ in sites.values():
        check_fit(module, loss, train)
    server = ServerJob(module, loss, port, {"lrate": learning_rate}, config, options)
    seeds = torch.randint(2**31, (len(sites),)).tolist()
    jobs = [
        ClientJob(name, port, train, valid, epsilon is not None, seed)
        for (name, (train, valid)), seed in zip(sites.items(), seeds, strict=True)
    ]
    history = History(rounds, len(jobs) if epsilon is not None else 0, unit, verbose)
    try:
        _run(server, jobs, history)
    except BaseException as error:
        error.history = history.rounds  # type: ignore[attr-defined]
        raise
    finally:
        history.load_kept_round(module)
    if not math.isfinite(history.rounds[-1]["loss"]):
        warn(divergence(history.rounds[-1], learning_rate))
    return history.rounds


def _run(server: ServerJob, jobs: list[ClientJob], history: History) -> None:
    with Processes() as processes:
        processes.start("The server", server)
        for sender, (event, content) in processes.messages():
            if event == "listening":
                for job in jobs:
                    processes.start(job.name, job)
            else:
                history.add(sender, event, content)


def _sites(clients: Any, *, private: bool) -> dict[str, tuple[TorchDataset, TorchDataset]]:
    if not isinstance(clients, Mapping | list | tuple) or not clients:
        raise OptionError("clients must be a list or a dict of datasets, as Pipe.partition gives.")
    if not isinstance(clients, Mapping):
        clients = {f"client-{number}": data for number, data in enumerate(clients, start=1)}
    sites = {
        str(name): (as_dataset(data[0]), as_dataset(data[1]))
        if _is_pair(data)
        else _hold_out(as_dataset(data), private)
        for name, data in clients.items()
    }
    for name, (train, valid) in sites.items():
        ours, theirs = plan_of(train).class_names, plan_of(valid).class_names
        if ours and theirs and any(a != b for a, b in zip(ours, theirs, strict=False)):
            raise OptionError(
                f"{show(name)} numbers its classes differently in training and in validation. "
                "Pass the same list of classes to both."
            )
    return sites


def _is_pair(data: Any) -> bool:
    """A list of two may also be a dataset of two samples."""
    if isinstance(data, list):
        return len(data) == 2 and all(isinstance(part, Dataset | TorchDataset) for part in data)
    return isinstance(data, tuple) and len(data) == 2


def _hold_out(data: TorchDataset, private: bool) -> tuple[TorchDataset, TorchDataset]:
    shares = [1 - VALIDATION_SHARE, VALIDATION_SHARE]
    if options_of(data).infers_classes and not private and (label := plan_of(data).schema.label):
        # Each part would otherwise infer classes of its own.
        data = with_rows(data, data.dataset, classes=label.vocabulary.values)
    if persons := persons_of(data):
        train, valid = split(as_source(served_rows(data)), shares, 0, None, persons.codes)
        return subset(data, train), subset(data, valid)
    train_rows, valid_rows = Pipe(data.dataset).split(shares)
    return with_rows(data, train_rows), with_rows(data, valid_rows)


def _privacy(sites: dict[str, Any], budget: Any, clip: float, accountant: str) -> dict[str, Any]:
    # Opacus is slow to import. Doing so before the fork saves each client from it.
    from ...privacy.core.accounting import Budget
    from ...privacy.sgd.data_checks import vet_training_data
    from . import private_client  # noqa: F401

    for train, _ in sites.values():
        vet_training_data(train)
    budget = tuple(Budget.parse(budget, "(epsilon, delta)"))
    return {"budget": budget, "sclip_norm": float(clip), "accountant": accountant}


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])
