"""Sites in the coordinator's own process."""

from collections.abc import Callable, Mapping


class LocalTransport:
    def __init__(self, handlers: Mapping[str, Callable[[bytes], bytes]]) -> None:
        self._handlers = handlers

    def exchange(
        self, requests: Mapping[str, bytes], *, quorum: int, timeout: float
    ) -> dict[str, bytes]:
        return {
            s: self._handlers[s](content) for s, content in requests.items() if s in self._handlers
        }
