"""A site's connection to its server. Every wait on a silent server ends."""

import asyncio
import contextlib
import http
import json
import ssl
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import pydantic
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.headers import build_authorization_basic

from ...errors import FederationError, OptionError, printable, show
from ...websocket import ENDED_ON_PURPOSE, RunCancelledError, ServerLostError, keep_alive
from . import Say
from .credentials import HOW_TO_MAKE, HOW_TO_RENEW, SiteCredentials, is_loopback
from .proxy import ProxyFailure, tunnel_to
from .server import MAX_MESSAGE_BYTES, PROTOCOL, SERVER_IS_OLDER, SILENT, TOO_LARGE, was_too_large

_LEAST_SECONDS_TO_JOIN = 60  # a server takes a while to start, however short the patience is
_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_BETWEEN_PINGS = 5
_LONGEST_REASON = 2000
_TAKEN = "another site is connected under this name"
_OUT_OF_DATE = {9: "is not valid yet", 10: "has expired"}  # by OpenSSL's code
_UNOPENED = "A message is not a study's request, and was refused unopened."
_REFUSAL_OF_PROTOCOL_1 = "The site and the server need the same release of this package."


def check_address(server: str, has_credentials: bool) -> None:
    try:
        parts = urllib.parse.urlsplit(server)
        is_plain = parts.port != 0 and parts.username is None and not parts.fragment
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


class _Rejection(pydantic.BaseModel, strict=True):
    kind: Literal["refusal", "taken"]
    reason: str = ""


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # a site talks to the address that it was given, and to no other


