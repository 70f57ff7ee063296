"""The log of every message that left a site: one line of JSON each, written before it is sent."""

import datetime
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from .. import storage

_HEAD_BYTES = 8192  # of a line, which hold all that stands before its message


class SentLog:
    def __init__(self, path: Path, server: str) -> None:
        self.path, self._server = path, server
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._open() as file:  # fail before connecting if it cannot be written
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read() not in (b"", b"\n"):  # a crash cut the last line short
                file.write(b"\n")

    def add(self, message: dict[str, Any], in_reply_to: str | None = None) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        line = {"time": now, "to": self._server, "in_reply_to": in_reply_to}
        line |= storage.header("sent")
        with storage.naming(self.path), self._open() as file:
            file.write(f"{json.dumps(line | {'message': message})}\n".encode())
            file.flush()
            os.fsync(file.fileno())

    def replies_to(self, request: str | None) -> Iterator[dict[str, Any]]:
        """This reads the whole log, so it is for a site's start alone."""
        mark = f'"in_reply_to": {json.dumps(request)}'.encode()
        with self.path.open("rb") as file:
            for line in file:
                if mark in line[:_HEAD_BYTES] and line.endswith(b"}}\n"):
                    yield json.loads(line)["message"]

    def _open(self) -> BinaryIO:
        return open(self.path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600))
