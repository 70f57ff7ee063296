"""Masks that cancel only in the sum of a whole roster, so that its sites can share one noise.

Each pair of sites derives a mask from its X25519 secret and the context, which is all that decides
the sum. Sites that were told different things hold masks that do not cancel. README.md has the
argument.
"""

from collections.abc import Mapping

import numpy as np
from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from scipy import special

from ...sampling.entropy import KeyStream, derive_key

# Each site of a roster, with its tag. Change the protocol's name if any query's arithmetic changes.
Roster = tuple[tuple[str, str], ...]
_PROTOCOL = b"declearn-torchdata/shared-noise/1"


class Keyring:
    """One site's secrets with each of the others. `honest` of all the sites keep theirs."""

    def __init__(
        self, name: str, secret: X25519PrivateKey, keys: Mapping[str, X25519PublicKey], honest: int
    ) -> None:
        self.name, self.sites, self.honest = name, list(keys), honest
        self._own = _stretched(secret.private_bytes_raw(), "own")
        self._pairs = {
            site: _stretched(secret.exchange(key), "pair", *sorted([name, site]))
            for site, key in keys.items()
            if site != name
        }

    def honest_in(self, roster: Roster) -> int:
        """Return how many of its sites are sure to add their noise, or 0 for a false roster."""
        names = [site for site, _ in roster]
        if self.name not in names or names != [site for site in self.sites if site in names]:
            return 0
        return max(len(names) - (len(self.sites) - self.honest), 0)

    def context(self, asked: bytes, roster: Roster) -> bytes:
        return _mac(_PROTOCOL, repr((roster, self.sites, self.honest)).encode() + b"\0" + asked)

    def tag(self, export: bytes) -> str:
        """Stand for all that decides this site's vector, beside the context, and tell none of it.

        Processors differ in the last bit of these functions, and so would the vectors.
        """
        probe = np.linspace(0.01, 30, 1001)
        functions = np.exp, np.log, np.expm1, np.log1p, np.tanh, special.expit
        arithmetic = [one(probe).tobytes() for one in functions]
        return _mac(self._own, repr(("tag", export, arithmetic)).encode())[:16].hex()

    def noise_stream(self, context: bytes, export: bytes, total: np.ndarray) -> KeyStream:
        """The same sum gets the same noise, so a mask hides one vector even after a restore."""
        return KeyStream(_mac(self._own, b"noise" + context + export + total.tobytes()))

    def masked(self, values: np.ndarray, context: bytes, roster: Roster) -> np.ndarray:
        """Return the values, and a check of them, as words that are uniform to anyone else."""
        words = np.append(words := values.view(np.uint64), _check(words))
        zeros = bytes(words.nbytes)
        for site, _ in roster:
            if site != self.name:
                # This is AES in counter mode, under a key that serves no other context.
                stream = AESGCM(_mac(self._pairs[site], context)).encrypt(bytes(12), zeros, None)
                mask = np.frombuffer(stream, "<u8", len(words))
                words = words + mask if self.name < site else words - mask
        return words.view(np.int64)


def unmasked(replies: list[np.ndarray]) -> np.ndarray | None:
    """Return the total of a whole roster, or None if it is corrupt or the masks did not cancel."""
    words = np.array(replies).view(np.uint64).sum(axis=0)
    return words[:-1].view(np.int64) if _check(words[:-1]) == words[-1] else None


def _check(words: np.ndarray) -> np.uint64:
    """It is linear, so the sites' checks add up to that of their total, and tell nothing more."""
    return (words * (KeyStream(derive_key("check")).words(len(words)) | np.uint64(1))).sum()


def _stretched(secret: bytes, *purpose: str) -> bytes:
    return HKDF(hashes.SHA256(), 32, _PROTOCOL, repr(purpose).encode()).derive(secret)


def _mac(key: bytes, message: bytes) -> bytes:
    (mac := hmac.HMAC(key, hashes.SHA256())).update(message)
    return mac.finalize()
