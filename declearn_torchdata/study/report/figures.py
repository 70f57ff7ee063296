"""The report's figures. The same numbers give the same bytes, whatever the user's settings."""

import functools
import io
import math
import textwrap
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import printable
from .words import Row

Files = dict[str, bytes]  # by suffix

_WIDTH, _LINE = 7.0, 0.155  # inches
_COLOURS = ["#1d63a8", "#c8701e", "#2a8a62", "#a8458c", "#5a6673", "#56a8d8", "#b8a000"]
_DASHES = ["-", "--", "-.", ":"]
_STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "text.parse_math": False,
}
_LOCK = threading.Lock()  # matplotlib's settings are global


def _drawn(draw: Callable[..., None]) -> Callable[..., Files]:
    """Give `draw` a blank figure, and return its files. Equal arguments are drawn once."""
    kept: dict[str, Files] = {}

    @functools.wraps(draw)
    def files(*arguments: Any) -> Files:
        with _LOCK:
            if (key := repr(arguments)) not in kept:
                if len(kept) >= 64:
                    del kept[next(iter(kept))]
                kept[key] = _files(draw, arguments)
            return kept[key]

    return files


def _files(draw: Callable[..., None], arguments: Sequence[Any]) -> Files:
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # a browser has the fonts
        draw(figure := Figure(), *arguments)
        svg, png = io.BytesIO(), io.BytesIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
        dpi = min(200, 20_000 / figure.get_figheight())
        figure.savefig(png, format="png", dpi=dpi, pil_kwargs={"compress_level": 1})
    return {"svg": svg.getvalue(), "png": png.getvalue()}


def _frame(
    figure: Any, height: float, left: float, right: float, below: float, above: float
) -> Any:
    """Return axes with these margins, in inches. A layout engine would draw everything twice."""
    figure.set_size_inches(_WIDTH, whole := height + below + above)
    return figure.add_axes(
        (left / _WIDTH, below / whole, 1 - (left + right) / _WIDTH, height / whole)
    )


def _wrapped(text: str, width: int, most: int = 4) -> str:
    """The tables have each name in full. Here a very long one loses its middle."""
    lines = textwrap.wrap(printable(text), width)
    return "\n".join(lines if len(lines) <= most else [*lines[: most - 2], "…", lines[-1]])


def _lines(text: str) -> int:
    return text.count("\n") + 1


@_drawn
def learning(figure: Any, title: str, is_share: bool, points: Sequence[Sequence[float]]) -> None:
    """A point is a round, a value and its interval. A round with no figure leaves a gap."""
    rounds, values, lows, highs = np.array(points, float).T
    axes = _frame(figure, 1.8, 0.95, 0.15, 0.5, 0.1)
    axes.vlines(rounds, lows, highs, color=_COLOURS[0], alpha=0.25, linewidth=5)
    axes.plot(rounds, values, "o-", color=_COLOURS[0], markersize=4)
    axes.set(xlabel="Round", ylabel=_wrapped(title, 26, 3), xlim=(0.5, rounds.max() + 0.5))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.locator_params("y", nbins=4)
    axes.yaxis.set_major_formatter(lambda v, _: f"{100 * v:g}%" if is_share else f"{v:g}")


@_drawn
def calibration(figure: Any, curves: Sequence[Sequence[Any]]) -> None:
    """`curves` lists a group, a mean predicted risk, the share observed and its interval."""
    axes = _frame(figure, 3.2, 0.9, 2.7, 0.55, 0.12)
    end = min(1.15 * max(max(point[1:3]) for point in curves) + 0.005, 1)
    axes.plot([0, 1], [0, 1], color="#5a6673", linewidth=0.8, linestyle=":")
    for n, group in enumerate(list(dict.fromkeys(point[0] for point in curves))[: len(_COLOURS)]):
        x, values, lows, highs = np.array([p[1:] for p in curves if p[0] == group], float).T
        axes.vlines(x, lows, highs, color=_COLOURS[n], alpha=0.3, linewidth=2.5)
        style = {"color": _COLOURS[n], "linestyle": _DASHES[n % len(_DASHES)], "markersize": 4}
        axes.plot(x, values, marker="o", label=f" {_wrapped(group, 28, 2)}", **style)
    axes.set(xlim=(0, end), ylim=(0, end), xlabel="Predicted risk", ylabel="Observed share")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    axes.legend(loc="upper left", bbox_to_anchor=(1.03, 1), frameon=False)


