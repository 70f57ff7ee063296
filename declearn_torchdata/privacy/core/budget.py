"""One study's budget at one site. It is kept in the ledger, so it holds across restarts."""

import datetime
import enum
import functools
import math

from ...errors import PrivacyError, show
from ...sampling.entropy import secret_key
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
        self, ledger: Ledger, run: str, unit: str, budget: Budget, cap: Budget | None, slack: float
    ) -> None:
        self.run, self.mu = run, mu_of(budget, slack)
        self._ledger, self._unit, self._cap, self._slack = ledger, unit, cap, slack
        self._plan = Plan(1, *budget, "prv")

    @property
    def account(self) -> Account:
        account = entries_of(self._ledger)[self.run].account
        assert account
        return account

    def reserve(self, export: str, limit: float) -> None:
        """Claim all that the run may spend, or refuse it. `export` is a digest of its rows."""
        with self._ledger._file.writing():
            others = dict(self._ledger._file.runs)
            stored = others.pop(self.run, None)
            account = stored.account if stored else None
            if not (account and account.used):
                account = Account(self.mu, limit, self._slack, export)
            if account.export != export:
                raise Refusal(
                    Code.CHANGED_EXPORT,
                    "The export is not the one with which this site began the run. Go on with "
                    "that export and its options, or have the server begin a new run.",
                )
            entry = self._entry(account._replace(secret=account.secret or secret_key().hex()))
            if self._cap:
                self._check_cap(self._cap, entry, others)
            self._ledger._file.put(self.run, entry)

    def charge(self, share: float, side: Side, release: str) -> float:
        """Record a release, unless it is the last one again, and return its noise multiplier."""
        with self._ledger._file.writing():
            if (account := self._open()).last != release:
                self._put(_charged(account, share, side)._replace(last=release))
        return 1 / (account.mu * math.sqrt(share))

    def charge_steps(self, share: float, rate: float, planned: int, wanted: int) -> Steps:
        """Record up to `wanted` steps of DP-SGD. The first call pays for all that are planned."""
        with self._ledger._file.writing():
            if not (local := (account := self._open()).local):
                account = _charged(account, share, "trained")
                noise = _noise_of_steps(account.mu * math.sqrt(share), rate, planned, account.slack)
                local = Steps(noise, rate, planned)
            if not local.steps or rate != local.sample_rate:
                raise Refusal(Code.SPENT, "The run's training steps are all taken.")
            taken = min(wanted, local.steps)
            self._put(account._replace(local=local._replace(steps=local.steps - taken)))
        return local._replace(steps=taken)

    def _open(self) -> Account:
        if not (account := self.account).secret:
            raise Refusal(Code.FAILED, "The run's budget was given back. Join again.")
        return account

    def _put(self, account: Account) -> None:
        self._ledger._file.put(self.run, self._entry(account))

    def _entry(self, account: Account) -> Entry:
        stored = self._ledger._file.runs.get(self.run)
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        noise = 1 / (account.mu * math.sqrt(account.used or 1))
        began, steps = stored.time if stored else now, int(account.used > 0)
        return Entry(noise, 1.0, steps, self._unit, "study", began, self._plan, account)

    def _check_cap(self, cap: Budget, own: Entry, others: dict[str, Entry]) -> None:
        claims = [entry.claim for entry in others.values() if entry.claim.steps]
        if any(entry.unit != self._unit for entry in claims):
            raise Refusal(Code.OVER_CAP, f"The ledger has runs of another unit. {MIXED_UNITS}")
        if (total := total_epsilon([*claims, own.claim], cap.delta)) > cap.epsilon:
            held = [show(run) for run, e in others.items() if e.account and e.account.secret]
            advice = (
                f" That counts what is reserved for {', '.join(held)}. If a run will not go on, "
                "free its part with: declearn-torchdata ledger FILE --give-up RUN"
            )
            raise Refusal(
                Code.OVER_CAP,
                f"With this study the site's ledger would reach epsilon={total:.3g}, over its cap "
                f"of {cap.epsilon:g}. Agree on a smaller epsilon.{advice * bool(held)}",
            )


def _charged(account: Account, share: float, side: Side) -> Account:
    account = account._replace(
        trained=account.trained + share * (side != "held_out"),
        held_out=account.held_out + share * (side != "trained"),
    )
    if not (share >= MIN_SHARE and account.used <= account.limit + _ROUNDING):
        raise Refusal(Code.SPENT, "The run's budget does not cover that release.")
    return account


def close(ledger: Ledger, run: str) -> None:
    """Give back what a run has not spent, and forget the secret behind its noise."""
    with ledger._file.writing():
        if (entry := ledger._file.runs.get(run)) and entry.account and entry.account.secret:
            ledger._file.put(run, entry._replace(account=entry.account._replace(secret="")))


@functools.lru_cache(maxsize=16)
def _noise_of_steps(mu: float, rate: float, steps: int, slack: float) -> float:
    """Return a noise multiplier at which sampled steps reveal no more than one μ-GDP release."""
    unsampled = math.sqrt(steps) / mu
    if rate == 1 or not slack:
        return unsampled

    def holds(noise: float) -> bool:
        return pld.is_within_gaussian(Steps(noise, rate, steps), mu, slack)

    return gaussian.boundary(holds, unsampled, rate * unsampled, turns=14)
