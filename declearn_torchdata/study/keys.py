"""The keys with which sites share their noise: a secret file each, and a line of the study file."""

from pathlib import Path

import tomli_w
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from .. import storage
from ..errors import DataError, MissingFileError, OptionError, show, warn
from ..privacy.core.masks import Keyring
from ..sampling.entropy import derive_key, secret_key
from .definition import Study

_MAKE = "Each site runs keygen, and its line goes under [keys]."


def make_key(name: str, path: Path) -> str:
    """Write a new secret, and return the line for `[keys]`."""
    if path.exists():
        raise OptionError(
            f"{show(str(path))} exists, and a study may depend on it. Choose another --out."
        )
    secret = X25519PrivateKey.from_private_bytes(secret_key())
    public = secret.public_key().public_bytes_raw().hex()
    content = {"site": name, "public": public, "secret": secret.private_bytes_raw().hex()}
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_json(path, storage.header("keypair") | content)
    return tomli_w.dumps({name: public}).strip()


def public_keys(study: Study) -> dict[str, X25519PublicKey]:
    """Refuse a key that is missing, wrong or repeated."""
    keys, owners, probe = {}, dict[bytes, str](), X25519PrivateKey.generate()
    for site in study.sites if study.honest_sites else ():
        if site not in study.keys:
            raise OptionError(f"honest_sites needs a key for {show(site)}. {_MAKE}")
        try:
            keys[site] = X25519PublicKey.from_public_bytes(bytes.fromhex(study.keys[site]))
            shared = probe.exchange(keys[site])  # which is equal for all spellings of one key
        except ValueError:
            raise OptionError(f"[keys] {show(site)} is no key from keygen. {_MAKE}") from None
        if (owner := owners.setdefault(shared, site)) != site:
            raise OptionError(f"[keys] {show(owner)} and {show(site)} have the same key. {_MAKE}")
    return keys


def read_keyring(study: Study, name: str, path: Path | None) -> Keyring | None:
    if not study.honest_sites:
        if path:
            warn("--key is not used, since the study has no honest_sites.")
        return None
    keys = public_keys(study)
    if path is None:
        raise OptionError("This study shares its noise. Pass the file from keygen with --key.")
    if not (path := path.expanduser()).is_file():
        raise MissingFileError(f"There is no key at {show(str(path))}. Pass the file from keygen.")
    storage.check_header(stored := storage.read_json(path), "keypair", show(str(path)))
    try:
        secret = X25519PrivateKey.from_private_bytes(bytes.fromhex(stored["secret"]))
    except (KeyError, TypeError, ValueError):
        raise DataError(f"The key {show(str(path))} is damaged. Restore it.") from None
    if name in keys and secret.public_key() != keys[name]:
        raise OptionError(
            f"{show(str(path))} is not the key that [keys] has for {show(name)}. Pass that key, or "
            "have every party put this one's public part in the study file."
        )
    return Keyring(name, secret, keys, study.honest_sites)


def throwaway_keyrings(study: Study, run: int) -> dict[str, Keyring]:
    """They follow from the run, so that it can go on. One process has nobody to hide from."""
    if not study.honest_sites:
        return {}
    secrets = {s: X25519PrivateKey.from_private_bytes(derive_key(run, s)) for s in study.sites}
    keys = {site: secret.public_key() for site, secret in secrets.items()}
    return {site: Keyring(site, own, keys, study.honest_sites) for site, own in secrets.items()}
