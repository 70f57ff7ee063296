"""One client's connection, as the server sees it."""

import asyncio
import collections
import contextlib
from collections.abc import Callable
from typing import Any

from ...errors import printable
from ...websocket import ENDED_ON_PURPOSE, close, keep_alive

_NORMAL_CLOSURE = 1000


class Connection:
    """`context` is a websocket, or with other protocols a name, whose end cannot be seen."""

    def __init__(self, context: Any, on_change: Callable[[], None]) -> None:
        self.context, self._on_change = context, on_change
        self.outbox: collections.deque[bytes] = collections.deque()
        self.inbox: collections.deque[bytes] = collections.deque()
        self.expected: collections.deque[bytes] = collections.deque()  # to repeat its set-up
        self.is_late = False  # it owes a reply that nobody waits for any more
        self.has_weights = False
        self.ending: str | None = None
        self._left_normally = False
        self._posted = asyncio.Event()
        self._is_websocket = hasattr(context, "wait_closed")
        if self._is_websocket:
            keep_alive(context)
            self._watcher = asyncio.create_task(self._watch())

    @property
    def is_free(self) -> bool:
        return not (self.ending or self.is_late or self.expected)

    @property
    def has_everything(self) -> bool:
        """Whether the last message arrived whole. Over a websocket, the client then leaves."""
        return not self.outbox and (self._left_normally or not self._is_websocket)

    def post(self, content: bytes) -> None:
        self.outbox.append(content)
        self._posted.set()

    async def collect(self, timeout: float | None) -> bytes | None:
        """Wait for the next message to the client."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout or None):
                while not (self.outbox or self.ending):
                    self._posted.clear()
                    await self._posted.wait()
        if not self.outbox:
            return None
        self._on_change()
        return self.outbox.popleft()

    def end(self, how: str) -> None:
        self.ending = self.ending or how
        self._posted.set()
        self._on_change()

    async def hang_up(self, reason: str) -> None:
        """Close, without waiting long for a client that is busy or frozen."""
        if self._is_websocket:
            await close(self.context, reason)
        self.end("was dismissed")

    async def _watch(self) -> None:
        await self.context.wait_closed()
        self._left_normally = self.context.close_code == _NORMAL_CLOSURE
        if self.context.close_code == ENDED_ON_PURPOSE:
            self.end(f"left: {printable(self.context.close_reason)}")
        else:
            self.end("left" if self._left_normally else "died or lost its connection")
