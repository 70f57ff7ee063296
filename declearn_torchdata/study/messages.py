"""What a study's parties say to each other: JSON alone, so that nothing received can run."""

import dataclasses
import functools
import json
from typing import Any

import numpy as np

from ..errors import FederationError, printable

PROTOCOL = 1
MAX_MESSAGE_BYTES = 2**28
MAX_PERSONS = 10**12
_LARGEST = 1e30
_LONGEST_REASON = 2000


class BadMessage(FederationError):
    """The other party sent something that has no place in a study. It holds none of its content."""


@dataclasses.dataclass(frozen=True)
class Message:
    kind: str
    content: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, kind: str, **content: Any) -> "Message":
        plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in content.items()}
        return cls(kind, plain)

    @classmethod
    def parse(cls, received: str | bytes) -> "Message":
        try:
            content = json.loads(received) if isinstance(received, str) else None
        except (ValueError, RecursionError):
            content = None
        if not (isinstance(content, dict) and isinstance(content.get("kind"), str)):
            raise BadMessage("A message is not a study's JSON, and was refused unopened.")
        return cls(content.pop("kind"), content)

    @functools.cached_property
    def text(self) -> str:
        return json.dumps({"kind": self.kind} | self.content)

    @property
    def reason(self) -> str:
        return printable(str(self.content.get("reason"))[:_LONGEST_REASON])

    def expect(self, kind: str) -> "Message":
        if self.kind != kind:
            raise BadMessage(f"Another message came in place of {kind!r}.")
        return self

    def numbers(self, key: str, *shape: int) -> np.ndarray:
        """Return finite numbers in exactly that shape."""
        try:
            values = np.array(self.content.get(key), object)
            fits = values.shape == shape and set(map(type, values.flat)) <= {int, float}
            if fits and (np.abs(numbers := values.astype(np.float64)) <= _LARGEST).all():
                return numbers
        except (ValueError, OverflowError):
            pass
        raise BadMessage(f"A message's {key} is not {np.prod(shape, dtype=int)} finite number(s).")

    def count(self, key: str, least: int, most: int) -> int:
        if type(value := self.content.get(key)) is not int or not least <= value <= most:
            raise BadMessage(f"A message's {key} is not a whole number from {least} to {most}.")
        return value
