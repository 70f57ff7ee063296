"""The commands of a study and their arguments. Each imports its work late."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..errors import MissingFileError, printable, show
from .briefly import briefly
from .options import FileOptions, with_options

app = typer.Typer()

PANEL = "A study"
StudyFile = Annotated[Path, typer.Argument(help="The study file.", show_default=False)]
Table = Annotated[str, typer.Argument(help="A table file, or module:function.", metavar="DATA")]
Out = Annotated[Path, typer.Option(help="The run's folder. An unfinished run in it goes on.")]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--columns",
        "--column",
        help="The data's names for the study's fields, as age=AGE_YRS,sex=SEXE. Repeatable. In "
        "simulate, lille:age=AGE_YRS applies to one site.",
    ),
]
OwnFile = Annotated[
    Path | None, typer.Option(help="This site's own file: its names, spellings, units and tables.")
]
OwnFiles = Annotated[
    list[str] | None,
    typer.Option(help="A site's own file, as lille:lille.toml, or one file for all. Repeatable."),
]
Tables = Annotated[
    list[str] | None,
    typer.Option(
        help="A linked table of the study, as labs=labs.csv. Repeatable. In simulate, "
        "lille:labs=labs.csv applies to one site."
    ),
]
Credentials = Annotated[
    Path | None, typer.Option(help="This party's folder, from the credentials command.")
]


@app.command(rich_help_panel=PANEL)
@with_options
def draft(
    options: FileOptions,
    data: Annotated[list[str], typer.Argument(help="A table, or one for each site.")],
    y: Annotated[list[str], typer.Option("--y", "-y", help="The outcomes, as a,b. Repeatable.")],
    person: Annotated[str | None, typer.Option(help="The column of patients' ids.")] = None,
    no_person: Annotated[
        bool, typer.Option("--no-person", help="Each row is a person of its own.")
    ] = False,
    exclude: Annotated[str | None, typer.Option(help="Columns to leave out, as a,b.")] = None,
    sites: Annotated[str | None, typer.Option(help="The sites' names, as a,b,c.")] = None,
    columns: Columns = None,
) -> None:
    """Print a first study file for a table, with comments, to edit."""
    with briefly(lists=True):
        from . import exports

        text = exports.draft(data, options, columns, y, person, no_person, exclude, sites)
        typer.echo(text.encode(), nl=False)  # TOML is UTF-8, whatever the terminal's encoding


@app.command(rich_help_panel=PANEL)
def keygen(
    name: Annotated[str, typer.Option(help="This site's name in the study.")],
    out: Annotated[Path | None, typer.Option(help="The secret file. Default: NAME.key")] = None,
) -> None:
    """Make a site's key for shared noise, and print its line for the study's keys."""
    with briefly(lists=True):
        from ..study.keys import make_key

        path = (out or Path(f"{name}.key")).expanduser()
        typer.echo(make_key(name, path).encode())
        typer.echo(printable(f"Put that line under [keys]. Keep {path} secret."), err=True)


@app.command(rich_help_panel=PANEL)
def serve(
    study: StudyFile,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8765,
    out: Out = Path("run"),
    credentials: Credentials = None,
) -> None:
    """Coordinate a study. The server holds no data."""
    with briefly(lists=True):
        from ..study import parties
        from ..study.file import read_study

        parties.serve(read_study(study), out, host, port, credentials, typer.echo)


@app.command(rich_help_panel=PANEL)
@with_options
def join(
    options: FileOptions,
    study: StudyFile,
    data: Table,
    server: Annotated[
        str, typer.Option(help="Such as wss://fl.example.org:8765, or flower:SOCKET.")
    ],
    name: Annotated[str, typer.Option(help="This site's name in the study.")],
    ledger: Annotated[
        Path | None, typer.Option(help="The record of what this data has spent. Default: NAME.json")
    ] = None,
    max_epsilon: Annotated[
        float | None, typer.Option(help="This site's cap on ε, over all runs in its ledger.")
    ] = None,
    max_epsilon_alone: Annotated[
        float | None, typer.Option(help="Its cap on the ε that holds if no other site is honest.")
    ] = None,
    max_delta: Annotated[float, typer.Option(help="The δ at which those caps hold.")] = 1e-5,
    key: Annotated[
        Path | None, typer.Option(help="This site's file from keygen, if the noise is shared.")
    ] = None,
    new_run: Annotated[
        bool, typer.Option("--new-run", help="Give up an unfinished run, and spend ε again.")
    ] = False,
    credentials: Credentials = None,
    out: Annotated[
        Path | None, typer.Option(help="Where the model goes. Default: beside the ledger.")
    ] = None,
    columns: Columns = None,
    site_file: OwnFile = None,
    table: Tables = None,
) -> None:
    """Take part in a study with this site's export."""
    with briefly(lists=True):
        from ..study.file import read_study
        from ..study.keys import read_keyring
        from ..study.parties import join as take_part
        from ..study.site_config import SiteConfig
        from .exports import export_of, site_of

        config = SiteConfig(
            study=(agreed := read_study(study)),
            name=name,
            server=server,
            ledger=(ledger or Path(f"{name}.json")).expanduser(),
            max_epsilon=max_epsilon,
            max_epsilon_alone=max_epsilon_alone,
            keyring=read_keyring(agreed, name, key),
            max_delta=max_delta,
            new_run=new_run,
            out=out,
        )
        site = site_of(agreed, options, columns, site_file, table)
        take_part(config, credentials, lambda: export_of(data, options, site), typer.echo)


