"""Commands and their arguments. Each imports its work late, so that `--help` is quick."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import OWN_ERRORS, on_command_line, printable
from .options import MOST_CLIENTS, DataOptions, given_options, warn_unused, with_data_options

app = typer.Typer(
    help="Look at data before federated training, and try a federation on this machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Clients = Annotated[int, typer.Option(min=1, max=MOST_CLIENTS, help="How many sites to simulate.")]
Plot = Annotated[Path | None, typer.Option(help="Draw the run into this image file.")]


@contextlib.contextmanager
def _briefly() -> Iterator[None]:
    """Show warnings and errors as a line or two. DECLEARN_TORCHDATA_DEBUG=1 keeps tracebacks."""
    said = set()

    def show_warning(message: Any, *_: Any, **__: Any) -> None:
        if (line := f"Warning: {printable(str(message))}") not in said:
            said.add(line)
            typer.echo(line, err=True)

    token = on_command_line.set(True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            yield
    except KeyboardInterrupt:
        typer.echo("Interrupted.", err=True)
        raise typer.Exit(130) from None
    except typer.Exit:
        raise
    except Exception as error:
        if os.environ.get("DECLEARN_TORCHDATA_DEBUG"):
            raise
        kind = "" if isinstance(error, OWN_ERRORS) else f"{type(error).__name__}: "
        lines = [*str(error).splitlines(), *getattr(error, "__notes__", ())]
        typer.echo(f"Error: {kind}{printable(' '.join(lines))}", err=True)
        raise typer.Exit(1) from None
    finally:
        on_command_line.reset(token)


@app.command()
@with_data_options
def inspect(
    options: DataOptions,
    batch_size: Annotated[int, typer.Option(min=1, help="The batch size to time.")] = 256,
    json: Annotated[
        bool, typer.Option("--json", help="Print the specs alone, to compare.")
    ] = False,
) -> None:
    """Show the specs, a batch, the class counts, and where the time goes."""
    with _briefly():
        from . import inspection

        warn_unused(options.given, ["num_workers"], "on inspect, which reads in one process")
        if json:
            warn_unused(options.given, ["batch_size"], "with --json, which times nothing")
        inspection.run(options, batch_size, as_json=json)


@app.command()
def compare(
    files: Annotated[list[Path], typer.Argument(help="Files written by inspect --json.")],
) -> None:
    """Check that several sites' specs agree. The exit status is 1 if they do not."""
    with _briefly():
        from ..specs.compare import compare_specs
        from ..specs.model import read_specs

        common = os.path.commonpath([file.absolute().parent for file in files])
        names = (os.path.relpath(file, common).removesuffix(".json") for file in files)
        report = compare_specs(dict(zip(names, map(read_specs, files), strict=True)))
        typer.echo(report)
        raise typer.Exit(0 if report.ok else 1)


@app.command()
@with_data_options
def preview(
    options: DataOptions,
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("preview.html"),
    n: Annotated[int, typer.Option("--n", "-n", min=1, help="How many samples to show.")] = 24,
) -> None:
    """Write one self-contained HTML page of a batch."""
    with _briefly():
        from ..display.preview import preview as make_page
        from . import loading

        warn_unused(options.given, ["num_workers"], "on preview, which reads in one process")
        loading.check_output(out, options.data)
        make_page(loading.to_look_at(options), n).save(out)
        typer.echo(f"Wrote {printable(str(out))}. It holds the samples that it shows.")


@app.command()
@with_data_options
def simulate(
    options: DataOptions,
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
    with _briefly():
        from . import trial

        if epsilon is None:
            why = "without --epsilon: this run is not private"
            warn_unused(options.given, ["delta", "max_grad_norm"], why)
        if partition != "dirichlet":
            warn_unused(options.given, ["alpha"], "without --partition dirichlet")
        if clients == 1:
            warn_unused(options.given, ["partition", "weighting"], "with one client")
        sites = trial.Sites(clients, partition, by, alpha, seed, MOST_CLIENTS)
        training = trial.Training(
            rounds, batch_size, learning_rate, epsilon, delta, max_grad_norm, weighting
        )
        trial.run(options, sites, training, model=model, regression=regression, plot=plot)


@app.command()
def demo(
    context: typer.Context,
    clients: Clients = 3,
    epsilon: Annotated[float, typer.Option(help="The privacy budget.")] = 3.0,
    private: Annotated[bool, typer.Option(help="Train with differential privacy.")] = True,
    plot: Plot = None,
) -> None:
    """Simulate a private federation on scikit-learn's bundled digits."""
    with _briefly():
        from . import trial

        if not private:
            warn_unused(given_options(context), ["epsilon"], "with --no-private")
        trial.run_demo(clients, epsilon if private else None, plot)
