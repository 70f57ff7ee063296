"""A site's own choices and files, which the study file does not hold."""

import dataclasses
from pathlib import Path

from .. import storage
from ..errors import OptionError, PrivacyError, show, show_some, warn
from ..privacy.core.accounting import Budget
from ..privacy.core.ledger import Ledger, entries_of
from ..sampling.entropy import derive_key, secret_key
from .file import Study
from .sent_log import SentLog, end_of
from .transport.client import check_address


@dataclasses.dataclass(frozen=True, kw_only=True)
class Membership:
    """They are checked at once, before the export is read."""

    study: Study
    name: str
    server: str
    ledger: Path
    credentials: Path | None = None
    max_epsilon: float | None = None
    max_delta: float = 1e-5
    new_run: bool = False
    out: Path | None = None

    def __post_init__(self) -> None:
        if self.name not in self.study.sites:
            raise OptionError(
                f"The study has no site {show(self.name)}. Give --name one of "
                f"{show_some(self.study.sites, 64)}."
            )
        check_address(self.server, self.credentials is not None)
        if self.cap and self.cap.epsilon < self.study.epsilon:
            raise PrivacyError(
                f"The study asks for epsilon={self.study.epsilon:g}, over this site's cap of "
                f"{self.cap.epsilon:g}. Agree on a smaller epsilon."
            )

    @property
    def cap(self) -> Budget | None:
        if self.max_epsilon is None:
            return None
        return Budget.parse((self.max_epsilon, self.max_delta), "--max-epsilon with --max-delta")

    def beside_ledger(self, suffix: str) -> Path:
        return self.ledger.with_name(f"{self.ledger.stem}-{suffix}")

    def entry(self, run: str) -> str:
        """Return what the names of a run's phases start with in the ledger."""
        return f"{self.study.name}/{run}/{self.name}"

    def split_key(self, run: str) -> bytes:
        """The key is kept, so that a site that starts again holds the same persons out."""
        if not (path := self.beside_ledger("key.json")).exists():
            storage.write_json(path, storage.header("key") | {"key": secret_key().hex()})
        storage.check_header(stored := storage.read_json(path), "key", show(str(path)))
        return derive_key(stored["key"], self.entry(run))

    def check_history(self, ledger: Ledger, log: SentLog, run: str, *, has_joined: bool) -> None:
        """Refuse a run that would spend a budget which the site's operator does not expect."""
        entries = entries_of(ledger)
        if has_joined and f"{self.entry(run)}/training" not in entries:
            raise PrivacyError(
                "This site has taken part in this run, but its ledger has no record of that. Pass "
                "the ledger that it had."
            )
        spent = [name.rpartition("/")[0] for name, entry in entries.items() if entry.steps]
        if self.entry(run) in spent:
            if not self.beside_ledger("key.json").exists():
                raise PrivacyError(
                    "This site has taken part in this run, but the key that says who is held out "
                    "is gone. Put the file whose name ends in -key.json back beside the ledger."
                )
            return
        own = [name for name in spent if name.rsplit("/", 2)[::2] == [self.study.name, self.name]]
        if own and not log.reply_to(end_of(own[-1])) and not self.new_run:
            raise PrivacyError(
                "The server begins a new run, while this site's last run of the study is "
                "unfinished. Start the server with the --out that it had or, to spend a second "
                "budget, join with --new-run."
            )
        if spent:
            warn(f"This is a new run, whose ε={self.study.epsilon:g} adds to what the ledger has.")
