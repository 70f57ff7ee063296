"""`simulate`: a real declearn server and clients, as processes on this machine."""

import collections
import math
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..dataset import (
    TorchDataset,
    as_dataset,
    options_of,
    persons_of,
    plan_of,
    served_rows,
    subset,
    with_rows,
)
from ..errors import OptionError, printable, show, warn, whole_number
from ..pipes.pipe import Pipe
from ..pipes.splitting import split
from ..sources.adapt import as_source
from .preflight import check_model
from .processes import Processes
from .roles import HOST, ClientJob, ServerJob

Round = dict[str, Any]
VALIDATION_SHARE = 0.2


def simulate(
    module: nn.Module,
    loss: nn.Module,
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
) -> list[Round]:
    """Train `module` in place by federated averaging, over websockets on loopback, on the CPU.

    Batches are Poisson samples, which `torch.manual_seed` fixes unless there is an `epsilon`. If
    any process fails, all stop, and the cause is raised.

    Parameters
    ----------
    module, loss:
        The model and its loss, as declearn's `TorchModel` takes them.
    clients:
        A list, or a dict by name. Each client is a `(train, valid)` pair, or one dataset of which
        a fifth is held out. A dataset is a `TorchDataset` or anything that one accepts.
    rounds, epochs, batch_size, learning_rate:
        Each round is `epochs` epochs of SGD at every client.
    epsilon, delta, max_grad_norm, accountant:
        With an `epsilon`, the clients are `PrivateClient`s with this budget for the whole run.
    verbose:
        Print the clients' specs, and a line for each round.

    Returns
    -------
    history:
        One dict per round: `round`, and the held-out `loss` and `accuracy` (None unless labels are
        classes); `epsilon`, the most that a client has spent, `client_epsilon` by name, and
        the `unit` that they protect.
    """
    for name, value in [("learning_rate", learning_rate), ("max_grad_norm", max_grad_norm)]:
        if not 0 < value < math.inf:
            raise OptionError(f"{name} must be above 0, not {show(value)}.")
    sites = _sites(clients, private=epsilon is not None)
    config: dict[str, Any] = {
        "rounds": whole_number("rounds", rounds),
        "register": {"min_clients": len(sites), "max_clients": len(sites)},
        "training": {
            "batch_size": whole_number("batch_size", batch_size),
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
    port = _free_port()
    classifies = check_model(module, loss, next(iter(sites.values()))[0], epsilon is not None)
    server = ServerJob(module, loss, port, {"lrate": float(learning_rate)}, config, classifies)
    seeds = torch.randint(2**31, (len(sites),)).tolist()
    jobs = [
        ClientJob(name, port, train, valid, epsilon is not None, seed)
        for (name, (train, valid)), seed in zip(sites.items(), seeds, strict=True)
    ]
    history = _History(rounds, len(jobs) if epsilon is not None else 0, unit, verbose)
    with Processes() as processes:
        processes.start("The server", server)
        for sender, (event, content) in processes.messages():
            if event == "listening":
                for job in jobs:
                    processes.start(job.name, job)
            elif event == "weights":
                for name, values in content.items():
                    module.get_parameter(name).data.copy_(torch.from_numpy(values))
            else:
                history.add(sender, event, content)
    if not math.isfinite(last_loss := history.rounds[-1]["loss"]):
        warn(
            f"The held-out loss is {last_loss}. Lower the learning rate from {learning_rate:g}, "
            "or look for NaN and huge values in the data."
        )
    return history.rounds


class _History:
    """Gathers the processes' reports, which can arrive in any order, into rounds."""

    def __init__(self, total: int, private_clients: int, unit: str | None, verbose: bool) -> None:
        self._unit = unit
        self.rounds: list[Round] = []
        self._total, self._private_clients, self._verbose = total, private_clients, verbose
        self._scores: dict[int, tuple[float, float | None]] = {}
        self._spent: dict[int, dict[str, float]] = collections.defaultdict(dict)

    def add(self, sender: str, event: str, content: Any) -> None:
        if event == "specs":
            self._say(content + "\n")
        elif event == "evaluated":
            self._scores[content[0]] = content[1:]
        else:
            self._spent[content[0]][sender] = content[1]
        while (number := len(self.rounds) + 1) in self._scores:
            if len(self._spent[number]) < self._private_clients:
                break
            self._complete(number)

    def _complete(self, number: int) -> None:
        (loss, accuracy), spent = self._scores[number], dict(sorted(self._spent[number].items()))
        epsilon = max(spent.values(), default=None)
        self.rounds.append(
            {
                "round": number,
                "loss": loss,
                "accuracy": accuracy,
                "epsilon": epsilon,
                "client_epsilon": spent,
                "unit": self._unit,
            }
        )
        line = f"Round {number:>{len(str(self._total))}}/{self._total}  loss {loss:.4f}"
        if accuracy is not None:
            line += f"  accuracy {accuracy:6.1%}"
        if spent:
            line += f"  ε spent per {self._unit}: " + ", ".join(
                f"{printable(n)} {e:.2f}" for n, e in spent.items()
            )
        self._say(line)

    def _say(self, text: str) -> None:
        if self._verbose:
            print(text, flush=True)


def _sites(clients: Any, *, private: bool) -> dict[str, tuple[TorchDataset, TorchDataset]]:
    if not isinstance(clients, Mapping | list | tuple) or not clients:
        raise OptionError("clients must be a list or a dict of datasets, as Pipe.partition gives.")
    if not isinstance(clients, Mapping):
        clients = {f"client-{number}": data for number, data in enumerate(clients, start=1)}
    sites = {
        str(name): (as_dataset(data[0]), as_dataset(data[1]))
        if isinstance(data, tuple) and len(data) == 2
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
    from ..privacy.accounting import Budget
    from ..privacy.data_checks import vet_training_data

    for train, _ in sites.values():
        vet_training_data(train)
    budget = tuple(Budget.parse(budget, "(epsilon, delta)"))
    return {"budget": budget, "sclip_norm": float(clip), "accountant": accountant}


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])
