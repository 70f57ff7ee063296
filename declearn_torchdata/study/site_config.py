"""A site's own choices and files, which the study file does not hold."""

import dataclasses
from pathlib import Path

import filelock

from .. import storage
from ..errors import OptionError, PrivacyError, show, show_some
from ..privacy.core.accounting import Budget
from ..privacy.core.masks import Keyring
from ..sampling.entropy import derive_key, secret_key
from .definition import Study


@dataclasses.dataclass(frozen=True, kw_only=True)
class SiteConfig:
    """They are checked at once, before the export is read. With no ledger, no file is written."""

    study: Study
    name: str
    ledger: Path | None = None
    server: str = "this process"
    max_epsilon: float | None = None
    max_epsilon_alone: float | None = None
    max_delta: float = 1e-5
    new_run: bool = False
    out: Path | None = None
    keyring: Keyring | None = None

    def __post_init__(self) -> None:
        if self.name not in self.study.sites:
            raise OptionError(
                f"The study has no site {show(self.name)}. Give --name one of "
                f"{show_some(self.study.sites, 64)}."
            )
        if self.cap and self.cap.epsilon < self.study.epsilon:
            raise PrivacyError(
                f"The study asks for epsilon={self.study.epsilon:g}, over this site's cap of "
                f"{self.cap.epsilon:g}. Agree on a smaller epsilon."
            )
        if self.cap_alone and self.cap_alone.epsilon < self.study.epsilon_alone:
            raise PrivacyError(
                f"From this site's own noise alone, the study has epsilon="
                f"{self.study.epsilon_alone:.3g}, over its cap of {self.cap_alone.epsilon:g}. "
                "Agree on a smaller epsilon, or on fewer honest_sites."
            )

    @property
    def cap(self) -> Budget | None:
        return self._cap(self.max_epsilon, "--max-epsilon")

    @property
    def cap_alone(self) -> Budget | None:
        return self._cap(self.max_epsilon_alone, "--max-epsilon-alone")

    def _cap(self, epsilon: float | None, flag: str) -> Budget | None:
        if epsilon is None:
            return None
        return Budget.parse((epsilon, self.max_delta), f"{flag} with --max-delta")

    def beside_ledger(self, suffix: str) -> Path | None:
        return self.ledger and self.ledger.with_name(f"{self.ledger.stem}-{suffix}")

    def entry(self, run: str) -> str:
        """Return a run's name in the ledger."""
        return f"{self.study.name}/{run}/{self.name}"

    def folder_of(self, run: str) -> Path | None:
        return self.out or (self.ledger and self.ledger.with_name(f"{self.name}-{run}"))

    @property
    def has_key(self) -> bool:
        return not (path := self.beside_ledger("key.json")) or path.exists()

    def key_of(self, run: str) -> bytes:
        """The key is kept, so that a site that starts again holds the same persons out."""
        if not (path := self.beside_ledger("key.json")):
            return secret_key()
        with filelock.FileLock(f"{self.ledger}.lock", mode=0o600):
            if not path.exists():
                storage.write_json(path, storage.header("key") | {"key": secret_key().hex()})
        storage.check_header(stored := storage.read_json(path), "key", show(str(path)))
        return derive_key(stored["key"], self.entry(run))
