"""A curator's columns, made up from a schema and a few guesses. The fields are independent."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy import special

from ..errors import OptionError, show, show_some
from ..schema.rules import Rule
from .definition import SITE, Study
from .report.words import count, number


@dataclasses.dataclass(frozen=True)
class Guesses:
    """`rates` are by field and level. With no level, one is of the last level, or a mean count."""

    persons: Sequence[int]
    rates: Mapping[tuple[str, str | None], float] = dataclasses.field(default_factory=dict)
    sds: Mapping[str, float] = dataclasses.field(default_factory=dict)


class MadeUp:
    def __init__(self, study: Study, guesses: Guesses) -> None:
        self._study, self._guesses = study, guesses
        self._fields = {
            name: field
            for name, field in study.fields.items()
            if field[0] != SITE and not field[1].shape
        }
        if len(guesses.persons) != len(study.sites):
            raise OptionError(
                f"--persons needs {count(len(study.sites), 'number')}, one for each of "
                f"{show_some(study.sites, 64)}, and has {len(guesses.persons)}."
            )
        for name, level in guesses.rates:
            rated = [n for n, (_, rule) in self._fields.items() if rule.levels or rule.count]
            if name not in rated:
                raise OptionError(
                    f"--rate names {show(name)}, which is no category, class, event or count. "
                    f"The study has {show_some(rated) or 'none'}."
                )
            if level is not None and level not in (levels := self._fields[name][1].levels):
                fix = f"It has {show_some(levels)}" if levels else "Give its mean alone"
                raise OptionError(f"--rate: {show(name)} has no level {show(level)}. {fix}.")
        numbers = [n for n, (_, rule) in self._fields.items() if not rule.levels]
        if odd := [name for name in guesses.sds if name not in numbers]:
            raise OptionError(
                f"--sd names {show(odd[0])}, which is no number. The study has "
                f"{show_some(numbers) or 'none'}."
            )
        self._shares = {n: self._shares_of(n, r) for n, (_, r) in self._fields.items() if r.levels}

    def in_words(self) -> Iterator[str]:
        sizes = zip(self._study.sites, self._guesses.persons, strict=True)
        yield f"Persons: {', '.join(f'{size:,} at {site}' for site, size in sizes)}."
        yield (
            "Each person has one row, no number is missing, and the fields are independent. "
            "Related or skewed fields give other widths, and a model that predicts well has "
            "narrower ones."
        )
        for name, (_, rule) in self._fields.items():
            if rule.time:
                share = self._shares[name][1]
                yield f"{name}: {share:.1%} have the event, and the others reach the horizon."
            elif rule.levels:
                shares = zip(rule.levels, self._shares[name], strict=True)
                listed = [f"{level} {share:.1%}" for level, share in shares if share]
                yield f"{name}: {', '.join(listed[:10])}{', and so on' * (len(listed) > 10)}."
            elif rule.count:
                mean, sd = self._count_of(name, rule)
                yield f"{name}: a mean of {number(mean)} and an SD of {number(sd)}."
            else:
                centre, spread = map(number, self._normal_of(name, rule))
                after = " after the log" * rule.log
                yield f"{name}: a mean of {centre} and an SD of {spread}{after}."

    def columns(self, rows: int, draws: np.random.Generator) -> dict[str, np.ndarray]:
        def quantiles() -> np.ndarray:
            """Even steps, so that even a rare level has its share of the rows."""
            return (draws.permutation(rows) + 0.5) / rows

        def codes(shares: Sequence[float] | np.ndarray) -> np.ndarray:
            return np.searchsorted(np.cumsum(shares)[:-1] / np.sum(shares), quantiles())

        columns = {SITE: codes(self._guesses.persons)}
        for key, rule in self._study.fields.values():
            if rule.shape:
                columns[key] = draws.standard_normal((rows, *rule.shape), np.float32)
        for name, (key, rule) in self._fields.items():
            low, high = rule.range or (-math.inf, math.inf)
            if rule.horizon:
                hazard = -math.log1p(-min(self._shares[name][1], 1 - 1e-9)) / rule.horizon
                times = -np.log(quantiles()) / max(hazard, 1e-200)
                columns[key] = (times <= rule.horizon).astype(int)
                columns[f"time.{name}"] = np.minimum(times, rule.horizon)
            elif rule.levels:
                columns[key] = codes(self._shares[name])
            elif rule.count:
                mean, sd = self._count_of(name, rule)
                chance = min(mean / sd**2, 1 - 1e-6)  # near 1, the counts are Poisson
                counts = draws.negative_binomial(mean * chance / (1 - chance), chance, rows)
                columns[key] = counts.astype(float).clip(low, high)
                columns[f"exposure.{name}"] = np.ones(rows)
            else:
                centre, sd = self._normal_of(name, rule)
                ends = (0, math.log1p(high - low)) if rule.log else (low, high)
                columns[key] = (centre + sd * special.ndtri(quantiles())).clip(*ends)
        return columns

    def _shares_of(self, name: str, rule: Rule) -> np.ndarray:
        """The listed levels that have no rate share what is left equally."""
        listed = len(rule.categories or rule.levels)
        shares, is_open = np.zeros(len(rule.levels)), np.arange(len(rule.levels)) < listed
        for (field, level), rate in self._guesses.rates.items():
            if field == name:
                code = listed - 1 if level is None else rule.levels.index(level)
                shares[code], is_open[code] = rate, False
        if (left := 1 - shares.sum()) < -1e-9 or (left > 1e-9 and not is_open.any()):
            raise OptionError(
                f"--rate: the shares of {show(name)} add up to {shares.sum():g}. They must make 1 "
                "with those that are left out, so write 4% as 0.04."
            )
        return shares + is_open * max(left, 0) / max(is_open.sum(), 1)

    def _count_of(self, name: str, rule: Rule) -> tuple[float, float]:
        low, high = rule.range or (0, 6)
        mean = self._guesses.rates.get((name, None), low + (high - low) / 6)
        return mean, max(self._guesses.sds.get(name, 0), mean**0.5)

    def _normal_of(self, name: str, rule: Rule) -> tuple[float, float]:
        """Return a mean and an SD, which are after the log if the field has one."""
        for model in self._study.models.values():  # new persons are likely to resemble its own
            known = model.study.fields.get(name, ("", rule))[1]
            rule = known if (known.range, known.log) == (rule.range, rule.log) else rule
        (centre, scale), sd = rule.scaling, self._guesses.sds.get(name)
        if sd and rule.log:  # the log-normal law that has this SD
            sd = math.log((1 + math.hypot(1, 2 * sd * math.exp(-centre))) / 2) ** 0.5
        return centre, sd or rule.scale or scale / 3
