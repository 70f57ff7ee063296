"""The websocket transport, over real sockets on loopback."""

import contextlib
import datetime
import errno
import http
import json
import pickle
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.headers import build_authorization_basic
from websockets.sync.client import connect
from websockets.sync.server import serve

from benchmarks.relay import Relay
from declearn_torchdata.errors import FederationError, OptionError
from declearn_torchdata.privacy.core.curator import MAX_VALUES
from declearn_torchdata.study.factory import MAX_WEIGHTS
from declearn_torchdata.study.transport import client as client_module
from declearn_torchdata.study.transport import credentials as credentials_module
from declearn_torchdata.study.transport import server as server_module
from declearn_torchdata.study.transport.client import WebSocketClient
from declearn_torchdata.study.transport.credentials import (
    ServerCredentials,
    SiteCredentials,
    make_credentials,
)
from declearn_torchdata.study.transport.server import WebSocketServer
from declearn_torchdata.websocket import RunCancelledError

SITES = ["lyon", "lille"]
TERMS = {"name": "heart", "sites": tuple(SITES), "privacy.epsilon": 3.0}
HELLO = json.dumps({"kind": "hello", "protocol": 2, "study": TERMS})
NEVER = 1000  # a timeout that no passing test reaches
LARGE = bytes(2**24)  # more than a socket's buffers hold

pytestmark = pytest.mark.timeout(60)


class Terminal(list):
    def __init__(self):
        self._changed = threading.Condition()

    def __call__(self, line):
        with self._changed:
            self.append(line)
            self._changed.notify_all()

    def wait_for(self, text):
        with self._changed:
            self._changed.wait_for(lambda: any(text in line for line in self))


