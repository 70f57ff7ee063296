"""A wide CSV, and ragged signals."""

import numpy as np
import pandas as pd
import torch
from declearn.dataset import torch as declearn_torch

import declearn_torchdata as dt

from .harness import Result, epoch, fashion_mnist, gather, in_fresh_process, seconds, status_bytes


class PandasRows(torch.utils.data.Dataset):
    def __init__(self, frame):
        self.frame = frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        pixels = self.frame.iloc[index, 1:].to_numpy()
        return torch.tensor(pixels, dtype=torch.float32), self.frame.iloc[index, 0]


def first_batch(path):
    data = dt.TorchDataset(dt.read_table(path), y="label")
    next(data.generate_batches(100, shuffle=True))
    return data


def peak_above_imports(path):
    assert dt.TorchDataset and dt.read_table
    before = status_bytes("VmRSS")
    first_batch(path)
    return status_bytes("VmHWM") - before


def csv(folder):
    images, labels = fashion_mnist()
    frame = pd.DataFrame(images, columns=[f"pixel{i}" for i in range(784)])
    frame.insert(0, "label", labels)
    frame.to_csv(path := folder / "fashion.csv", index=False)
    work = "Fashion-MNIST CSV, to the first batch"
    best = seconds({"ours": lambda: first_batch(path), "pandas": lambda: pd.read_csv(path)}, 3)
    yield Result(work, "speed ÷ `pandas.read_csv`'s", best["pandas"] / best["ours"], 1)
    peak = in_fresh_process(peak_above_imports, str(path))
    yield Result(work, "peak memory ÷ the float32 matrix", peak / (4 * images.size), at_most=6)
    x, y = torch.from_numpy(images).float(), torch.from_numpy(labels)
    best = seconds(
        {"ours": epoch(first_batch(path), 100, shuffle=True), "gather": gather(x, y, 100)}, 25
    )
    by_row = declearn_torch.TorchDataset(PandasRows(pd.read_csv(path)))
    slow = seconds({"rows": epoch(by_row, 100, 10, shuffle=True)}, 3)["rows"] * 60
    work = "Fashion-MNIST CSV, batch 100, shuffled"
    yield Result(work, "speed ÷ gather's", best["gather"] / best["ours"], 0.8)
    yield Result(work, "speed ÷ a per-row pandas class's", slow / best["ours"])


def signals():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=n).astype(np.float32) for n in rng.integers(20, 257, 50_000)]
    labels = rng.integers(2, size=len(arrays))
    samples = [(torch.from_numpy(a), torch.tensor(y)) for a, y in zip(arrays, labels, strict=True)]
    rivals = {
        "table": dt.TorchDataset({"signal": arrays, "y": labels}, dt.collate_with_padding, y="y"),
        "list": dt.TorchDataset(samples, dt.collate_with_padding),
        "cached list": dt.TorchDataset(dt.Pipe(samples).cache(), dt.collate_with_padding),
        "declearn": declearn_torch.TorchDataset(samples, declearn_torch.collate_with_padding),
    }
    best = seconds({name: epoch(data, 256, shuffle=True) for name, data in rivals.items()}, 9)
    for form, target in [("table", 5), ("cached list", 5), ("list", None)]:
        work = f"50,000 padded signals, from a {form}"
        yield Result(work, "speed ÷ declearn's", best["declearn"] / best[form], target)


def wide_table(rows=20_000, width=50):
    rng = np.random.default_rng(0)
    features = {f"f{i}": rng.normal(size=rows) for i in range(width)}
    return pd.DataFrame(features | {"y": rng.integers(2, size=rows), "key": np.arange(rows)})


def named_fields(folder):
    frame = wide_table()
    names, table = list(frame.columns[:50]), dt.Pipe(frame)
    left, right = (dt.Pipe(frame[[*part, "key"]]) for part in (names[:25], [*names[25:], "y"]))
    forms = {
        "table": table,
        "its cache": table.cache(folder / "whole"),
        "a concatenation": torch.utils.data.ConcatDataset([frame[:10_000], frame[10_000:]]),
        "joined caches": left.cache(folder / "left").join(right.cache(folder / "right"), "key"),
    }
    jobs = {
        n: epoch(dt.TorchDataset(d, x=names, y="y"), 256, shuffle=True) for n, d in forms.items()
    }
    best = seconds(jobs, 100)
    for form in list(forms)[1:]:
        work = f"named fields of 20,000 × 50, from {form}"
        yield Result(work, "speed ÷ the table's", best["table"] / best[form], 0.5)


def schema():
    frame = wide_table()
    frame.loc[::7, "f0"], frame["ward"] = np.nan, np.resize(list("abcd"), len(frame))
    x = {name: {"range": [-5, 5]} for name in frame.columns[:50]}
    x |= {"f0": {"range": [-5, 5], "missing": "flag"}, "ward": {"categories": list("abcd")}}
    data = dt.TorchDataset(frame, schema=dt.Schema({"x": x, "y": {"y": {"classes": [0, 1]}}}))
    x, y, _ = next(data.generate_batches(len(frame)))
    best = seconds({"ours": epoch(data, 256, shuffle=True), "gather": gather(x, y, 256)}, 100)
    work = "20,000 × 50 through a Schema"
    yield Result(work, "speed ÷ gather's", best["gather"] / best["ours"], 0.9)


def added_by_categories():
    codes = [f"C{number}" for number in range(5000)]
    frame = pd.DataFrame({"code": np.resize(codes, 50_000), "age": 1.0, "y": 0})
    assert dt.TorchDataset
    before = status_bytes("VmRSS")
    epoch(dt.TorchDataset(frame, y="y", categories={"code": codes}), 256, shuffle=True)()
    return status_bytes("VmHWM") - before


def categories():
    added = in_fresh_process(added_by_categories) / 1e6
    yield Result("5,000 categories over 50,000 rows", "added peak memory, MB", added, at_most=100)


BENCHMARKS = [csv, signals, named_fields, schema, categories]
