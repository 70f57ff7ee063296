"""A site's connection to its server. Every message goes through the log, and every wait ends."""

import asyncio
import contextlib
import http
import ssl
import time
import urllib.parse
from typing import NoReturn

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.headers import build_authorization_basic

from ...errors import FederationError, OptionError, printable, show
from ...integrations.declearn.connection import keep_alive
from ...integrations.declearn.protocol import ENDED_ON_PURPOSE, RunCancelledError, ServerLostError
from ..messages import MAX_MESSAGE_BYTES, Message
from ..sent_log import SentLog
from .credentials import HOW_TO_MAKE, SiteCredentials, is_loopback
from .server import SILENT, Say

_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_BETWEEN_PINGS = 5
_TAKEN = "another site is connected under this name"


def check_address(server: str, has_credentials: bool) -> None:
    try:
        parts = urllib.parse.urlsplit(server)
        is_plain = parts.hostname and parts.port != 0 and parts.username is None
    except ValueError:
        is_plain = False
    if not (is_plain and parts.scheme in ("ws", "wss") and parts.hostname):
        raise OptionError("--server takes an address such as wss://fl.example.org:8765.")
    if parts.scheme == "ws" and (has_credentials or not is_loopback(parts.hostname)):
        raise OptionError(
            "ws:// is not encrypted, so it is only for this machine and carries no secret. Use "
            f"wss://, with TLS and a secret from --credentials. {HOW_TO_MAKE}"
        )
    if parts.scheme == "wss" and not has_credentials:
        raise OptionError(
            "wss:// needs the server's certificate and this site's secret: pass --credentials with "
            "the folder that the coordinator gave you. A server on this machine without them is "
            "at ws://."
        )


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # a site talks to the address that it was given, and to no other


class Uplink(contextlib.AbstractContextManager["Uplink"]):
    """The event loop runs only inside these methods, so Ctrl-C stops a site's work at once."""

    _connection: ClientConnection | None = None

    def __init__(
        self,
        server: str,
        name: str,
        credentials: SiteCredentials | None,
        patience: float,
        log: SentLog,
        say: Say,
    ) -> None:
        self._server, self._name, self._credentials = server, name, credentials
        self._patience, self._log, self._say = patience, log, say
        self._runner = asyncio.Runner()

    def join(self, hello: Message, seconds: float) -> Message:
        """Return the server's first request, trying for `seconds` to be let in."""
        deadline, said = time.monotonic() + seconds, None
        while True:
            try:
                self._runner.run(self._connect())
                self.send(hello)
                if said != _TAKEN:
                    self._say("Connected. The study begins once the other sites are there.")
                if (first := self.receive()).kind != "taken":
                    return first
                cause = _TAKEN
            except ServerLostError:
                cause, deadline = "the connection was lost", time.monotonic() + seconds
            except (OSError, EOFError, WebSocketException) as error:
                cause = self._cause(error)
            if time.monotonic() > deadline:
                raise FederationError(
                    f"Could not join the server at {self._server} in {seconds:g} seconds: {cause}."
                )
            if said != (said := cause):
                self._say(f"Waiting for the server at {self._server}: {cause}.")
            time.sleep(_SECONDS_BETWEEN_TRIES)

    def _cause(self, error: Exception) -> str:
        """Return why to try again, or raise if that would not help."""
        if isinstance(error, ssl.SSLCertVerificationError):
            raise FederationError(
                f"The server at {self._server} is not the one that the credentials name "
                f"({error.verify_message}). Dial the host that they were made for."
            ) from None
        status = error.response.status_code if isinstance(error, InvalidStatus) else None
        if status == http.HTTPStatus.UNAUTHORIZED:
            raise FederationError(
                f"The server turned {show(self._name)} away: its study does not list that name, "
                "or the secret is wrong. Check --name and --credentials."
            ) from None
        if isinstance(error, ssl.SSLError | WebSocketException | EOFError | ConnectionResetError):
            return "something answers there, but not as expected; check ws:// or wss://"
        return "nothing answers there"

    async def _connect(self) -> None:
        await self._close()
        secret = self._credentials.secret if self._credentials else ""
        identity = build_authorization_basic(urllib.parse.quote(self._name), secret)
        self._connection = await _Connect(
            self._server,
            additional_headers={"Authorization": identity},
            user_agent_header=None,
            max_size=MAX_MESSAGE_BYTES,
            compression=None,
            ping_interval=None,
            close_timeout=1,
            logger=SILENT,
            **{"ssl": self._credentials.tls} if self._credentials else {},  # type: ignore[arg-type]
        )
        keep_alive(self._connection)

    def send(self, message: Message, in_reply_to: str | None = None) -> None:
        assert self._connection
        self._log.add(self._server, message, in_reply_to)
        try:
            self._runner.run(asyncio.wait_for(self._connection.send(message.text), self._patience))
        except (ConnectionClosed, TimeoutError) as error:
            self._ended(error)

    def send_last(self, message: Message, in_reply_to: str | None = None) -> None:
        with contextlib.suppress(FederationError):
            self.send(message, in_reply_to)

    def receive(self) -> Message:
        try:
            message = Message.parse(self._runner.run(self._next()))
        except (ConnectionClosed, TimeoutError) as error:
            self._ended(error)
        if message.kind == "refusal":
            raise RunCancelledError(f"The server refused this site. {message.reason}")
        return message

    async def _next(self) -> str | bytes:
        assert self._connection
        receiving = asyncio.create_task(self._connection.recv())
        try:
            while not (await asyncio.wait([receiving], timeout=_SECONDS_BETWEEN_PINGS))[0]:
                with contextlib.suppress(ConnectionClosed):
                    async with asyncio.timeout(self._patience):
                        await (await self._connection.ping())
            return receiving.result()
        finally:
            receiving.cancel()

    def _ended(self, error: Exception) -> NoReturn:
        last = error.rcvd if isinstance(error, ConnectionClosed) else None
        if last and last.code == ENDED_ON_PURPOSE:
            raise RunCancelledError(f"The server stopped. {printable(last.reason)}") from None
        raise ServerLostError(f"The server at {self._server} died or fell silent.") from None

    async def _close(self) -> None:
        if connection := self._connection:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(connection.close(), 2)
            connection.transport.abort()
            self._connection = None

    def __exit__(self, *exception: object) -> None:
        with self._runner:
            self._runner.run(self._close())
