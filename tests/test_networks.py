"""Proxies, institutions' certificates and expiry, with a real tinyproxy and nginx on loopback."""

import contextlib
import datetime
import re
import shutil
import socket
import subprocess
import time
import traceback
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from loopback import free_port
from test_transport import SITES, TERMS, Terminal, ask, make_server, port_of, quick_and_direct, site
from typer.testing import CliRunner

from declearn_torchdata.cli.main import app
from declearn_torchdata.errors import DataError, OptionError
from declearn_torchdata.study.transport import credentials as credentials_module
from declearn_torchdata.study.transport import server as server_module
from declearn_torchdata.study.transport.server import WebSocketServer

__all__ = ["quick_and_direct"]
pytestmark = pytest.mark.timeout(60)

GUIDE = Path(__file__).parents[1] / "docs/guides/deployment.md"
SERVER, LYON = Path("credentials/server"), Path("credentials/sites/lyon")
OWN = "--certificate fullchain.pem --certificate-key privkey.pem"
PASSWORD = "sesame-42"


def issue(name, issuer=None, days=(-1, 1), host=None):
    """Write NAME.pem, and return the certificate with its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    above, signer = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    dates = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(day) for day in days)
    draft = x509.CertificateBuilder(above, subject, key.public_key(), 1, *dates)
    for extension, critical in [
        (x509.BasicConstraints(not host, None), True),
        (x509.KeyUsage(True, False, False, False, False, not host, False, False, False), True),
        (x509.SubjectAlternativeName([x509.DNSName(host or name)]), False),
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False),
    ]:
        draft = draft.add_extension(extension, critical)
    certificate = draft.sign(signer, hashes.SHA256())
    Path(f"{name}.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    return certificate, key


def certify(authority, **options):
    key = issue("leaf", authority, host="localhost", **options)[1]
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    Path("privkey.pem").write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    Path("fullchain.pem").write_text(Path("leaf.pem").read_text() + Path("branch.pem").read_text())


@pytest.fixture(autouse=True)
def institution(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("study.toml").write_text(
        f'name = "heart"\nsites = {SITES}\nprivacy.epsilon = 3\n'
        "schema.x.age.range = [0, 100]\nschema.y.ill.classes = [0, 1]"
    )
    certify(branch := issue("branch", issue("root")))
    return branch


def credentials(options, fails=False):
    result = CliRunner().invoke(app, ["credentials", "study.toml", *options.split()])
    assert result.exit_code == fails, result.output
    return result.output


def joins(server, address):
    ended = site(address, "lyon", folder=LYON, last=True)
    return ask(server, b"a", 1, timeout=10) == {"lyon": b"A"} and ended.result() is None


def refusal(address, folder=LYON):
    """The whole traceback, as someone who debugs would see it."""
    return "".join(traceback.format_exception(site(address, "lyon", folder=folder).exception()))


@contextlib.contextmanager
def running(program, port, settings, *options):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    (file := Path(f"{program}.conf").resolve()).write_text(settings)
    with subprocess.Popen([program, "-c", file, *options]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.005)
            assert process.poll() is None
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def tinyproxy(allowed):
    port = free_port()
    rules = f"Port {port}\nListen 127.0.0.1\nBasicAuth lyon {PASSWORD}\nConnectPort {allowed}\n"
    with running("tinyproxy", port, f"{rules}Timeout 60\nLogLevel Critical\n", "-d"):
        yield f"127.0.0.1:{port}"


@contextlib.contextmanager
def nginx(target, idle="60s"):
    """It runs with the guide's own setting."""
    port, (block,) = free_port(), re.findall(r"```nginx\n(.*?)```", GUIDE.read_text(), re.S)
    block = re.sub(r"\b443\b", f"127.0.0.1:{port}", block).replace(":8765;", f":{target};")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    http = "".join(f"{kind}_temp_path .;" for kind in kinds) + f"proxy_read_timeout {idle};"
    settings = "daemon off; master_process off; pid nginx.pid; events {} http { access_log off;"
    with running("nginx", port, f"{settings} {http} {block} }}", "-p", Path.cwd(), "-e", "stderr"):
        yield f"wss://localhost:{port}/study"


def test_a_site_goes_through_a_proxy_with_its_password_and_never_shows_it(monkeypatch):
    credentials("--host 127.0.0.1")
    with make_server(credentials=SERVER) as server, tinyproxy(port_of(server)) as proxy:
        for login, address, cause in [
            ("", server.address, "wants a user and a password"),
            (f"lyon:{PASSWORD}0@", server.address, "wants a user and a password"),
            (f"lyon:{PASSWORD}#@", server.address, "HTTPS_PROXY takes an address"),
            (f"lyon:{PASSWORD}€@", server.address, "HTTPS_PROXY takes an address"),
            (f"lyon:{PASSWORD}@", f"wss://{proxy}", f"forbids wss://{proxy}"),
        ]:
            monkeypatch.setenv("HTTPS_PROXY", f"http://{login}{proxy}")
            assert cause in (said := refusal(address)) and "sesame" not in said
        monkeypatch.setenv("HTTPS_PROXY", f"lyon:{PASSWORD.replace('-', '%2D')}@{proxy}")
        assert joins(server, server.address)


