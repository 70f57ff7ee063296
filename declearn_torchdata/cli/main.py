"""Commands and their arguments. Each imports its work late, so that `--help` is quick."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ..errors import OptionError, printable
from . import credentials, planning, study_commands
from .briefly import briefly
from .options import (
    DATA_HELP,
    MAX_CLIENTS,
    Data,
    DataOptions,
    given_options,
    warn_unused,
    with_options,
)

app = typer.Typer(
    help="Run a private study across sites, look at data, and try a federation on this machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(study_commands.app)
app.add_typer(planning.app)
app.add_typer(credentials.app)

StudyFile = Annotated[Path | None, typer.Option(help="A study file, which says what to serve.")]
Clients = Annotated[int, typer.Option(min=1, max=MAX_CLIENTS, help="How many sites to simulate.")]
Plot = Annotated[Path | None, typer.Option(help="Draw the run into this image file.")]


@app.command()
@with_options
def inspect(
    options: DataOptions,
    data: Data,
    study: StudyFile = None,
    columns: study_commands.Columns = None,
    site_file: study_commands.OwnFile = None,
    table: study_commands.Tables = None,
    batch_size: Annotated[int, typer.Option(min=1, help="The batch size to time.")] = 256,
    json: Annotated[
        bool, typer.Option("--json", help="Print the specs alone, to compare.")
    ] = False,
) -> None:
    """Show the specs, a batch and the speed; with --study, whether the export fits."""
    with briefly(lists=study is not None):
        if study:
            from . import exports

            return exports.inspect(study, data, options, columns, site_file, table, as_json=json)
        from . import inspection

        warn_unused(options.given, ["columns", "site_file", "table"], "without --study")
        warn_unused(options.given, ["num_workers"], "on inspect, which reads in one process")
        if json:
            warn_unused(options.given, ["batch_size"], "with --json, which times nothing")
        inspection.run(data, options, batch_size, as_json=json)


@app.command()
def compare(
    files: Annotated[list[Path], typer.Argument(help="Files written by inspect --json.")],
) -> None:
    """Check that several sites' specs agree. The exit status is 1 if they do not."""
    with briefly():
        from ..specs.compare import compare_specs
        from ..specs.model import read_specs

        common = os.path.commonpath([file.absolute().parent for file in files])
        names = (os.path.relpath(file, common).removesuffix(".json") for file in files)
        report = compare_specs(dict(zip(names, map(read_specs, files), strict=True)))
        typer.echo(report)
        raise typer.Exit(0 if report.ok else 1)


@app.command()
@with_options
def preview(
    options: DataOptions,
    data: Data,
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("preview.html"),
    n: Annotated[int, typer.Option("--n", "-n", min=1, help="How many samples to show.")] = 24,
) -> None:
    """Write one self-contained HTML page of a batch."""
    with briefly():
        from ..display.preview import preview as make_page
        from . import loading

        warn_unused(options.given, ["num_workers"], "on preview, which reads in one process")
        loading.check_output(out, data)
        make_page(loading.to_look_at(data, options), n).save(out)
        typer.echo(f"Wrote {printable(str(out))}. It holds the samples that it shows.")


@app.command()
@with_options
def simulate(
    options: DataOptions,
    data: Annotated[
        list[str],
        typer.Argument(help=f"{DATA_HELP} With --study, one per site or one to partition."),
    ],
    study: StudyFile = None,
    out: study_commands.Out = Path("run"),
    columns: study_commands.Columns = None,
    site_file: study_commands.OwnFiles = None,
    table: study_commands.Tables = None,
    site_option: Annotated[
        list[str] | None,
        typer.Option(help="How one site's file is read: lille:decimal=, or lille:skip_rows=2."),
    ] = None,
    clients: Clients = 3,
    partition: Annotated[str, typer.Option(help="iid, dirichlet, shards or column.")] = "iid",
    by: Annotated[str | None, typer.Option(help="The field to partition by. Default: y.")] = None,
    alpha: Annotated[float, typer.Option(help="For dirichlet: smaller is more uneven.")] = 0.5,
    epsilon: Annotated[float | None, typer.Option(help="Train privately, within this ε.")] = None,
    delta: Annotated[float, typer.Option(help="The δ that goes with ε.")] = 1e-5,
    max_grad_norm: Annotated[float, typer.Option(help="The clip norm under privacy.")] = 1.0,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds, of one epoch each.")] = 10,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Default: fits the data.")] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(help="Default: 0.1, or 0.5 with ε. For a quantity: 0.03, or 0.2 with ε."),
    ] = None,
    weighting: Annotated[
        str | None, typer.Option(help="Average the clients by their steps (the default) or size.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="module:function returning a module, or (module, loss).")
    ] = None,
    regression: Annotated[
        bool, typer.Option("--regression", help="Treat whole-number labels as quantities.")
    ] = False,
    seed: Annotated[
        int, typer.Option(min=0, help="Fixes the partition, first weights and, without ε, batches.")
    ] = 0,
    plot: Plot = None,
) -> None:
    """Partition the data, and train with a real server and clients on loopback."""
    with briefly(lists=study is not None):
        if partition != "dirichlet":
            warn_unused(options.given, ["alpha"], "without --partition dirichlet")
        if study:
            from . import exports

            sharing = exports.Sharing(partition, by, alpha, seed)
            return exports.simulate(
                study, data, options, columns, site_option, sharing, out, site_file, table
            )
        if len(data) > 1:
            raise OptionError("Several DATA need --study, which names their sites.")
        from . import trial

        of_a_study = ["out", "columns", "site_option", "site_file", "table"]
        warn_unused(options.given, of_a_study, "without --study")
        if epsilon is None:
            why = "without --epsilon: this run is not private"
            warn_unused(options.given, ["delta", "max_grad_norm"], why)
        if clients == 1:
            warn_unused(options.given, ["partition", "weighting"], "with one client")
        sites = trial.Sites(clients, partition, by, alpha, seed, MAX_CLIENTS)
        training = trial.Training(
            rounds, batch_size, learning_rate, epsilon, delta, max_grad_norm, weighting
        )
        trial.run(data[0], options, sites, training, model=model, regression=regression, plot=plot)


@app.command()
def demo(
    context: typer.Context,
    clients: Clients = 3,
    epsilon: Annotated[float, typer.Option(help="The privacy budget.")] = 3.0,
    private: Annotated[bool, typer.Option(help="Train with differential privacy.")] = True,
    plot: Plot = None,
    study: Annotated[
        bool, typer.Option("--study", help="Run a whole study on made-up exports instead.")
    ] = False,
    out: Annotated[Path, typer.Option(help="With --study: the folder to write.")] = Path("demo"),
) -> None:
    """Simulate a private federation on scikit-learn's bundled digits, or a whole study."""
    with briefly():
        if study:
            from . import study_demo

            unused = ["clients", "epsilon", "private", "plot"]
            warn_unused(given_options(context), unused, "with --study")
            return study_demo.run(out)
        warn_unused(given_options(context), ["out"], "without --study")
        from . import trial

        if not private:
            warn_unused(given_options(context), ["epsilon"], "with --no-private")
        trial.run_demo(clients, epsilon if private else None, plot)
