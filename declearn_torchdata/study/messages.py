"""What a study's parties say to each other: plain numbers and text, so that none of it can run."""

import dataclasses
import math
from typing import Annotated, Any, Literal, TypeVar

import msgpack
import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter

from ..errors import FederationError
from ..privacy.core.budget import Code
from ..privacy.core.curator import Step
from ..privacy.core.masks import Roster
from ..privacy.core.queries import Query
from ..privacy.core.queries.model import OwnModel
from .definition import RUN_BITS
from .results import StudyResult

_LARGEST = 1e30
_DTYPES = {1: np.dtype("<f8"), 2: np.dtype("<i8")}
_Positive = Annotated[float, Field(gt=0, lt=_LARGEST)]
_Count = Annotated[int, Field(ge=1, le=10**12)]
Message = TypeVar("Message")


class BadMessage(FederationError):
    """The other party sent something that has no place in a study. It holds none of its content."""


@dataclasses.dataclass(frozen=True)
class Open:
    kind: Literal["open"] = "open"


@dataclasses.dataclass(frozen=True)
class Release:
    """With a roster, its sites share the noise and reply under masks."""

    step: Step
    query: Annotated[Query, Field(discriminator="kind")]
    roster: Roster | None = None
    kind: Literal["release"] = "release"


@dataclasses.dataclass(frozen=True)
class LocalSteps:
    """A step of DP-SGD, clipped to 1, for each rate. `share` pays for all `planned` ones."""

    model: OwnModel
    round: _Count
    share: _Positive
    planned: Annotated[int, Field(ge=1, le=10**5)]
    persons: _Count
    batch_size: _Count
    max_rows: _Count
    learning_rates: Annotated[tuple[_Positive, ...], Field(min_length=1)]
    kind: Literal["training"] = "training"


@dataclasses.dataclass(frozen=True)
class End:
    """With no result, the study has stopped for good."""

    result: StudyResult | None
    kind: Literal["end"] = "end"


Body = Open | Release | LocalSteps | End


@dataclasses.dataclass(frozen=True)
class Request:
    """It stands alone, so a site may leave and come back at any point."""

    run: Annotated[int, Field(ge=0, le=2**RUN_BITS)]
    has_joined: bool
    title: Annotated[str, Field(max_length=200)]
    body: Annotated[Body, Field(discriminator="kind")]


@dataclasses.dataclass(frozen=True)
class Reply:
    """`left` is the share of this study's budget that the site has not spent.

    `tag` is what stands for the site in a roster.
    """

    left: Annotated[float, Field(ge=0, le=1)] = 0
    values: np.ndarray | None = None
    refusal: Code | None = None
    tag: Annotated[str, Field(pattern="^[0-9a-f]{0,32}$")] = ""


_RULES = ConfigDict(arbitrary_types_allowed=True, extra="forbid", allow_inf_nan=False)
_CHECKS: dict[type, TypeAdapter[Any]] = {
    Request: TypeAdapter(list[Request], config=_RULES),
    Reply: TypeAdapter(list[Reply], config=_RULES),
}


def encode(message: Request | Reply | Release) -> bytes:
    return msgpack.packb(message, default=_plain)


def decode(content: bytes, kind: type[Message]) -> Message:
    try:
        return _CHECKS[kind].validate_python([msgpack.unpackb(content, ext_hook=_array)])[0]
    except (ValueError, TypeError, LookupError, msgpack.UnpackException):
        raise BadMessage("A message is not one of a study's, and was refused unopened.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        code = 1 if value.dtype.kind == "f" else 2
        return msgpack.ExtType(
            code, msgpack.packb([value.shape, value.astype(_DTYPES[code]).tobytes()])
        )
    return value.item() if isinstance(value, np.generic) else vars(value)


def _array(code: int, content: bytes) -> np.ndarray:
    shape, data = msgpack.unpackb(content)
    values = np.frombuffer(data, _DTYPES[code])
    if math.prod(shape[:8]) != len(values) or not (np.abs(values) <= _LARGEST).all():
        raise ValueError
    return values.reshape(shape)
