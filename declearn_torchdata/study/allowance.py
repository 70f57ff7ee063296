"""One site's budget for one run: the noise of each phase, so that all of them together fit ε."""

import dataclasses
import math
from collections.abc import Sequence

from ..errors import PrivacyError
from ..privacy.core.accounting import Budget, Steps, calibrate, epsilon_of
from ..privacy.core.accounting.calibration import calibrate_beside
from ..privacy.core.ledger import MIXED_UNITS, Ledger, entries_of
from ..privacy.sgd.accountant import RunAccountant
from .evaluation import Evaluation
from .file import Study
from .recipe import Recipe
from .scaling import Scaling


@dataclasses.dataclass(frozen=True)
class Plan:
    """What every party derives from the study and from the sizes of the sites at its start."""

    study: Study
    recipe: Recipe
    persons: int
    releases: dict[str, Steps]

    @classmethod
    def of(cls, study: Study, sizes: Sequence[int]) -> "Plan":
        recipe, stages = Recipe.of(study, sizes), Scaling(study.schema).stages
        shares = {"statistics": (stages, recipe.statistics_share)} if stages else {}
        for name, (count, part) in Evaluation(study, sum(sizes)).releases.items():
            shares[name] = count, part * recipe.evaluation_share
        whole = calibrate(Budget(study.epsilon, study.delta), 1.0, 1, "prv")
        releases = {
            name: Steps(whole * math.sqrt(count / share), 1.0, count)
            for name, (count, share) in shares.items()
        }
        return cls(study, recipe, sum(sizes), releases)

    def phases(self, persons: int) -> dict[str, Steps]:
        """Return a site's phases in the order in which they end. Training gets what is left."""
        rate = self.recipe.batch_size(persons) / persons
        steps = self.study.rounds * self.recipe.steps_per_round
        budget = Budget(self.study.epsilon, self.study.delta)
        noise = calibrate_beside(tuple(self.releases.values()), budget, rate, steps)
        before = {name: plan for name, plan in self.releases.items() if name == "statistics"}
        return before | {"training": Steps(noise, rate, steps)} | self.releases


class Allowance:
    """Every phase is charged to every person, whether held out or trained on.

    So the ledger's total holds however this study and later ones split the persons.
    """

    def __init__(
        self, plan: Plan, persons: int, ledger: Ledger, run: str, cap: Budget | None
    ) -> None:
        self.phases, self.ledger, self.cap = plan.phases(persons), ledger, cap
        self._study, self._run = plan.study, run
        if cap:
            self._check_cap(cap)
        self.spending = {
            phase: RunAccountant(
                ledger,
                run=self.entry(phase),
                unit=plan.study.unit,
                rate=rate,
                steps=steps,
                delta=plan.study.delta,
                epsilon=None,
                noise_multiplier=noise,
                accountant="prv",
                cap=cap,
                kind=phase if phase in ("statistics", "training") else "evaluation",
            )
            for phase, (noise, rate, steps) in self.phases.items()
        }

    def entry(self, phase: str) -> str:
        return f"{self._run}/{phase}"

    def spent(self) -> float:
        """Return the ε of this run alone."""
        entries = entries_of(self.ledger)
        history = [entries[self.entry(phase)].history for phase in self.phases]
        # What holds for the whole plan holds for a part, whose own bound may be a looser one.
        return min(epsilon_of(history, self._study.delta, "prv"), self._study.epsilon)

    def _check_cap(self, cap: Budget) -> None:
        """Refuse now a study that the cap would stop half-way."""
        own = set(map(self.entry, self.phases))
        others = [e for run, e in entries_of(self.ledger).items() if e.steps and run not in own]
        if any(entry.unit != self._study.unit for entry in others):
            raise PrivacyError(f"The site's ledger has runs of another unit. {MIXED_UNITS}")
        history = [*(entry.history for entry in others), *self.phases.values()]
        if (total := epsilon_of(history, cap.delta, "prv")) > cap.epsilon:
            raise PrivacyError(
                f"With this study the site's ledger would reach epsilon={total:.3g}, over its cap "
                f"of {cap.epsilon:g}. Agree on a smaller epsilon."
            )
