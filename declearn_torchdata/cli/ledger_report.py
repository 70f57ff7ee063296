"""The `ledger` command's report."""

import json
from pathlib import Path
from typing import Any

from ..errors import OptionError, printable, show, show_some
from ..privacy.core.budget import close
from ..privacy.core.ledger import MIXED_UNITS, Ledger, entries_of, total_epsilon

_USUAL_DELTA = 1e-5


def give_up(path: Path, run: str) -> None:
    if run not in (entries := entries_of(ledger := Ledger(path))):
        raise OptionError(f"The ledger has no run {show(run)}. It has {show_some(entries)}.")
    close(ledger, run)


def describe(path: Path, delta: float | None, *, as_json: bool) -> str:
    entries = entries_of(ledger := Ledger(path))
    if delta is None:
        delta = min((e.plan.delta for e in entries.values() if e.plan), default=_USUAL_DELTA)
    units = dict.fromkeys(entry.unit for entry in entries.values() if entry.steps)
    whole = None if len(units) > 1 else ledger.spent(delta)
    totals = {
        unit: whole.epsilon
        if whole
        else total_epsilon([e for e in entries.values() if e.unit == unit], delta)
        for unit in units
    }
    runs: list[dict[str, Any]] = [
        {"name": name, "epsilon": total_epsilon([entry], delta)}
        | {"reserved": total_epsilon([entry.claim], delta) if entry.claim is not entry else None}
        | {key: value for key, value in entry._asdict().items() if key not in ("plan", "account")}
        for name, entry in entries.items()
    ]
    if as_json:
        epsilon, unit = (whole.epsilon, whole.unit) if whole else (None, None)
        content = {"epsilon": epsilon, "delta": delta, "unit": unit, "by_unit": totals}
        return json.dumps(content | {"runs": runs}, indent=1)
    rows = [["run", "began", "steps", "ε alone", ""]] + [
        [printable(r["name"]), printable(r["time"] or ""), str(r["steps"]), f"{r['epsilon']:.2f}"]
        + [f"unfinished: reserves ε={r['reserved']:.2f}" if r["reserved"] else ""]
        for r in runs
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if whole is None:
        apart = "; ".join(f"those per {unit} spent ε={spent:.2f}" for unit, spent in totals.items())
        return f"{table}\n\nOf these runs, at δ={delta:g}, {apart}. {MIXED_UNITS}"
    return (
        f"{table}\n\nIn all: ε={whole.epsilon:.2f} at δ={delta:g}, per {whole.unit}. Runs together "
        "cost less than the sum of their ε."
    )
