"""All entropy from the operating system, and cryptographic random numbers from a key."""

import hashlib
import math
import os
import secrets
from collections.abc import Hashable, Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from ..columns.text import as_number


def secret_key(size: int = 32) -> bytes:
    return os.urandom(size)


def secret_seed(bits: int = 63) -> int:
    return secrets.randbits(bits)


def derive_key(*parts: int | str | bytes) -> bytes:
    """Hash `parts` into a key. Every bit of every part counts."""
    return hashlib.sha256(repr(parts).encode()).digest()


def points_of(ids: Iterable[Hashable], seed: int | bytes) -> np.ndarray:
    """Give each id a point from 0 to 1 that follows from it and the seed alone."""
    keys = (derive_key("split", seed, repr(_as_number(one))) for one in ids)
    return np.array([int.from_bytes(key[:6]) for key in keys]) / 2**48


def _as_number(one: Hashable) -> Hashable:
    """The id 12.10 keeps its point if its column is read as numbers, where it is 12.1."""
    if isinstance(one, tuple):
        return tuple(map(_as_number, one))
    number = as_number(one) if isinstance(one, str) and not one.isalnum() else None
    return str(number) if number and math.isfinite(number) and number % 1 else one


class KeyStream:
    """Uniform numbers from AES-256 in counter mode."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> np.ndarray:
        return np.frombuffer(self._cipher.update(bytes(8 * count)), dtype="<u8")

    def uniform(self, count: int) -> np.ndarray:
        """Return doubles strictly between 0 and 1: the midpoints of 2**52 equal cells."""
        cells = (self.words(count) >> np.uint64(12)).view(np.int64).astype(np.float64)
        cells += 0.5
        cells *= 2.0**-52
        return cells
