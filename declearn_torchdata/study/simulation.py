"""A study on one machine: the server and the sites of a real one, as processes on loopback."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from ..errors import OWN_ERRORS, OptionError, show, warn
from ..integrations.declearn.processes import Failure, Job, Processes, Send
from ..integrations.declearn.roles import HOST
from .export import Export
from .file import Study
from .membership import Membership
from .server import Server, listen
from .site import Site
from .transport.server import Say


def simulate_study(
    study: Study, exports: Mapping[str, Callable[[], Export]], out: Path, say: Say = lambda _: None
) -> None:
    """Each site reads its own export, and keeps its ledger and its log in `out/sites`."""
    if Server(study, out, None, say).is_finished:
        raise OptionError(f"{show(str(out))} holds a finished run. Choose another with --out.")
    with Processes() as processes:
        processes.start("The server", partial(_reporting, partial(_serve, study, out)))
        for sender, (event, content) in processes.messages():
            if event == "port":
                for name, export in exports.items():
                    membership = Membership(
                        study=study,
                        name=name,
                        server=f"ws://{HOST}:{content}",
                        ledger=out / "sites" / f"{name}.json",
                        out=out / "sites" / name,
                    )
                    processes.start(name, partial(_reporting, partial(_join, membership, export)))
            elif event == "line":
                say(content)
            else:
                warn(f"{sender}: {content}")


def _reporting(job: Job, send: Send) -> None:
    warnings.showwarning = lambda message, *_, **__: send(("warning", str(message)))
    try:
        job(send)
    except OWN_ERRORS as error:
        send(Failure.of(error)._replace(summary=str(error)))


def _serve(study: Study, out: Path, send: Send) -> None:
    with listen(HOST, 0) as listener:
        send(("port", listener.getsockname()[1]))
        Server(study, out, None, lambda line: send(("line", line))).run(listener)


def _join(membership: Membership, export: Callable[[], Export], _: Send) -> None:
    Site(membership, export(), lambda _: None).run()
