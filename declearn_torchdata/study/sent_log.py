"""The log of every message that left a site: one line of JSON each, written before it is sent."""

import datetime
import hashlib
import json
import os
from pathlib import Path
from typing import BinaryIO

from .. import storage
from .messages import Message

_HEAD_BYTES = 8192  # of a line, which hold all that stands before its message


class SentLog:
    """It also gives back an earlier reply, so that a repeated request costs no more budget."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._open() as file:  # fail before connecting if it cannot be written
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read() not in (b"", b"\n"):  # a crash cut the last line short
                file.write(b"\n")

    def add(self, server: str, message: Message, in_reply_to: str | None) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        line = {"time": now, "to": server, "in_reply_to": in_reply_to}
        line |= storage.header("sent")
        with self._open() as file:
            file.write(f'{json.dumps(line)[:-1]}, "message": {message.text}}}\n'.encode())
            file.flush()
            os.fsync(file.fileno())

    def reply_to(self, request_name: str) -> Message | None:
        mark = f'"in_reply_to": {json.dumps(request_name)}'.encode()
        with self.path.open("rb") as file:
            for line in file:
                if mark in line[:_HEAD_BYTES] and line.endswith(b"}}\n"):
                    content = json.loads(line)["message"]
                    return Message(content.pop("kind"), content)
        return None

    def _open(self) -> BinaryIO:
        return open(self.path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600))


def name_of(request: Message, entry: str) -> str:
    return f"{entry}/{hashlib.sha256(request.text.encode()).hexdigest()[:32]}"


def end_of(entry: str) -> str:
    """Name a run's last request, which a site answers once it has saved the model."""
    return f"{entry}/outcome"
