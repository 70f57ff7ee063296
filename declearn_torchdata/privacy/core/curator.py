"""The only holder of a site's rows, and the only maker of numbers that leave it."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from ...errors import DataError, show
from ...sampling.entropy import KeyStream, derive_key, secret_key
from .accounting import Steps
from .budget import Code, Refusal, StudyBudget, charged, charged_steps
from .ledger_file import Account
from .masks import Keyring, Roster
from .noise import REACH, rounded_gaussian
from .queries import Query
from .rows import Cohort, Rows, Side
from .sums import GRID, Block, Outer, bounded_sum, size_of

MAX_VALUES = 2**22  # in one sum
_HALF_ROOM = 2**62 // GRID  # of an int64, for all sites' persons, and again for their noise
_VALUES_AT_ONCE = 2**17  # which stay in the processor's cache
_FEWEST_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Step:
    """A row weighs 1 / `max_rows`, or less if its person has more rows than that."""

    number: int
    share: float
    side: Side = "all"
    max_rows: int = 1


class Curator:
    """Releases noisy sums. Together they are μ-GDP for each person, whatever is asked.

    `key` is the site's secret for this run. `limit` is the share of the budget that it may use.
    Under the name of the last release, the same numbers are given again for free.
    """

    def __init__(
        self,
        cohort: Cohort,
        budget: StudyBudget,
        key: bytes,
        held_out: float,
        limit: float = 1,
        keyring: Keyring | None = None,
    ) -> None:
        if keyring and max(len(cohort), len(cohort.screened)) >= (
            most := _HALF_ROOM // len(keyring.sites)
        ):
            raise DataError(f"With shared noise, each of these sites has under {most:,} persons.")
        self._export = derive_key(key, "export", cohort.digest, repr(float(held_out)))
        budget.reserve(self._export.hex(), limit, keyring.honest if keyring else 1)
        cohort.hold_out(held_out, key)
        self._cohort, self._budget, self._keyring = cohort, budget, keyring
        self.tag = keyring.tag(self._export) if keyring else ""

    def release(self, name: str, step: Step, query: Query) -> np.ndarray:
        """Return the sum of the query's vectors, with its noise, in steps of the grid."""

        def make(account: Account) -> tuple[Account, np.ndarray]:
            account, multiplier = charged(account, step.share, step.side)
            total = exact_sum(self._cohort.side(step.side), query, step.max_rows)
            noise = rounded_gaussian(len(total), multiplier * GRID, GRID, KeyStream(secret_key()))
            return account, total + noise

        return self._budget.spend(name, make)

    def release_masked(
        self, name: str, step: Step, query: Query, roster: Roster, asked: bytes
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sum with this site's part of the noise, which must stay, and then under masks.

        `asked` spells out the study, the run, the step and the query.
        """
        if not ((keyring := self._keyring) and (honest := keyring.honest_in(roster))):
            raise Refusal(Code.BAD_REQUEST, "The server names too few sites, or false ones.")
        if (keyring.name, self.tag) not in roster:
            raise Refusal(
                Code.CHANGED_MACHINE,
                "The server knows this site with other rows, keys or arithmetic. Go on with the "
                "files, the machine and the version of NumPy with which it began the run.",
            )
        context = keyring.context(asked, roster)

        def make(account: Account) -> tuple[Account, np.ndarray]:
            account, multiplier = charged(account, step.share, step.side)
            part = multiplier / math.sqrt(honest)
            if len(roster) * (REACH * part + 2) >= _HALF_ROOM:
                raise Refusal(Code.BAD_REQUEST, "The server asks for a sum that could overflow.")
            # An own model need not give the same bits twice, so it has no part in a shared sum.
            rows = dataclasses.replace(self._cohort.side(step.side), own_model=None)
            total = exact_sum(rows, query, step.max_rows)
            stream = keyring.noise_stream(context, self._export, total)
            return account, total + rounded_gaussian(len(total), part * GRID, GRID, stream)

        values = self._budget.spend(name + context.hex(), make)
        return values, keyring.masked(values, context, roster)

    def train(
        self,
        name: str,
        share: float,
        rate: float,
        planned: int,
        wanted: int,
        dp_sgd: Callable[[Rows, Steps], np.ndarray],
    ) -> np.ndarray:
        """The one exception: a study's own torch model takes steps of `PrivateTrainer` here."""

        def make(account: Account) -> tuple[Account, np.ndarray]:
            account, steps = charged_steps(account, share, rate, planned, wanted)
            return account, dp_sgd(self._cohort.side("trained"), steps)

        return self._budget.spend(name, make)


def exact_sum(rows: Rows, query: Query, max_rows: int) -> np.ndarray:
    def total_of(chunk: Rows, blocks: list[Block]) -> np.ndarray:
        return bounded_sum(blocks, 1 / np.maximum(chunk.rows_of_person, max_rows))

    with np.errstate(all="ignore"):
        try:  # on no row at all, so that a refusal tells nothing of them
            blocks = query.contribute(none := rows.take(slice(0)))
            if not 0 < sum(map(size_of, blocks)) <= MAX_VALUES:
                raise ValueError(f"a sum has from 1 to {MAX_VALUES:,} values")
            total = total_of(none, blocks)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            message = f"The server's query does not fit this study: {show(str(error))}."
            raise Refusal(Code.BAD_REQUEST, message) from None
        width = max(len(b.right if isinstance(b, Outer) else b.values) for b in blocks)
        size = max(_VALUES_AT_ONCE // max(width, 20), _FEWEST_ROWS)
        # A short query must not be able to fill the memory.
        for chunk in rows.chunks(min(size, MAX_VALUES // max(width, query.widest, 1) or 1)):
            total += total_of(chunk, query.contribute(chunk))
    return total
