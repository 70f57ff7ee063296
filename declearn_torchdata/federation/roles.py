"""The server and the clients of a local federation, which report to the process that runs them."""

import dataclasses
import logging
import sys
import warnings
from typing import Any

import numpy as np
import torch
from declearn.main import FederatedClient
from declearn.metrics import MeanMetric
from declearn.model.torch import TorchModel
from declearn.utils import set_device_policy

from ..dataset import TorchDataset
from ..specs.compare import Report
from .processes import Failure, Send
from .server import InspectingServer

HOST = "127.0.0.1"


class Accuracy(MeanMetric):
    """The share of labels that the top score gets right, or the sign of a single score."""

    name = "declearn-torchdata-accuracy"

    def metric_func(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        single = y_pred.size == y_true.size
        guess = y_pred > 0 if single else y_pred.argmax(axis=1)
        return (guess.reshape(y_true.shape) == y_true).reshape(len(y_true), -1).mean(axis=1)


class _Server(InspectingServer):
    send: Send

    async def initialization(self, config: Any) -> None:
        self.send(("listening", None))
        await super().initialization(config)

    def _show(self, report: Report) -> None:
        self.send(("specs", str(report)))

    async def evaluation_round(self, round_i: int, *args: Any, **kwargs: Any) -> None:
        await super().evaluation_round(round_i, *args, **kwargs)
        accuracy = self.metrics.get_result().get(Accuracy.name)
        self.send(("evaluated", (round_i, float(self._losses[-1]), accuracy)))


@dataclasses.dataclass
class ServerJob:
    module: torch.nn.Module
    loss: torch.nn.Module
    port: int
    optimizer: dict[str, Any]
    config: dict[str, Any]
    classifies: bool

    def __call__(self, send: Send) -> None:
        _prepare()
        server = _Server(
            TorchModel(self.module, self.loss),
            {"protocol": "websockets", "host": HOST, "port": self.port, "heartbeat": 0.01},
            {"client_opt": self.optimizer},
            [Accuracy()] if self.classifies else None,
            details=True,
        )
        server.send = send
        server.run(self.config)
        weights = server.model.get_weights(trainable=True).coefs
        send(
            ("weights", {k.removeprefix("module."): v.double().numpy() for k, v in weights.items()})
        )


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
        if self.private:
            client = self._private_client(network, send)
        else:
            if self.train.seed is None:  # only privacy needs secret draws
                self.train.seed = self.seed
            client = FederatedClient(network, self.train, self.valid, verbose=False)
        client.logger.addHandler(_FirstError(send))
        client.run()

    def _private_client(self, network: Any, send: Send) -> FederatedClient:
        from ..privacy.client import PrivateClient  # only a private run waits for Opacus

        class Reporting(PrivateClient):
            async def training_round(self, message: Any) -> None:
                await super().training_round(message)
                manager: Any = self.trainmanager
                send(("spent", (message.round_i, manager.get_privacy_spent()[0])))

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the parent has given these warnings once
            return Reporting(network, self.train, self.valid, verbose=False)


class _FirstError(logging.Handler):
    """declearn logs a failed round's exception, and passes on only its repr. Report the cause."""

    def __init__(self, send: Send) -> None:
        super().__init__(logging.ERROR)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        if (error := sys.exception()) is not None:
            self._send(Failure.of(error))


def _prepare() -> None:
    set_device_policy(gpu=False)
    log = logging.getLogger("declearn")  # the parent reports the first failure, once
    log.handlers, log.propagate = [logging.NullHandler()], False
    warnings.filterwarnings("ignore", "PyTorch JSON serialization relies on pickle")
