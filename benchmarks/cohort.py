"""A cohort from a million persons and ten million lab results, against pandas by hand."""

import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

import declearn_torchdata as dt

from .harness import Result, in_fresh_process, status_bytes

PERSONS = 10**6
CREA = {"table": "labs", "column": "value", "where": "test == 'crea'", "order": "taken"}
PLAIN = {"centre": 0, "scale": 1, "missing": "fill"}
SCHEMA = {
    "person": "id",
    "x": {
        "age": {"years": ["born", "admitted"]} | PLAIN,
        "bmi": {"formula": "weight / (height / 100) ** 2"} | PLAIN,
        "crea": CREA | {"take": "last", "within": [-30, 0], "of": "admitted"} | PLAIN,
        "urea": CREA | {"take": "mean", "where": "test == 'urea'", "order": None} | PLAIN,
    },
    "y": {"died": {"classes": [0, 1]}},
    "cohort": {"keep": ["age >= 18", "ward != 'ICU'"], "row": {"first": "admitted"}},
}


def write(folder):
    rng, day = np.random.default_rng(0), np.datetime64("2020-01-01")
    ids = np.append(rng.permutation(PERSONS), rng.integers(0, PERSONS, PERSONS // 4))
    stays = {
        "id": ids,
        "born": day - rng.integers(0, 36000, PERSONS)[ids],
        "admitted": day + rng.integers(0, 200, len(ids)),
        "ward": rng.choice(["ICU", "medicine", "surgery"], len(ids)),
        "weight": rng.normal(75, 10, len(ids)).round(1),
        "height": rng.integers(150, 200, len(ids)),
        "died": rng.integers(0, 2, len(ids)),
    }
    labs = {
        "id": rng.integers(0, PERSONS, 10 * PERSONS),
        "test": pa.array(["crea", "urea", "sodium", "hb", "crp"]).take(
            rng.integers(0, 5, 10 * PERSONS)
        ),
        "value": rng.lognormal(0, 1, 10 * PERSONS).round(2),
        "taken": day.astype("M8[s]") + 60 * rng.integers(0, 200 * 1440, 10 * PERSONS),
    }
    for name, table in {"stays": pa.table(stays), "labs": pa.table(labs)}.items():
        pyarrow.csv.write_csv(
            table, folder / f"{name}.csv", pyarrow.csv.WriteOptions(quoting_style="none")
        )
        pyarrow.parquet.write_table(table, folder / f"{name}.parquet")


def by_hand(stays, labs):
    stays["admitted"] = pd.to_datetime(stays.admitted)
    stays["age"] = (stays.admitted - pd.to_datetime(stays.born)).dt.days / 365.25
    stays = stays[(stays.age >= 18) & (stays.ward != "ICU")]
    stays = stays.sort_values("admitted", kind="stable").drop_duplicates("id").sort_index()
    crea = labs[labs.test == "crea"].merge(stays[["id", "admitted"]], on="id")
    crea["taken"] = pd.to_datetime(crea.taken)
    crea = crea[(crea.taken.dt.normalize() - crea.admitted).dt.days.between(-30, 0)]
    last = crea.sort_values("taken", kind="stable").groupby("id").value.last()
    mean = labs[labs.test == "urea"].groupby("id").value.mean()
    bmi = stays.weight / (stays.height / 100) ** 2
    x = np.column_stack([stays.age, bmi, stays.id.map(last), stays.id.map(mean)])
    return torch.from_numpy(np.nan_to_num(x)).float()


def by_schema(stays, labs):
    data = dt.TorchDataset(stays, schema=dt.Schema(SCHEMA), tables={"labs": labs})
    return torch.cat([x for x, _, _ in data.generate_batches(2**16, drop_remainder=False)])


def measured(work, folder, suffix):
    """Return the seconds and the memory from the files to the features, and the features' means."""
    assert dt.TorchDataset
    read = dt.read_table if work is by_schema else getattr(pd, f"read_{suffix}")
    before, start = status_bytes("VmRSS"), time.perf_counter()
    x = work(read(folder / f"stays.{suffix}"), read(folder / f"labs.{suffix}"))
    return time.perf_counter() - start, status_bytes("VmHWM") - before, x.double().mean(0).numpy()


def against_pandas(folder):
    write(folder)
    for suffix in ("csv", "parquet"):
        ours, theirs = (
            in_fresh_process(measured, work, folder, suffix) for work in (by_schema, by_hand)
        )
        np.testing.assert_allclose(ours[2], theirs[2], rtol=1e-3)
        work = f"a million persons and ten million lab rows, from {suffix}"
        yield Result(work, "time ÷ pandas by hand", ours[0] / theirs[0], at_most=2)
        yield Result(work, "peak memory ÷ pandas by hand", ours[1] / theirs[1], at_most=1)


BENCHMARKS = [against_pandas]