class WebSocketClient:
    """The event loop runs only between two requests, so Ctrl-C stops a site's work at once."""

    _connection: ClientConnection | None = None

    def __init__(
        self,
        server: str,
        name: str,
        terms: dict[str, Any],
        credentials: Path | None,
        patience: float,
        say: Say,
    ) -> None:
        check_address(server, credentials is not None)
        self._credentials = SiteCredentials.load(credentials, name) if credentials else None
        self._server, self._name, self._patience, self._say = server, name, patience, say
        self.hello: dict[str, Any] = {"kind": "hello", "protocol": PROTOCOL, "study": terms}

    def attend(self, handle: Callable[[bytes], bytes], is_over: Callable[[], bool]) -> None:
        """Answer requests until `is_over`, joining again whenever the server is lost."""

        def answer(request: bytes) -> bytes:
            if len(reply := handle(request)) > MAX_MESSAGE_BYTES:
                raise FederationError(f"A reply {TOO_LARGE}. Make the study or its model smaller.")
            return reply

        with asyncio.Runner() as runner:
            try:
                reply = answer(runner.run(self._join()))
                while not is_over():
                    reply = answer(runner.run(self._next_request(reply)))
                runner.run(self._send_last(reply))
            finally:
                runner.run(self._close())

    async def _next_request(self, reply: bytes) -> bytes:
        try:
            request = await self._send_and_receive(reply)
        except ServerLostError as error:
            self._say(f"{error} Trying again.")
            return await self._join()
        if isinstance(request, str):
            raise FederationError(_UNOPENED)
        return request

    async def _join(self) -> bytes:
        """Return the server's first request."""
        seconds = max(self._patience, _LEAST_SECONDS_TO_JOIN)
        deadline, said = time.monotonic() + seconds, None
        while True:
            try:
                await self._connect()
                if said != _TAKEN:
                    self._say("Connected. The study begins once the other sites are there.")
                if isinstance(first := await self._send_and_receive(json.dumps(self.hello)), bytes):
                    return first
                cause = _cause_of_rejection(first)
            except ServerLostError:
                cause, deadline = "the connection was lost", time.monotonic() + seconds
            except (OSError, EOFError, WebSocketException) as error:
                cause = self._cause_of_failure(error)
            if time.monotonic() > deadline:
                raise FederationError(
                    f"Could not join the server at {self._server} in {seconds:g} seconds: {cause}."
                )
            if said != (said := cause):
                self._say(f"Waiting for the server at {self._server}: {cause}.")
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)

    def _cause_of_failure(self, error: Exception) -> str:
        """Return why to try again, or raise if that would not help."""
        if isinstance(error, ProxyFailure):
            return str(error)
        if isinstance(error, ssl.SSLCertVerificationError):
            if state := _OUT_OF_DATE.get(error.verify_code):
                raise FederationError(
                    f"The certificate of the server at {self._server} {state}. {HOW_TO_RENEW}"
                ) from None
            raise FederationError(
                f"The server at {self._server} is not the one that the credentials name "
                f"({error.verify_message}). Dial the host that they were made for, with the latest "
                "folder. A proxy that inspects TLS must be told to leave this server alone."
            ) from None
        status = error.response.status_code if isinstance(error, InvalidStatus) else None
        if status == http.HTTPStatus.UNAUTHORIZED:
            raise FederationError(
                f"The server turned {show(self._name)} away: its study does not list that name, "
                "or the secret is wrong. Check --name and --credentials."
            ) from None
        if status:
            return (
                f"something answers there, but not as expected (HTTP {status}); a reverse proxy "
                "must pass websockets at this path to a running server"
            )
        if isinstance(error, ssl.SSLError | WebSocketException | EOFError | ConnectionResetError):
            return "something answers there, but not as expected; check ws:// or wss://"
        return "nothing answers there"

    async def _connect(self) -> None:
        await self._close()
        secret = self._credentials.secret if self._credentials else ""
        identity = build_authorization_basic(urllib.parse.quote(self._name), secret)
        self._connection = await _Connect(
            self._server,
            sock=await tunnel_to(self._server),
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

    async def _send_and_receive(self, frame: str | bytes) -> str | bytes:
        assert self._connection
        receiving = asyncio.create_task(self._connection.recv())
        try:
            # Read first: a write to a server that stopped meanwhile would lose its reason.
            await asyncio.sleep(0)
            with contextlib.suppress(ConnectionClosed):  # `receiving` tells how
                await asyncio.wait_for(self._connection.send(frame), self._patience)
            while not (await asyncio.wait([receiving], timeout=_SECONDS_BETWEEN_PINGS))[0]:
                with contextlib.suppress(ConnectionClosed):
                    async with asyncio.timeout(self._patience):
                        await (await self._connection.ping())
            return receiving.result()
        except (ConnectionClosed, TimeoutError) as error:
            if isinstance(error, ConnectionClosed) and was_too_large(error):
                raise FederationError(f"A request {TOO_LARGE}, and was refused unopened.") from None
            last = error.rcvd if isinstance(error, ConnectionClosed) else None
            if last and last.code == ENDED_ON_PURPOSE:
                raise RunCancelledError(f"The server stopped. {printable(last.reason)}") from None
            raise ServerLostError(f"The server at {self._server} died or fell silent.") from None
        finally:
            receiving.cancel()

    async def _send_last(self, reply: bytes) -> None:
        assert self._connection
        with contextlib.suppress(ConnectionClosed, TimeoutError):
            async with asyncio.timeout(self._patience):
                await self._connection.send(reply)
                await (await self._connection.ping())  # or closing may cut it off on a slow link

    async def _close(self) -> None:
        if connection := self._connection:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(connection.close(), 2)
            connection.transport.abort()
            self._connection = None


def _cause_of_rejection(text: str) -> str:
    """Return why to try again, or raise if that would not help."""
    try:
        rejection = _Rejection.model_validate_json(text)
    except pydantic.ValidationError:
        raise FederationError(_UNOPENED) from None
    if rejection.kind == "taken":
        return _TAKEN
    reason = SERVER_IS_OLDER if rejection.reason == _REFUSAL_OF_PROTOCOL_1 else rejection.reason
    raise RunCancelledError(f"The server refused this site. {printable(reason[:_LONGEST_REASON])}")
