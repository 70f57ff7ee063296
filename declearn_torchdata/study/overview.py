"""An export's numbers in its own units, for the site's eyes alone. Nothing here is sent."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from ..cohort.shaping import Shaped
from ..errors import show
from ..schema.declaration import cohort_of
from ..schema.declared import Quantity
from ..schema.findings import Findings
from ..schema.outcomes import Amount, Pair
from ..schema.rules import Rule
from ..schema.scan import fetch
from ..schema.schema import Schema
from .definition import Study
from .export import Encoded, Export, encode, flow_of


def overview(study: Study, export: Export) -> Iterator[str]:
    """Yield the lines that `inspect` shows, or refuse an export that does not fit."""
    shaped = export.shaped(study.schema)
    found = encode(study.schema, shaped)
    if any(map(study.factory_of, study.analyses)):
        from .held_models import HeldModels  # late, since DP-SGD is slow to import

        HeldModels(study, found.columns)
    whose = "each protected as a person of its own"
    if found.persons is not None:
        whose = f"of {len(np.unique(found.persons)):,} persons"
    yield f"The export fits {show(study.name)}: {len(found.kept):,} rows, {whose}."
    if any(cohort_of(study.schema)):
        yield from _cohort_in_words(study.schema, shaped, found)
    for title, listed in outcomes_in_words(study.outcomes, found.columns):
        yield f"{title} (shown here only): {listed}."
    if lines := list(_numbers_in_words(shaped)):
        yield "Numbers (shown here only). Check that their units are the study's:"
        yield from (f"  {line}" for line in lines)


def _cohort_in_words(schema: Schema, shaped: Shaped, found: Encoded) -> Iterator[str]:
    (keep, row), unit = cohort_of(schema), "rows" if found.persons is None else "persons"
    yield f"The cohort (shown here only), from {len(found.stages):,} {unit}:"
    lines = [
        f"  {step}: removes {(found.stages == at).sum():,}, leaves {(found.stages > at).sum():,}"
        for at, step in enumerate(flow_of(schema))
    ]
    for which, name in row.items():
        rows = (shaped.passed >= len(keep)).sum()
        others = f"leaves out {rows - len(shaped.source):,} of {rows:,} rows"
        lines.insert(-1, f"  each person's {which} row by {name}: {others}")
    yield from lines


def outcomes_in_words(
    outcomes: Mapping[str, Rule], columns: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, str]]:
    """Yield a title and the counts for each outcome that has any, from a curator's columns."""
    for name, rule in outcomes.items():
        values = columns[f"y.{name}"].ravel()
        if rule.levels:
            counts = zip(rule.levels, np.bincount(values, None, len(rule.levels)), strict=True)
            listed = ", ".join(f"{level}: {int(count):,}" for level, count in counts)
            yield f"Rows by {name}" + (f" up to {rule.horizon:g}" if rule.time else ""), listed
        elif rule.count:
            exposure = f" and {columns[f'exposure.{name}'].sum(dtype=float):,.1f} {rule.exposure}"
            total = f"{values.sum(dtype=float):,.0f} in {len(values):,} rows"
            yield f"Total of {name}", total + exposure * bool(rule.exposure)


def _numbers_in_words(shaped: Shaped) -> Iterator[str]:
    """Yield a line for each single number, as it is before any row is dropped or clipped."""
    bound, source, *_ = shaped
    parts = [p for f in bound.fields for p in ([f.first, f.second] if isinstance(f, Pair) else [f])]
    fields = [f for f in parts if isinstance(f, Quantity) and not f.rule.shape]
    if not fields:
        return
    fetched = fetch(source, fields, np.arange(len(source)), Findings())
    for field in fields:
        whole = dataclasses.replace(field.rule, range=None, log=False)
        values = dataclasses.replace(field, rule=whole).encode(fetched)
        if not torch.is_tensor(values):  # a row that is dropped may hold anything
            continue
        missing = field.missing_rows(fetched)
        facts = [f"{len(missing):,} missing"]
        if len(present := np.delete(values.cpu().numpy(), missing, axis=0)):
            low, median, high = np.quantile(present, [0, 0.5, 1])
            facts.insert(0, f"lowest {low:g}, median {median:g}, highest {high:g}")
            if (bounds := field.rule.range) and not bounds[0] <= median <= bounds[1]:
                facts[-1] += (
                    f". Most lie outside {list(bounds)}: is a factor needed in --site-file?"
                )
        unit = f" ({field.rule.unit})" if field.rule.unit else ""
        part = f"{field.noun} of " if isinstance(field, Amount) else ""
        yield f"{part}{field.name}{unit}: {', '.join(facts)}"
