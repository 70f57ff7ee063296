"""Train on a CSV, with no Dataset class. patients.csv holds made-up records."""

from pathlib import Path

import torch

import declearn_torchdata as dt

data = dt.TorchDataset(
    dt.read_table(Path(__file__).with_name("patients.csv")),
    y="class",
    classes=["well", "sick"],
    categories={"city": ["Lille", "Lyon", "Paris"]},
)
print(data.get_data_specs())

# Typical values and spreads, agreed in advance so that every site scales alike.
centre, spread = torch.tensor([55, 26, 125, 0, 0, 0]), torch.tensor([20, 4, 15, 1, 1, 1])
model = torch.nn.Linear(6, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
for _ in range(5):
    for x, y, _ in data.generate_batches(32, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model((x - centre) / spread), y).backward()
        optimizer.step()

x, y, _ = next(data.generate_batches(900))
accuracy = (model((x - centre) / spread).argmax(dim=1) == y).float().mean().item()
print(f"Training accuracy: {accuracy:.0%}")
