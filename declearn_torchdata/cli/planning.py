"""The command `plan`. It imports its work late."""

import dataclasses
import json as json_text
import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import OptionError, printable, show, warn
from .briefly import briefly
from .study_commands import StudyFile

app = typer.Typer()


@app.command(rich_help_panel="A study")
def plan(
    study: StudyFile,
    persons: Annotated[str, typer.Option(help="A guess for each site, in order, as 3000,2000.")],
    rate: Annotated[
        list[str] | None,
        typer.Option(help="A share, as death=0.04 or sex=f:0.3, or a mean count. Repeatable."),
    ] = None,
    sd: Annotated[
        list[str] | None, typer.Option(help="A number's SD, as age=12. Repeatable.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    out: Annotated[Path | None, typer.Option(help="Write the protocol to sign, as HTML.")] = None,
) -> None:
    """Show the intervals to expect of a study, before any data is read."""
    with briefly(lists=True):
        from ..study.file import read_study
        from ..study.made_up import Guesses
        from ..study.plan import plan_of
        from ..study.report.protocol import plan_in_words, protocol
        from .output import check_output, writing

        agreed = read_study(study)
        if out:
            check_output(out, str(agreed.factory_file or ""))
        rates = dict(_rate(text, agreed.fields) for text in rate or ())
        sds = dict(_sd(text) for text in sd or ())
        found = plan_of(agreed, Guesses(_sizes(persons), rates, sds))
        if json:
            widths = {name: list(map(_as_json, rows)) for name, rows in found.widths.items()}
            about = {"study": agreed.name, "epsilon": agreed.epsilon, "delta": agreed.delta}
            about |= {"honest_sites": agreed.honest_sites, "epsilon_alone": agreed.epsilon_alone}
            content = about | dataclasses.asdict(found) | {"widths": widths}
            typer.echo(json_text.dumps(content, indent=1))
        else:
            typer.echo("\n".join(plan_in_words(agreed, found)))
        for warning in found.warnings:
            warn(warning)
        if out:
            with writing(out) as file:
                file.write(protocol(agreed, found, study.expanduser()))
            typer.echo(f"\nWrote {printable(str(out))}, to be signed before the run.", err=json)


def _as_json(row: Any) -> dict[str, Any]:
    planned = {key: value for key, value in row._asdict().items() if value is not None}
    return {key: None if value == math.inf else value for key, value in planned.items()}


def _sizes(text: str) -> list[int]:
    sizes = [size.strip() for size in text.split(",")]
    if not all(size.isdecimal() and len(size) < 10 and int(size) for size in sizes):
        raise OptionError(
            f"--persons must be whole numbers from 1 to below a billion, as 3000,2000, not "
            f"{show(text)}."
        )
    return list(map(int, sizes))


def _rate(text: str, fields: Collection[str]) -> tuple[tuple[str, str | None], float]:
    """A name or a level may itself hold = or :."""
    named = [name for name in fields if text.startswith(f"{name}=")]
    name = max(named, key=len, default=text.partition("=")[0])
    level, colon, value = text[len(name) + 1 :].rpartition(":")
    usage = f"--rate must be as death=0.04 or sex=f:0.3, with a number above 0, not {show(text)}."
    return (name, level if colon else None), _positive(value, usage)


def _sd(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    usage = f"--sd must be as age=12, with a number above 0, not {show(text)}."
    return name, _positive(value, usage)


def _positive(text: str, usage: str) -> float:
    try:
        if 0 < float(text) < 1e15:
            return float(text)
    except ValueError:
        pass
    raise OptionError(usage)
