"""Every use of a private name of declearn's. Check this file when its version changes."""

import abc
from typing import Any

from declearn import messaging
from declearn.communication.api import NetworkClient
from declearn.communication.api.backend.actions import ActionMessage
from declearn.main import FederatedClient, FederatedServer
from declearn.model.torch import TorchModel
from declearn.training import TrainingManager
from torch import nn

Replies = dict[str, Any]


def module_of(model: TorchModel) -> Any:
    """Return the module inside declearn's wrapper, under the names that its weights have."""
    return model._raw_model


def loss_of(model: TorchModel) -> nn.Module:
    return model._loss_fn.module


def loss_on_device(model: TorchModel) -> nn.Module:
    return model._loss_fn


def socket_of(network: NetworkClient) -> Any:
    """Return the websocket, or None if there is no connection or it is of another protocol."""
    return getattr(network, "_socket", None)


async def exchange(network: NetworkClient, action: ActionMessage) -> ActionMessage:
    return await network._exchange_action_messages(action)


class HookedServer(FederatedServer, abc.ABC):
    """Routes the steps of declearn's rounds to methods of our own."""

    @abc.abstractmethod
    async def _inspect_clients(self) -> None: ...

    @abc.abstractmethod
    def _request(self, message: Any, clients: set[str]) -> None: ...

    @abc.abstractmethod
    async def _replies(self, clients: set[str], kind: type, stage: str) -> Replies: ...

    @abc.abstractmethod
    def _to_average(self, replies: Replies) -> Replies: ...

    @abc.abstractmethod
    def _to_pool(self, replies: Replies) -> Replies: ...

    @abc.abstractmethod
    def _pooled(self, loss: float, metrics: dict[str, Any]) -> None: ...

    def _recall_losses(self, losses: list[float]) -> None:
        self._losses = losses  # without any, declearn starts its files of metrics anew

    async def _require_and_process_data_info(self) -> None:
        await self._inspect_clients()

    async def _send_request_with_optional_weights(self, msg_light: Any, clients: set[str]) -> None:
        self._request(msg_light, clients)

    async def _collect_results(self, clients: set[str], msgtype: Any, context: str = "") -> Replies:
        return await self._replies(clients, msgtype, context)

    def _conduct_global_update(self, results: Replies) -> None:
        if averaged := self._to_average(results):
            super()._conduct_global_update(averaged)

    def _aggregate_evaluation_results(self, results: Replies) -> Any:
        loss, metrics = super()._aggregate_evaluation_results(self._to_pool(results))
        self._pooled(loss, metrics)
        return loss, metrics

    def _checkpoint_after_evaluation(self, metrics: Any, results: Replies) -> None:
        pooled = self.metrics.get_states()  # declearn leaves the last client's in their place
        super()._checkpoint_after_evaluation(metrics, results)
        self.metrics.set_states(pooled)


class HookedClient(FederatedClient, abc.ABC):
    @abc.abstractmethod
    async def _send_specs(self, fields: list[str]) -> None: ...

    async def _collect_and_send_metadata(self, message: messaging.MetadataQuery) -> None:
        await self._send_specs(message.fields)


class HookedManager(TrainingManager):
    """Lets a round's exception through, of which declearn would keep only the repr."""

    def _train(self, message: messaging.TrainRequest) -> messaging.TrainReply:
        return self._training_round(message)

    def _evaluate(self, message: messaging.EvaluationRequest) -> messaging.EvaluationReply:
        return self._evaluation_round(message)
