"""Moves bytes between the coordinator and the sites. It knows nothing of privacy."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

Say = Callable[[str], None]


class Transport(Protocol):
    def exchange(
        self, requests: Mapping[str, bytes], *, quorum: int, timeout: float
    ) -> dict[str, bytes]:
        """Send each site its request, and return the replies that came.

        It waits until `quorum` sites have replied and no other is still at work, or else for
        `timeout` seconds. A site may get a request twice.
        """


def differing_keys(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
