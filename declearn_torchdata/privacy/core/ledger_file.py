"""A ledger's entries, and the file that several processes keep them in."""

import contextlib
import json
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from ... import storage
from ...errors import DataError, show
from .accounting import Steps
from .accounting.terms import is_between

UNITS = ("row", "person")
KINDS = ("training", "statistics", "evaluation", "study")

_FIELDS = {1: 3, 2: 7, 3: 8}
_THREADS = threading.RLock()  # not one per ledger, which could then not be pickled


class Plan(NamedTuple):
    """What a run asked for. `epsilon` is None if it gave the noise instead."""

    steps: int
    epsilon: float | None
    delta: float
    accountant: str


class Account(NamedTuple):
    """A study's budget. `limit`, `trained` and `held_out` are shares of `mu` squared."""

    mu: float
    limit: float
    slack: float  # added to every delta
    export: str
    is_open: bool = True  # and so its whole limit is reserved
    trained: float = 0.0
    held_out: float = 0.0
    last: str = ""  # a digest of the last release, and of its name
    local: Steps | None = None  # of DP-SGD, which are paid for and not taken yet
    honest: int = 1  # sites that may share one noise

    @property
    def used(self) -> float:
        return max(self.trained, self.held_out)


class Entry(NamedTuple):
    """One run. Version 1 had three fields and version 2 had seven. The defaults fill them in.

    A study is one step at a rate of 1, with the noise that is equal to all its releases together.
    """

    noise_multiplier: float
    sample_rate: float
    steps: int
    unit: str = "row"
    kind: str = "training"
    time: str | None = None  # of the first start, in ISO 8601
    plan: Plan | None = None
    account: Account | None = None

    @property
    def claim(self) -> "Entry":
        """The entry as it may become, if it is a study that holds a reservation."""
        if not (self.account and self.account.is_open and self.account.limit):
            return self
        return self._replace(noise_multiplier=self.account.limit**-0.5 / self.account.mu, steps=1)

    @property
    def alone(self) -> "Entry":
        """The entry at the least noise that this site adds itself."""
        honest = self.account.honest if self.account else 1
        return self._replace(noise_multiplier=self.noise_multiplier / honest**0.5)

    @property
    def history(self) -> Steps:
        return Steps(self.noise_multiplier, self.sample_rate, self.steps)


class LedgerFile:
    """`runs` by name, as last read or written. `revision` grows whenever they change."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.runs: dict[str, Entry] = {}
        self.revision = 0
        # Kept so that a round neither parses nor encodes the runs that have not changed.
        self._content: bytes | None = None
        self._lines: dict[str, str] = {}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Bring `runs` up to date. This needs no right to write."""
        with _THREADS:
            if self.path is not None and self.path.exists():
                self._load(self.path)
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Bring `runs` up to date, and keep every other writer out."""
        with _THREADS:
            if self.path is None:
                yield
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{self.path}.lock", mode=0o600), self.reading():
                yield

    def put(self, run: str, entry: Entry) -> None:
        """Set a run's entry durably. Call it inside `writing`."""
        if self.path is not None:
            lines = self._lines | {run: _line(run, entry)}
            content = _joined(lines.values()).encode()
            with storage.replacing(self.path) as file:
                file.write(content)
            self._content, self._lines = content, lines
        self.runs[run] = entry
        self.revision += 1

    def _load(self, path: Path) -> None:
        content = path.read_bytes()
        if content != self._content:
            self.runs = parse(content, f"The ledger {show(str(path))}")
            self._lines = {run: _line(run, entry) for run, entry in self.runs.items()}
            self._content = content
            self.revision += 1


def dumps(runs: dict[str, Entry]) -> str:
    return _joined(_line(run, entry) for run, entry in runs.items())


def _joined(lines: Iterable[str]) -> str:
    head = json.dumps(storage.header("ledger")).removesuffix("}")
    return head + ', "runs": {\n' + ",\n".join(lines) + "\n}}\n"


def _line(run: str, entry: Entry) -> str:
    fields = entry._asdict() | {"plan": entry.plan and entry.plan._asdict()}
    fields["account"] = entry.account and entry.account._asdict()
    return f" {json.dumps(run)}: {json.dumps(fields)}"


def parse(content: bytes | str, name: str) -> dict[str, Entry]:
    damaged = DataError(f"{name} is damaged, so the budget spent is unknown. Restore it.")
    try:
        stored = json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        raise damaged from None
    storage.check_header(stored, "ledger", name)
    try:
        return {run: _entry(fields, stored["version"]) for run, fields in stored["runs"].items()}
    except (KeyError, TypeError, AttributeError, ValueError):
        raise damaged from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a name given twice, as after joining two ledgers, since JSON would drop one run."""
    if len(dict(pairs)) < len(pairs):
        raise ValueError
    return dict(pairs)


def _entry(fields: dict[str, Any], version: int) -> Entry:
    entry = Entry(**fields)
    plan = None if entry.plan is None else Plan(**fields["plan"])
    if not (
        set(fields) == set(Entry._fields[: _FIELDS[version]])
        and is_between(entry.noise_multiplier)
        and is_between(entry.sample_rate)
        and entry.sample_rate <= 1
        and type(entry.steps) is int
        and 0 <= entry.steps <= (plan.steps if plan else entry.steps)
        and entry.unit in UNITS
        and entry.kind in KINDS
        and isinstance(entry.time, str | None)
    ):
        raise ValueError
    return entry._replace(plan=plan, account=entry.account and _account(fields["account"]))


def _account(fields: dict[str, Any]) -> Account:
    account = Account(**fields)
    shares = account.limit, account.slack, account.trained, account.held_out
    is_whole = set(fields) == set(Account._fields) and is_between(account.mu)
    if not (is_whole and account.honest >= 1 and all(0 <= share < 2 for share in shares)):
        raise ValueError
    return account._replace(local=account.local and Steps(*account.local))
