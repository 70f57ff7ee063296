"""How a websocket is watched and ended, in a study and in the declearn bridge alike."""

import asyncio
import contextlib
import socket
from typing import Any

from .errors import FederationError

ENDED_ON_PURPOSE = 4000  # a close code, whose reason is for the other side to show
_LONGEST_CLOSE_REASON = 120
_SECONDS_TO_CLOSE = 1
# A machine that loses its power or its cable closes nothing, so have the system probe it.
_PROBES = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 5}


class RunCancelledError(FederationError):
    """The server ended the run, and said why."""


class ServerLostError(FederationError, ConnectionError):
    """The server cannot be reached, or stopped answering."""


def keep_alive(websocket: Any) -> None:
    with contextlib.suppress(OSError, AttributeError):  # the connection may be gone already
        raw = websocket.transport.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # asyncio skips this on a socket that it was given, and a message's end then awaits an ACK.
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for name, value in _PROBES.items():
            raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def close_reason(text: str) -> str:
    """Shorten a reason to what a websocket's last frame can hold."""
    return text.encode(errors="replace")[:_LONGEST_CLOSE_REASON].decode(errors="ignore")


async def close(websocket: Any, reason: str) -> None:
    """Close on purpose, without waiting long for a peer that is busy or frozen."""
    closing = asyncio.create_task(websocket.close(ENDED_ON_PURPOSE, close_reason(reason)))
    await asyncio.wait([closing], timeout=_SECONDS_TO_CLOSE)
    websocket.transport.abort()
    await closing
