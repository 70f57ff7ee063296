"""A finished study as one self-contained page, and as a few lines for a terminal."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ...errors import printable
from ..analyses import analyses_of
from ..definition import Study
from ..models import feature_names, linear_weights
from ..run_folder import REPORT
from .render import render
from .section import Section
from .sharing import guarantee
from .words import History, Row, results_in_words


class Report(NamedTuple):
    html: str
    figures: dict[str, bytes]  # by the name of their file


def report(
    study: Study, history: History, results: Mapping[str, pd.DataFrame], module: Any
) -> Report:
    """`study` has the fitted schema."""
    sections = [
        Section(study, history, name, analysis, [Row(*row) for row in results[name].values])
        for name, analysis in analyses_of(study).items()
    ]
    outputs = _outputs(study, module)
    html = render("report.html", study, history=history, sections=sections, outputs=outputs)
    files = {f"{s.name}.{suffix}": file for s in sections for suffix, file in s.files.items()}
    return Report(html, files)


def _outputs(study: Study, module: Any) -> list[dict[str, Any]]:
    """Return a linear model's weights for each output, the largest first, with their bars."""
    if not (found := linear_weights(module)):
        return []
    names, largest = feature_names(study.schema), abs(found[0]).max(initial=0) or 1
    return [
        {
            "weights": sorted(
                zip(names, values, 50 * abs(values) / largest, strict=True), key=lambda w: -w[2]
            ),
            "intercept": bias,
        }
        for values, bias in zip(*found, strict=True)
    ]


def summary(history: History, folder: Path) -> list[str]:
    lines = [""]
    for name, own in history["summaries"].items():
        notes = [textwrap.shorten(note, 200, placeholder=" …") for note in history["notes"][name]]
        lines += [f"{name}:", *(f"  {line}" for line in own + notes)]
    if history["notes"].keys() - history["summaries"].keys():
        lines += results_in_words(history)
    if honest := history.get("honest_sites"):
        terms = history["epsilon"], history["epsilon_alone"], honest, len(history["sites"])
        lines += [
            f"The noise was shared. {guarantee(*terms)}",
            "The counts, a model of your own and analyses by site keep each site's own noise.",
        ]
    return list(map(printable, [*lines, f"The report is in {folder / REPORT}"]))
