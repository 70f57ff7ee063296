"""A plan as lines for a terminal, and as the page that is signed before the run."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path

from ...errors import printable
from ...schema.schema import person_of
from ..analyses import analyses_of
from ..definition import Study
from ..plan import Plan, Width, with_shared_noise
from .render import render
from .sharing import guarantee_of, own_noise
from .words import measure_of, number

_LEGEND = (
    "These are the widths to expect of 95% intervals, from end to end. For a ratio, ×1.5 means "
    "that the high end is 1.5 times the low end. Of several groups, the widest is shown."
)


def protocol(study: Study, plan: Plan, file: Path) -> str:
    files = filter(None, [file, study.factory_file])
    return render(
        "protocol.html",
        study,
        plan=plan,
        digests={one.name: hashlib.sha256(one.read_bytes()).hexdigest() for one in files},
        person=person_of(study.schema),
        analyses=analyses_of(study),
        tables=_tables(study, plan),
        legend=_LEGEND,
    )


def plan_in_words(study: Study, plan: Plan) -> Iterator[str]:
    yield "No data was read. The plan rests on these guesses, which --rate and --sd change:"
    yield from (f"  {printable(guess)}" for guess in plan.guesses)
    yield f"\nThe budget of ε={study.epsilon:g} is split in these shares:"
    yield from (f"  {share:6.1%}  {part}" for part, share in plan.budget.items())
    if study.honest_sites:
        yield f"\nThe noise is shared. {guarantee_of(study)}\n{own_noise(study)}"
    yield f"\n{_LEGEND}"
    shared = with_shared_noise(study)
    for name, lines in _tables(study, plan, if_shared=bool(shared)).items():
        yield f"\n{name}:"
        cells = [list(map(printable, line)) for line in lines]
        sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
        yield from ("  " + "  ".join(map(str.ljust, line, sizes)).rstrip() for line in cells)
    if shared:
        keys = f"honest_sites = {shared.honest_sites}"
        keys += f" and min_sites = {shared.min_sites}" * (shared.min_sites != study.min_sites)
        yield f'\n"If shared" is with {keys}, under which the sites share their noise.'
        yield f"Then {guarantee_of(shared)}\n{own_noise(shared)}"


def _tables(study: Study, plan: Plan, if_shared: bool = False) -> dict[str, list[list[str]]]:
    head = ["Measure", "Term", "Group", f"At ε={study.epsilon:g}", "Without noise"]
    head += ["If shared"] * if_shared
    tables = {}
    for name, widths in plan.widths.items():
        alike: dict[tuple[str, str], list[Width]] = {}
        for one in (one for one in widths if one.width):  # the rest is known beforehand
            alike.setdefault(one[:2], []).append(one)
        widest = [max(groups, key=lambda one: one.width) for groups in alike.values()]
        tables[name] = [head] + [
            [measure_of(measure).title, term, group, *(_spelt(measure, end) for end in both)]
            + ([_spelt(measure, shared)] if if_shared and shared is not None else [])
            for measure, term, group, *both, shared in widest
        ]
    return tables


def _spelt(measure: str, width: float) -> str:
    form = measure_of(measure).form
    if width > (100 if form == "ratio" else 1e300):
        return "not bounded"
    if form == "ratio":
        return f"×{math.exp(width):.{3 if width < 0.1 else 2}f}"
    return f"{100 * width:.1f} points" if form == "share" else number(width)
