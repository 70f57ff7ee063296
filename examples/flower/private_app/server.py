"""The server averages the sites' weights, and saves them after each round."""

from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from .task import make_model

app = ServerApp()


@app.main()
def main(grid, context):
    run = context.run_config
    path = Path(run["weights"]).with_suffix(".npz")
    if path.exists():  # go on from them, since the budget that they cost does not come back
        start = ArrayRecord({name: Array(values) for name, values in np.load(path).items()})
    else:
        start = ArrayRecord(make_model().state_dict())

    def save(round_number, weights):
        np.savez(path, **{name: array.numpy() for name, array in weights.items()})

    strategy = FedAvg(
        fraction_evaluate=0,
        min_train_nodes=run["sites"],
        min_available_nodes=run["sites"],
        weighted_by_key="steps",
    )
    strategy.start(grid, start, num_rounds=run["rounds"], evaluate_fn=save)
