"""A finished study as one self-contained page, for a clinician or a data-protection officer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import printable
from ...schema.rules import Rule
from ...schema.schema import rules_of
from ..definition import Study
from ..models import feature_names, linear_weights
from ..run_folder import REPORT
from . import charts
from .charts import Figure, text

History = dict[str, Any]

_TOO_FEW = "too few persons to tell"
_REMEDY = (
    "To measure through the noise, a new study needs more persons, a larger held_out or a larger "
    "ε. The model itself may still be good."
)
_WEIGHTS_SHOWN, _VALUES_SHOWN = 20, 30
_SHARES = ("accuracy", "auc")
_METRICS = {
    "accuracy": ("Accuracy", "The share of predictions that are right."),
    "auc": ("AUC", "How well the model ranks the two classes: 0.5 is chance, and 1 is perfect."),
    "mae": ("Mean absolute error", "How far a prediction is from the truth, on average."),
    "rmse": ("Root mean squared error", "An average error in which large errors count for more."),
}
_MISSING = {
    "error": "not allowed",
    "drop": "row left out",
    "fill": "filled",
    "flag": "flagged",
}
_STYLE = """
:root { --ink: #1c2530; --soft: #5a6673; --rule: #dde2e8; --tint: #f3f6f9;
  --accent: #1d63a8; --other: #c8701e }
* { box-sizing: border-box }
body { max-width: 50rem; margin: 0 auto; padding: 2rem 1rem 4rem; color: var(--ink);
  background: white; font: 1rem/1.5 system-ui, sans-serif; overflow-wrap: break-word }
h1 { margin: 0; font-size: 2rem; line-height: 1.2 }
h2 { margin: 2.5rem 0 .6rem; padding-top: 1rem; border-top: 1px solid var(--rule);
  font-size: 1.3rem }
h3 { margin: 1.4rem 0 .4rem; font-size: 1rem }
p, ul { margin: .6rem 0 }
.note, th, summary { color: var(--soft); font-size: .875rem }
summary { margin: .4rem 0; cursor: pointer }
.results { display: grid; grid-template-columns: repeat(auto-fit, minmax(15rem, 1fr)); gap: .8rem }
.results div, .promise { padding: .6rem 1rem; border-radius: .4rem; background: var(--tint) }
.results b { display: block }
.results span { color: var(--accent); font-size: 2rem; line-height: 1.3 }
.promise span { white-space: nowrap }
.promise { border-left: 4px solid var(--accent) }
.wide { overflow-x: auto }
.wide td:first-child { min-width: 8ch; overflow-wrap: anywhere }
table { width: 100%; border-collapse: collapse; font-size: .875rem;
  font-variant-numeric: tabular-nums }
th, td { padding: .35rem .8rem .35rem 0; border-bottom: 1px solid var(--rule); text-align: left;
  vertical-align: top }
@media (max-width: 30rem) { table, th { font-size: .75rem } th, td { padding-right: .4rem } }
@media print {
  html { font-size: 10pt }
  body { padding: 0; print-color-adjust: exact }
  h2, h3 { break-after: avoid }
  tr, .curve, .results, .promise { break-inside: avoid }
  ::details-content { content-visibility: visible }
}
"""


def page(study: Study, history: History, module: Any) -> str:
    """Return the HTML. `study` has the fitted schema."""
    weights = linear_weights(module)
    sections = {
        "Results": _results(study, history),
        "Privacy": _privacy(history),
        "Sites": _sites(study, history),
        "Learning curve": _learning(study, history),
        "Weights": _weights(study, feature_names(study.schema), *weights) if weights else (),
        "The study": _study(study, history),
    }
    bodies = {title: "\n".join(parts) for title, parts in sections.items()}
    joined = sum(site["persons"] is not None for site in history["sites"])
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{text(study.name)}: study report</title>",
            f"<style>{_STYLE}{charts.STYLE}</style>",
            f'<p class="note">Study report, run {text(history["run"])}</p>',
            f"<h1>{text(study.name)}</h1>",
            f"<p>A model that predicts <b>{text(study.target[0])}</b>, trained at "
            f"{_count(joined, 'site')} with differential privacy.</p>",
            *(f"<h2>{title}</h2>\n{body}" for title, body in bodies.items() if body),
            "</html>\n",
        ]
    )


def summary(history: History, folder: Path) -> list[str]:
    lines = ["", *results_in_words(history), f"The report is in {folder / REPORT}"]
    return list(map(printable, lines))


def results_in_words(history: History) -> list[str]:
    """Return a plain line for each result."""
    lines = [
        f"{_METRICS[metric][0]}: {_in_words(metric, figure)}"
        for metric, figure in history["results"].items()
    ]
    if not lines:
        return ["No person was held out, so the model was not measured on new persons."]
    return lines + _notes(history)


def _notes(history: History) -> list[str]:
    cap = any(history["results"].values()) and history.get("error_cap")
    notes = [] if all(history["results"].values()) else [_REMEDY]
    notes += [note for own in history["notes"].values() for note in own]
    return notes + ([f"An error above {_number(cap)} counts as {_number(cap)}."] if cap else [])


def _in_words(metric: str, figure: Figure | None) -> str:
    return "{} ({})".format(*_spelt(metric, figure)) if figure else _TOO_FEW


def _spelt(metric: str, figure: Figure) -> tuple[str, str]:
    spell = {"accuracy": "{:.1%}".format, "auc": "{:.3f}".format}.get(metric, _number)
    value, low, high = (spell(figure[key]) for key in ("value", "low", "high"))
    return value, f"95% interval: {low} to {high}"


def _results(study: Study, history: History) -> Iterator[str]:
    if not history["results"]:
        yield f"<p>{results_in_words(history)[0]}</p>"
        return
    unit = text(study.target[1].unit or "")
    yield '<div class="results">'
    for metric, figure in history["results"].items():
        title, meaning = _METRICS[metric]
        shown = f"<b>{_TOO_FEW}</b>"
        if figure:
            value, interval = _spelt(metric, figure)
            shown = f"<b><span>{value}</span> {unit}</b>{interval}"
        yield f'<div>{title}{shown}<p class="note">{meaning}</p></div>'
    yield (
        f"</div><p>Results come from the persons who were held out of training, about "
        f"{100 * study.held_out:g}% at each site. An interval allows both for the privacy noise "
        "and for the chance of which persons were measured.</p>"
    )
    yield from (f"<p>{text(line)}</p>" for line in _notes(history))


def _privacy(history: History) -> Iterator[str]:
    epsilon, delta = history["epsilon"], _decimal(history["delta"])
    by_person = history["unit"] == "person"
    unit = "one person, with all their rows at that site" if by_person else "one row at that site"
    yield (
        '<p class="promise">Everything that left a site in this study '
        f"is together <b><span>(ε = {epsilon:g}, δ = {delta})</span>"
        f"-differentially private</b>, for adding or removing {unit}.</p>"
    )
    if not by_person:
        yield (
            "<p><b>The study names no person column, so a patient with several rows is protected "
            "less.</b></p>"
        )
    yield (
        f"<p>In plain words: any outcome is at most e<sup>ε</sup> ≈ {_number(math.exp(epsilon))} "
        f"times likelier with that {history['unit']} in the data than without, or the other way "
        "round, up to an added probability of δ. This holds against the server and the other "
        "sites, and for the model and this report.</p>"
        "<h3>What is not covered</h3><ul>"
        "<li>The study file itself, with its ranges and categories. It is public.</li>"
        "<li>The time that replies take, and whether a site fails.</li>"
        "<li>A patient who is known to several sites is charged at each of them.</li>"
        "<li>Other studies on the same patients add up. Each site's ledger has its total.</li></ul>"
    )


def _sites(study: Study, history: History) -> Iterator[str]:
    def row(site: dict[str, Any]) -> list[str]:
        if site["persons"] is None:
            return [site["name"], "never joined", "", "", ""]
        batch = f"{site['batch_size']:,}" if site["batch_size"] else ""
        rounds = f"{site['rounds']} of {len(history['rounds'])}"
        return [site["name"], f"{site['persons']:,}", rounds, batch, _number(site["epsilon"])]

    head = ["Site", f"{history['unit'].title()}s", "Rounds", "Batch size", "ε spent"]
    yield _table(head, map(row, history["sites"]))
    yield '<p class="note">Counts include privacy noise.</p>'


def _learning(study: Study, history: History) -> Iterator[str]:
    rule = study.target[1]
    metric = "mae" if rule.is_quantity else "accuracy"
    title = _METRICS[metric][0] + (f" ({rule.unit})" if rule.unit else "")
    figures = {entry["round"]: entry[metric] for entry in history["rounds"] if metric in entry}
    if not figures:
        return
    if not any(figures.values()):
        yield f"<p>{text(title)} by round: {_TOO_FEW}.</p>"
        return
    gaps = "" if all(figures.values()) else f" A round with no point had {_TOO_FEW}."
    yield (
        f"<p>{text(title)} by round, on the persons who were held out. "
        f"The band is a 95% interval: moves within it may be noise.{gaps}</p>"
    )
    yield charts.curve(figures, f"{title} by round", share=metric in _SHARES)


def _weights(
    study: Study, names: list[str], weights: np.ndarray, biases: np.ndarray
) -> Iterator[str]:
    target, rule = study.target
    classes = [f"<b>{text(name)}</b>" for name in rule.class_names]
    if rule.is_quantity:
        effect = f"<b>{text(target)}</b>, in units of its scale" + " (after the log)" * rule.log
    elif len(weights) == 1:
        effect = f"the log-odds of {classes[1]} against {classes[0]}"
    else:
        effect = "a class's score (the class with the highest score is predicted)"
    yield (
        f"<p>A weight is what the model adds to {effect} when a field rises by its scale, or when "
        "a category or a flag applies. Noise limits how much an extreme value counts. "
        "<b>Weights include privacy noise, and are not causal "
        "effects.</b></p>"
    )
    if any(feature.categories for feature in rules_of(study.schema, "x").values()):
        yield "<p>Among the categories of one field, only the differences in weight matter.</p>"
    largest = float(np.abs(weights).max())
    for output, (values, bias) in enumerate(zip(weights, biases, strict=True)):
        order = np.argsort(-np.abs(values), kind="stable")
        top, rest = (
            charts.bars([names[i] for i in part], values[part], largest)
            for part in np.split(order, [_WEIGHTS_SHOWN])
        )
        if len(weights) > 1:
            yield f"<h3>{classes[output]}</h3>"
        yield top
        if (more := len(order) - _WEIGHTS_SHOWN) > 0:
            yield f"<details><summary>{_count(more, 'smaller weight')}</summary>{rest}</details>"
        yield f'<p class="note">Intercept: {bias:+z.2f}</p>'


def _study(study: Study, history: History) -> Iterator[str]:
    head = ["Field", "Values", "Centre", "Scale", "If missing"]
    for title, role in [("Target", "y"), ("Features", "x")]:
        yield f"<h3>{title}</h3>"
        yield _table(head, (_field(*field) for field in rules_of(study.schema, role).items()))
    yield (
        '<p class="note">A number is clipped to its range, and the model sees (value − centre) / '
        "scale. Where it says log, the centre and scale are those of log(1 + value − low). "
        "Centres and scales that the study did not set come from noisy statistics.</p>"
    )
    recipe = history["recipe"]
    rounds = _count(len(history["rounds"]), "round")
    steps = _count(recipe["steps_per_round"], "step")
    kinds = {"linear": "linear", "mlp": "a small neural network"}
    model = kinds.get(study.kind or "", f"made by {text(study.factory)}")
    yield (
        f"<h3>Training</h3><p>The model is {model}. It was trained for {rounds} of {steps}, at a "
        f"learning rate of {_number(recipe['learning_rate'])}, with gradients clipped to a norm "
        f"of {_number(recipe['clip_norm'])}. Of each person's privacy budget, "
        f"{recipe['statistics_share']:.0%} went to statistics, and {recipe['training_share']:.0%} "
        "either to training or to evaluation, but never to both. These are not shares of ε: the "
        "parts together cost less than the sum of their ε.</p>"
    )


def _field(name: str, rule: Rule) -> list[str]:
    missing = _MISSING[rule.missing]
    if not rule.is_quantity:
        listed = [*map(str, rule.categories or rule.class_names)]
        more = len(listed) - _VALUES_SHOWN
        listed = listed[:_VALUES_SHOWN] + [f"{more} more"] * (more > 0) + ["any other"] * rule.other
        return [name, ", ".join(listed), "", "", missing]
    bounds = " to ".join(map(_decimal, rule.range or ()))
    facts = [
        bounds + (f" ({rule.unit})" if rule.unit else ""),
        rule.days and "the days from {} to {}".format(*rule.days),
        rule.shape and f"an array of shape {list(rule.shape)}",
        rule.log and "log",
    ]
    return [name, ", ".join(map(str, filter(None, facts))), *map(_number, rule.scaling), missing]


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{text(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(line(row, "td") for row in rows)
    return f'<div class="wide"><table><thead>{line(head, "th")}</thead>{body}</table></div>'


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _decimal(value: float) -> str:
    return np.format_float_positional(value, trim="-")


def _number(value: float) -> str:
    """Three digits, or more if the whole part has more."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:z.3g}"
