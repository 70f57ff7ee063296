"""The centre of a vector's directions, from two noisy means. The second looks more closely."""

import math

import numpy as np

from ...privacy.core.queries.counts import Offsets
from ...privacy.core.queries.model import Vector
from ..ask import Ask

_STAGES = 2
_NARROWEST = 0.02


def centred(ask: Ask, field: str, size: int) -> Vector:
    """Spend all of `ask`. A move is shrunk as far as noise could explain it (James and Stein)."""
    centre, radius = np.zeros(size), 1.0
    for _ in range(_STAGES):
        found = ask(Offsets(Vector(field, centre), radius), 1 / _STAGES)
        sums, count = found.values[:-1], found.values[-1] / Offsets.COUNT
        noise = found.noise_std * math.sqrt(size)
        trusted = max(1 - noise**2 / max(sums @ sums, 1e-9), 0)
        count = max(count, np.linalg.norm(sums) * trusted, found.noise_std)
        centre = centre + radius * trusted * sums / count
        radius = math.sqrt(max(1 - centre @ centre, _NARROWEST**2) + (radius * noise / count) ** 2)
        radius = min(radius, 1)
    return Vector(field, centre)
