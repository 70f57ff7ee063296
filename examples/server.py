"""A server for client.py on other machines, over TLS. docs/topics/federation.md runs both."""

import argparse
import logging

import torch
from declearn.model.torch import TorchModel

import declearn_torchdata as dt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--host", required=True, help="the address to listen on")
parser.add_argument("--port", type=int, default=8765)
parser.add_argument("--certificate", required=True)
parser.add_argument("--private-key", required=True)
parser.add_argument("--clients", type=int, default=2)
parser.add_argument("--out", default="model.pt")
parser.add_argument("--checkpoint", help="a folder, from which a stopped run goes on")
options = parser.parse_args()
logging.basicConfig(level=logging.WARNING)

module = torch.nn.Linear(3, 2)
server = dt.InspectingServer(
    TorchModel(module, torch.nn.CrossEntropyLoss()),
    {
        "protocol": "websockets",
        "host": options.host,
        "port": options.port,
        "certificate": options.certificate,
        "private_key": options.private_key,
    },
    {"client_opt": {"lrate": 0.5}},
    checkpoint=options.checkpoint,
    patience=300,
    details=True,
)
server.run(
    {
        "rounds": 5,
        "register": {
            "min_clients": options.clients,
            "max_clients": options.clients,
            "timeout": 3600,
        },
        "training": {"batch_size": 64, "poisson": True},
        "privacy": {"budget": (3.0, 1e-5), "sclip_norm": 1.0},
    }
)
torch.save(module.state_dict(), options.out)
print(f"Held-out accuracy: {next(r for r in server.history if r['kept'])['accuracy']:.1%}")
