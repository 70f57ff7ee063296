"""Who may talk to whom: the server's certificate, and a secret for each site."""

import dataclasses
import datetime
import hashlib
import hmac
import ipaddress
import secrets
import ssl
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from ... import storage
from ...errors import DataError, MissingFileError, OptionError, show, show_some

HOW_TO_MAKE = "Make them with: declearn-torchdata credentials STUDY --host HOST"
HOW_TO_RENEW = (
    "The coordinator must renew it, or run the credentials command again and give each site its "
    "new folder. If it should still be valid, check this machine's clock."
)
_CERTIFICATE, _KEY, _DIGESTS, _SECRET = "certificate.pem", "key.pem", "sites.json", "secret.json"
_VALID_FOR = datetime.timedelta(days=825)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def make_credentials(
    sites: Sequence[str],
    hosts: Sequence[str],
    folder: Path,
    *,
    certificate: Path | None = None,
    key: Path | None = None,
    reverse_proxy: bool = False,
    authority: Path | None = None,
) -> None:
    """Write `server`, and `sites/NAME` for each site. The server keeps digests, and no secret.

    Sites trust the certificate made for `hosts`, or else `authority`, or else their system's.
    """
    if bool(hosts) + bool(certificate) + reverse_proxy != 1 or bool(certificate) != bool(key):
        raise OptionError(
            "Give one of these: --host to make a certificate, --certificate and --certificate-key "
            "to use your institution's, or --reverse-proxy if a proxy holds it."
        )
    if hosts and authority:
        raise OptionError("No authority signs the certificate that --host makes. Drop --authority.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OptionError(f"{show(str(folder))} is not empty. Choose another folder with --out.")
    private: PrivateKeyTypes | None = None
    shown, trusted = [], _read_authorities(authority) if authority else []
    if hosts:
        private = ec.generate_private_key(ec.SECP256R1())
        shown = trusted = [_certificate(private, hosts)]
    elif certificate and key:
        shown, private = _read_pair(certificate, key)
    header = storage.header("credentials")
    given = {site: secrets.token_urlsafe(32) for site in sites}
    digests = {site: _digest(secret) for site, secret in given.items()}
    server = _make_folder(folder / "server", shown)
    storage.write_json(
        server / _DIGESTS, header | {"sites": digests, "reverse_proxy": reverse_proxy}
    )
    if private:
        with storage.replacing(server / _KEY) as file:
            form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
            file.write(private.private_bytes(*form, serialization.NoEncryption()))
    for site, secret in given.items():
        content = header | {"secret": secret, "system_authorities": not trusted}
        storage.write_json(_make_folder(folder / "sites" / site, trusted) / _SECRET, content)


def _make_folder(folder: Path, certificates: Sequence[x509.Certificate]) -> Path:
    """Certificates are written anew, since the file that they came from may hold a key too."""
    folder.mkdir(mode=0o700, parents=True)
    if certificates:
        (folder / _CERTIFICATE).write_bytes(b"".join(map(_pem, certificates)))
    return folder


def _pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def _certificate(key: ec.EllipticCurvePrivateKey, hosts: Sequence[str]) -> x509.Certificate:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "A study's server")])
    now, public = _now(), key.public_key()
    return (
        x509.CertificateBuilder(name, name, public, x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # a site's clock may be behind
        .not_valid_after(now + _VALID_FOR)
        .add_extension(x509.SubjectAlternativeName(map(_host_name, hosts)), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .sign(key, hashes.SHA256())
    )


def _host_name(host: str) -> x509.GeneralName:
    address = _address(host)
    if address and not address.is_unspecified:
        return x509.IPAddress(address)
    if address or not all(label.replace("-", "").isalnum() for label in host.split(".")):
        raise OptionError(
            f"--host takes the name or address that the sites will dial, such as fl.example.org, "
            f"with no port, and not {show(host)}."
        )
    return x509.DNSName(host.encode("idna").decode())


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


@dataclasses.dataclass(frozen=True, repr=False)
class ServerCredentials:
    tls: ssl.SSLContext | None  # None behind a reverse proxy
    digests: dict[str, str]

    @classmethod
    def load(cls, folder: Path, sites: Sequence[str]) -> "ServerCredentials":
        digests = (content := _read(folder, _DIGESTS, "server")).get("sites")
        listed = digests if isinstance(digests, dict) else {}
        if lacking := [site for site in sites if not isinstance(listed.get(site), str)]:
            raise OptionError(f"The credentials have no {show_some(lacking)}. {HOW_TO_MAKE}")
        if content.get("reverse_proxy") is True:
            return cls(None, listed)
        _read_pair(folder / _CERTIFICATE, folder / _KEY)  # ssl checks dates only at the client
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(folder / _CERTIFICATE, folder / _KEY)
        return cls(tls, listed)

    def admits(self, site: str, secret: str) -> bool:
        return hmac.compare_digest(_digest(secret).encode(), self.digests.get(site, "").encode())


@dataclasses.dataclass(frozen=True, repr=False)
class SiteCredentials:
    tls: ssl.SSLContext
    secret: str

    @classmethod
    def load(cls, folder: Path, site: str) -> "SiteCredentials":
        secret = (content := _read(folder, _SECRET, f"sites/{site}")).get("secret")
        if not (isinstance(secret, str) and secret.isascii()):
            raise DataError(f"{show(str(folder))} has no usable {_SECRET}. Copy the folder again.")
        if content.get("system_authorities") is True:
            return cls(ssl.create_default_context(), secret)
        trusted = b"".join(map(_pem, _read_authorities(folder / _CERTIFICATE)))
        tls = ssl.create_default_context(cadata=trusted.decode())
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an authority need not be a root
        return cls(tls, secret)


def _read(folder: Path, name: str, party: str) -> dict[str, object]:
    if not (path := folder / name).is_file():
        raise MissingFileError(
            f"There is no {show(str(path))}. Give --credentials the folder {show(party)} that the "
            "credentials command wrote."
        )
    storage.check_header(content := storage.read_json(path), "credentials", show(str(path)))
    return content


def _read_authorities(path: Path) -> list[x509.Certificate]:
    certificates = _read_certificates(path)
    _check_expiry(max(one.not_valid_after_utc for one in certificates), path)
    return certificates


def _read_pair(certificate: Path, key: Path) -> tuple[list[x509.Certificate], PrivateKeyTypes]:
    chain = _read_certificates(certificate)
    _check_expiry(chain[0].not_valid_after_utc, certificate)
    try:
        private = serialization.load_pem_private_key(key.read_bytes(), None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        raise DataError(
            f"There is no usable key at {show(str(key))}. It must be a PEM file with no passphrase."
        ) from None
    if private.public_key() != chain[0].public_key():
        raise DataError(
            f"{show(str(key))} is not the key of {show(str(certificate))}. The server's own "
            "certificate must come first in that file, and then its chain."
        )
    return chain, private


def _read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except (OSError, ValueError):
        raise DataError(
            f"There is no usable certificate at {show(str(path))}. It must be a PEM file, which "
            "has the line BEGIN CERTIFICATE."
        ) from None


def _check_expiry(end: datetime.datetime, path: Path) -> None:
    if end < _now():
        raise DataError(
            f"The certificate {show(str(path))} expired on {end:%Y-%m-%d}. {HOW_TO_RENEW}"
        )
