"""The command that makes a study's credentials."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import printable
from .briefly import briefly
from .study_commands import PANEL, StudyFile

app = typer.Typer()


@app.command(rich_help_panel=PANEL)
def credentials(
    study: StudyFile,
    host: Annotated[
        list[str], typer.Option(help="The server's name or address, as sites dial it. Repeatable.")
    ],
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("credentials"),
) -> None:
    """Make the server's TLS certificate and a secret for each site."""
    with briefly(lists=True):
        from ..study.file import read_study
        from ..study.transport.credentials import make_credentials

        sites = read_study(study).sites
        make_credentials(sites, host, out)
        typer.echo(printable(f"Keep {out / 'server'}, and pass it to serve with --credentials."))
        for site in sites:
            typer.echo(printable(f"Give {out / 'sites' / site} to {site} alone, for its join."))
