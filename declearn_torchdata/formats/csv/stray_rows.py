"""Warn of lines that fit the table, but are unlikely to be rows of data."""

import re

import pyarrow.compute as pc

from ...errors import option, show, warn
from .cells import TextColumns

_SUMMARY = re.compile(r"(grand )?totals?:?|sum|average|mean|\(\d+ rows?( affected)?\)", re.I)


def warn_of_stray_rows(cells: TextColumns, title: str) -> None:
    _, columns, lines, _ = cells

    def row(at: int) -> list[str]:
        return [column[at].as_py().strip() for column in columns]

    def served(at: int, what: str, fix: str) -> None:
        warn(f"Line {lines[at]} of {title} {what}, and is served like any other. {fix}.")

    label = next(filter(None, row(-1)), "")
    if _SUMMARY.fullmatch(label) and not any(pc.index(c[:-1], label).as_py() >= 0 for c in columns):
        served(-1, f"starts with {show(label)}", "If it sums up the rows above, delete it")
    if len(columns) > 1 and not "".join(row(0)).strip("-=:"):
        served(0, "holds only dashes", f"If it is no data, pass {option('units_row', True)}")
