"""A site's end of the Flower transport, which needs no Flower. test_flower.py has the rest."""

import socket
import stat
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest

from declearn_torchdata.errors import FederationError, OptionError
from declearn_torchdata.study.transport.relay import RelayListener, envelope, opened, pass_on

TERMS = {"epsilon": 3, "sites": ("lyon", "lille")}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short


def listener(server="flower:lyon.sock", credentials=None, say=print):
    return RelayListener(server, "lyon", TERMS, credentials, say)


def start():
    """Return the requests that reach the site, and how it ends."""
    handled, end, is_ready = [], Future(), threading.Event()

    def handle(request):
        handled.append(request)
        return request.upper()

    def attend():
        try:
            listener(say=lambda _: is_ready.set()).attend(handle, lambda: b"end" in handled)
            end.set_result(None)
        except Exception as error:
            end.set_exception(error)

    threading.Thread(target=attend, daemon=True).start()
    assert is_ready.wait(30)
    return handled, end


def ask(site, request, terms=TERMS):
    return opened(pass_on("lyon.sock", envelope(site, terms, request)))


def test_only_a_whole_request_under_the_sites_own_name_and_terms_reaches_it():
    handled, end = start()
    assert ask(None, b"").site == ask("lille", b"sum").site == "lyon"
    for content in (b"", b"GET / HTTP/1.1", b"\x01", envelope("lyon", TERMS, b"sum")[:-1]):
        assert opened(pass_on("lyon.sock", content)) is None
    assert ask("lyon", large := b"sum" * 10**6) == large.upper()
    assert ask("lyon", b"end", TERMS | {"epsilon": 9}).study["epsilon"] == 3
    with pytest.raises(FederationError, match="differs from the server's in 'epsilon'"):
        end.result(30)
    assert handled == [large]


def test_a_site_takes_over_a_dead_socket_but_not_a_live_one_and_shuts_other_users_out():
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind("lyon.sock")
    _, end = start()
    assert stat.S_IMODE(Path("lyon.sock").stat().st_mode) == 0o660
    with pytest.raises(OptionError, match="another site listens there"):
        listener().attend(bytes, lambda: True)
    assert ask("lyon", b"end") == b"END"
    end.result(30)
    assert not Path("lyon.sock").exists()


@pytest.mark.parametrize("path", ["", "nowhere/lyon.sock", "export.csv", "x" * 150])
def test_a_path_that_cannot_be_a_socket_is_refused_and_left_alone(path):
    Path("export.csv").write_text("age")
    with pytest.raises(OptionError, match="--server"):
        listener(f"flower:{path}").attend(bytes, lambda: True)
    assert Path("export.csv").read_text() == "age"


def test_credentials_are_not_silently_ignored():
    with pytest.raises(OptionError, match="Leave out --credentials"):
        listener(credentials=Path("credentials"))
