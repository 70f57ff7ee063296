"""A study as a Flower app: the server's half coordinates, and a site's half only relays bytes."""

import functools
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from ..study.transport.flower import FlowerTransport, bytes_in, record_of
from ..study.transport.relay import pass_on

server_app = ServerApp()
client_app = ClientApp()


@server_app.main()
def _coordinate(grid: Grid, context: Context) -> None:
    # Late, since a node imports this file anew for each message, and these load torch.
    from ..study.file import read_study
    from ..study.parties import coordinate
    from ..study.rehearsal import rehearsed

    study = rehearsed(read_study(str(context.run_config["study"])))
    say = functools.partial(print, flush=True)
    transport = FlowerTransport(grid, study.sites, study.terms(), study.patience, say)
    coordinate(study, transport, Path(str(context.run_config["out"])).expanduser(), say)


@client_app.query()
def _relay(message: Message, context: Context) -> Message:
    answer = pass_on(str(context.node_config["socket"]), bytes_in(message))
    return Message(record_of(answer), reply_to=message)
