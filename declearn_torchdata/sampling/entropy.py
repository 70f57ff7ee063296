"""All entropy from the operating system, and cryptographic random numbers from a key."""

import hashlib
import os
import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes


def secret_key(size: int = 32) -> bytes:
    return os.urandom(size)


def secret_seed(bits: int = 63) -> int:
    return secrets.randbits(bits)


def derive_key(*parts: int | str | bytes) -> bytes:
    """Hash `parts` into a key. Every bit of every part counts."""
    return hashlib.sha256(repr(parts).encode()).digest()


class KeyStream:
    """Uniform numbers from AES-256 in counter mode."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def uniform(self, count: int) -> np.ndarray:
        """Return doubles strictly between 0 and 1: the midpoints of 2**52 equal cells."""
        words = np.frombuffer(self._cipher.update(bytes(8 * count)), dtype="<u8")
        cells = (words >> np.uint64(12)).view(np.int64).astype(np.float64)
        cells += 0.5
        cells *= 2.0**-52
        return cells