def in_thread(work, *arguments, **options):
    future = Future()

    def run():
        try:
            future.set_result(work(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def make_server(say=print, port=0, credentials=None):
    return WebSocketServer(SITES, TERMS, "127.0.0.1", port, credentials, say)


def port_of(server):
    return int(server.address.rpartition(":")[2])


def site(address, name, handle=bytes.upper, *, last=False, terms=TERMS, folder=None, say=print):
    client = WebSocketClient(address, name, terms, folder, NEVER, say)
    return in_thread(client.attend, handle, lambda: last)


def dial(server, name, first=HELLO, **options):
    """Connect as a site whose frames the test writes."""
    headers = {"Authorization": build_authorization_basic(name, "")}
    connection = connect(server.address, additional_headers=headers, **options)
    connection.send(first)
    return connection


@contextlib.contextmanager
def scripted_server(script, **options):
    with serve(script, "127.0.0.1", 0, **options) as server:
        in_thread(server.serve_forever)
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def ask(server, request, quorum, timeout=NEVER, sites=SITES):
    return server.exchange(dict.fromkeys(sites, request), quorum=quorum, timeout=timeout)


@pytest.fixture(autouse=True)
def quick_and_direct(monkeypatch):
    for name in ("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(client_module, "_SECONDS_BETWEEN_TRIES", 0.02)


@pytest.fixture
def said():
    return Terminal()


@pytest.fixture
def server(said):
    with make_server(said) as server:
        yield server


def test_each_site_gets_its_own_request_and_none_is_left_working(server, said):
    site(server.address, "lille")
    server.gather(1, 0, SITES)
    site(server.address, "lyon")
    server.gather(1, NEVER, SITES)
    replies = server.exchange({"lyon": b"a", "lille": b""}, quorum=0, timeout=NEVER)
    assert list(replies.items()) == [("lyon", b"A"), ("lille", b"")]
    assert ask(server, b"c", 2, sites=["lille"]) == {"lille": b"C"}
    assert said == ["lille has joined. Waiting for lyon.", "lyon has joined."]


def test_an_absent_site_is_awaited_only_for_the_quorum(server, said):
    assert ask(server, b"a", 0) == ask(server, b"a", 1, timeout=0.01) == {}
    site(server.address, "lyon")
    assert ask(server, b"b", 1) == {"lyon": b"B"}
    site(server.address, "lille")
    assert ask(server, b"c", 2) == {"lyon": b"C", "lille": b"C"}
    assert said == ["lyon has joined.", "lille has joined."]


def test_a_late_site_is_passed_over_until_its_stale_reply_has_come(server, said):
    site(server.address, "lyon")
    with dial(server, "lille") as lille:
        server.gather(2, 0, SITES)
        assert ask(server, b"a", 1, timeout=0.01, sites=["lille"]) == {}
        assert said[-1] == "lille gave no reply within 0.01 seconds."
        assert ask(server, b"b", 1) == {"lyon": b"B"}
        replies = in_thread(ask, server, b"c", 2)
        assert lille.recv() == b"a"
        lille.send(b"stale")
        assert lille.recv() == b"c"
        lille.send(b"fresh")
        assert replies.result() == {"lyon": b"C", "lille": b"fresh"}


def test_a_name_is_taken_until_its_site_is_late(server):
    heard = Terminal()
    with dial(server, "lyon") as first:
        server.gather(1, 0, SITES)
        site(server.address, "lyon", say=heard)
        heard.wait_for("another site is connected under this name")
        replies = in_thread(ask, server, b"a", 1, timeout=0.2)
        assert first.recv() == b"a" and replies.result() == {}
        assert ask(server, b"b", 1) == {"lyon": b"B"}


def test_a_site_that_dies_gets_the_same_request_when_it_is_back(server):
    def die(request):
        raise OSError(request)

    replies = in_thread(ask, server, b"a", 1)
    assert site(server.address, "lyon", die).exception().args == (b"a",)
    site(server.address, "lyon")
    assert replies.result() == {"lyon": b"A"}


@pytest.mark.parametrize("reply", [b"done", LARGE], ids=["small", "large"])
def test_the_last_reply_before_a_site_exits_counts(server, reply):
    sites = [site(server.address, name, lambda _: reply, last=True) for name in SITES]
    server.gather(2, 0, SITES)
    assert ask(server, LARGE, 0) == dict.fromkeys(SITES, reply)
    assert [ended.result() for ended in sites] == [None, None]


@pytest.mark.parametrize("last", [False, True])
def test_a_site_at_work_when_the_server_stops_hears_why_unless_it_is_done(last, monkeypatch):
    monkeypatch.setattr(server_module, "_SECONDS_BETWEEN_PINGS", 0.002)
    asked, replies = threading.Event(), queue.Queue()
    with make_server() as server:
        ended = site(server.address, "lyon", lambda _: asked.set() or replies.get(), last=last)
        server.gather(1, 0, SITES)
        ask(server, b"a", 1, timeout=0.01)
        asked.wait()
    replies.put(LARGE)
    assert str(ended.exception()) == ("None" if last else "The server stopped. The study is over.")


def test_a_site_joins_again_when_the_server_is_lost(said):
    hellos, handled = [], []

    def script(connection):
        hellos.append(json.loads(connection.recv()))
        connection.send(b"a")
        connection.recv()

    with scripted_server(script) as address:
        client = WebSocketClient(address, "lyon", {"name": "heart"}, None, NEVER, said)
        client.attend(lambda request: handled.append(request) or b"", lambda: len(handled) == 2)
    assert hellos == [client.hello] * 2
    assert f"The server at {address} died or fell silent. Trying again." in said


def test_a_site_notices_a_frozen_server_by_its_pings(monkeypatch):
    monkeypatch.setattr(client_module, "_SECONDS_BETWEEN_PINGS", 0.01)
    heard = Terminal()
    # The server's thread blocks in `say`, and so answers no ping, until the site has given it up.
    with make_server(lambda _: heard.wait_for("the connection was lost")) as server:
        client = WebSocketClient(server.address, "lyon", TERMS, None, 0.5, heard)
        in_thread(client.attend, bytes.upper, lambda: True)
        assert ask(server, b"a", 1) == {"lyon": b"A"}


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (None, "The study is over."),
        (FederationError("Too few sites."), "Too few sites."),
        (FederationError("é" * 100), "é" * 60),
        (KeyboardInterrupt(), "It was interrupted."),
        (SystemExit(1), "It was interrupted."),
        (OSError(errno.ENOSPC, "No space left", "private/path"), "It failed: No space left."),
        (OSError("private"), "It failed: OSError."),
        (KeyError("private"), "It failed: KeyError."),
    ],
)
def test_the_sites_are_told_why_the_server_stops(error, reason):
    with pytest.raises(type(error)) if error else contextlib.nullcontext(), make_server() as server:
        ended = site(server.address, "lyon")
        server.gather(1, 0, SITES)
        if error:
            raise error
    assert isinstance(ended.exception(), RunCancelledError)
    assert str(ended.exception()) == f"The server stopped. {reason}"


def test_other_terms_are_refused_by_key(server, said):
    terms = TERMS | {"privacy.epsilon": 8.0, "extra": 1}
    with pytest.raises(RunCancelledError, match=r"server's in 'privacy.epsilon', 'extra'\. Agree"):
        site(server.address, "lyon", terms=terms).result()
    assert said[0].startswith("lyon was refused. The site's study differs")
    site(server.address, "lyon")
    assert ask(server, b"a", 1) == {"lyon": b"A"}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_what_is_no_hello_is_refused_unopened(server, said, tmp_path):
    trap = pickle.dumps(Trap(tmp_path / "opened"))
    for frame in [trap, HELLO.encode(), "[" * 10**5, "[]", HELLO.replace(": 2,", ': "2",')]:
        with dial(server, "lyon", frame) as lyon:
            refusal = json.loads(lyon.recv())
        assert refusal["kind"] == "refusal" and "refused unopened" in refusal["reason"]
        assert said.pop() == f"lyon was refused. {refusal['reason']}"
    assert not (tmp_path / "opened").exists()


@pytest.mark.parametrize("frame", ["text", b"unasked"])
def test_what_is_no_reply_is_refused_unopened(server, frame):
    with dial(server, "lyon") as lyon:
        server.gather(1, 0, SITES)
        if frame == "text":
            replies = in_thread(ask, server, b"a", 0)
            lyon.recv()
        lyon.send(frame)
        with pytest.raises(ConnectionClosed, match="refused unopened"):
            lyon.recv()
    assert frame != "text" or replies.result() == {}


@pytest.mark.parametrize("requests", [[], [b"a"]])
def test_text_in_place_of_a_request_is_refused_unopened(requests):
    def script(connection):
        for frame in [*requests, '{"kind": "setup"}']:
            connection.recv()
            connection.send(frame)

    with scripted_server(script) as address, pytest.raises(FederationError, match="unopened"):
        site(address, "lyon").result()


@pytest.mark.parametrize(("protocol", "older"), [(1, "site"), (3, "server")])
def test_a_site_of_another_protocol_is_told_who_must_upgrade(server, protocol, older):
    hello = {"kind": "hello", "protocol": protocol, "persons": 300, "study": {"name": "other"}}
    with dial(server, "lyon", json.dumps(hello)) as lyon:
        assert json.loads(lyon.recv()) == {
            "kind": "refusal",
            "reason": f"The {older} runs an older release, and has to upgrade declearn_torchdata.",
        }


def test_a_site_says_that_a_server_of_protocol_1_must_upgrade():
    def script(connection):
        connection.recv()
        reason = "The site and the server need the same release of this package."
        connection.send(json.dumps({"kind": "refusal", "reason": reason}))

    with scripted_server(script) as address:
        error = site(address, "lyon").exception()
    assert "The server runs an older release, and has to upgrade" in str(error)


def test_strangers_and_web_pages_are_turned_away(server, said):
    with pytest.raises(FederationError, match="turned 'paris' away"):
        site(server.address, "paris").result()
    assert said == ["A caller named 'paris' was turned away: wrong name or secret."]
    with pytest.raises(InvalidStatus, match="403"):
        dial(server, "lyon", origin="https://example.org")


def test_a_site_follows_no_redirect(server, said, monkeypatch):
    monkeypatch.setattr(client_module, "_LEAST_SECONDS_TO_JOIN", 0)

    def redirect(connection, request):
        response = connection.respond(http.HTTPStatus.FOUND, "")
        response.headers["Location"] = server.address
        return response

    with scripted_server(print, process_request=redirect) as address:
        client = WebSocketClient(address, "lyon", TERMS, None, 0.05, print)
        with pytest.raises(FederationError, match="Could not join .* not as expected"):
            client.attend(bytes, bool)
    assert said == []


def test_tls_needs_the_right_secret_and_the_right_certificate(tmp_path):
    ours, other = tmp_path / "ours", tmp_path / "other"
    for folder in ours, other:
        make_credentials(SITES, ["127.0.0.1"], folder)
    with make_server(credentials=ours / "server") as server:
        assert server.address.startswith("wss://127.0.0.1:")
        with pytest.raises(FederationError, match="turned 'lyon' away"):
            site(server.address, "lyon", folder=ours / "sites/lille").result()
        with pytest.raises(FederationError, match="not the one that the credentials name"):
            site(server.address, "lyon", folder=other / "sites/lyon").result()
        lyon = site(server.address, "lyon", folder=ours / "sites/lyon", last=True)
        lille = site(server.address, "lille", folder=ours / "sites/lille")
        assert ask(server, b"a", 2) == {"lyon": b"A", "lille": b"A"}
    assert lyon.result() is None and "The study is over." in str(lille.exception())


def test_nothing_goes_between_machines_without_tls():
    with pytest.raises(OptionError, match="needs TLS and a secret"):
        WebSocketServer(SITES, TERMS, "0.0.0.0", 0, None, print)
    with pytest.raises(OptionError, match="not encrypted"):
        WebSocketClient("ws://fl.example.org", "lyon", TERMS, None, 1, print)


def test_the_port_is_held_only_inside_the_context():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        server = make_server(port=port)
        with pytest.raises(OptionError, match="Cannot listen on"), server:
            pass
    with server:
        assert server.address == f"ws://127.0.0.1:{port}"
    socket.create_server(("127.0.0.1", port)).close()


def test_the_largest_sum_and_the_largest_model_fit_in_a_message():
    assert 2 * 8 * max(MAX_VALUES, MAX_WEIGHTS) < server_module.MAX_MESSAGE_BYTES


@pytest.mark.parametrize("strict", [server_module, client_module], ids=["server", "site"])
@pytest.mark.parametrize("large", ["request", "reply"])
def test_a_message_over_the_limit_is_refused_at_either_end(strict, large, said, monkeypatch):
    monkeypatch.setattr(strict, "MAX_MESSAGE_BYTES", 1000)
    refusal = f"{large} is over the limit of 256 MiB"
    with make_server(said) as server:
        ended = site(server.address, "lyon", lambda request: request + bytes(large == "reply"))
        assert len(ask(server, bytes(1000 - (large == "reply")), 1)["lyon"]) == 1000
        replies = in_thread(ask, server, bytes(1000 + (large == "request")), 0)
        if strict is client_module:
            assert refusal in str(ended.exception()) and replies.result() == {}
        elif large == "request":
            assert refusal in str(replies.exception())
        else:
            assert replies.result() == {} and refusal in said[-1]


def test_an_exchange_costs_one_round_trip(tmp_path):
    make_credentials(SITES, ["127.0.0.1"], tmp_path)
    server = make_server(credentials=tmp_path / "server")
    with server, Relay(port_of(server), 0.001) as relay:
        site(f"wss://127.0.0.1:{relay.port}", "lyon", folder=tmp_path / "sites/lyon")
        server.gather(1, 0, SITES)
        before = relay.round_trips
        for size in (0, 10, 10**6):
            assert ask(server, bytes(size), 1) == {"lyon": bytes(size)}
        assert relay.round_trips - before == 3


def test_released_credentials_still_admit_their_sites(monkeypatch):
    monkeypatch.setattr(
        credentials_module, "_now", lambda: datetime.datetime(2027, 1, 1, tzinfo=datetime.UTC)
    )
    folder = Path(__file__).parent / "stored/credentials-1"
    server = ServerCredentials.load(folder / "server", SITES)
    for owner in SITES:
        secret = SiteCredentials.load(folder / "sites" / owner, owner).secret
        assert [name for name in SITES if server.admits(name, secret)] == [owner]


def test_the_transport_imports_nothing_else_of_a_study():
    code = "import sys, declearn_torchdata.study.transport.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "declearn", "declearn_torchdata.integrations"} & set(loaded)
    assert {n.split(".")[2] for n in loaded if "torchdata.study." in n} == {"transport"}
