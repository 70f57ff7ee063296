"""Run a real declearn server and its clients over websockets, in this process."""

import asyncio
import socket
from types import SimpleNamespace

import torch
from declearn.main import FederatedServer
from declearn.main.config import FLRunConfig
from declearn.model.api import Model
from declearn.model.torch import TorchModel


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def client_network(name="site", port=1):
    return {"protocol": "websockets", "server_uri": f"ws://127.0.0.1:{port}", "name": name}


def federate(module, clients, *, loss=None, server=FederatedServer, optim=None, **config):
    """`clients` maps names to functions of a network. Each side's exception is returned."""
    port = free_port()
    if not isinstance(module, Model):
        module = TorchModel(module, loss or torch.nn.CrossEntropyLoss())
    network = {"protocol": "websockets", "host": "127.0.0.1", "port": port, "heartbeat": 0.005}
    hub = server(module, network, optim or {"client_opt": {"lrate": 1.0}})
    sites = {name: make(client_network(name, port)) for name, make in clients.items()}
    config = FLRunConfig.from_params(**{"rounds": 1, "register": len(sites)} | config)
    updates, aggregate = [], hub._conduct_global_update

    def record(replies):
        updates.append(replies)
        aggregate(replies)

    hub._conduct_global_update = record

    async def run():
        serving = asyncio.create_task(hub.async_run(config))
        await asyncio.sleep(0.05)
        joined = [site.async_run() for site in sites.values()]
        return await asyncio.wait_for(asyncio.gather(serving, *joined, return_exceptions=True), 120)

    server_error, *errors = asyncio.run(run())
    return SimpleNamespace(
        server=hub,
        clients=sites,
        replies=updates,
        server_error=server_error,
        errors=dict(zip(sites, errors, strict=True)),
        ok=server_error is None and not any(errors),
    )
