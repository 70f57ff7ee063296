"""Train privately, in a federation, on a DataFrame of scalars and signals of unequal length."""

import numpy as np
import pandas as pd
import torch
from torch import nn

import declearn_torchdata as dt


def made_up_site(seed, rows=600):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["age", "weight", "dose"])
    lengths = rng.choice([153, 256], rows)
    frame["ecg"] = [rng.normal(rng.normal(), 1, length) for length in lengths]
    frame["ppg"] = [rng.normal(size=length) for length in lengths]
    frame["target"] = frame["dose"] + frame["ecg"].map(np.mean)
    return frame


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 1)

    def forward(self, scalars, ecg, ppg, ecg_mask, ppg_mask):
        means = [ecg.sum(dim=1) / ecg_mask.sum(dim=1), ppg.sum(dim=1) / ppg_mask.sum(dim=1)]
        return self.head(torch.column_stack([scalars, *means]))[:, 0]


if __name__ == "__main__":
    clients = [
        dt.TorchDataset(
            made_up_site(seed),
            dt.Pad(mask=["ecg", "ppg"], length=256),
            x=[["age", "weight", "dose"], "ecg", "ppg"],
            y="target",
        )
        for seed in range(2)
    ]
    history = dt.simulate(
        Model(), nn.MSELoss(), clients, rounds=4, batch_size=60, learning_rate=0.2, epsilon=3
    )
