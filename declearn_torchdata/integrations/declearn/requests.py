"""Read a declearn server's requests, and refuse those that the accounting does not describe."""

from collections.abc import Mapping
from typing import Any

from ...errors import OptionError, PrivacyError
from ...sampling.epoch import Batching


def poisson_batching(batches: Mapping[str, Any], n_samples: int) -> Batching:
    if batches.get("poisson") is not True:
        raise PrivacyError(
            "The privacy accounting holds for Poisson sampling only, but the server set "
            "poisson=False. Set poisson=True in its training section."
        )
    try:
        return Batching(n_samples, **batches)
    except OptionError as error:
        raise PrivacyError(str(error)) from None


def count(name: str, value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise PrivacyError(f"The server's {name} must be a positive integer.")
    return value


def steps_per_round(batching: Batching, n_epoch: int | None, n_steps: int | None) -> int:
    limits = [count("n_epoch", n_epoch) * batching.steps] if n_epoch else []
    limits += [count("n_steps", n_steps)] if n_steps else []
    if not limits:
        raise PrivacyError(
            "Noise cannot be calibrated to a timeout alone. Set n_epoch or n_steps in the "
            "server's training section."
        )
    return min(limits)
