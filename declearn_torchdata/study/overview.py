"""An export's numbers in its own units, for the site's eyes alone. Nothing here is sent."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from ..schema.declared import Quantity
from ..schema.findings import Findings
from ..schema.outcomes import Amount, Pair
from ..schema.rules import Rule
from ..schema.scan import fetch
from ..schema.schema import Schema
from .export import Export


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


def numbers_in_words(schema: Schema, export: Export) -> Iterator[str]:
    """Yield a line for each single number, as it is before any row is dropped or clipped."""
    bound, source, *_ = export.shaped(schema)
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
        unit = f" ({field.rule.unit})" if field.rule.unit else ""
        part = f"{field.noun} of " if isinstance(field, Amount) else ""
        yield f"{part}{field.name}{unit}: {', '.join(facts)}"
