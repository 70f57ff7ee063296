"""The server's end of a study on Flower: which node relays for which site, and who owes a reply."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from ...errors import show
from . import Say, relay

_SECONDS_BETWEEN_PULLS = 0.2
_SECONDS_BETWEEN_HELLOS = 5  # each message costs its node a new process
_LEAST_SECONDS_TO_LIVE = 60


def record_of(content: bytes) -> RecordDict:
    return RecordDict({"relay": ConfigRecord({"bytes": content})})


def bytes_in(message: Message) -> Any:
    records: Mapping[str, Any] = message.content.config_records if message.has_content() else {}
    return records.get("relay", {}).get("bytes")


class _Sent(NamedTuple):
    node: int
    site: str | None  # None asks for a hello
    replies: dict[str, bytes]  # of its exchange; nobody reads them once that has ended


class FlowerTransport(contextlib.nullcontext[None]):
    """A node has one message at a time. If it fails, its site is free to come back by any node."""

    address = "the SuperLink"

    def __init__(
        self, grid: Grid, sites: Sequence[str], terms: dict[str, Any], patience: float, say: Say
    ) -> None:
        super().__init__()  # Flower opens and closes the connections
        self._grid, self._sites, self._terms, self._say = grid, sites, terms, say
        self._ttl = max(patience, _LEAST_SECONDS_TO_LIVE)
        self._nodes: dict[str, int] = {}
        self._sent: dict[str, _Sent] = {}
        self._next_hello: dict[int, float] = {}

    def gather(self, quorum: int, timeout: float, awaited: Collection[str]) -> None:
        """Wait without end for `quorum` sites, and then for `timeout` seconds for `awaited`."""
        self._until(lambda: len(self._nodes) >= quorum, math.inf, {}, {})
        self._until(lambda: self._nodes.keys() >= set(awaited), timeout, {}, {})

    def exchange(
        self, requests: Mapping[str, bytes], *, quorum: int, timeout: float
    ) -> dict[str, bytes]:
        """Send each site its request, and return the replies that came, however few."""
        replies: dict[str, bytes] = {}

        def working() -> list[str]:
            return [s.site for s in self._sent.values() if s.site and s.replies is replies]

        def is_over() -> bool:
            return len(replies) >= min(quorum, len(requests)) and not working()

        self._until(is_over, timeout, requests, replies)
        for site in working():
            self._say(f"{site} gave no reply within {timeout:g} seconds.")
        return {site: replies[site] for site in requests if site in replies}

    def _until(
        self,
        holds: Callable[[], bool],
        seconds: float,
        requests: Mapping[str, bytes],
        replies: dict[str, bytes],
    ) -> None:
        deadline = time.monotonic() + seconds
        while True:
            self._pull()
            for site in (requests.keys() - replies.keys()) & self._nodes.keys():
                self._push(_Sent(self._nodes[site], site, replies), requests[site])
            if len(self._nodes) < len(self._sites):
                for node in {*self._grid.get_node_ids()} - {*self._nodes.values()}:
                    if time.monotonic() > self._next_hello.get(node, 0):
                        self._push(_Sent(node, None, {}), b"")
            if holds() or time.monotonic() > deadline:
                return
            time.sleep(_SECONDS_BETWEEN_PULLS)

    def _push(self, sent: _Sent, request: bytes) -> None:
        if all(other.node != sent.node for other in self._sent.values()):
            content = record_of(relay.envelope(sent.site, self._terms, request))
            message = Message(content, sent.node, "query", ttl=self._ttl)
            if ids := [*filter(None, self._grid.push_messages([message]))]:
                self._sent[ids[0]] = sent
            else:
                self._lose(sent)

    def _pull(self) -> None:
        for message in self._grid.pull_messages([*self._sent]) if self._sent else ():
            sent = self._sent.pop(message.metadata.reply_to_message_id)
            answer = relay.opened(bytes_in(message))
            if sent.site and isinstance(answer, bytes):
                sent.replies[sent.site] = answer
                continue
            self._lose(sent)
            if isinstance(answer, relay.Hello):
                self._admit(sent.node, answer)

    def _lose(self, sent: _Sent) -> None:
        self._next_hello[sent.node] = time.monotonic() + _SECONDS_BETWEEN_HELLOS
        if sent.site:
            del self._nodes[sent.site]
            self._say(f"{sent.site} has left.")

    def _admit(self, node: int, hello: relay.Hello) -> None:
        if difference := relay.hello_of(None, self._terms).difference(hello):
            self._say(f"{show(hello.site)} was refused. {difference}")
        elif hello.site in self._sites and hello.site and hello.site not in self._nodes:
            self._nodes[hello.site] = node
            self._say(f"{hello.site} has joined, by node {node}.")
