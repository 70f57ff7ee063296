"""The server's end of a study's connections: who is let in, and how long a reply is awaited.

A site opens with a JSON hello, to which the server sends text only to turn it down. Every later
frame is binary, and is passed on unopened.
"""

import asyncio
import contextlib
import dataclasses
import http
import json
import logging
import socket
import threading
import urllib.parse
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import pydantic
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed, InvalidHeader
from websockets.frames import CloseCode
from websockets.headers import parse_authorization_basic
from websockets.http11 import Request, Response

from ...errors import OWN_ERRORS, FederationError, OptionError, show, show_some
from ...websocket import close, keep_alive
from . import Say, differing_keys
from .credentials import HOW_TO_MAKE, ServerCredentials, is_loopback

PROTOCOL = 2
MAX_MESSAGE_BYTES = 2**28  # the largest sum takes 32 MiB, and the largest own model 39
TOO_LARGE = f"is over the limit of {MAX_MESSAGE_BYTES // 2**20} MiB for a message"
SERVER_IS_OLDER = "The server runs an older release, and has to upgrade declearn_torchdata."
SILENT = logging.Logger("study", logging.CRITICAL + 1)  # websockets would log a secret's header
_SITE_IS_OLDER = "The site runs an older release, and has to upgrade declearn_torchdata."
_SECONDS_TO_SAY_HELLO = 30
_SECONDS_BETWEEN_PINGS = 20  # a site at work is silent, and a proxy cuts a silent connection
_T = TypeVar("_T")


class _Hello(pydantic.BaseModel, strict=True):
    kind: Literal["hello"]
    protocol: int
    study: dict[str, Any] = {}  # another protocol need not have it


@dataclasses.dataclass(eq=False)
class _Exchange:
    requests: Mapping[str, bytes]
    replies: dict[str, bytes] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class _ClientState:
    connection: ServerConnection
    owes: _Exchange | None = None  # if that exchange has ended, the site is late
    sending: asyncio.Task[None] | None = None  # the loop holds a task only weakly


