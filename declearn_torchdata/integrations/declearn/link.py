"""A client's connection to its server, on which every wait has an end."""

import asyncio
import contextlib
import select
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn

from declearn import messaging
from declearn.communication.api import NetworkClient
from declearn.communication.api.backend import actions, flags
from websockets.exceptions import WebSocketException

from ...errors import FederationError, printable
from ...websocket import ENDED_ON_PURPOSE, RunCancelledError, ServerLostError, close, keep_alive
from .declearn_hooks import exchange, socket_of
from .protocol import Greeting

_SECONDS_PER_POLL = 5
_SECONDS_BETWEEN_TRIES = 0.5


class HungUp(BaseException):
    """Breaks out of a round whose server has gone, past declearn's handlers of exceptions."""


class Link:
    """Stands in for declearn's network client, which offers no hook between two messages.

    `failure` is the first cause of a lost run, which declearn may wrap in vaguer errors.
    """

    def __init__(
        self, network: NetworkClient, patience: float, vet: Callable[[Any], Awaitable[None]]
    ) -> None:
        self._network, self._patience, self._vet = network, patience, vet
        self.greeting: Greeting | None = None
        self.failure: FederationError | None = None
        self.sent_error = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    async def join(self, seconds: float) -> None:
        cause = "nothing answers there"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    try:
                        await self._network.start()
                        if await self._network.register():
                            keep_alive(socket_of(self._network))
                            return
                        cause = "it takes no client of this name now, or has another declearn"
                    except (OSError, WebSocketException) as error:
                        cause = printable(str(error))
                    await self.leave("It will try again.")
                    await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
        raise ServerLostError(
            f"Could not join the server at {self.server_uri} in {seconds:g} seconds: {cause}."
        )

    async def leave(self, reason: str) -> None:
        if websocket := socket_of(self._network):
            await close(websocket, reason)
        await self._network.stop()

    async def send_message(self, message: messaging.Message) -> None:
        self.sent_error = isinstance(message, messaging.Error)
        async with self._bounded():
            await self._network.send_message(message)

    async def recv_message(self, timeout: float | None = None) -> Any:
        received: Any = messaging.SerializedMessage.from_bin_message(await self._next())
        if issubclass(received.message_cls, Greeting):
            self.greeting = received.deserialize()
            return await self.recv_message()
        if issubclass(received.message_cls, messaging.CancelTraining):
            self._cancelled(received.deserialize().reason)
        if issubclass(received.message_cls, messaging.Error):
            self._cancelled(received.deserialize().message)
        await self._vet(received)
        return received

    async def _next(self) -> bytes:
        """Ask again and again, since each refusal shows that the server is alive."""
        while True:
            async with self._bounded():
                poll = actions.Recv(min(_SECONDS_PER_POLL, self._patience / 2))
                answer = await exchange(self._network, poll)
            if isinstance(answer, actions.Send):
                return answer.content
            if getattr(answer, "flag", None) != flags.CHECK_MESSAGE_TIMEOUT:
                self._lost("no longer knows this client")

    def check(self) -> None:
        """Between two steps, notice Ctrl-C and a closed connection, as the event loop cannot."""
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError
        if (websocket := socket_of(self._network)) and hasattr(select, "POLLRDHUP"):
            raw, watch = websocket.transport.get_extra_info("socket"), select.poll()
            if raw is None or raw.fileno() < 0:
                raise HungUp
            watch.register(raw, select.POLLRDHUP)
            if watch.poll(0):
                raise HungUp

    @contextlib.asynccontextmanager
    async def _bounded(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._patience):
                yield
        except TimeoutError:
            self._lost(f"gave no answer within {self._patience:g} seconds")
        except (OSError, WebSocketException):
            await self.explain_closure()

    async def explain_closure(self) -> NoReturn:
        websocket = socket_of(self._network)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(websocket.wait_closed(), _SECONDS_PER_POLL)
        if websocket.close_code == ENDED_ON_PURPOSE:
            self._cancelled(websocket.close_reason)
        self._lost("died or lost its connection")

    def _cancelled(self, reason: Any) -> NoReturn:
        said = printable(str(reason))
        self.failure = RunCancelledError(f"Training was cancelled by the server: {said}")
        raise self.failure from None

    def _lost(self, how: str) -> NoReturn:
        self.failure = ServerLostError(f"The server at {self.server_uri} {how}.")
        raise self.failure from None
