"""One suite for every source: both routes agree, and neither exposes the storage."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import ByRow, assert_same, numbered, pack, png
from torch.utils.data import ConcatDataset, StackDataset, Subset

import declearn_torchdata as dt
from declearn_torchdata.columns.stacking import Stacker
from declearn_torchdata.columns.tree import leaves, map_leaves
from declearn_torchdata.columns.types import IN_BATCH, ObjectColumn, Ragged, bare
from declearn_torchdata.sources.adapt import as_source

N = 9
RECORDS = [
    {"id": f"p{i}", "age": i, "bmi": i / 2, "ecg": np.arange(i, dtype=np.float32), "ids": [1] * i}
    for i in range(N)
]


def halve(batch):
    return batch[0] / 2, batch[1]


SOURCES = {
    "tensor": lambda _: torch.randn(N, 2),
    "big-endian array": lambda _: np.arange(N, dtype=">i4"),
    "tensor dataset": lambda _: numbered(N),
    "subset": lambda _: Subset(numbered(20), range(19, 1, -2)),
    "concat": lambda _: ConcatDataset([numbered(4), numbered(0), numbered(5)]),
    "stack": lambda _: StackDataset(a=numbered(N), b=ByRow(range(N))),
    "rows": lambda _: ByRow(numbered(N)),
    "pandas": lambda _: pd.DataFrame(RECORDS).astype({"age": "int8", "bmi": "float32"}),
    "arrow": lambda _: pa.Table.from_pylist(RECORDS),
    "map": lambda _: dt.Pipe(numbered(N)).map(halve),
    "map_batches": lambda _: dt.Pipe(numbered(N)).map_batches(halve),
    "batch": lambda _: dt.Pipe(torch.randn(2 * N, 3)).batch(2),
    "rolling": lambda _: dt.Pipe(np.arange(40.0).reshape(20, 2)).rolling(3, 2, horizon=1),
    "rolling rows": lambda _: dt.Pipe(list(range(11))).rolling(3),
    "cache": lambda _: dt.Pipe(RECORDS).cache(),
    "disk cache": lambda folder: dt.Pipe(RECORDS).cache(folder / "cache"),
    "images": lambda folder: dt.image_folder(
        pack(
            folder, "zip", {f"{i % 2}/{i}.png": png(np.full((2, 2), i, np.uint8)) for i in range(N)}
        )
    ),
}


def stacked(columns):
    def plain(column):
        column = bare(column)
        if isinstance(column, Ragged):
            return column.unbind()
        return list(column) if isinstance(column, ObjectColumn) else list(column.unbind())

    return map_leaves(plain, Stacker("sequence")(columns, IN_BATCH))


@pytest.fixture(params=SOURCES)
def source(request, tmp_path):
    return as_source(SOURCES[request.param](tmp_path))


@pytest.mark.parametrize("indices", [[8, 0, 3, 3, 7], [4], list(range(N))])
def test_take_and_rows_agree(source, indices):
    assert len(source) == N
    indices = np.array(indices)
    assert_same(stacked(source.take(indices)), stacked(ObjectColumn(source.rows(indices))))


def test_writing_into_a_batch_leaves_the_source_alone(source):
    indices = np.arange(N)
    before = pickle.loads(pickle.dumps(stacked(source.take(indices))))
    for leaf in leaves(stacked(source.take(indices))):
        if torch.is_tensor(leaf):
            leaf.fill_(77)
    assert_same(stacked(source.take(indices)), before)


def test_a_source_survives_pickling(source):
    indices = np.array([2, 1])
    assert_same(
        stacked(pickle.loads(pickle.dumps(source)).take(indices)), stacked(source.take(indices))
    )
