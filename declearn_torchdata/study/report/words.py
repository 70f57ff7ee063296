"""A result's rows and numbers, as a reader should see them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..results import Estimate

History = dict[str, Any]

TOO_FEW = "too few persons to tell"
NONE_HELD_OUT = "No person was held out, so the model was not measured on new persons."
_REMEDY = (
    "To measure through the noise, a new study needs more persons, a larger held_out or a larger "
    "ε. The model itself may still be good."
)
_LINES = 6  # of one analysis, in a terminal
_ANYTHING = {
    **dict.fromkeys(["accuracy", "baseline_accuracy", "prevalence", "brier"], (0, 1)),
    **dict.fromkeys(["auc", "c_index", "sensitivity", "specificity", "ppv"], (0, 1)),
    "observed_expected": (0, math.inf),
    "calibration_slope": (-math.inf, math.inf),
}


class Measure(NamedTuple):
    """`at` joins the title to a term. A `headline` is shown in the terminal."""

    title: str
    form: str = "number"
    meaning: str = ""
    at: str = ", "
    headline: bool = True


_MEASURES = {
    "persons": Measure("Persons", "count"),
    "mean": Measure("Mean", headline=False),
    "sd": Measure("SD", headline=False),
    "median": Measure("Median", headline=False),
    "q1": Measure("First quartile", headline=False),
    "q3": Measure("Third quartile", headline=False),
    "missing": Measure("Missing", "share", headline=False),
    "share": Measure("Share", "share", headline=False),
    "survival": Measure("Survival", "share", at=" at ", headline=False),
    "at_risk": Measure("At risk", "count", at=" at ", headline=False),
    "restricted_mean": Measure("Restricted mean"),
    "restricted_mean_difference": Measure("Difference in restricted mean"),
    "odds_ratio": Measure("Odds ratio", "ratio"),
    "hazard_ratio": Measure("Hazard ratio", "ratio"),
    "rate_ratio": Measure("Rate ratio", "ratio"),
    "difference": Measure("Difference"),
    "accuracy": Measure("Accuracy", "share", "The share of predictions that are right."),
    "baseline_accuracy": Measure(
        "Baseline accuracy",
        "share",
        "The accuracy of always guessing the commonest class, which a model must beat.",
    ),
    "auc": Measure(
        "AUC", "score", "How well the model ranks the two classes: 0.5 is chance, and 1 is perfect."
    ),
    "c_index": Measure(
        "C-index",
        "score",
        "Of two persons, how often the one with the earlier event has the higher risk.",
    ),
    "calibration_slope": Measure(
        "Calibration slope",
        "slope",
        "Below 1, the risks are too extreme. Above 1, they are too close to each other.",
    ),
    "observed_expected": Measure(
        "Observed ÷ expected",
        "ratio",
        "It is above 1 if the model predicts too little overall, and below 1 if too much.",
    ),
    "prevalence": Measure("Share with the outcome", "share"),
    "brier": Measure("Brier score", "score"),
    "baseline_brier": Measure("Brier score of one risk for all", "score", headline=False),
    "baseline_mae": Measure(
        "Baseline error",
        "amount",
        "The mean absolute error of one guess, or one rate, for all, which a model must beat.",
    ),
    "sensitivity": Measure("Sensitivity", "share", at=" at "),
    "specificity": Measure("Specificity", "share", at=" at "),
    "ppv": Measure("Positive predictive value", "share", at=" at "),
    "mae": Measure(
        "Mean absolute error", "amount", "How far a prediction is from the truth, on average."
    ),
    "rmse": Measure(
        "Root mean squared error",
        "amount",
        "An average error in which large errors count for more.",
    ),
}


def measure_of(name: str) -> Measure:
    return _MEASURES.get(name) or Measure(name.replace("_", " ").capitalize())


class Row(NamedTuple):
    """A line of `results/NAME.csv`. It has NaN where there is no figure."""

    measure: str
    term: str
    group: str
    value: float
    low: float
    high: float

    @property
    def is_known(self) -> bool:
        """An estimate whose interval rules nothing out is noise, which a reader might believe."""
        return not math.isnan(self.value) and self[4:] != _ANYTHING.get(self.measure)

    @property
    def about(self) -> Measure:
        return measure_of(self.measure)

    @property
    def title(self) -> str:
        return self.about.title + (self.about.at + self.term) * bool(self.term)

    @property
    def estimate(self) -> str:
        return spelt(self.measure, self.value if self.is_known else math.nan)

    @property
    def interval(self) -> str:
        return f"{spelt(self.measure, self.low)} to {spelt(self.measure, self.high)}"

    @property
    def in_words(self) -> str:
        title = self.title + f", {self.group}" * (self.group != "all")
        found = f"{self.estimate} (95% interval: {self.interval})"
        return f"{title}: {found if self.is_known else TOO_FEW}"


def rows_of(table: Iterable[Estimate]) -> list[Row]:
    return [Row(*row[:3], *(row.figure or (math.nan,) * 3)) for row in table]


def spelt(measure: str, value: float) -> str:
    if math.isnan(value):
        return "–"
    if math.isinf(value):
        return "-∞" if value < 0 else "not reached" if measure == "median" else "∞"
    if (form := measure_of(measure).form) == "ratio" and value < 10:
        return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"
    if form == "number" and 0 < abs(value) < 99:  # with its zeros, so that a column reads evenly
        return f"{value:#.3g}"
    spec = {"share": "z.1%", "score": ".3f", "slope": "z.2f", "count": "z,.0f"}.get(form)
    return format(value, spec) if spec else number(value)


def headlines(rows: Sequence[Row]) -> list[str]:
    """Return a few lines for a terminal."""
    lines = [row.in_words for row in rows if row.about.headline][:_LINES]
    more = len(rows) - len(lines)
    return lines + [f"The report has {count(more, 'more figure')}."] * bool(more)


def results_in_words(history: History) -> list[str]:
    """Return a plain line for each of the prediction's results, and then its notes."""
    rows = [
        Row(name, "", "all", **(figure or dict.fromkeys(Row._fields[3:], math.nan)))
        for name, figure in history["results"].items()
    ]
    lines = [row.in_words for row in rows if row.about.headline]
    return lines + verdict(rows) + prediction_notes(history) if rows else [NONE_HELD_OUT]


