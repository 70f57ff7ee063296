"""Train a model with two inputs on a dataset whose samples are dicts."""

import numpy as np
import torch
from torch import nn

import declearn_torchdata as dt


class Faces(torch.utils.data.Dataset):
    """Stands for a class that you already have."""

    def __len__(self):
        return 32

    def __getitem__(self, index):
        rng, label = np.random.default_rng(index), index % 2
        return {
            "image": rng.random((4, 224, 224)),
            "landmarks": rng.normal(label - 0.5, 1, (48, 2)),
            "labels": np.array([label]),
            "file": f"face-{index}.png",
        }


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.AvgPool2d(56), nn.Conv2d(4, 2, 4), nn.Flatten())
        self.landmarks = nn.Sequential(nn.Flatten(), nn.Linear(96, 2))

    def forward(self, image, landmarks):
        return self.image(image) + self.landmarks(landmarks)


data = dt.TorchDataset(Faces(), x=["image", "landmarks"], y="labels", dtype=torch.float32)

model = TwoInputs()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(3):
    for inputs, y, _ in data.generate_batches(8, shuffle=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(*inputs), y[:, 0])
        loss.backward()
        optimizer.step()
    print(f"Epoch {epoch + 1}: loss {loss.item():.3f}")
