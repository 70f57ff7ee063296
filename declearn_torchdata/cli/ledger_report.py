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
        | {"epsilon_alone": total_epsilon([entry], delta, alone=True)}
        | {"reserved": total_epsilon([entry.claim], delta) if entry.claim is not entry else None}
        | {key: value for key, value in entry._asdict().items() if key not in ("plan", "account")}
        for name, entry in entries.items()
    ]
    spent = [entry for entry in entries.values() if entry.steps]
    is_shared = any(entry.alone != entry for entry in spent)
    alone = whole and (total_epsilon(spent, delta, alone=True) if is_shared else whole.epsilon)
    if as_json:
        epsilon, unit = (whole.epsilon, whole.unit) if whole else (None, None)
        content = {"epsilon": epsilon, "epsilon_alone": alone, "delta": delta, "unit": unit}
        return json.dumps(content | {"by_unit": totals, "runs": runs}, indent=1)
    rows = [["run", "began", "steps", "ε", ""]] + [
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
    ) + is_shared * (
        f"\nThat trusts other sites to add their part of a shared noise. From this site's own "
        f"noise alone, ε={alone:.2f}."
    )