def test_a_site_waits_for_its_proxy_unless_no_proxy_lists_the_server(monkeypatch):
    credentials("--host 127.0.0.1")
    with make_server(credentials=SERVER) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "HTTPS_PROXY", f"http://a:{PASSWORD}@127.0.0.1:{closed.getsockname()[1]}"
        )
        site(server.address, "lyon", folder=LYON, last=True, say=(heard := Terminal()))
        heard.wait_for("the proxy in HTTPS_PROXY does not answer")
        with make_server() as rehearsal:
            site(rehearsal.address, "lyon")
            assert ask(rehearsal, b"a", 1) == {"lyon": b"A"}
        monkeypatch.setenv("NO_PROXY", "example.org, 127.0.0.1")
        assert ask(server, b"a", 1) == {"lyon": b"A"}
    assert PASSWORD not in "".join(heard)


def test_a_server_behind_a_reverse_proxy_still_checks_each_secret(monkeypatch):
    credentials("--reverse-proxy --authority root.pem")
    port, heard = free_port(), Terminal()
    with nginx(port) as address, tinyproxy(re.search(r"\d+", address)[0]) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://lyon:{PASSWORD}@{proxy}")
        site(address, "lyon", folder=LYON, last=True, say=heard)
        heard.wait_for("HTTP 502")
        with make_server(port=port, credentials=SERVER) as server:
            assert "turned 'lyon' away" in refusal(address, Path("credentials/sites/lille"))
            assert ask(server, b"a", 1) == {"lyon": b"A"}
        with make_server(heard, port):
            assert "turned 'lyon' away" in refusal(address)
        assert heard[-1].endswith("it has a secret, so pass --credentials.")
    with pytest.raises(OptionError, match="leave TLS to a reverse proxy"):
        WebSocketServer(SITES, TERMS, "0.0.0.0", 0, SERVER, print)


def test_a_reverse_proxy_does_not_cut_off_a_site_at_work(monkeypatch):
    monkeypatch.setattr(server_module, "_SECONDS_BETWEEN_PINGS", 0.02)
    credentials("--reverse-proxy --authority root.pem")
    with make_server(credentials=SERVER) as server, nginx(port_of(server), "500ms") as address:
        site(address, "lyon", lambda _: time.sleep(0.7) or b"done", folder=LYON, last=True)
        server.gather(1, 0, SITES)
        assert ask(server, b"a", 0) == {"lyon": b"done"}


@pytest.mark.parametrize("authority", ["root.pem", "branch.pem"])
def test_sites_keep_their_folders_when_the_institution_renews(authority, institution):
    credentials(f"{OWN} --authority {authority}")
    for _ in range(2):
        with make_server(credentials=SERVER) as server:
            assert "not the one that the credentials name" in refusal(server.address)
            assert joins(server, f"wss://localhost:{port_of(server)}")
        certify(institution)
        shutil.copy("fullchain.pem", SERVER / "certificate.pem")
        shutil.copy("privkey.pem", SERVER / "key.pem")


def test_only_a_folder_that_says_so_trusts_the_authorities_of_the_system(monkeypatch):
    credentials(OWN)
    credentials("--host localhost --out pinned")
    with make_server(credentials=SERVER) as server:
        assert "not the one" in refusal(address := f"wss://localhost:{port_of(server)}")
        monkeypatch.setenv("SSL_CERT_FILE", "root.pem")
        assert joins(server, address)
        assert "not the one" in refusal(address, pinned := Path("pinned/sites/lyon"))
    (pinned / "certificate.pem").unlink()
    with pytest.raises(DataError, match="no usable certificate"):
        site(address, "lyon", folder=pinned)


def test_a_key_beside_a_certificate_reaches_no_site():
    Path("both.pem").write_text(Path("privkey.pem").read_text() + Path("leaf.pem").read_text())
    credentials("--certificate both.pem --certificate-key both.pem --authority both.pem")
    holders = [f for f in SERVER.parent.rglob("*.*") if "PRIVATE KEY" in f.read_text()]
    assert holders == [SERVER / "key.pem"]


def test_expired_credentials_are_named_before_either_party_starts(monkeypatch):
    monkeypatch.setattr(credentials_module, "_VALID_FOR", datetime.timedelta(hours=-1))
    credentials("--host 127.0.0.1")
    with pytest.raises(DataError, match=r"expired on 20.* credentials command again"):
        make_server(credentials=SERVER)
    with pytest.raises(DataError, match=r"expired on 20.* credentials command again"):
        site(f"wss://127.0.0.1:{free_port()}", "lyon", folder=LYON)


@pytest.mark.parametrize(("days", "state"), [((-2, -1), "has expired"), ((1, 2), "is not valid")])
def test_a_site_names_a_certificate_that_is_out_of_date(days, state, institution):
    credentials("--reverse-proxy --authority root.pem")
    certify(institution, days=days)
    with nginx(free_port()) as address:
        assert re.search(f"{state}.* must renew it", refusal(address))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "Give one of these"),
        ("--host localhost --reverse-proxy", "Give one of these"),
        ("--certificate fullchain.pem", "Give one of these"),
        ("--host localhost --authority root.pem", "Drop --authority"),
        ("--reverse-proxy --authority study.toml", "no usable certificate at 'study.toml'"),
        ("--certificate leaf.pem --certificate-key leaf.pem", "no usable key at 'leaf.pem'"),
        ("--certificate root.pem --certificate-key privkey.pem", "is not the key of 'root.pem'"),
        ("--certificate old.pem --certificate-key privkey.pem", "'old.pem' expired on"),
    ],
)
def test_a_wrong_choice_is_refused_before_anything_is_written(options, cause):
    issue("old", days=(-2, -1))
    assert cause in credentials(options, fails=True) and not SERVER.parent.exists()
