"""Draw a run's accuracy and epsilon beside each client's mix of labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..errors import printable

_MAX_IN_LEGEND = 20


def plot_run(
    history: Sequence[Mapping[str, Any]],
    label_counts: Mapping[str, np.ndarray],
    label_names: Sequence[str],
    path: Path,
) -> None:
    with rc_context({"text.parse_math": False}):  # a class may be named "$5 to $10"
        private = history[0]["epsilon"] is not None
        figure = Figure(figsize=(4.2 * (2 + private), 3.6), layout="constrained")
        *curves, mix = figure.subplots(1, 2 + private)
        rounds = [entry["round"] for entry in history]
        score = "loss" if history[0]["accuracy"] is None else "accuracy"
        curves[0].plot(rounds, [entry[score] for entry in history], marker=".")
        curves[0].set_title(f"Held-out {score}")
        curves[0].set_ylim(0, 1 if score == "accuracy" else None)
        if private:
            for name in history[0]["client_epsilon"]:
                spent = [entry["client_epsilon"][name] for entry in history]
                curves[1].plot(rounds, spent, marker=".", label=printable(name))
            curves[1].set(title="ε spent", ylim=(0, None))
            curves[1].legend()
        for axes in curves:
            axes.set_xlabel("round")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
        _draw_mix(mix, label_counts, label_names)
        figure.savefig(path, dpi=120)


def _draw_mix(axes: Axes, counts: Mapping[str, np.ndarray], names: Sequence[str]) -> None:
    table = np.array(list(counts.values()))
    lefts = table.cumsum(axis=1) - table
    colours = colormaps["tab10" if len(names) <= 10 else "tab20"]
    clients = list(map(printable, counts))
    bars = [
        axes.barh(clients, table[:, i], left=lefts[:, i], color=colours(i % colours.N))
        for i in range(len(names))
    ]
    axes.invert_yaxis()
    axes.set(title="Label mix", xlabel="training samples")
    if len(names) <= _MAX_IN_LEGEND:
        labels = [printable(name)[:24] for name in names]
        axes.legend(bars, labels, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
