"""Run jobs as processes that live and die together."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

from ...errors import FederationError

Send = Callable[[Any], None]
Job = Callable[[Send], None]

_SECONDS_TO_NOTICE_A_KILL = 0.05


class Failure(NamedTuple):
    """Sending one ends the run."""

    summary: str
    details: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


class Processes(contextlib.AbstractContextManager["Processes"]):
    """Leaving the context, for whatever reason, stops every process."""

    def __init__(self) -> None:
        # Fork saves importing torch anew, and carries classes from a notebook. CUDA forbids it.
        forks = sys.platform == "linux" and not torch.cuda.is_available()
        self._context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self._running: dict[Connection, BaseProcess] = {}

    def start(self, name: str, job: Job) -> None:
        reader, writer = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_run, args=(job, writer), name=name)
        process.start()
        writer.close()
        self._running[reader] = process

    def messages(self) -> Iterator[tuple[str, Any]]:
        """Yield `(name, message)` until all have ended. Raise as soon as one fails."""
        while self._running:
            wait(list(self._running), timeout=0.2)
            for reader, process in list(self._running.items()):
                # Its own workers can keep a dead process's pipe open, so ask the process too.
                alive = process.is_alive()
                try:
                    while reader.poll():
                        message = reader.recv()
                        if isinstance(message, Failure):
                            raise self._cause(process, message)
                        yield process.name, message
                except EOFError:
                    alive = False
                if not alive:
                    process.join()
                    if process.exitcode:
                        raise _died(process)
                    del self._running[reader]
                    reader.close()

    def _cause(self, process: BaseProcess, failure: Failure) -> FederationError:
        """Name a killed process, if there is one, and not a peer that lost touch with it."""
        for other in self._running.values():
            other.join(_SECONDS_TO_NOTICE_A_KILL)
            if (other.exitcode or 0) < 0:
                return _died(other)
        error = FederationError(f"{process.name} failed: {failure.summary}")
        error.__cause__ = RuntimeError(f"In {process.name}:\n{failure.details}")
        return error

    def __exit__(self, *exception: object) -> None:
        for process in self._running.values():
            process.kill()
        for reader, process in self._running.items():
            process.join()
            reader.close()
        self._running.clear()


def _died(process: BaseProcess) -> FederationError:
    code = process.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return FederationError(f"{process.name} {how}.")


def _run(job: Job, writer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent stops us
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)  # a forked process hangs in its parent's thread pool
    try:
        job(writer.send)
    except Exception as error:
        writer.send(Failure.of(error))
        sys.exit(1)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
