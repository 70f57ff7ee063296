"""A slow link on loopback, which counts the round trips that cross it."""

import contextlib
import queue
import socket
import socketserver
import threading
import time


class Relay(socketserver.ThreadingTCPServer):
    """It leads to `target`, a port, and holds all bytes for `delay` seconds in each direction.

    A round trip is counted whenever the caller speaks first, or after the other end has.
    """

    daemon_threads = True

    def __init__(self, target, delay):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.round_trips = self.server_address[1], 0
        self._target, self._delay, self._caller_spoke_last = target, delay, False
        _start(self.serve_forever, 0.01)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, caller, _):
        self._caller_spoke_last = False
        with contextlib.suppress(OSError), socket.socket() as target:
            target.connect(("127.0.0.1", self._target))
            back = _start(self._carry, target, caller, False)
            self._carry(caller, target, True)
            back.join()

    def _carry(self, source, sink, is_caller):
        held = queue.Queue()
        delivering = _start(_deliver, held, sink)
        with contextlib.suppress(OSError):
            while chunk := source.recv(2**20):
                self.round_trips += is_caller and not self._caller_spoke_last
                self._caller_spoke_last = is_caller
                held.put((time.monotonic() + self._delay, chunk))
        held.put(None)
        delivering.join()


def _deliver(held, sink):
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for due, chunk in iter(held.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)


def _start(work, *arguments):
    (thread := threading.Thread(target=work, args=arguments, daemon=True)).start()
    return thread
