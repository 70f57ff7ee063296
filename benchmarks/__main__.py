"""Run every benchmark, or the named groups: python -m benchmarks [group ...] [--chart FILE]."""

import argparse
import importlib
from pathlib import Path

from .harness import Unavailable, in_fresh_process, run

GROUPS = [
    "dense",
    "tables",
    "cohort",
    "formats",
    "files",
    "volumes",
    "sparse",
    "privacy",
    "steps",
    "accounting",
    "federation",
    "study",
    "study_curves",
    "study_effects",
    "study_prediction",
    "study_plan",
    "study_network",
    "study_sharing",
    "study_vectors",
    "study_trees",
    "startup",
    "scale",
]
LONG = ["published"]  # run only when named


def chart(results, path):
    from matplotlib.figure import Figure

    shown = [r for r in results if r.measure.startswith("speed ÷ declearn's")][::-1]
    figure = Figure(figsize=(8, 0.34 * len(shown) + 0.9), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([r.work for r in shown], [r.value for r in shown], color="#2f6f9f")
    axes.bar_label(bars, [f"{r.value:,.{int(r.value < 10)}f}×" for r in shown], padding=3)
    axes.set(xscale="log", xlabel="speed ÷ declearn's", xlim=(1, 3 * max(r.value for r in shown)))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"among {GROUPS + LONG}, or group.function")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    print("| Work | Measure | Result | Target |\n|---|---|--:|---|")
    results = []
    for group, _, only in (name.partition(".") for name in options.groups or GROUPS):
        for benchmark in importlib.import_module(f"benchmarks.{group}").BENCHMARKS:
            if only not in ("", benchmark.__name__):
                continue
            try:
                found = in_fresh_process(run, benchmark)
            except Unavailable as reason:
                print(f"| {benchmark.__name__} | not run: {reason} | | |")
                continue
            print(*found, sep="\n", flush=True)
            results += found
    print(f"\n{sum(result.missed for result in results)} target(s) missed.")
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
