"""Parse prices written like ' $273.36', roll them into windows, and group the windows by four."""

import tempfile
from pathlib import Path

import declearn_torchdata as dt

with tempfile.TemporaryDirectory() as scratch:
    path = Path(scratch) / "prices.csv"
    lines = [f"2020-03-{day:02}, ${272.36 + day:.2f}" for day in range(1, 22)]
    path.write_text("\n".join(["Date, Close", *lines]))
    table = dt.read_table(path, numeric=["Close"])

windows = table.map(lambda row: row["Close"]).rolling(5, step=2)

groups = windows.batch(4)
for group in groups:
    print([window.tolist() for window in group])

# For training, leave the batching to TorchDataset.
x, _, _ = next(dt.TorchDataset(windows).generate_batches(4))
print(tuple(x.shape), x.dtype)
