"""Run a study's parties: all in one process, or each on its own machine."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import OWN_ERRORS, FederationError, OptionError, show, show_some, warn
from .coordinator import Coordinator
from .definition import Study
from .export import Export
from .file import read_study
from .keys import public_keys, throwaway_keyrings
from .progress import Progress
from .rehearsal import rehearsed
from .report.page import summary
from .run import Run, run_of, save_run
from .run_folder import WEIGHTS
from .site import Site
from .site_config import SiteConfig
from .site_file import read_site_file
from .transport import Say
from .transport.client import WebSocketClient
from .transport.local import LocalTransport
from .transport.relay import SCHEME, RelayListener
from .transport.server import WebSocketServer

if TYPE_CHECKING:  # Flower is an extra
    from .transport.flower import FlowerTransport


def run_study(
    study: str | os.PathLike[str],
    data: Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    columns: Mapping[str, Mapping[str, Any]] | None = None,
    tables: Mapping[str, Mapping[str, Any]] | None = None,
    site_files: Mapping[str, str | os.PathLike[str]] | None = None,
) -> Run:
    """Run a whole study in this process, with the noise and the messages of a real one.

    The sites' real ledgers record nothing of it, so on real data it reveals more than they show.

    Parameters
    ----------
    study:
        The path of the study file.
    data:
        Each site's rows, by its name: the path of a table, a DataFrame or a `Pipe`.
    out:
        The run folder to write, with the report. An unfinished run in it goes on.
    columns, tables:
        For each site that needs them, its own names for the schema's fields, and its linked tables,
        as in `TorchDataset`. A table may be a path too.
    site_files:
        For each site that has one, the path of its own file, which docs/topics/cohort.md describes.
        `columns` and `tables` win over it.

    Returns
    -------
    The result has `results`, a DataFrame for each analysis, and `history`. If the study has a
    prediction, it also has the torch `module`, and `predict(data)`, which works as `predict` does.

    Examples
    --------
    >>> import pathlib
    >>> _ = pathlib.Path("study.toml").write_text('''
    ... name = "pilot"
    ... sites = ["lyon", "lille"]
    ... schema.x.age = { range = [0, 100] }
    ... schema.y.ill = { classes = ["no", "yes"] }
    ... privacy.epsilon = 3
    ... ''')
    >>> rows = {"age": [*range(100)] * 20, "ill": (["no"] * 50 + ["yes"] * 50) * 20}
    >>> run = dt.run_study("study.toml", {"lyon": rows, "lille": rows})
    >>> run.results["model"]["measure"][0], list(run.predict({"age": [20, 80]})["prediction"])
    ('accuracy', ['no', 'yes'])
    """
    agreed, columns, tables = read_study(study), columns or {}, tables or {}
    by_site = data, columns, tables, (site_files := site_files or {})
    if not all(isinstance(one, Mapping) and {*one} <= {*agreed.sites} for one in by_site):
        sites = show_some(agreed.sites, 64)
        raise OptionError(f"data, columns, tables and site_files must be dicts by site: {sites}.")

    def export(site: str) -> Export:
        own = read_site_file(site_files.get(site), agreed.schema)
        return own.under(tables=tables.get(site), columns=columns.get(site)).export(data[site])

    exports = {site: functools.partial(export, site) for site in agreed.sites if site in data}
    return simulate(agreed, exports, None if out is None else Path(out).expanduser())


def simulate(
    study: Study,
    exports: Mapping[str, Callable[[], Export]],
    out: Path | None = None,
    say: Say = lambda _: None,
) -> Run:
    """Each site keeps its ledger and its log in `out/sites`."""
    if len(exports) < study.min_sites:
        lacking = show_some(site for site in study.sites if site not in exports)
        raise OptionError(f"There is no data for {lacking}. Give it, or lower min_sites.")
    study = rehearsed(study)
    progress, handlers = Progress(out, study), dict[str, Callable[[bytes], bytes]]()
    coordinator = Coordinator(study, LocalTransport(handlers), progress, say)
    if coordinator.is_finished and coordinator.is_delivered:
        raise OptionError(f"{show(str(out))} holds a finished run. Choose another with --out.")
    keyrings = throwaway_keyrings(study, progress.run)
    for name, export in exports.items():
        folder = out and out / "sites" / name
        ledger = folder and folder.with_name(f"{name}.json")
        config = SiteConfig(
            study=study, name=name, ledger=ledger, out=folder, keyring=keyrings.get(name)
        )
        with _as_site(name):
            site = Site(config, export())
        handlers[name] = functools.partial(_handle, name, site)
    with progress.locked():
        return _conduct(study, coordinator, progress, out, say)


def _handle(name: str, site: Site, request: bytes) -> bytes:
    with _as_site(name):
        reply = site.handle(request)
        if site.error:
            raise site.error
    return reply


@contextlib.contextmanager
def _as_site(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    except OWN_ERRORS as error:
        raise FederationError(f"{name} failed: {error}") from error
    finally:
        for warning in caught:
            warn(f"{name}: {warning.message}")


def _conduct(
    study: Study, coordinator: Coordinator, progress: Progress, out: Path | None, say: Say
) -> Run:
    result = coordinator.run()
    run = run_of(study, study.run_name(progress.run), result)
    # The progress of format 1 lacks how the model was trained, which its own files tell.
    if out and not (progress.has("outcome") and (out / WEIGHTS).exists()):
        save_run(run, out)
    coordinator.deliver(result)
    if out:
        say("\n".join(summary(run.history, out)))
    return run


def serve(
    study: Study, out: Path, host: str, port: int, credentials: Path | None, say: Say
) -> None:
    study = rehearsed(study)
    server = WebSocketServer(study.sites, study.terms(), host, port, credentials, say)
    coordinate(study, server, out, say)


def coordinate(
    study: Study, server: "WebSocketServer | FlowerTransport", out: Path, say: Say
) -> None:
    public_keys(study)  # refuses a wrong one
    with server, (progress := Progress(out, study)).locked():
        say(f"Serving {show(study.name)} at {server.address}, for {', '.join(study.sites)}.")
        if (coordinator := Coordinator(study, server, progress, say)).is_finished:
            say("This run is finished, so nothing is asked. For a new one, change --out.")
        else:
            if progress.has_begun:
                say("Going on with the unfinished run in this folder.")
            server.gather(study.min_sites, study.patience, coordinator.joined or study.sites)
        _conduct(study, coordinator, progress, out, say)


def join(
    config: SiteConfig, credentials: Path | None, export: Callable[[], Export], say: Say
) -> None:
    link: RelayListener | WebSocketClient
    config = dataclasses.replace(config, study=rehearsed(config.study))
    server, name, study = config.server, config.name, config.study
    if server.startswith(SCHEME):
        link = RelayListener(server, name, study.terms(), credentials, say)
    else:
        link = WebSocketClient(server, name, study.terms(), credentials, study.patience, say)
    with (site := Site(config, export(), say)).taking_part():
        assert site.log
        site.log.add(link.hello)
        link.attend(site.handle, lambda: site.is_over)
