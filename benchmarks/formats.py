"""Each table format, from the file to the first batch, beside its own library's read."""

import contextlib
import sqlite3

import numpy as np
import pandas as pd
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet
import pyreadstat
from python_calamine import CalamineWorkbook

import declearn_torchdata as dt

from .harness import Result, seconds


def export(rows):
    rng = np.random.default_rng(0)
    columns = {f"lab{i}": rng.normal(size=rows).round(3) for i in range(12)}
    columns |= {f"count{i}": rng.integers(100, size=rows) for i in range(6)}
    ward = rng.choice(list("abcd"), rows)
    return pd.DataFrame(columns | {"ward": ward, "y": rng.integers(2, size=rows)})


def compare(name, path, peer, read):
    def first_batch():
        data = dt.TorchDataset(dt.read_table(path), y="y", categories={"ward": list("abcd")})
        next(data.generate_batches(256, shuffle=True))

    jobs = {"batch": first_batch, "table": lambda: dt.read_table(path), "peer": lambda: read(path)}
    best, measure = seconds(jobs), f"time ÷ `{peer}`'s"
    yield Result(f"{name}, to the first batch", measure, best["batch"] / best["peer"], at_most=1.3)
    yield Result(f"{name}, `read_table` alone", measure, best["table"] / best["peer"])


def excel(folder):
    def read(path):
        return CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()

    export(20_000).to_excel(path := folder / "t.xlsx", index=False)
    yield from compare("Excel", path, "python_calamine", read)


def json_lines(folder):
    export(200_000).to_json(path := folder / "t.jsonl", orient="records", lines=True)
    yield from compare("JSON Lines", path, "pyarrow.json", pyarrow.json.read_json)


def feather(folder):
    export(500_000).to_feather(path := folder / "t.feather")
    yield from compare("Feather", path, "pyarrow.feather", pyarrow.feather.read_table)


def parquet_folder(folder):
    export(500_000).to_parquet(path := folder / "parts", partition_cols=["ward"])
    yield from compare("a Parquet folder", path, "pyarrow.parquet", pyarrow.parquet.read_table)


def sqlite(folder):
    def read(path):
        with contextlib.closing(sqlite3.connect(path)) as database:
            return database.execute("SELECT * FROM visits").fetchall()

    with contextlib.closing(sqlite3.connect(path := folder / "t.db")) as database:
        export(100_000).to_sql("visits", database, index=False)
    yield from compare("SQLite", path, "sqlite3", read)


def statistics_packages(folder):
    for name, kind in [("Stata", "dta"), ("SAS", "xport"), ("SPSS", "sav")]:
        path = folder / f"t.{kind.replace('xport', 'xpt')}"
        getattr(pyreadstat, f"write_{kind}")(export(50_000), path)
        yield from compare(name, path, "pyreadstat", getattr(pyreadstat, f"read_{kind}"))


BENCHMARKS = [excel, json_lines, feather, parquet_folder, sqlite, statistics_packages]
