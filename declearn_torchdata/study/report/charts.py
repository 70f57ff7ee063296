"""The report's charts, as HTML and SVG that scale with the page while their text does not."""

import math
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from ...errors import printable

Figure = Mapping[str, float]  # a value, with the low and high ends of its interval

STYLE = """
.curve { width: calc(100% - 4.5rem); height: 13rem; margin: .8rem 1rem 3rem 3.5rem;
  overflow: visible; font-size: .8rem; fill: var(--soft) }
.curve line { stroke: var(--rule) }
.curve .band { fill: var(--accent); opacity: .15 }
.curve .path { stroke: var(--accent); stroke-width: 2 }
.curve .span { stroke: var(--accent); stroke-width: 8; opacity: .2 }
.curve circle { fill: var(--accent) }
.bars { table-layout: fixed }
.bars td { padding-block: .15rem; border: 0; vertical-align: middle }
.bars td:nth-child(2) { width: 4.5rem; text-align: right }
.bars svg { display: block; width: 100%; height: 1rem }
.bars line { stroke: var(--soft) }
.up { fill: var(--accent) } .down { fill: var(--other) }
"""


def text(value: object) -> str:
    return escape(printable(str(value)))


def curve(figures: Mapping[int, Figure | None], title: str, *, share: bool) -> str:
    """Draw a figure by round, inside its band. A round with no figure leaves a gap."""
    known = {number: figure for number, figure in figures.items() if figure}
    ticks = _ticks(min(f["low"] for f in known.values()), max(f["high"] for f in known.values()))
    first, last = min(figures), max(figures)

    def x(number: int) -> str:
        return f"{2 + 96 * (number - first) / (last - first) if last > first else 50:.2f}"

    def y(value: float) -> str:
        return f"{100 * (ticks[-1] - value) / (ticks[-1] - ticks[0]):.2f}"

    marks, bands = [], []
    for tick in ticks:
        label = f"{100 * tick:g}%" if share else f"{tick:g}"
        marks += [
            f'<line x2="100%" y1="{y(tick)}%" y2="{y(tick)}%"/>',
            f'<text x="-6" y="{y(tick)}%" dy=".35em" text-anchor="end">{label}</text>',
        ]
    every = 1 if last <= 10 else int(round_step(last / 6))
    for number in (number for number in figures if number % every == 0):
        marks += [
            f'<text x="{x(number)}%" y="100%" dy="1.4em" text-anchor="middle">{number}</text>'
        ]
    for number, now in known.items():
        here, height = x(number), y(now["value"])
        if after := known.get(number + 1):
            there = x(number + 1)
            bands += [
                f"M{here},{y(now['low'])}V{y(now['high'])}"
                f"L{there},{y(after['high'])}V{y(after['low'])}Z"
            ]
            marks += [_line("path", here, height, there, y(after["value"]))]
        elif number - 1 not in known:
            marks += [_line("span", here, y(now["low"]), here, y(now["high"]))]
        marks += [f'<circle cx="{here}%" cy="{height}%" r="{3.5 if len(known) < 40 else 1}"/>']
    return (
        f'<svg class="curve" role="img" aria-label="{text(title)}">'
        '<svg viewBox="0 0 100 100" preserveAspectRatio="none">'
        f'<path class="band" d="{"".join(bands)}"/></svg>{"".join(marks)}'
        '<text x="50%" y="100%" dy="3em" text-anchor="middle">Round</text></svg>'
    )


def _line(kind: str, x1: str, y1: str, x2: str, y2: str) -> str:
    return f'<line class="{kind}" x1="{x1}%" y1="{y1}%" x2="{x2}%" y2="{y2}%"/>'


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers that enclose `low` and `high`."""
    step = round_step(((high - low) or abs(high) or 1) / 5)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def round_step(least: float) -> float:
    """Return the first of ..., 0.5, 1, 2, 5, 10, ... that reaches `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next((n * power for n in (1, 2, 5) if n * power >= least), 10 * power)


def bars(names: Sequence[str], values: np.ndarray, largest: float) -> str:
    """Draw signed values on either side of zero. `largest` fills its half."""
    rows = []
    for name, value in zip(names, values, strict=True):
        width = 50 * abs(value) / (largest or 1)
        kind, start = ("down", 50 - width) if value < 0 else ("up", 50)
        rows.append(
            f"<tr><td>{text(name)}</td><td>{value:+z.2f}</td>"
            f'<td><svg aria-hidden="true"><rect class="{kind}" x="{start:.1f}%" '
            f'width="{width:.1f}%" y="15%" height="70%"/>'
            '<line x1="50%" x2="50%" y2="100%"/></svg></td></tr>'
        )
    return f'<table class="bars">{"".join(rows)}</table>'
