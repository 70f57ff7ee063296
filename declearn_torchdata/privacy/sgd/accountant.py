"""One run's budget: the noise that it allows, and the steps taken against it."""

import bisect
import datetime
import math
import secrets
from typing import Any

from ... import storage
from ...errors import OptionError, PrivacyError, show, show_some, warn, whole_number
from ..core.accounting import (
    BOUNDING_ACCOUNTANTS,
    Budget,
    Spent,
    Steps,
    epsilon_of,
    merged,
)
from ..core.accounting.terms import is_between, positive
from ..core.ledger import MIXED_UNITS, Ledger, total_slack
from ..core.ledger_file import UNITS, Entry, Plan, dumps, parse
from .calibration import calibrate


class RunAccountant:
    """Checks a plan against the site's limits, and then counts every step.

    A step is taken only once it is in the ledger, and it gets there only under the ledger's lock,
    after a check against the plan and the cap. So these hold across processes and restarts.
    """

    def __init__(
        self,
        ledger: Ledger,
        *,
        run: str | None,
        unit: str,
        rate: float,
        steps: int,
        delta: float,
        epsilon: float | None,
        noise_multiplier: float | None,
        accountant: str,
        cap: Budget | None,
        kind: str = "training",
    ) -> None:
        if run is not None and not (isinstance(run, str) and run):
            raise OptionError(f'run must be a name, such as "baseline", not {show(run)}.')
        _check_choice("unit", unit, UNITS)
        if not (is_between(rate) and rate <= 1):
            raise PrivacyError("The sampling rate must be above 0 and at most 1: see batch_size.")
        self._plan = _checked_plan(steps, epsilon, noise_multiplier, delta, accountant)
        self._cap = None if cap is None else Budget.parse(cap, "max_budget")
        self._file, self._run, self._is_named = ledger._file, run or secrets.token_hex(8), bool(run)
        self.accountant = accountant
        noise = self._choose_noise(float(rate), noise_multiplier)
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self._entry = Entry(noise, float(rate), 0, unit, kind, now, self._plan)
        self._limit = self._plan.steps
        self._reserved = 0  # steps that this object has recorded and not yet taken
        self._revision = -1
        self._others: tuple[Steps, ...] = ()
        self._claims: tuple[Steps, ...] = ()  # `_others`, with what studies have reserved
        self._slack = 0.0
        self._has_other_unit = False
        self._fitting: int | None = None  # steps that the cap allows beside `_others`, if known
        with self._file.writing():
            self._catch_up()
            self._admit()
            self._record(0)  # find out now if the ledger cannot be written

    @property
    def noise_multiplier(self) -> float:
        return self._entry.noise_multiplier

    @property
    def steps_left(self) -> int:
        self._refresh()
        return self._unrecorded + self._reserved

    @property
    def has_history(self) -> bool:
        """Whether the ledger shows any step, of this run or another."""
        self._refresh()
        return bool(self._entry.steps or self._others or self._has_other_unit)

    @property
    def run(self) -> str:
        return self._run

    def state(self) -> dict[str, Any]:
        """Return this run's entries. A ledger in memory has no others that could be left out."""
        with self._file.reading():
            runs = self._file.runs.items()
            own = {n: e for n, e in runs if not self._file.path or _is_of(n, self._run)}
        return storage.header("trainer") | {"run": self._run, "ledger": dumps(own)}

    def load(self, state: Any) -> None:
        """Go on with the run of `state`. No count of steps ever goes down."""
        storage.check_header(state, "trainer", "This state")
        runs, run = parse(str(state.get("ledger")), "This state"), str(state.get("run"))
        if run not in runs or (self._is_named and run != self._run):
            raise OptionError(f"This state is that of the run {show(run)}. Pass that name as run.")
        with self._file.writing():
            self._check_same_run(runs[run], may_differ_in_noise=True)
            for name, entry in runs.items():
                if name not in self._file.runs or self._file.runs[name].steps < entry.steps:
                    self._file.put(name, entry)
            self._run, self._entry, self._reserved, self._revision = run, runs[run], 0, -1
            self._limit, self._fitting = self._plan.steps, None
            self._catch_up()
            self._admit()

    def reserve(self, steps: int) -> None:
        """See that the next `steps` steps, or all that are left, are recorded durably."""
        steps = whole_number("steps", steps, least=0)
        if steps > self._reserved:
            self._claim(steps - self._reserved)

    def take_step(self) -> None:
        if not self._reserved:
            self._claim(1)
        if not self._reserved:
            raise PrivacyError(
                f"The privacy budget of this run is spent: its {self._limit} steps are taken. "
                "To train further, start another run."
            )
        self._reserved -= 1

    def spent(self) -> Spent:
        """Return the total of the steps taken, with the ledger's other runs of this unit."""
        self._refresh()
        count, delta = self._entry.steps - self._reserved, self._plan.delta
        bounds = [self._total(self._others, count, delta)]
        # What was proved for more steps holds for fewer, where the method may be a looser one.
        if self._plan.epsilon and not self._others:
            bounds.append(self._plan.epsilon)
        if self._cap and self._cap.delta <= delta and 0 < count <= (self._fitting or 0):
            bounds.append(self._cap.epsilon)
        return Spent(min(bounds), delta, self._entry.unit)

    @property
    def _unrecorded(self) -> int:
        return max(0, self._limit - self._entry.steps)

    def _total(self, others: tuple[Steps, ...], count: int, delta: float) -> float:
        own = Steps(self.noise_multiplier, self._entry.sample_rate, count)
        if delta <= self._slack:
            return math.inf
        return epsilon_of([*others, own], delta - self._slack, self.accountant)

    def _choose_noise(self, rate: float, given: float | None) -> float:
        if self._plan.epsilon is None:
            return positive("noise_multiplier", given)
        budget, cap = Budget(self._plan.epsilon, self._plan.delta), self._cap
        if cap and (budget.epsilon > cap.epsilon or budget.delta > cap.delta):
            raise PrivacyError(
                f"The run asks for the budget {budget}, over this site's max_budget {cap}. "
                "Ask for less."
            )
        with self._file.reading():
            earlier = self._file.runs.get(self._run)
        if earlier:  # `_catch_up` refuses it if its settings differ
            return earlier.noise_multiplier
        return calibrate(budget, rate, self._plan.steps, self.accountant)

    def _refresh(self) -> None:
        with self._file.reading():
            self._catch_up()

    def _catch_up(self) -> None:
        """Take in what others have recorded, another copy of this run included."""
        if self._revision == self._file.revision:
            return
        runs, unit = dict(self._file.runs), self._entry.unit
        if stored := runs.pop(self._run, None):
            self._check_same_run(stored, may_differ_in_noise=self._revision < 0)
            self._entry = stored._replace(steps=max(stored.steps, self._entry.steps))
        self._others = merged(entry.history for entry in runs.values() if entry.unit == unit)
        claims = [entry.claim for entry in runs.values() if entry.unit == unit]
        if (claimed := merged(entry.history for entry in claims)) != self._claims:
            self._claims, self._slack, self._fitting = claimed, total_slack(claims), None
        self._has_other_unit = any(e.claim.steps and e.unit != unit for e in runs.values())
        self._revision = self._file.revision

    def _check_same_run(self, stored: Entry, *, may_differ_in_noise: bool) -> None:
        before, now = _settings(stored), _settings(self._entry)
        if self._plan.epsilon and may_differ_in_noise:  # the one that calibrated first decides
            del now["noise_multiplier"]
        if changed := [name for name in now if before.get(name) != now[name]]:
            raise PrivacyError(
                f"The run {show(self._run)} was begun with other settings "
                f"({', '.join(changed)}). Restore them to go on with that run, or choose a new "
                "name, which spends a further budget."
            )

    def _admit(self) -> None:
        """Refuse a plan that the cap does not allow, or cut it if its noise was given."""
        if self._has_other_unit and not self._cap:
            warn(
                f"The ledger has runs of another unit. {MIXED_UNITS} The epsilon reported covers "
                f"only the runs per {self._entry.unit}."
            )
        if not self._cap or not self._unrecorded:
            return
        self._approve(self._cap, self._limit if self._plan.epsilon else self._entry.steps + 1)
        if self._fitting is not None and self._fitting < self._limit:
            warn(
                f"Only {self._fitting} of the {self._limit} steps planned fit within max_budget "
                f"{self._cap}, so the run will stop there. More noise would allow more steps."
            )
            self._limit = self._fitting

    def _claim(self, steps: int) -> None:
        with self._file.writing():
            self._catch_up()
            if steps := min(steps, self._unrecorded):
                if self._cap:
                    self._approve(self._cap, self._entry.steps + steps)
                self._record(steps)

    def _record(self, steps: int) -> None:
        entry = self._entry._replace(steps=self._entry.steps + steps)
        self._file.put(self._run, entry)
        self._entry, self._revision = entry, self._file.revision
        self._reserved += steps

    def _approve(self, cap: Budget, count: int) -> None:
        if self._has_other_unit:
            raise PrivacyError(
                f"This run is per {self._entry.unit}, and its ledger has runs of another unit, so "
                f"max_budget cannot be kept. {MIXED_UNITS} Keep to one unit in a ledger."
            )
        if self._fitting is None:
            self._fitting = self._most_steps(cap)
        if count > self._fitting:
            total = self._total(self._claims, count, cap.delta)
            raise PrivacyError(
                f"With what its ledger shows as spent already, this run would reach epsilon="
                f"{total:.4g} per {self._entry.unit}, over this site's "
                f"max_budget {cap}. Ask for a smaller epsilon, or for more noise."
            )

    def _most_steps(self, cap: Budget) -> int:
        def passes(count: int) -> bool:
            return not self._total(self._claims, count, cap.delta) <= cap.epsilon

        calibrated_within_cap = self._plan.epsilon and not self._claims
        if calibrated_within_cap or not passes(self._limit):
            return self._limit
        return bisect.bisect_left(range(1, self._limit), True, key=passes)


def _is_of(entry: str, run: str) -> bool:
    return entry == run or entry.startswith(f"{run}/evaluation/")


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name} must be one of {show_some(choices)}, not {show(value)}.")


def _checked_plan(steps: Any, epsilon: Any, noise: Any, delta: Any, accountant: Any) -> Plan:
    _check_choice("accountant", accountant, BOUNDING_ACCOUNTANTS)
    if (epsilon is None) == (noise is None):
        raise OptionError("Give exactly one of epsilon and noise_multiplier.")
    epsilon = None if epsilon is None else positive("epsilon", epsilon)
    return Plan(whole_number("steps", steps), epsilon, positive("delta", delta, 1), accountant)


def _settings(entry: Entry) -> dict[str, Any]:
    """Return what must not change when a run restarts."""
    fixed = ("noise_multiplier", "sample_rate", "unit", "kind")
    plan = entry.plan._asdict() if entry.plan else {}
    return {name: getattr(entry, name) for name in fixed} | plan
