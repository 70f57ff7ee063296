"""`Schema.fit`: exact statistics of pooled data, which no epsilon covers."""

import collections
import copy
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..cohort.shaping import shape
from ..columns.cells import Cells
from ..errors import OptionError, show_some, warn
from ..sources.adapt import as_source
from ..sources.base import Source
from ..sources.combine import View
from .declaration import Declaration
from .declared import DeclaredLabel, Quantity
from .encode import NamedSchema
from .findings import Findings
from .options import HasOptions, Options, options_of
from .scan import complete_rows, each_chunk


@dataclasses.dataclass
class _Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of the distances from the mean

    def add(self, values: np.ndarray) -> None:
        if not len(values):
            return
        total, shift = self.count + len(values), float(values.mean()) - self.mean
        self.squares += len(values) * (float(values.var()) + shift**2 * self.count / total)
        self.count, self.mean = total, self.mean + shift * len(values) / total


def fitted(
    declared: dict[str, Any],
    datasets: Sequence[Any],
    columns: Mapping[str, Any] | None,
    tables: Mapping[str, Any] | None,
) -> dict[str, Any]:
    if not datasets:
        raise OptionError("fit needs at least one dataset.")
    table, unscaled = copy.deepcopy(declared), copy.deepcopy(declared)
    for entry in [*unscaled["x"].values(), *unscaled.get("y", {}).values()]:
        entry.pop("weights", None)
        if _is_scaled(entry):
            entry.update(centre=0, scale=1)
    moments: dict[tuple[str, str], _Moments] = collections.defaultdict(_Moments)
    counts = collections.defaultdict[str, collections.Counter[int]](collections.Counter)
    for data in datasets:
        own = options_of(data) if isinstance(data, HasOptions) else Options()
        source = as_source(data.dataset if isinstance(data, HasOptions) else data)
        names = own.columns if columns is None else columns
        found = shape(Declaration(unscaled), source, names, tables or own.tables, torch.float64)
        _measure(found.schema, found.source, moments, counts)
    for (role, name), seen in moments.items():
        if seen.count and _is_scaled(entry := table[role][name]):
            deviation = (seen.squares / seen.count) ** 0.5
            constant = deviation <= 1e-12 * abs(seen.mean)  # which keeps the scale that it had
            entry.update({"centre": seen.mean} | ({} if constant else {"scale": deviation}))
    for name, entry in table.get("y", {}).items():
        if entry.get("weights") == "balanced":
            entry["weights"] = _balanced(counts[name], list(entry["classes"]))
    return table


def _is_scaled(entry: Mapping[str, Any]) -> bool:
    """An array with no range, centre or scale is served as it is: it may hold ids."""
    is_array = entry.keys() & {"shape", "size", "encoder"}
    if is_array and not entry.keys() & {"range", "centre", "scale"}:
        return False
    return not entry.keys() & {"categories", "classes", "time"} and not entry.get("count")


def _measure(
    bound: NamedSchema,
    source: Source,
    moments: dict[tuple[str, str], _Moments],
    counts: Mapping[str, collections.Counter[int]],
) -> None:
    findings = Findings(bound.absent)
    if dropping := [field for field in bound.fields if field.missing == "drop"]:
        with warnings.catch_warnings(action="ignore"):  # nothing is dropped from any batch here
            source = View(source, complete_rows(source, dropping)[0])
    for field, fetched in each_chunk(source, bound.fields, findings):
        column = field.encode(fetched)
        if column is None or not isinstance(field, Quantity | DeclaredLabel):
            continue
        values = torch.as_tensor(Cells.of(column, fetched.where).values).cpu().numpy()
        if isinstance(field, DeclaredLabel):
            counts[field.name].update(values.tolist())
        else:
            cells = Cells.of(*field.read(fetched._replace(findings=Findings())))
            moments[field.role, field.name].add(values[~field.find_missing(cells)])
    findings.refuse()


def _balanced(counts: collections.Counter[int], classes: list[Any]) -> list[float]:
    if unseen := [name for code, name in enumerate(classes) if not counts[code]]:
        warn(f"The data has no row of {show_some(unseen)}, which gets the rarest class's weight.")
    rarest = min(counts.values())
    return [rarest / (counts[code] or rarest) for code in range(len(classes))]
