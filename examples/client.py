"""One site's client for server.py. Its table has the columns of patients.csv."""

import argparse

import declearn_torchdata as dt

# Typical values and spreads, agreed in advance. Statistics of the site's own data would leak.
SCALES = {"age": (55, 20), "bmi": (26, 4), "pressure": (125, 15)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table")
parser.add_argument("--name", required=True)
parser.add_argument("--server", required=True, help="such as wss://fl.example.org:8765")
parser.add_argument("--certificate", required=True, help="the server's, or its authority's")
parser.add_argument("--ledger", default="ledger.json")
options = parser.parse_args()


def scale(batch):
    return batch | {name: (batch[name] - mid) / spread for name, (mid, spread) in SCALES.items()}


train, valid = (
    dt.TorchDataset(part, x=list(SCALES), y="class", classes=["well", "sick"])
    for part in dt.read_table(options.table).map_batches(scale).split([0.8, 0.2])
)
network = {
    "protocol": "websockets",
    "server_uri": options.server,
    "name": options.name,
    "certificate": options.certificate,
}
client = dt.PrivateClient(
    network,
    train,
    valid,
    verbose=False,
    max_budget=(3.0, 1e-5),
    ledger=options.ledger,
    reconnect=300,
)
client.run()
print("Spent (epsilon, delta):", client.trainmanager.get_privacy_spent())
