"""The server's end of every connection: who is there, who owes a reply, and how long to wait."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Collection
from typing import Any

from declearn import __version__ as declearn_version
from declearn import messaging
from declearn.communication.api.backend import MessagesHandler, actions, flags

from ...errors import FederationError, show
from .connection import Connection

Content = Callable[[Connection], bytes]

_SECONDS_TO_COLLECT_A_CANCELLATION = 2
_SECONDS_FOR_THE_LAST_MESSAGE = 600


@dataclasses.dataclass
class ClientState:
    """A client's place in the run, which outlasts its connection."""

    connection: Connection
    request: Content | None = None
    asked: Connection | None = None  # the connection on which the request went out
    setup_requests: list[Content] = dataclasses.field(default_factory=list)
    setup_replies: list[bytes] = dataclasses.field(default_factory=list)

    @property
    def is_working(self) -> bool:
        return self.asked is self.connection and not self.connection.ending

    def deliver(self) -> None:
        if self.request and self.asked is not self.connection and self.connection.is_free:
            self.connection.post(self.request(self.connection))
            self.asked = self.connection

    def give_up(self) -> None:
        self.connection.is_late |= self.is_working
        self.request = self.asked = None


class ClientRegistry(MessagesHandler):
    """Stands in for declearn's handler, and answers the same actions.

    With `may_lose`, a client that is gone may come back under its name. It is then sent its set-up
    again, and must give the same replies as the first time.
    """

    def __init__(self, patience: float | None, min_clients: int | None, may_lose: bool) -> None:
        super().__init__(None)  # type: ignore[arg-type]
        self.logger = logging.getLogger("declearn.server")
        self.states: dict[str, ClientState] = {}
        self.is_setting_up = True
        self.returning = 0  # the clients of the run that a checkpoint holds
        self._patience, self._min_clients, self._may_lose = patience, min_clients, may_lose
        self._room: float = 0
        self._connections: dict[Any, Connection] = {}
        self._changed = asyncio.Event()

    @property
    def client_names(self) -> set[str]:
        return set(self.states)

    async def handle_message(self, bin_msg: bytes, context: Any) -> actions.ActionMessage:
        try:
            action = actions.ActionMessage.deserialize(bin_msg)
        except (KeyError, TypeError, ValueError):
            return actions.Reject(flags.INVALID_MESSAGE)
        connection = self._connections.get(context)
        if isinstance(action, actions.Join):
            if connection:
                return actions.Accept(flags.REGISTERED_ALREADY)
            return self._join(action, context)
        if connection is None:
            return actions.Reject(flags.REJECT_UNREGISTERED)
        if isinstance(action, actions.Recv):
            if content := await connection.collect(action.timeout):
                return actions.Send(content)
            return actions.Reject(flags.CHECK_MESSAGE_TIMEOUT)
        if isinstance(action, actions.Send):
            self._receive(connection, action.content)
        elif isinstance(action, actions.Drop):
            connection.end("left")
        return actions.Ping()

    def _join(self, join: actions.Join, context: Any) -> actions.ActionMessage:
        if join.version.split(".")[:2] != declearn_version.split(".")[:2]:
            return actions.Reject(flags.REJECT_INCOMPATIBLE_VERSION)
        name, state = str(join.name), self.states.get(str(join.name))
        if state and self._may_lose and (state.connection.ending or state.connection.is_late):
            self.logger.info("%s is back.", show(name))
            state.connection = connection = Connection(context, self._changed.set)
            connection.expected.extend(state.setup_replies)
            for request in state.setup_requests:
                connection.post(request(connection))
        elif len(self.states) < self._room:
            aliases = (f"{join.name}.{number}" for number in range(1, len(self.states) + 1))
            name = next(free for free in (name, *aliases) if free not in self.states)
            self.logger.info("%s has joined.", show(name))
            connection = Connection(context, self._changed.set)
            self.states[name] = ClientState(connection)
        else:
            return actions.Reject(flags.REGISTRATION_CLOSED)
        self._connections[context], self.registered_clients[context] = connection, name
        self._changed.set()
        return actions.Accept(flags.REGISTERED_WELCOME)

    def _receive(self, connection: Connection, content: bytes) -> None:
        if connection.expected:
            if content != connection.expected.popleft():
                self._cancel(connection, "The client came back, but did not repeat its set-up.")
                connection.end("came back with other specs, or refused the set-up")
        elif connection.is_late:
            connection.is_late = False
        else:
            connection.inbox.append(content)
        self._changed.set()

    async def wait_for_clients(
        self, min_clients: int = 1, max_clients: int | None = None, timeout: float | None = None
    ) -> None:
        """Without a `timeout`, `patience` bounds the wait for each client after the first."""
        least = max(min_clients, 1)
        if max_clients is None or max_clients < 0:
            self._room = math.inf if timeout else least
        else:
            self._room = max(least, max_clients)
        if self._patience and self.returning:
            self._room = self.returning
        deadline, known = _after(timeout), 0
        while len(self.states) < self._room:
            if not timeout and known < (known := len(self.states) + self.returning):
                deadline = _after(self._patience)
            if not await self._change(deadline):
                break
            self._raise_if_lost()
        self._room = 0
        if self._may_lose and self._min_clients and not timeout:
            least = min(least, self._min_clients)
        if len(self.states) < least:
            raise FederationError(
                f"Only {len(self.states)} of {least} clients registered in time. To wait longer, "
                "set a timeout in the run's register section."
            )

    def request(self, names: Collection[str], content: Content) -> None:
        """Send a request now, or as soon as a client is free to take it."""
        for name in self.states.keys() & names:
            state = self.states[name]
            state.request, state.asked = content, None
            state.deliver()

    def notify(self, name: str, content: Content) -> None:
        """Send a message of the set-up that has no reply."""
        state = self.states[name]
        state.setup_requests.append(content)
        state.connection.post(content(state.connection))

    async def replies(self, names: Collection[str]) -> dict[str, bytes]:
        """Return the replies to the last request, in order of name, or raise if too few come.

        A client's error ends the wait at once.
        """
        waiting = {name: self.states[name] for name in self.states.keys() & names}
        needed = self._needed(waiting)
        replies, deadline, in_time = {}, _after(self._patience), True
        while True:
            for name, state in list(waiting.items()):
                state.deliver()
                if state.asked and state.asked.inbox:
                    replies[name] = self._take_reply(waiting.pop(name))
            if any(map(_is_error, replies.values())):
                return dict(sorted(replies.items()))
            self._raise_if_lost()
            working = sum(state.is_working for state in waiting.values()) if in_time else 0
            may_come_back = in_time and self._patience
            if len(replies) + working < needed and not may_come_back:
                raise FederationError(self._absences(waiting))
            if len(replies) >= needed and not working:
                break
            in_time = await self._change(deadline)
        self._go_on_without(waiting)
        return dict(sorted(replies.items()))

    def _needed(self, asked: Collection[str]) -> int:
        if not (self._may_lose and self._min_clients):
            return len(asked)
        # Clients that a sampler left out count, as long as they are there.
        resting = sum(
            state.connection.is_free for name, state in self.states.items() if name not in asked
        )
        return min(self._min_clients - resting, len(asked))

    def _take_reply(self, state: ClientState) -> bytes:
        assert state.asked
        reply = state.asked.inbox.popleft()
        if self.is_setting_up and self._may_lose and state.request:
            state.setup_requests.append(state.request)
            state.setup_replies.append(reply)
            if (
                state.asked is not state.connection
            ):  # it replied, died and came back before we looked
                state.connection.post(state.request(state.connection))
                state.connection.expected.append(reply)
        state.request = None
        return reply

    def _go_on_without(self, absent: dict[str, ClientState]) -> None:
        if absent:
            self.logger.warning("%s The others go on.", self._absences(absent))
        for name, state in absent.items():
            state.give_up()
            if self.is_setting_up:
                self._cancel(
                    state.connection, "The run began without this client, which was silent."
                )
                del self.states[name]

    def _raise_if_lost(self) -> None:
        lost = {name: state for name, state in self.states.items() if state.connection.ending}
        if lost and not self._may_lose:
            raise FederationError(self._absences(lost))

    def _absences(self, states: dict[str, ClientState]) -> str:
        gone = {name: state for name, state in states.items() if state.connection.ending}
        silent = f"gave no reply within {self._patience or 0:g} seconds"
        return " ".join(
            f"The client {show(name)} {state.connection.ending or silent}."
            for name, state in sorted((states if self._patience else gone).items())
        )

    async def say_last(self, content: bytes) -> list[str]:
        """Send the last message, and return the clients that did not then leave in good order."""

        def has_it(state: ClientState) -> bool:
            return state.asked is state.connection and state.connection.has_everything

        self.request(self.states, lambda _: content)
        deadline = _after(self._patience or _SECONDS_FOR_THE_LAST_MESSAGE)
        while True:
            for state in self.states.values():
                state.deliver()
            missing = sorted(name for name, state in self.states.items() if not has_it(state))
            too_few = len(self.states) - len(missing) < self._needed(self.states)
            worth_waiting = (self._patience and self._may_lose and too_few) or any(
                self.states[name].is_working for name in missing
            )
            if not (worth_waiting and await self._change(deadline)):
                return missing

    async def hang_up(self, reason: str) -> None:
        """Tell every client that is left why the run ends, and close its connection."""
        self._room, self._may_lose = 0, False
        connections = [
            connection for connection in self._connections.values() if not connection.ending
        ]
        for connection in connections:
            self._cancel(connection, reason)
        deadline = _after(_SECONDS_TO_COLLECT_A_CANCELLATION)
        while not all(connection.ending for connection in connections) and await self._change(
            deadline
        ):
            pass
        await asyncio.gather(
            *(connection.hang_up(reason) for connection in self._connections.values())
        )

    def _cancel(self, connection: Connection, reason: str) -> None:
        # During its set-up a stock client shows the text of an Error, and not of a CancelTraining.
        kind = (
            messaging.Error
            if self.is_setting_up or connection.expected
            else messaging.CancelTraining
        )
        connection.outbox.clear()
        connection.post(kind(reason).serialize())

    async def _change(self, deadline: float | None) -> bool:
        """Wait for an event on any connection. Return False once the deadline has passed."""
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            left = None if deadline is None else deadline - time.monotonic()
            await asyncio.wait_for(self._changed.wait(), left)
        return deadline is None or time.monotonic() < deadline

    # Secure aggregation and fairness talk to the clients through these two.

    async def send_message(self, bin_msg: bytes, client: str, timeout: float | None = None) -> None:
        self.request([client], lambda _: bin_msg)

    async def recv_message(self, client: str, timeout: float | None = None) -> bytes:
        return (await self.replies([client]))[client]


def _is_error(reply: bytes) -> bool:
    return messaging.Message.parse_typekey_header(reply)[0] == messaging.Error.typekey


def _after(seconds: float | None) -> float | None:
    return time.monotonic() + seconds if seconds else None
