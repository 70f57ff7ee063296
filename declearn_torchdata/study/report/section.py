"""One analysis, as its template sees it."""

import math
from collections.abc import Sequence

from markupsafe import Markup

from ...errors import printable
from ..analyses.base import Analysis, outcome_of
from ..definition import Study
from . import figures
from .words import History, Row, measure_of


class Section:
    """`files` has the figures that the template has asked for, by the end of their name."""

    def __init__(
        self, study: Study, history: History, name: str, analysis: Analysis, rows: Sequence[Row]
    ) -> None:
        self._study, self._history = study, history
        self.name, self.analysis, self.rows = name, analysis, rows
        self.notes, self.curves = history["notes"].get(name, []), history["curves"].get(name, [])
        self.outcome, self.rule = outcome_of(study, getattr(analysis, "y", None))
        self.files: figures.Files = {}
        self._cells = {row[:3]: row for row in rows}
        self._levels = {
            f"{field}={level}": (field, level)
            for field, (_, rule) in study.fields.items()
            for level in [*rule.levels, "missing"]
        }

    def cell(self, measure: str, term: str, group: str) -> Row | None:
        return self._cells.get((measure, term, group))

    def fields(self) -> dict[str, dict[str, str]]:
        """Return each field that has a row, with the level that each of its terms names."""
        found: dict[str, dict[str, str]] = {}
        for row in (row for row in self.rows if row.term):
            field, level = self._levels.get(row.term, (row.term, ""))
            found.setdefault(field, {}).update({row.term: level} if level else {})
        return found

    def unit(self, field: str) -> str:
        return (field in self._study.fields and self._study.fields[field][1].unit) or ""

    def effect(self, term: str) -> str:
        """Say what a regression's term compares."""
        field, level = self._levels.get(term, (term, ""))
        if field not in self._study.fields:
            return term
        if (rule := self._study.fields[field][1]).levels:
            reference = rule.levels[0] if rule.reference is None else rule.reference
            return f"{field}: {level} vs {reference}"
        if level or not (rule.log or rule.per or rule.unit):
            return term
        if rule.log:
            return f"{field}, per doubling"
        return f"{field}, per {rule.per or 1:g} {rule.unit or ''}".strip()

    def forest(self, rows: Sequence[Row]) -> Markup:
        names = [self.effect(row.term) for row in rows]
        return self._shown(figures.forest(rows, names), "Forest plot")

    def survival(self) -> Markup:
        at_risk = [row for row in self.rows if row.measure == "at_risk"]
        time = f"Time ({self.rule.unit or self.rule.time})"
        return self._shown(
            figures.survival(time, self.rule.horizon, self.curves, at_risk), "Curves"
        )

    def learning(self, measure: str, title: str) -> Markup:
        points = [
            [entry["round"], *((entry[measure] or {}).get(k, math.nan) for k in Row._fields[3:])]
            for entry in self._history["rounds"]
            if measure in entry
        ]
        is_share = measure_of(measure).form == "share"
        return self._shown(figures.learning(title, is_share, points), f"{title} by round")

    def calibration(self, groups: Sequence[str], number: int) -> Markup:
        files = figures.calibration([point for point in self.curves if point[0] in groups])
        return self._shown(files, "Calibration plot", f"calibration-{number}.")

    def groupings(self) -> list[list[str]]:
        """Return the groups that have curves, field by field, in sets that fit one figure."""
        by_field: dict[str, list[str]] = {}
        for group in dict.fromkeys(point[0] for point in self.curves):
            by_field.setdefault(self._levels.get(group, ("",))[0], []).append(group)
        return [own[at : at + 6] for own in by_field.values() for at in range(0, len(own), 6)]

    def _shown(self, files: figures.Files, label: str, part: str = "") -> Markup:
        self.files |= {part + suffix: content for suffix, content in files.items()}
        svg = files["svg"].decode().partition("<svg ")[2]
        return Markup('<svg role="img" aria-label="{}" ').format(printable(label)) + Markup(svg)
