"""The server's end of a study's connections: who is let in, and how long a reply is awaited.

declearn's messages are not used, because decoding one can unpickle what it holds.
"""

import asyncio
import contextlib
import dataclasses
import http
import logging
import socket
import urllib.parse
from collections.abc import AsyncIterator, Callable
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed, InvalidHeader
from websockets.headers import parse_authorization_basic
from websockets.http11 import Request, Response

from ...errors import OWN_ERRORS, FederationError, show, show_some
from ...integrations.declearn.connection import close, keep_alive
from ..file import Study, differing_keys
from ..messages import MAX_MESSAGE_BYTES, MAX_PERSONS, PROTOCOL, BadMessage, Message
from .credentials import ServerCredentials

Say = Callable[[str], None]
Read = Callable[[str, Message, int], Any]  # of a site's name, its reply and its count of persons
SILENT = logging.Logger("study", logging.CRITICAL + 1)  # websockets would log a secret's header
_SECONDS_TO_SAY_HELLO = 30


@dataclasses.dataclass(eq=False)
class Seat:
    connection: ServerConnection
    persons: int
    is_ready: bool = False
    is_late: bool = False  # it owes a reply that nobody waits for any more


@dataclasses.dataclass
class _Question:
    request: Message
    read: Read
    answers: dict[str, Any] = dataclasses.field(default_factory=dict)


