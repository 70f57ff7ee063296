"""What our server and clients add to declearn's messages, once each knows that the other is ours.

A client puts `ANNOUNCEMENT` among its specs, where other servers ignore it. Our server then sends
that client a `Greeting`, to which there is no reply.
"""

import dataclasses

from declearn.messaging import Message

from ...errors import FederationError

ANNOUNCEMENT = "declearn_torchdata_protocol"
VERSION = 1
ENDED_ON_PURPOSE = 4000  # a websocket close code, whose reason is for the other side to show
LARGEST_MODEL_BYTES = 2**30  # msgpack stops at 4 GiB, and a request may hold several vectors
_LONGEST_CLOSE_REASON = 120


@dataclasses.dataclass
class Greeting(Message):
    typekey = "declearn_torchdata_greeting"

    run: str
    is_returning: bool
    wants_figures: bool


def close_reason(text: str) -> str:
    """Shorten a reason to what a websocket's last frame can hold."""
    return text.encode(errors="replace")[:_LONGEST_CLOSE_REASON].decode(errors="ignore")


class RunCancelledError(FederationError):
    """The server ended the run, and said why."""


class ServerLostError(FederationError, ConnectionError):
    """The server cannot be reached, or stopped answering."""
