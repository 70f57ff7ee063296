"""A finished study: its results, its model, and the folder that holds them."""

import dataclasses
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from .. import storage
from . import run_folder, scoring
from .definition import Study
from .history import history_of
from .methods.scaling import Scaling
from .models import build_model, load_weights
from .report.page import report
from .results import Estimate, Figure, StudyResult
from .site_file import read_site_file

_TEXTS, _NUMBERS = ["measure", "term", "group"], ["estimate", "low", "high"]


class Run:
    """A finished study, from `run_study` or `load_run`.

    Attributes
    ----------
    results:
        A DataFrame for each analysis, by its name. docs/topics/study.md lists the columns, and
        docs/topics/analyses.md and docs/topics/prediction.md the rows.
    module:
        The trained torch model in eval mode, or None if the study has no prediction. It takes
        encoded inputs, as docs/guides/deploying-a-model.md shows.
    history:
        What `history.json` holds: the sites, the rounds, the budget and the notes.
    """

    def __init__(
        self,
        study: Study,
        history: dict[str, Any],
        results: dict[str, pd.DataFrame],
        module: nn.Module | None,
    ) -> None:
        self._study, self.history, self.results, self.module = study, history, results, module

    def predict(
        self,
        data: Any,
        *,
        keep: Sequence[str] = (),
        columns: Mapping[str, Any] | None = None,
        tables: Mapping[str, Any] | None = None,
        site_file: str | os.PathLike[str] | None = None,
        **read_options: Any,
    ) -> pd.DataFrame:
        """Apply the study's model to raw data. The arguments and the result are `predict`'s."""
        site = read_site_file(site_file, self._study.schema)
        return scoring.score(
            self._study, self.module, data, keep, columns, tables, read_options, site
        )


def run_of(study: Study, name: str, result: StudyResult) -> Run:
    """Another party's numbers can fill in the schema, the weights and the tables, and no more."""
    fitted = Scaling(study.schema).statistics(result.estimate).schema
    module, training = None, result.prediction and result.prediction.training
    if training:
        module = build_model(study)[0].eval()
        if study.factory:
            load_weights(module, training.state["weights"])
        else:
            module.load_state_dict({k: torch.tensor(v) for k, v in training.state.items()})
    tables = {title: _frame(result.results[title].table) for title in study.analyses}
    history = history_of(study, name, result)
    return Run(dataclasses.replace(study, schema=fitted), history, tables, module)


def _frame(table: list[Estimate]) -> pd.DataFrame:
    rows = [(*row[:3], *(row.figure or [None] * 3)) for row in table]
    return pd.DataFrame(rows, columns=_TEXTS + _NUMBERS).astype(dict.fromkeys(_NUMBERS, float))


def save_run(run: Run, folder: Path) -> None:
    (folder / run_folder.RESULTS).mkdir(parents=True, exist_ok=True)
    # The history comes first, since it says whose folder this is.
    storage.write_json(folder / run_folder.HISTORY, run.history)
    for name, frame in run.results.items():
        scoring.write_csv(frame, text := io.StringIO())
        run_folder.write(folder / run_folder.RESULTS / f"{name}.csv", text.getvalue().encode())
    html, figures = report(run._study, run.history, run.results, run.module)
    for name, content in figures.items():
        (folder / run_folder.FIGURES).mkdir(exist_ok=True)
        run_folder.write(folder / run_folder.FIGURES / name, content)
    run_folder.write(folder / run_folder.REPORT, html.encode())
    run_folder.save_model(folder, run._study, run.module)


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Open a finished study.

    If the study has a model of its own, that code is run, so trust the folder as you would a
    script.

    Parameters
    ----------
    folder:
        What `run_study`, or the command `serve`, `join` or `simulate`, wrote.

    Returns
    -------
    The result has `results`, `module`, `history` and `predict`, as that of `run_study` has.

    Examples
    --------
    >>> study = 'name = "pilot"\\nsites = ["lyon"]\\nprivacy.epsilon = 3\\n'
    >>> schema = "schema.x.age.range = [0, 100]\\nschema.y.stay.range = [0, 50]"
    >>> with open("study.toml", "w") as file:
    ...     _ = file.write(study + schema)
    >>> _ = dt.run_study("study.toml", {"lyon": {"age": [40, 70], "stay": [3, 9]}}, out="pilot")
    >>> list(dt.load_run("pilot").results["model"].columns)
    ['measure', 'term', 'group', 'estimate', 'low', 'high']
    """
    study, module = run_folder.load_model(folder)
    history = run_folder.read_history(path := Path(folder).expanduser())
    if history["version"] == 1:
        figures = history["results"].items()
        table = [Estimate(name, "", "all", found and Figure(**found)) for name, found in figures]
        return Run(study, history, {"model": _frame(table)}, module)
    results = {name: _read(path / run_folder.RESULTS / f"{name}.csv") for name in study.analyses}
    return Run(study, history, results, module)


def _read(path: Path) -> pd.DataFrame:
    kinds = dict.fromkeys(_TEXTS, str) | dict.fromkeys(_NUMBERS, float)
    empty = dict.fromkeys(_NUMBERS, [""])
    frame = pd.read_csv(
        path, dtype=kinds, keep_default_na=False, na_values=empty, float_precision="round_trip"
    )
    return frame.assign(**{name: frame[name].map(scoring.as_typed) for name in _TEXTS})
