"""One study's budget at one site. It is kept in the ledger, so it holds across restarts."""

import datetime
import enum
import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ... import storage
from ...errors import PrivacyError, show
from .accounting import Budget, Steps, gaussian, pld
from .ledger import MIXED_UNITS, Ledger, entries_of, total_epsilon
from .ledger_file import Account, Entry, Plan
from .rows import Side

MIN_SHARE = 1e-7  # which bounds the noise, and the number of releases
_MARGIN = 0.999  # of epsilon. The rest covers the rounding in the noise's chances.
_SLACK = 1e-10  # of delta, by which sampled steps may pass the curve of a Gaussian
_ROUNDING = 1e-9


class Code(enum.StrEnum):
    """All that a server learns of why a site refuses."""

    BAD_REQUEST = "bad_request"
    CHANGED_EXPORT = "changed_export"
    CHANGED_MACHINE = "changed_machine"
    ENDED = "ended"
    FAILED = "failed"
    LOST_FILES = "lost_files"
    OVER_CAP = "over_cap"
    SPENT = "spent"
    UNFINISHED_RUN = "unfinished_run"


class Refusal(PrivacyError):
    """Its message is for the site alone."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


def slack_of(budget: Budget, has_own_model: bool) -> float:
    return _SLACK if has_own_model and budget.delta >= 100 * _SLACK else 0.0


def mu_of(budget: Budget, slack: float) -> float:
    return gaussian.mu_of(budget.epsilon * _MARGIN, budget.delta - slack)


class StudyBudget:
    """A release takes a share of μ², and each person's shares add up to at most 1.

    That holds even if a share is chosen from earlier answers (Smith and Thakurta, 2022, arXiv
    2210.17520). A person is on one side only, so each side has a total of its own.
    """

    def __init__(
        self,
        ledger: Ledger,
        run: str,
        unit: str,
        budget: Budget,
        cap: Budget | None,
        slack: float,
        cap_alone: Budget | None = None,
    ) -> None:
        self.run, self.mu = run, mu_of(budget, slack)
        self._ledger, self._unit, self._slack = ledger, unit, slack
        self._caps = {False: cap, True: cap_alone}
        self._plan = Plan(1, *budget, "prv")
        self._export = ""
        self._last: np.ndarray | None = None

    @property
    def account(self) -> Account:
        account = entries_of(self._ledger)[self.run].account
        assert account
        return account

    def reserve(self, export: str, limit: float, honest: int = 1) -> None:
        """Claim all that the run may spend, or refuse it. `export` is a digest of its rows."""
        with self._ledger._file.writing():
            self._export, others = export, dict(self._ledger._file.runs)
            stored = others.pop(self.run, None)
            is_new = not (stored and stored.steps)
            new = Account(self.mu, limit, self._slack, export, honest=honest)
            account = new if is_new else self._open()
            # A run's name is short, so a server could find a number that gives two studies one.
            if not math.isclose(account.mu, self.mu) or account.honest != honest:
                raise Refusal(Code.ENDED, "The ledger has this run under other terms. Begin anew.")
            for alone, cap in self._caps.items():
                if cap:
                    self._check_cap(cap, self._entry(account), others, alone)
            self._ledger._file.put(self.run, self._entry(account))

    def spend(self, name: str, make: Callable[[Account], tuple[Account, np.ndarray]]) -> np.ndarray:
        """Return the numbers that `make` gives, once the account that it gives is on disk.

        They are stored first, so a site that is killed at any instant either has not paid, or can
        give the same numbers again under the same name.
        """
        with self._ledger._file.reading():
            before, file = self._open(), _last_reply(self._ledger, self.run)
            if self._last is None and file and file.exists():
                self._last = storage.read_arrays(file)["values"]
        if self._last is not None and _digest(name, self._last) == before.last:
            return self._last
        after, values = make(before)
        with self._ledger._file.writing():
            if self._open() != before:
                raise Refusal(Code.FAILED, "Another process answers for this site. Stop it first.")
            if file:
                storage.write_arrays(file, {"values": values})
            paid = after._replace(last=_digest(name, values))
            self._ledger._file.put(self.run, self._entry(paid))
        self._last = values
        return values

    def _open(self) -> Account:
        if not (account := self.account).is_open:
            raise Refusal(Code.ENDED, "This run has ended, or was given up. Begin a new one.")
        if account.export != self._export:
            raise Refusal(
                Code.CHANGED_EXPORT,
                "The export is not the one with which this site began the run. Go on with that "
                "export and its options, or have the server begin a new run.",
            )
        return account

    def _entry(self, account: Account) -> Entry:
        stored = self._ledger._file.runs.get(self.run)
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        noise = 1 / (account.mu * math.sqrt(account.used or 1))
        began, steps = stored.time if stored else now, int(account.used > 0)
        return Entry(noise, 1.0, steps, self._unit, "study", began, self._plan, account)

    def _check_cap(self, cap: Budget, own: Entry, others: dict[str, Entry], alone: bool) -> None:
        claims = [entry.claim for entry in others.values() if entry.claim.steps]
        if any(entry.unit != self._unit for entry in claims):
            raise Refusal(Code.OVER_CAP, f"The ledger has runs of another unit. {MIXED_UNITS}")
        if (total := total_epsilon([*claims, own.claim], cap.delta, alone=alone)) > cap.epsilon:
            held = [show(run) for run, e in others.items() if e.account and e.account.is_open]
            advice = (
                f" That counts what is reserved for {', '.join(held)}. If a run will not go on, "
                "free its part with: declearn-torchdata ledger FILE --give-up RUN"
            )
            raise Refusal(
                Code.OVER_CAP,
                f"With this study the site's ledger would reach epsilon={total:.3g}"
                f"{' from its own noise alone' * alone}, over its cap of {cap.epsilon:g}. Agree on "
                f"a smaller epsilon.{advice * bool(held)}",
            )


def charged(account: Account, share: float, side: Side) -> tuple[Account, float]:
    """Return the account after a release, and the noise multiplier that the release must have."""
    account = account._replace(
        trained=account.trained + share * (side != "held_out"),
        held_out=account.held_out + share * (side != "trained"),
    )
    if not (share >= MIN_SHARE and account.used <= account.limit + _ROUNDING):
        raise Refusal(Code.SPENT, "The run's budget does not cover that release.")
    return account, 1 / (account.mu * math.sqrt(share))


def charged_steps(
    account: Account, share: float, rate: float, planned: int, wanted: int
) -> tuple[Account, Steps]:
    """Take up to `wanted` steps of DP-SGD. The first call pays for all that are planned."""
    if not (local := account.local):
        account, noise = charged(account, share, "trained")
        local = Steps(_noise_of_steps(1 / noise, rate, planned, account.slack), rate, planned)
    if not local.steps or rate != local.sample_rate:
        raise Refusal(Code.SPENT, "The run's training steps are all taken.")
    left = local._replace(steps=max(local.steps - wanted, 0))
    return account._replace(local=left), local._replace(steps=local.steps - left.steps)


def close(ledger: Ledger, run: str) -> None:
    """Give back what a run has not spent. If it has spent anything, it cannot go on."""
    with ledger._file.writing():
        if (entry := ledger._file.runs.get(run)) and entry.account and entry.account.is_open:
            ledger._file.put(run, entry._replace(account=entry.account._replace(is_open=False)))
        if file := _last_reply(ledger, run):
            file.unlink(missing_ok=True)


def _last_reply(ledger: Ledger, run: str) -> Path | None:
    path, mark = ledger._file.path, hashlib.sha256(run.encode()).hexdigest()[:12]
    return path and path.with_name(f"{path.name}.{mark}.npz")


def _digest(name: str, values: np.ndarray) -> str:
    return hashlib.sha256(hashlib.sha256(name.encode()).digest() + values.tobytes()).hexdigest()


@functools.lru_cache(maxsize=16)
def _noise_of_steps(mu: float, rate: float, steps: int, slack: float) -> float:
    """Return a noise multiplier at which sampled steps reveal no more than one μ-GDP release."""
    unsampled = math.sqrt(steps) / mu
    if rate == 1 or not slack:
        return unsampled

    def holds(noise: float) -> bool:
        return pld.is_within_gaussian(Steps(noise, rate, steps), mu, slack)

    return gaussian.boundary(holds, unsampled, rate * unsampled, turns=14)