class WebSocketServer:
    """Each request stands alone, so a site may leave and come back at any point.

    A background thread serves the sites while the caller computes. It alone touches the state.
    """

    address: str

    def __init__(
        self,
        sites: Sequence[str],
        terms: dict[str, Any],
        host: str,
        port: int,
        credentials: Path | None,
        say: Say,
    ) -> None:
        if credentials is None and not is_loopback(host):
            raise OptionError(
                f"Other machines can reach {show(host)}, so it needs TLS and a secret for each "
                f"site: pass --credentials. {HOW_TO_MAKE}"
            )
        self._credentials = ServerCredentials.load(credentials, sites) if credentials else None
        self._tls = self._credentials.tls if self._credentials else None
        if not (self._tls or is_loopback(host)):
            raise OptionError(
                "These credentials leave TLS to a reverse proxy on this machine, so leave out "
                "--host. If the proxy is on another machine, make them with --certificate."
            )
        self._sites, self._host, self._port, self._say = sites, host, port, say
        self._terms = json.loads(json.dumps(terms))  # as a site's arrive: with lists for tuples
        self._clients: dict[str, _ClientState] = {}
        self._current: _Exchange | None = None
        self._has_begun = False
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(_listen(self._host, self._port))
            host = f"[{self._host}]" if ":" in self._host else self._host
            scheme = "wss" if self._tls else "ws"
            self.address = f"{scheme}://{host}:{listener.getsockname()[1]}"
            self._loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self._server = self._run(self._open(listener))
            self._resources = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._resources:
            self._run(self._close(_reason_to_close(error)))

    def gather(self, quorum: int, timeout: float, awaited: Collection[str]) -> None:
        """Wait without end for `quorum` sites, and then for `timeout` seconds for `awaited`."""
        self._run(self._until(lambda: len(self._clients) >= quorum))
        self._run(self._until(lambda: self._clients.keys() >= set(awaited), timeout))

    def exchange(
        self, requests: Mapping[str, bytes], *, quorum: int, timeout: float
    ) -> dict[str, bytes]:
        """Send each site its request, and return the replies that came, however few."""
        if any(len(request) > MAX_MESSAGE_BYTES for request in requests.values()):
            raise FederationError(f"A request {TOO_LARGE}. Make the study or its model smaller.")
        return self._run(self._exchange(_Exchange(requests), quorum, timeout))

    def _run(self, work: Coroutine[Any, Any, _T]) -> _T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C reaches the caller's thread alone

    async def _open(self, listener: socket.socket) -> Server:
        self._ending: asyncio.Future[str] = self._loop.create_future()
        return await serve(
            self._attend,
            sock=listener,
            ssl=self._tls,
            process_request=self._check_identity,
            origins=[None],  # no web page may speak for a site on loopback
            max_size=MAX_MESSAGE_BYTES,
            compression=None,
            ping_interval=_SECONDS_BETWEEN_PINGS,
            ping_timeout=None,
            server_header=None,
            close_timeout=1,
            logger=SILENT,
        )

    async def _close(self, reason: str) -> None:
        self._server.close(close_connections=False)  # `_attend` does, with the reason
        self._ending.set_result(reason)
        await self._server.wait_closed()

    async def _exchange(self, exchange: _Exchange, quorum: int, timeout: float) -> dict[str, bytes]:
        requests, replies = exchange.requests, exchange.replies

        def working() -> list[str]:
            return [name for name, client in self._clients.items() if client.owes is exchange]

        def is_over() -> bool:
            return len(replies) >= min(quorum, len(requests)) and not working()

        self._current, self._has_begun = exchange, True
        try:
            self._update()
            await self._until(is_over, timeout)
        finally:
            self._current = None
        for name in working():
            self._say(f"{name} gave no reply within {timeout:g} seconds.")
        return {name: replies[name] for name in requests if name in replies}

    def _update(self) -> None:
        """Send each idle site the request that it has yet to answer, and wake the caller."""
        if exchange := self._current:
            for name in exchange.requests.keys() - exchange.replies.keys():
                if (client := self._clients.get(name)) and not client.owes:
                    sending = _send(client.connection, exchange.requests[name])
                    client.owes, client.sending = exchange, asyncio.create_task(sending)
        self._changed.set()

    async def _until(self, holds: Callable[[], bool], seconds: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not holds():
                    self._changed.clear()
                    await self._changed.wait()

    def _check_identity(self, connection: ServerConnection, request: Request) -> Response | None:
        """Turn a stranger away before any message of theirs is read."""
        name, secret = _identity(request)
        # A secret that nothing checks means that a reverse proxy leads here, so no study may begin.
        admitted = self._credentials.admits(name, secret) if self._credentials else not secret
        if admitted and name in self._sites:
            return None
        is_unchecked = secret and not self._credentials
        reason = (
            "it has a secret, so pass --credentials" if is_unchecked else "wrong name or secret"
        )
        self._say(f"A caller named {show(name)} was turned away: {reason}.")
        return connection.respond(http.HTTPStatus.UNAUTHORIZED, "Wrong name or secret.\n")

    async def _attend(self, connection: ServerConnection) -> None:
        keep_alive(connection)
        talk: asyncio.Future[Any] = asyncio.create_task(self._talk(connection))
        await asyncio.wait([talk, self._ending], return_when=asyncio.FIRST_COMPLETED)
        if self._ending.done():
            await close(connection, self._ending.result())
        with contextlib.suppress(ConnectionClosed, TimeoutError):
            await talk

    async def _talk(self, connection: ServerConnection) -> None:
        assert connection.request
        name = _identity(connection.request)[0]
        async with asyncio.timeout(_SECONDS_TO_SAY_HELLO):
            hello = await connection.recv()
        if reason := _reason_to_refuse(hello, self._terms):
            self._say(f"{name} was refused. {reason}")
            return await connection.send(json.dumps({"kind": "refusal", "reason": reason}))
        if before := self._clients.get(name):
            if before.owes in (None, self._current):  # only a late site may be replaced
                return await connection.send(json.dumps({"kind": "taken"}))
            before.connection.transport.abort()
        client = self._clients[name] = _ClientState(connection)
        try:
            lacking = [site for site in self._sites if site not in self._clients]
            waiting = f" Waiting for {', '.join(lacking)}." * bool(lacking and not self._has_begun)
            self._say(f"{name} has joined.{waiting}")
            await self._take_replies(name, client)
        except ConnectionClosed as error:
            if was_too_large(error):
                self._say(f"{name} was refused. Its reply {TOO_LARGE}.")
        finally:
            if self._clients.get(name) is client:
                del self._clients[name]
            self._update()

    async def _take_replies(self, name: str, client: _ClientState) -> None:
        """Wait in `recv` alone: websockets drops what is still unread when a connection ends."""
        while True:
            self._update()
            reply = await client.connection.recv()
            if not (client.owes and isinstance(reply, bytes)):
                break
            client.owes.replies[name] = reply  # nobody reads those of an exchange that has ended
            client.owes = None
        reason = "A message is not a reply to a request, and was refused unopened."
        self._say(f"{name} was refused. {reason}")
        await close(client.connection, reason)


def was_too_large(error: ConnectionClosed) -> bool:
    return error.sent is not None and error.sent.code == CloseCode.MESSAGE_TOO_BIG


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise OptionError(
            f"Cannot listen on {show(host)}, port {port}: {error.strerror}. Change --host or "
            "--port."
        ) from None


async def _send(connection: ServerConnection, request: bytes) -> None:
    with contextlib.suppress(ConnectionClosed):  # the site gets it again if it comes back
        await connection.send(request)


def _identity(request: Request) -> tuple[str, str]:
    try:
        name, secret = parse_authorization_basic(request.headers["Authorization"])
    except (LookupError, InvalidHeader, ValueError):
        return "", ""
    return urllib.parse.unquote(name), secret


def _reason_to_refuse(frame: str | bytes, terms: dict[str, Any]) -> str | None:
    try:
        hello = _Hello.model_validate_json(frame if isinstance(frame, str) else "")
    except pydantic.ValidationError:
        return "A message is not a study's JSON, and was refused unopened."
    if hello.protocol != PROTOCOL:
        return _SITE_IS_OLDER if hello.protocol < PROTOCOL else SERVER_IS_OLDER
    if keys := differing_keys(terms, hello.study):
        return (
            f"The site's study differs from the server's in {show_some(keys, 20)}. Agree on one "
            "file."
        )
    return None


def _reason_to_close(error: BaseException | None) -> str:
    """The sites read this, and the text of an error that is not ours could hold anything."""
    if error is None:
        return "The study is over."
    if isinstance(error, OWN_ERRORS):
        return str(error)
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "It was interrupted."
    cause = error.strerror if isinstance(error, OSError) else None
    return f"It failed: {cause or type(error).__name__}."
