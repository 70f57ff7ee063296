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
        list[str] | None,
        typer.Option(
            help="Make a certificate for the name or address that sites dial. Repeatable."
        ),
    ] = None,
    certificate: Annotated[
        Path | None, typer.Option(help="Or use your institution's: a PEM file, with its chain.")
    ] = None,
    certificate_key: Annotated[
        Path | None, typer.Option(help="The private key of --certificate.")
    ] = None,
    reverse_proxy: Annotated[
        bool,
        typer.Option("--reverse-proxy", help="Or leave TLS to a proxy on the server's machine."),
    ] = False,
    authority: Annotated[
        Path | None,
        typer.Option(
            help="The authority that sites trust, in place of their system's: a PEM file."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("credentials"),
) -> None:
    """Make the server's TLS certificate and a secret for each site."""
    with briefly(lists=True):
        from ..study.file import read_study
        from ..study.transport.credentials import make_credentials

        sites = read_study(study).sites
        make_credentials(
            sites,
            host or [],
            out,
            certificate=certificate,
            key=certificate_key,
            reverse_proxy=reverse_proxy,
            authority=authority,
        )
        typer.echo(printable(f"Keep {out / 'server'}, and pass it to serve with --credentials."))
        for site in sites:
            typer.echo(printable(f"Give {out / 'sites' / site} to {site} alone, for its join."))
