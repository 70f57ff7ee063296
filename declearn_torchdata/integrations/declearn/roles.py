"""The server and the clients of a local federation, which report to the process that runs them."""

import contextlib
import dataclasses
import logging
import warnings
from typing import Any

import torch
from declearn.model.torch import TorchModel
from declearn.utils import set_device_policy

from ...dataset import TorchDataset
from ...specs.compare import Report
from ...websocket import RunCancelledError, ServerLostError
from .client import Client
from .processes import Failure, Send
from .server import InspectingServer

HOST = "127.0.0.1"


class _Server(InspectingServer):
    send: Send

    async def initialization(self, config: Any) -> None:
        self.send(("listening", None))
        await super().initialization(config)

    def _show(self, report: Report) -> None:
        self.send(("specs", str(report)))

    async def evaluation_round(self, *arguments: Any, **options: Any) -> None:
        await super().evaluation_round(*arguments, **options)
        self.send(("evaluated", (self.history[-1], self.model.get_weights(trainable=True).pack())))

    async def stop_training(self, rounds: int) -> None:
        if not self.history[-1]["kept"]:  # its weights were not finite
            self.send(("evaluated", (self.history[-1], None)))
        await super().stop_training(rounds)


@dataclasses.dataclass
class ServerJob:
    module: torch.nn.Module
    loss: torch.nn.Module
    port: int
    optimizer: dict[str, Any]
    config: dict[str, Any]
    options: dict[str, Any]

    def __call__(self, send: Send) -> None:
        _prepare()
        warnings.filterwarnings("ignore", "The held-out loss is")  # the parent says so
        server = _Server(
            TorchModel(self.module, self.loss),
            {"protocol": "websockets", "host": HOST, "port": self.port},
            {"client_opt": self.optimizer},
            details=True,
            **self.options,
        )
        server.send = send
        server.run(self.config)


@dataclasses.dataclass
class ClientJob:
    name: str
    port: int
    train: TorchDataset
    valid: TorchDataset
    private: bool
    seed: int

    def __call__(self, send: Send) -> None:
        _prepare()
        torch.manual_seed(self.seed)  # or forked clients would all shuffle and drop out alike
        network = {
            "protocol": "websockets",
            "server_uri": f"ws://{HOST}:{self.port}",
            "name": self.name,
        }
        if not self.private and self.train.seed is None:  # only privacy needs secret draws
            self.train.seed = self.seed
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the parent has given these warnings once
            client = _reporting(self.private, send)(network, self.train, self.valid, verbose=False)
        with contextlib.suppress(RunCancelledError, ServerLostError):  # the cause lies elsewhere
            client.run()


def _reporting(private: bool, send: Send) -> type[Client]:
    """Return a class of client that reports a fault before the server can blame it."""
    kind: Any = Client
    if private:
        from .private_client import PrivateClient  # only a private run waits for Opacus

        kind = PrivateClient

    class Reporting(kind):
        def make_private(self, message: Any) -> None:
            try:
                super().make_private(message)
            except Exception:
                send(Failure.of(self._failure))
                raise

        def _round_failed(self, error: Exception) -> None:
            send(Failure.of(error))

        async def training_round(self, message: Any) -> None:
            await super().training_round(message)
            if private:
                send(("spent", (message.round_i, self.trainmanager.get_privacy_spent()[0])))

    return Reporting


def _prepare() -> None:
    set_device_policy(gpu=False)
    log = logging.getLogger("declearn")  # the parent reports the first failure, once
    log.handlers, log.propagate = [logging.NullHandler()], False
    warnings.filterwarnings("ignore", "PyTorch JSON serialization relies on pickle")
