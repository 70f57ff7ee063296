"""`demo --study`: the commands of a whole study, on made-up exports."""

import itertools
import shlex
from pathlib import Path

import typer

from ..errors import printable
from ..schema.schema import person_of
from ..study.file import read_study
from ..study.run_folder import REPORT
from ..study.scoring import predict
from . import exports
from .demo_data import write_demo
from .options import FileOptions


def run(out: Path) -> None:
    others = (Path(f"{out}-{number}") for number in itertools.count(2))
    folder = next(path for path in itertools.chain([out], others) if not path.exists())
    folder.mkdir(parents=True)
    demo, run_folder = write_demo(folder), folder / "run"
    files = list(map(str, demo.exports.values()))
    columns = [
        f"{site}:{','.join(map('='.join, names.items()))}"
        for site, names in demo.columns.items()
        if names
    ]
    typer.echo(
        f"Three hospitals' made-up exports, and their study, are in {printable(str(folder))}."
    )
    flags = [word for names in columns for word in ("--columns", names)]
    _show("simulate", *files, "--study", demo.study, "--out", run_folder, *flags)
    sharing = exports.Sharing("iid", None, 0.5, 0)
    exports.simulate(demo.study, files, FileOptions(), columns, None, sharing, run_folder)
    person = str(person_of(read_study(demo.study).schema))
    _show("predict", run_folder, demo.new_patients, "--keep", person)
    scores = predict(run_folder, demo.new_patients, keep=[person])
    typer.echo(scores.to_string(index=False, float_format="{:.2f}".format))
    typer.echo(f"\nOpen {printable(str(run_folder / REPORT))} in a browser.")


def _show(*words: object) -> None:
    typer.echo(f"\n$ declearn-torchdata {printable(shlex.join(map(str, words)))}")
