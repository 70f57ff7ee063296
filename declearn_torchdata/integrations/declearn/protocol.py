"""What our server and clients add to declearn's messages, once each knows that the other is ours.

A client puts `ANNOUNCEMENT` among its specs, where other servers ignore it. Our server then sends
that client a `Greeting`, to which there is no reply.
"""

import dataclasses

from declearn.messaging import Message

from ...websocket import ServerLostError as ServerLostError

ANNOUNCEMENT = "declearn_torchdata_protocol"
VERSION = 1
LARGEST_MODEL_BYTES = 2**30  # msgpack stops at 4 GiB, and a request may hold several vectors


@dataclasses.dataclass
class Greeting(Message):
    typekey = "declearn_torchdata_greeting"

    run: str
    is_returning: bool
    wants_figures: bool
