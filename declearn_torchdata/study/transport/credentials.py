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
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ... import storage
from ...errors import DataError, MissingFileError, OptionError, show, show_some

HOW_TO_MAKE = "Make them with: declearn-torchdata credentials STUDY --host HOST"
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


def make_credentials(sites: Sequence[str], hosts: Sequence[str], folder: Path) -> None:
    """Write `server`, and `sites/NAME` for each site. The server keeps digests, and no secret."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OptionError(f"{show(str(folder))} is not empty. Choose another folder with --out.")
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = _certificate(key, hosts).public_bytes(serialization.Encoding.PEM)
    given = {site: secrets.token_urlsafe(32) for site in sites}
    server = folder / "server"
    for party in [server, *(folder / "sites" / site for site in sites)]:
        party.mkdir(mode=0o700, parents=True)
        (party / _CERTIFICATE).write_bytes(certificate)
    with storage.replacing(server / _KEY) as file:
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        file.write(key.private_bytes(*form, serialization.NoEncryption()))
    header = storage.header("credentials")
    digests = {site: _digest(secret) for site, secret in given.items()}
    storage.write_json(server / _DIGESTS, header | {"sites": digests})
    for site, secret in given.items():
        storage.write_json(folder / "sites" / site / _SECRET, header | {"secret": secret})


def _certificate(key: ec.EllipticCurvePrivateKey, hosts: Sequence[str]) -> x509.Certificate:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "A study's server")])
    now, public = datetime.datetime.now(datetime.UTC), key.public_key()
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
    tls: ssl.SSLContext
    digests: dict[str, str]

    @classmethod
    def load(cls, folder: Path, sites: Sequence[str]) -> "ServerCredentials":
        digests = _read(folder, _DIGESTS, "server").get("sites")
        listed = digests if isinstance(digests, dict) else {}
        if lacking := [site for site in sites if not isinstance(listed.get(site), str)]:
            raise OptionError(f"The credentials have no {show_some(lacking)}. {HOW_TO_MAKE}")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            tls.load_cert_chain(folder / _CERTIFICATE, folder / _KEY)
        except OSError:
            raise _unusable(folder, f"{_CERTIFICATE} and {_KEY}") from None
        return cls(tls, listed)

    def admits(self, site: str, secret: str) -> bool:
        return hmac.compare_digest(_digest(secret).encode(), self.digests.get(site, "").encode())


@dataclasses.dataclass(frozen=True, repr=False)
class SiteCredentials:
    tls: ssl.SSLContext
    secret: str

    @classmethod
    def load(cls, folder: Path, site: str) -> "SiteCredentials":
        secret = _read(folder, _SECRET, f"sites/{site}").get("secret")
        if not (isinstance(secret, str) and secret.isascii()):
            raise _unusable(folder, _SECRET)
        try:
            return cls(ssl.create_default_context(cafile=folder / _CERTIFICATE), secret)
        except OSError:
            raise _unusable(folder, _CERTIFICATE) from None


def _read(folder: Path, name: str, party: str) -> dict[str, object]:
    if not (path := folder / name).is_file():
        raise MissingFileError(
            f"There is no {show(str(path))}. Give --credentials the folder {show(party)} that the "
            "credentials command wrote."
        )
    storage.check_header(content := storage.read_json(path), "credentials", show(str(path)))
    return content


def _unusable(folder: Path, files: str) -> DataError:
    return DataError(f"{show(str(folder))} has no usable {files}. Copy the folder again.")