@_drawn
def survival(
    figure: Any, time: str, end: float, curves: Sequence[Sequence[Any]], at_risk: Sequence[Row]
) -> None:
    """`curves` lists a group, a time, a value and its interval."""
    groups = list(dict.fromkeys([point[0] for point in curves] + [row.group for row in at_risk]))
    labels = [_wrapped(group, 20) for group in groups]
    tops = 0.85 + _LINE * np.cumsum([0, *(_lines(label) + 0.3 for label in labels)])
    axes = _frame(figure, 2.9, 1.95, 0.3, tops[-1] + 0.05, 0.12)
    times: list[float] = []
    for time_at in sorted({float(row.term) for row in at_risk}):  # those that have room
        times += [time_at] * (not times or time_at - times[-1] >= end / 9)
    below = axes.get_xaxis_transform()
    axes.text(-0.31, -0.76 / 2.9, "Number at risk", transform=axes.transAxes, weight="bold")
    for n, (group, label) in enumerate(zip(groups, labels, strict=True)):
        colour, y = _COLOURS[n % len(_COLOURS)], -(tops[n] + _LINE / 2) / 2.9
        style = {"color": colour, "linestyle": _DASHES[n % len(_DASHES)]}
        if own := [point[1:] for point in curves if point[0] == group]:
            x, values, lows, highs = np.array([[0, 1, 1, 1]] * (own[0][0] > 0) + own, float).T
            axes.fill_between(x, lows, highs, color=colour, alpha=0.15, linewidth=0)
            axes.plot(x, values, **style)
        axes.plot([-0.4, -0.325], [y, y], transform=axes.transAxes, clip_on=False, **style)
        top = -tops[n] / 2.9
        axes.text(-0.31, top, label, transform=axes.transAxes, va="top", size=8)
        for row in at_risk:
            if row.group == group and (at := float(row.term)) in times:
                axes.text(at, top, row.estimate, transform=below, ha="center", va="top", size=8)
    axes.set(xlim=(0, end), ylim=(0, 1.02), xlabel=_wrapped(time, 200)[:70], ylabel="Survival")
    if times:
        axes.set_xticks([0] * (times[0] >= end / 20) + times)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(axis="y", color="#dde2e8", linewidth=0.6)


@_drawn
def forest(figure: Any, rows: Sequence[Row], names: Sequence[str]) -> None:
    """An interval that leaves the frame ends in an arrow."""
    about, labels = rows[0].about, [_wrapped(name, 34) for name in names]
    edges = np.cumsum([0, *(_lines(label) + 0.35 for label in labels)])
    axes = _frame(figure, _LINE * edges[-1], 2.45, 1.95, 0.5, 0.3)
    is_ratio = about.form == "ratio"
    with np.errstate(all="ignore"):
        numbers = np.array([row[3:] for row in rows], float)
        numbers = np.log(numbers) if is_ratio else numbers
    # One term that the data cannot support must not squeeze all the others.
    seen = numbers[np.isfinite(numbers) & (np.abs(numbers) < (math.log(50) if is_ratio else 1e300))]
    first, last = seen.min(initial=0), seen.max(initial=0)
    room = 0.06 * (last - first) or 1
    first, last = first - room, last + room
    beside, middles = axes.get_yaxis_transform(), (edges[1:] + edges[:-1]) / 2
    values, lows, highs = numbers.T
    axes.axvline(0, color="#5a6673", linewidth=0.8, linestyle=":")
    axes.hlines(middles, lows.clip(first, last), highs.clip(first, last), color=_COLOURS[0])
    marks = {"color": _COLOURS[0], "markersize": 4.5, "clip_on": False}
    for marker, x, shown in [
        ("s", values, (first <= values) & (values <= last)),
        ("<", lows.clip(first, last), lows < first),
        (">", highs.clip(first, last), highs > last),
    ]:
        axes.plot(x[shown], middles[shown], marker, **marks)
    for row, label, y in zip(rows, labels, middles, strict=True):
        found = f"{row.estimate} ({row.interval})" if row.is_known else "–"
        size = min(8, 8 * 28 / len(found))
        axes.text(-0.92, y, label, transform=beside, va="center", size=8)
        axes.text(1.05, y, found, transform=beside, va="center", size=size)
    axes.text(1.05, -0.5, "Estimate (95% interval)", transform=beside, weight="bold", size=8)
    axes.set(xlim=(first, last), ylim=(edges[-1], 0), yticks=[], xlabel=about.title)
    axes.spines["left"].set_visible(False)
    if is_ratio:
        ticks = _ratio_ticks(first, last)
        axes.set_xticks(np.log(ticks), [f"{tick:g}" for tick in ticks])
    else:
        axes.locator_params("x", nbins=4)


def _ratio_ticks(first: float, last: float) -> list[float]:
    """Return round ratios on either side of 1, far enough apart on a log scale to be read."""
    ticks = [1.0]
    for side in (
        [1.01, 1.02, 1.05, 1.1, 1.2, 1.5, 2, 3, 5, 10, 20, 50],
        [0.99, 0.98, 0.95, 0.9, 0.8, 0.7, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02],
    ):
        before = 0.0
        for tick in side:
            if first <= (x := math.log(tick)) <= last and abs(x - before) >= (last - first) / 6.5:
                ticks, before = [*ticks, tick], x
    return sorted(ticks)