class Reception:
    """Each request stands alone, so a site may leave and come back at any point."""

    def __init__(self, study: Study, credentials: ServerCredentials | None, say: Say) -> None:
        self.seats: dict[str, Seat] = {}
        self._study, self._terms, self._credentials = study, study.terms(), credentials
        self._say = say
        self._opening: Callable[[str], _Question] | None = None
        self._question: _Question | None = None
        self._refusals: dict[str, str] = {}
        self._absent: set[str] = set()
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def open(self, listener: socket.socket) -> AsyncIterator[None]:
        async with serve(
            self._attend,
            sock=listener,
            ssl=self._credentials and self._credentials.tls,
            process_request=self._check_identity,
            origins=[None],  # no web page may speak for a site on loopback
            max_size=MAX_MESSAGE_BYTES,
            compression=None,
            ping_interval=None,
            server_header=None,
            close_timeout=1,
            logger=SILENT,
        ):
            reason = "The study is over."
            try:
                yield
            except BaseException as error:
                reason = str(error) if isinstance(error, OWN_ERRORS) else "It was interrupted."
                raise
            finally:
                await asyncio.gather(*(close(s.connection, reason) for s in self.seats.values()))

    async def gather(self) -> None:
        """Wait without end for the fewest sites that will do, and for `patience` for the rest."""
        await self._until(lambda: len(self.seats) >= self._study.min_sites)
        await self._until(lambda: len(self.seats) == len(self._study.sites), self._study.patience)

    def open_with(self, request: Callable[[str], Message], read: Read) -> None:
        """Begin each connection, now and later, with this request."""
        self._opening = lambda name: _Question(request(name), read)

    async def await_setup(self, returning: set[str]) -> None:
        """After a restart, give the sites that had joined the time to come back."""
        await self._until(
            lambda: returning <= self.seats.keys() | self._refusals.keys(), self._study.patience
        )
        await self._await_replies(lambda: {n for n, s in self.seats.items() if s.is_ready})

    async def ask(self, request: Message, read: Read) -> dict[str, Any]:
        """Return what `read` makes of each site's reply, or raise if too few sites reply."""
        self._question = question = _Question(request, read)
        await self._await_replies(lambda: set(question.answers))
        self._question = None
        return {n: question.answers[n] for n in self._study.sites if n in question.answers}

    async def tell(self, request: Message, read: Read, awaited: set[str]) -> set[str]:
        """Offer the last message until `awaited` have it or `patience` ends. Return who has it."""
        self._question = question = _Question(request, read)

        def is_over() -> bool:
            there = {name for name, seat in self.seats.items() if not seat.is_late}
            # A site that the study went on without is not waited for a second time.
            wanted = there | (awaited - self._absent)
            return wanted <= question.answers.keys() | self._refusals.keys()

        await self._until(is_over, self._study.patience)
        return set(question.answers)

    async def _await_replies(self, replied: Callable[[], set[str]]) -> None:
        study = self._study

        def working() -> list[str]:
            return [n for n, seat in self.seats.items() if not seat.is_late and n not in replied()]

        def is_over() -> bool:
            hopeless = len(study.sites) - len(self._refusals.keys() - replied()) < study.min_sites
            return hopeless or (len(replied()) >= study.min_sites and not working())

        await self._until(is_over, study.patience)
        absent = [name for name in study.sites if name not in replied()]
        self._absent = set(absent)
        if len(replied()) < study.min_sites:
            refused = [self._refusals[name] for name in absent if name in self._refusals]
            silent = f"{show_some(absent)} gave no reply within {study.patience:g} seconds."
            raise FederationError(
                f"{' '.join(refused) or silent} The study needs {study.min_sites} site(s). Run "
                "the same commands again to go on."
            )
        for name in working():
            self.seats[name].is_late = True
            self._say(f"{name} gave no reply within {study.patience:g} seconds. The others go on.")

    def _check_identity(self, connection: ServerConnection, request: Request) -> Response | None:
        """Turn a stranger away before any message of theirs is read."""
        name, secret = _identity(request)
        admitted = not self._credentials or self._credentials.admits(name, secret)
        if admitted and name in self._study.sites:
            return None
        self._say(f"A caller named {show(name)} was turned away: wrong name or secret.")
        return connection.respond(http.HTTPStatus.UNAUTHORIZED, "Wrong name or secret.\n")

    async def _attend(self, connection: ServerConnection) -> None:
        assert connection.request
        name = _identity(connection.request)[0]
        keep_alive(connection)
        with contextlib.suppress(ConnectionClosed, TimeoutError):
            try:
                hello = await asyncio.wait_for(connection.recv(), _SECONDS_TO_SAY_HELLO)
                seat = Seat(connection, self._persons_of(Message.parse(hello).expect("hello")))
            except FederationError as error:
                self._say(f"{name} was refused. {error}")
                await connection.send(Message.of("refusal", reason=str(error)).text)
                return
            if (before := self.seats.get(name)) and not before.is_late:
                await connection.send(Message("taken").text)
                return
            await self._seat(name, seat)

    def _persons_of(self, hello: Message) -> int:
        if hello.content.get("protocol") != PROTOCOL:
            raise BadMessage("The site and the server need the same release of this package.")
        terms = hello.content.get("study")
        if keys := differing_keys(self._terms, terms if isinstance(terms, dict) else {}):
            raise FederationError(
                f"The site's study differs from the server's in {show_some(keys, 20)}. Agree on "
                "one file."
            )
        return hello.count("persons", 1, MAX_PERSONS)

    async def _seat(self, name: str, seat: Seat) -> None:
        self.seats[name] = seat
        self._refusals.pop(name, None)
        lacking = [site for site in self._study.sites if site not in self.seats]
        waiting = f" Waiting for {', '.join(lacking)}." * bool(lacking and not self._opening)
        self._say(f"{name} has joined, with {seat.persons:,} {self._study.unit}s.{waiting}")
        self._wake()
        talk = asyncio.create_task(self._talk(name, seat))
        closed = asyncio.create_task(seat.connection.wait_closed())
        try:
            await asyncio.wait([talk, closed], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([talk], timeout=0.1)  # for a reply that came just before the end
            if talk.done():
                talk.result()
        except (FederationError, OSError) as error:
            self._refusals[name] = f"{name}: {error}"
            self._say(self._refusals[name])
            await close(seat.connection, str(error))
        finally:
            talk.cancel()
            closed.cancel()
            if self.seats.get(name) is seat:
                del self.seats[name]
            self._wake()

    async def _talk(self, name: str, seat: Seat) -> None:
        await self._until(lambda: self._opening is not None)
        assert self._opening
        await self._exchange(name, seat, self._opening(name))
        seat.is_ready = True
        while self.seats.get(name) is seat:
            if self._question and name not in self._question.answers:
                await self._exchange(name, seat, self._question)
            else:
                await self._changed.wait()

    async def _exchange(self, name: str, seat: Seat, question: _Question) -> None:
        await seat.connection.send(question.request.text)
        reply = Message.parse(await seat.connection.recv())
        if reply.kind == "refusal":
            raise FederationError(reply.reason)
        question.answers[name], seat.is_late = question.read(name, reply, seat.persons), False
        self._wake()

    def _wake(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def _until(self, holds: Callable[[], bool], seconds: float | None = None) -> None:
        self._wake()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not holds():
                    await self._changed.wait()


def _identity(request: Request) -> tuple[str, str]:
    try:
        name, secret = parse_authorization_basic(request.headers["Authorization"])
    except (LookupError, InvalidHeader, ValueError):
        return "", ""
    return urllib.parse.unquote(name), secret
