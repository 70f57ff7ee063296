"""What our server and clients add to declearn's messages, once each knows that the other is ours.

A client puts `ANNOUNCEMENT` among its specs, where other servers ignore it. Our server then sends
that client a `Greeting`, to which there is no reply.
"""

import dataclasses
from typing import ClassVar

from declearn.messaging import Message

ANNOUNCEMENT = "declearn_torchdata_protocol"
VERSION = 2
LARGEST_MODEL_BYTES = 2**30  # msgpack stops at 4 GiB, and a request may hold several vectors


@dataclasses.dataclass
class Greeting(Message):
    typekey = "declearn_torchdata_greeting"
    score_bins: ClassVar[int] = 4096

    run: str
    is_returning: bool
    wants_figures: bool


@dataclasses.dataclass
class CoarseGreeting(Greeting):
    """Asks for a short histogram, since each bin is encrypted. Version 1 cannot read it."""

    typekey = "declearn_torchdata_coarse_greeting"
    score_bins = 480