def verdict(rows: Sequence[Row]) -> list[str]:
    """Say so if the figures for everybody do not show that the model is of use."""
    found = {row.measure: row for row in rows if row.group == "all" and row.is_known}
    if (auc := found.get("auc")) and auc.low <= 0.5:
        return ["The AUC's interval reaches 0.5: the model is not shown to beat chance."]
    own, plain = found.get("accuracy"), found.get("baseline_accuracy")
    if own and plain and own.low <= plain.value:
        advice = " For a rare outcome, judge it by the AUC and the calibration." * bool(auc)
        return [f"The accuracy is not shown to beat always guessing the commonest class.{advice}"]
    own, plain = found.get("mae"), found.get("baseline_mae")
    is_weak = own and plain and own.high >= plain.value
    return ["The error is not shown to beat one guess for all."] * bool(is_weak)


def prediction_notes(history: History) -> list[str]:
    cap = any(history["results"].values()) and history.get("error_cap")
    notes = [] if all(history["results"].values()) else [_REMEDY]
    notes += [
        note
        for name, own in history["notes"].items()
        if name not in history["summaries"]
        for note in own
    ]
    return notes + cap_in_words(cap)


def cap_in_words(cap: float | None) -> list[str]:
    return [f"An error above {number(cap)} counts as {number(cap)}."] if cap else []


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def decimal(value: float) -> str:
    return np.format_float_positional(value, trim="-")


def number(value: float) -> str:
    """Three digits, or more if the whole part has more."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:z.3g}"