@app.command(rich_help_panel=PANEL)
@with_options
def predict(
    options: FileOptions,
    run: Annotated[Path, typer.Argument(help="A finished run's folder.", show_default=False)],
    data: Table,
    keep: Annotated[list[str] | None, typer.Option(help="Columns to copy, as a,b.")] = None,
    out: Annotated[Path | None, typer.Option(help="The CSV file. Default: the terminal.")] = None,
    columns: Columns = None,
    site_file: OwnFile = None,
    table: Tables = None,
) -> None:
    """Score each row of a raw export, in order."""
    with briefly(lists=True):
        from ..study import scoring
        from ..study.run_folder import load_model
        from .exports import check_inputs, rows_of, site_of
        from .loading import items_of
        from .output import check_output, is_stdout, writing

        if out:
            check_output(out, data)
        study, module = load_model(run)
        site = site_of(study, options, columns, site_file, table)
        if out:
            check_inputs(out, site_file, site)
        kept = [name for listed in keep or () for name in items_of(listed)]
        scores = scoring.score(study, module, rows_of(data, options), kept, {}, {}, {}, site)
        if out is None:
            return scoring.write_csv(scores, sys.stdout)
        with writing(out) as file:
            scoring.write_csv(scores, file)
        typer.echo(f"Wrote {len(scores):,} rows to {printable(str(out))}.", err=is_stdout(out))


@app.command(rich_help_panel=PANEL)
def export(
    run: Annotated[Path, typer.Argument(help="A finished run's folder.", show_default=False)],
    onnx: Annotated[Path, typer.Option(help="The ONNX file to write.", show_default=False)],
) -> None:
    """Write a run's model, with the schema's encoding, for use without this package."""
    with briefly(lists=True):
        from .deployment import export_onnx

        export_onnx(run, onnx)
        typer.echo(f"Wrote {printable(str(onnx))}.", err=True)


@app.command(rich_help_panel=PANEL)
def ledger(
    file: Annotated[Path, typer.Argument(help="A site's ledger.", show_default=False)],
    delta: Annotated[
        float | None, typer.Option(help="The δ of the total. Default: the runs' smallest.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    give_up: Annotated[
        str | None, typer.Option(help="Free what is reserved for this unfinished run of a study.")
    ] = None,
) -> None:
    """Show what a site's data has spent, in all and run by run."""
    with briefly(lists=True):
        from . import ledger_report

        if not file.is_file():
            raise MissingFileError(f"There is no ledger at {show(str(file))}.")
        if give_up is not None:
            ledger_report.give_up(file, give_up)
        typer.echo(ledger_report.describe(file, delta, as_json=json))
