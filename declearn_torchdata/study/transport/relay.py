"""A site's end of a relay: a Unix socket, through which another network's agent passes bytes.

The agent may run any code, so it is trusted no more than a server is. Each connection carries one
envelope and its answer, which is a reply as bytes or the site's hello as text.
"""

import contextlib
import json
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import msgpack
import pydantic

from ...errors import FederationError, OptionError, printable, show, show_some
from . import Say, differing_keys

SCHEME = "flower:"
_PROTOCOL = 1
_MAX_BYTES = 2**28
_SECONDS_TO_PASS = 60


class Hello(pydantic.BaseModel, strict=True):
    kind: str = "hello"
    protocol: int = _PROTOCOL
    site: str | None
    study: dict[str, Any]

    def difference(self, other: "Hello") -> str | None:
        if self.protocol != other.protocol:
            return "The site and the server need the same release of this package."
        if keys := differing_keys(self.study, other.study):
            return (
                f"The site's study differs from the server's in {show_some(keys, 20)}. Agree on "
                "one file."
            )
        return None


_ENVELOPE = pydantic.TypeAdapter(tuple[pydantic.Json[Hello], bytes])


def hello_of(site: str | None, terms: dict[str, Any]) -> Hello:
    return Hello(site=site, study=json.loads(json.dumps(terms)))  # with lists for tuples


def envelope(site: str | None, terms: dict[str, Any], request: bytes = b"") -> bytes:
    """Each holds the terms, since the server cannot tell that a site has started again."""
    return msgpack.packb([hello_of(site, terms).model_dump_json(), request])


def opened(answer: Any) -> Hello | bytes | None:
    """Return None for an answer that is cut short, or is not a site's."""
    with contextlib.suppress(ValueError, TypeError, msgpack.UnpackException):
        content = msgpack.unpackb(answer)
        return content if isinstance(content, bytes) else Hello.model_validate_json(content)
    return None


def pass_on(path: str, content: bytes) -> bytes:
    """This is all that the agent does."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.sendall(content)
        connection.shutdown(socket.SHUT_WR)
        return _read(connection)


class RelayListener:
    def __init__(
        self, server: str, name: str, terms: dict[str, Any], credentials: Path | None, say: Say
    ) -> None:
        if credentials:
            raise OptionError("Flower has its own TLS and identities. Leave out --credentials.")
        self._path = Path(server.removeprefix(SCHEME)).expanduser()
        if not self._path.parent.is_dir() or self._path.is_dir():
            raise OptionError(
                f"--server {SCHEME} takes the path of a socket to make, in a folder that exists, "
                f"such as {SCHEME}/run/study/{name}.sock."
            )
        self._hello, self._say = hello_of(name, terms), say
        self.hello = self._hello.model_dump()

    def attend(self, handle: Callable[[bytes], bytes], is_over: Callable[[], bool]) -> None:
        """Answer requests until `is_over`. The agent and the server may come and go."""
        with self._listening() as listener:
            self._say(f"Waiting for Flower at {printable(str(self._path))}.")
            while not is_over():
                with listener.accept()[0] as connection:
                    self._answer(connection, handle)

    def _answer(self, connection: socket.socket, handle: Callable[[bytes], bytes]) -> None:
        connection.settimeout(_SECONDS_TO_PASS)
        try:
            theirs, request = _ENVELOPE.validate_python(msgpack.unpackb(_read(connection)))
        except (OSError, ValueError, msgpack.UnpackException):
            return self._say("A message is not a study's request, and was refused unopened.")
        difference = self._hello.difference(theirs)
        is_ours = theirs.site == self._hello.site and not difference
        answer = handle(request) if is_ours else self._hello.model_dump_json()
        with contextlib.suppress(OSError):  # the server asks again
            connection.sendall(msgpack.packb(answer))
        if difference:
            raise FederationError(difference)

    @contextlib.contextmanager
    def _listening(self) -> Iterator[socket.socket]:
        path = self._path
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            try:
                stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=0, mode=0o600))
                if path.is_socket():  # left by a site that was killed
                    path.unlink()
                listener.bind(str(path))
            except OSError as error:
                is_taken = isinstance(error, filelock.Timeout)
                cause = "another site listens there" if is_taken else error.strerror or error
                raise OptionError(
                    f"Cannot listen at {show(str(path))}: {cause}. Change --server."
                ) from None
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(0o660)  # the agent's user gets in by its group
            listener.listen()
            yield listener


def _read(connection: socket.socket) -> bytes:
    """What is too long is cut short, and so cannot be unpacked."""
    with connection.makefile("rb") as stream:
        return stream.read(_MAX_BYTES)
