"""The `inspect` command's report."""

import collections
import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..batching import timing
from ..batching.plan import BatchPlan, make_plan
from ..columns.tree import children, is_branch, leaves
from ..errors import DataError, DataTypeError, printable
from ..pipes.pipe import Pipe
from ..schema.declaration import rules_of
from ..schema.options import HasOptions
from ..sources.adapt import as_source
from ..sources.combine import View
from ..specs.describe import describe, own_specs
from ..specs.description import Description, as_dict, description_of, summary, to_json
from .loading import open_to_serve, padding, serving_options
from .options import DataOptions

_SECONDS_TO_TIME = 1.0
_SECONDS_TO_COUNT = 3.0
_WORTH_CACHING = 1.2
_MAX_CLASSES = 50
_LONGEST_CELL = 400


class _Served(NamedTuple):
    specs: Description
    plan: BatchPlan
    raw: Any
    plan_for: Callable[[Pipe], BatchPlan]  # serves other rows in the same way


def _serve(path: str, options: DataOptions) -> _Served:
    """Make a plan and no `TorchDataset`, since declearn takes seconds to load."""
    data: Any = open_to_serve(path, options)
    if isinstance(data, HasOptions):
        return _already_served(data)
    chosen, pad = serving_options(path, options), padding(options)

    def plan_for(rows: Any) -> BatchPlan:
        return make_plan(as_source(rows), chosen, pad)

    plan = plan_for(data)
    specs = description_of(as_dict(describe(plan)) | own_specs(data, len(plan)))
    return _Served(specs, plan, data, plan_for)


def _already_served(data: Any) -> _Served:
    from ..dataset import plan_of, with_rows

    specs = description_of(data.get_data_specs())
    return _Served(specs, plan_of(data), data.dataset, lambda rows: plan_of(with_rows(data, rows)))


def run(path: str, options: DataOptions, batch_size: int, *, as_json: bool) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # the user's prints would spoil the JSON
        served = _serve(path, options)
    if as_json:
        print(to_json(served.specs))
        return
    plan, console = served.plan, Console(highlight=False)
    batch_size = min(batch_size, len(plan))
    batch = plan.read(np.arange(batch_size))
    _section(console, "Specs", summary(served.specs).items())
    parts = zip("Xyw", batch, strict=True)
    _section(console, "A batch", (row for name, part in parts for row in _fields(name, part)))
    if _has_classes(plan, batch[1]):
        _section(console, "Class counts (shown here only)", _class_counts(plan))
    elif counts := list(_outcome_counts(plan)):
        _section(console, "Outcomes (shown here only)", counts)
    _section(console, f"Speed, at batch size {batch_size}", _speed(served, batch_size))


def _section(console: Console, title: str, rows: Iterable[tuple[str, ...]]) -> None:
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        cells = (
            cell if len(cell) < _LONGEST_CELL else cell[:_LONGEST_CELL] + "..." for cell in row
        )
        table.add_row(*(Text(printable(cell)) for cell in cells))  # Text: never read as markup
    for column in table.columns:
        column.overflow = "fold"
    console.print(Text(title, style="bold"), table, "", sep="")


def _fields(name: str, value: Any) -> Iterator[tuple[str, ...]]:
    if is_branch(value):
        for key, part in children(value):
            yield from _fields(f"{name}[{key}]", part)
    elif hasattr(value, "shape"):
        yield name, str(tuple(value.shape)), str(value.dtype).removeprefix("torch.")
    else:
        yield name, "None" if value is None else type(value).__name__


def _has_classes(plan: BatchPlan, labels: Any) -> bool:
    if not torch.is_tensor(labels) or labels.numel() != len(labels):
        return False
    return not plan.needs_rows and bool(plan.schema.label or not labels.is_floating_point())


def _while_there_is_time(plan: BatchPlan) -> Iterator[np.ndarray]:
    order = np.random.default_rng(0).permutation(len(plan))
    done, deadline = 0, time.time() + _SECONDS_TO_COUNT
    while done < len(order) and time.time() < deadline:
        yield (indices := order[done : 2 * done + 16])
        done += len(indices)


def _outcome_counts(plan: BatchPlan) -> Iterator[tuple[str, ...]]:
    rules = rules_of(plan.schema.declared, "y") if plan.schema.declared else {}
    counted = {n: rule for n, rule in rules.items() if rule.kind in ("classes", "time", "count")}
    if not counted or plan.needs_rows:
        return
    from ..study.export import outcome_columns  # late, since it loads SciPy
    from ..study.overview import outcomes_in_words

    chunks = [list(leaves(plan.read(indices)[1])) for indices in _while_there_is_time(plan)]
    served = dict(zip(rules, zip(*chunks, strict=True), strict=True))
    for name, rule in counted.items():
        values = torch.cat(served[name]).numpy(force=True)
        yield from outcomes_in_words({name: rule}, outcome_columns(name, rule, values))
    if len(values) < len(plan):
        yield (f"among {len(values):,} random samples",)


def _class_counts(plan: BatchPlan) -> Iterator[tuple[str, ...]]:
    declared = plan.schema.label
    counts = collections.Counter(dict.fromkeys(declared.labels if declared else (), 0))
    done = 0
    for indices in _while_there_is_time(plan):
        counts.update(plan.labels(indices).flatten().tolist())
        done += len(indices)
    names = dict(enumerate(plan.class_names))
    for label in sorted(counts.keys() | names.keys())[:_MAX_CLASSES]:
        yield str(names.get(label, label)), f"{counts[label]:,}", f"{counts[label] / done:.1%}"
    if len(counts) > _MAX_CLASSES:
        yield (f"and {len(counts) - _MAX_CLASSES} more",)
    if done < len(plan):
        yield (f"among {done:,} random samples",)


def _speed(served: _Served, batch_size: int) -> Iterator[tuple[str, ...]]:
    plan = served.plan
    spent = timing.time_stages(plan, batch_size, _SECONDS_TO_TIME)
    by_row = timing.reads_row_by_row(plan)
    yield "rows per second", f"{spent.rows_per_second:,.0f}, in one process"
    yield "fetching", f"{spent.fetching / spent.total:.0%}" + ", row by row" * by_row
    yield "your transforms", f"{spent.transforms / spent.total:.0%}"
    yield "collation", f"{spent.collation / spent.total:.0%}"
    if by_row:
        try:
            first = np.arange(batch_size) if plan.kept is None else plan.kept[:batch_size]
            sample = Pipe(View(as_source(served.raw), first)).cache()
            cached = timing.time_stages(served.plan_for(sample), batch_size, _SECONDS_TO_TIME)
        except (DataError, DataTypeError) as error:
            yield "with cache()", f"not possible yet: {error}"
            return
        gain = cached.rows_per_second / spent.rows_per_second
        yield (
            "with cache()",
            f"{cached.rows_per_second:,.0f} rows per second, {gain:,.1f} times as fast, measured "
            f"on {batch_size} cached rows."
            + " Use Pipe(dataset).cache(), before any random transform."
            * (gain > _WORTH_CACHING),
        )
