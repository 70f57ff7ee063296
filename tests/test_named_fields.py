"""Named fields follow the same rules, whatever holds them and whichever steps they pass."""

import collections
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ByRow, assert_same, pack, png, whole
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import declearn_torchdata as dt
from declearn_torchdata.cache.folder import open_cache
from declearn_torchdata.sources.adapt import as_source
from declearn_torchdata.sources.base import Source

ROWS = [{"k": k, "a": a, "y": k % 2} for k, a in enumerate([0.5, None, 2.5, 3.5])]
HOLDERS = {
    "dicts": lambda rows: rows,
    "class": ByRow,
    "table": pd.DataFrame,
    "map": lambda rows: dt.Pipe(rows).map(dict),
    "map_batches": lambda rows: dt.Pipe(ByRow(rows)).map_batches(dict),
    "map_batches, cached": lambda rows: dt.Pipe(rows).map_batches(dict).cache(),
    "cache": lambda rows: dt.Pipe(rows).cache(),
    "halves": lambda rows: ConcatDataset([pd.DataFrame(rows[:1]), pd.DataFrame(rows[1:])]),
    "join": lambda rows: dt.Pipe({"k": range(4)}).join(dt.Pipe(rows).cache(), "k"),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_missing_works_wherever_fields_have_names(holder):
    with pytest.warns(UserWarning, match="Dropped 1 of 4"):
        data = dt.TorchDataset(HOLDERS[holder](ROWS), x="a", y="y", missing="drop")
    assert_same(whole(data), (torch.tensor([0.5, 2.5, 3.5]), torch.tensor([0, 0, 1]), None))
    with pytest.warns(UserWarning, match="Filled 1 "):
        data = dt.TorchDataset(HOLDERS[holder](ROWS), x=["a"], missing=9)
    assert_same(whole(data)[0], torch.tensor([[0.5], [9], [2.5], [3.5]]))


def test_a_window_is_dropped_with_any_value_that_it_misses():
    series = dt.Pipe({"v": [0, 1, None, 3, 4, 5, 6], "t": [None, 1, 2, 3, 4, 5, None]})
    with pytest.warns(UserWarning, match="Dropped 3 of 5"):
        data = dt.TorchDataset(series.rolling(2, horizon=1), x="v", y="t", missing="drop")
    assert [part.tolist() for part in whole(data)[:2]] == [[[0, 1], [3, 4]], [[2], [5]]]


@pytest.mark.parametrize("holder", HOLDERS)
def test_python_floats_are_float32_after_any_step(holder):
    pipe = dt.Pipe(HOLDERS[holder]([row | {"a": 0.1} for row in ROWS]))
    for data in (pipe, pipe.rolling(2)):
        assert whole(dt.TorchDataset(data, x="a"))[0].dtype == torch.float32


def test_a_tables_default_dtype_is_for_its_own_fields(tmp_path):
    scans = [{"k": k, "scan": np.ones(2)} for k in range(4)]
    joined = dt.Pipe(scans).join({"k": range(4), "a": np.ones(4)}, "k")
    joined.cache(tmp_path)
    for pipe in (joined, joined.cache(), dt.Pipe(open_cache(tmp_path))):
        x, _, _ = whole(dt.TorchDataset(pipe, x=["scan", "a"]))
        assert [part.dtype for part in x] == [torch.float64, torch.float32]
    assert (
        whole(dt.TorchDataset(dt.Pipe(scans).map_batches(dict), x="scan"))[0].dtype == torch.float64
    )


def test_sources_declare_their_fields_and_a_map_declares_nothing():
    pipe = dt.Pipe(TensorDataset(torch.ones(9, 3), torch.arange(9)))[2:].rolling(4)
    declared = [(f.dtype, f.shape) for _, f in as_source(pipe).info.sample.fields()]
    assert declared == [(torch.float32, (4, 3)), (torch.int64, (4,))]
    mapped = as_source(pipe.map(tuple)).info.sample
    assert (mapped.container, mapped.dtype, mapped.shape) == (None, None, None)


def test_lineage_names_the_stored_rows():
    pipe = dt.Pipe(ByRow(range(20)))[2:].map(float).rolling(2, 3).cache().batch(2)
    *_, (_, rows) = as_source(pipe).lineage(np.array([1]))
    assert rows.tolist() == [8, 9, 11, 12]


def test_folder_names_follow_the_labels_or_go(tmp_path):
    image = png(np.zeros((2, 2), np.uint8))
    root = pack(tmp_path, "dir", {f"{name}/0.png": image for name in ("cat", "dog", "fox")})
    images = dt.image_folder(root, classes=["cat", "dog", "fox"])
    kept = images.map(lambda row: (row[0] / 255, row[1]))
    merged = images.map(lambda row: (row[0], min(row[1], 1)))
    merged.cache(tmp_path / "c")
    for pipe in (kept, kept.cache(), kept.shuffle(0)):
        assert dt.TorchDataset(pipe).get_data_specs().class_names == ["cat", "dog", "fox"]
    for pipe in (merged, merged.cache(), dt.Pipe(open_cache(tmp_path / "c"))):
        assert dt.TorchDataset(pipe).get_data_specs().class_names is None
    assert dt.TorchDataset(merged, classes=["cat", "other"]).get_data_specs().classes == {0, 1}


def test_hugging_face_names_in_exports_tags_and_features(tmp_path):
    datasets = pytest.importorskip("datasets")
    label = datasets.ClassLabel(names=["pos", "neg"])
    stage = datasets.ClassLabel(names=["1", "2"])
    features = datasets.Features(stage=stage, y=label, tags=datasets.List(label))
    coded = datasets.Dataset.from_dict({"stage": [0, 1], "y": [0, 1], "tags": [[0], [1]]}, features)
    coded.to_parquet(tmp_path / "t.parquet")
    options = {"x": ["stage"], "classes": ["neg", "pos"], "categories": {"stage": ["0", "1", "2"]}}
    for table in (coded, dt.read_table(tmp_path / "t.parquet")):
        for y in ("y", "tags"):
            x, labels, _ = whole(dt.TorchDataset(table, y=y, **options))
            assert (x.tolist(), labels.flatten().tolist()) == ([[0, 1, 0], [0, 0, 1]], [1, 0])
    with pytest.raises(ValueError, match="numbers the classes of 'stage'"):
        dt.TorchDataset(dt.Pipe(coded).map(dict), x="stage", categories={"stage": ["1", "2"]})


def test_other_rows_of_an_image_dataset_rebuild_a_cache(tmp_path):
    datasets = pytest.importorskip("datasets")
    images = datasets.Dataset.from_dict({"image": [Image.new("L", (2, 2))] * 4, "y": range(4)})
    for rows in ([0, 1], [2, 3]):
        assert list(dt.Pipe(images.select(rows)).map(lambda r: r["y"]).cache(tmp_path)) == rows


def test_a_value_under_a_mask_is_missing():
    masked = np.ma.masked_equal([1.0, -9999.0], -9999)
    with pytest.raises(ValueError, match="masked values"):
        whole(dt.TorchDataset([([masked], 0)]))
    for value in (masked, [masked], masked.astype(int)):
        with pytest.raises(ValueError, match="missing"):
            whole(dt.TorchDataset([{"s": value}], x="s"))
        with pytest.warns(UserWarning, match="Filled 1"):
            data = dt.TorchDataset([{"s": value}], x="s", missing=7)
        assert whole(data)[0].flatten().tolist() == [1, 7]


def test_exclude_and_the_warning_about_ids():
    rng = np.random.default_rng(0)
    table = {
        "PatientID": [7] * 50,
        "n": rng.permutation(50) + 10**6,
        "lipid": [1, 2] * 25,
        "y": [0] * 50,
    }
    with pytest.warns(UserWarning, match=r"'PatientID', 'n' looks like an id.*exclude="):
        dt.TorchDataset(pd.DataFrame(table), y="y")
    with warnings.catch_warnings(action="error"):
        data = dt.TorchDataset(table, y="y", exclude=["patientid", "n"])
        dt.TorchDataset(table, x=["n"], y="y")
    assert data.get_data_specs().feature_names == ["lipid"]
    with pytest.raises(ValueError, match="no column 'nn'"):
        dt.TorchDataset(table, y="y", exclude="nn")


def test_mistakes_that_would_serve_the_wrong_thing():
    with pytest.raises(ValueError, match="Schema"):
        dt.TorchDataset({"a": [1], "y": ["no."]}, y="y", classes={"no": 0, "no.": 0})
    with pytest.raises(TypeError, match=r"\.dataset"):
        dt.TorchDataset(DataLoader([1, 2]))
    sample = collections.namedtuple("Sample", "image label index")
    with pytest.warns(UserWarning, match="'index'.*weight"):
        whole(dt.TorchDataset([sample(torch.ones(1), 0, 5)]))


def test_long_chains_are_served_or_refused():
    pipe = dt.Pipe(torch.zeros(2))
    for _ in range(2000):
        pipe = pipe.map(lambda x: x + 1)
    assert whole(dt.TorchDataset(pipe))[0].tolist() == [2000] * 2
    with pytest.raises(ValueError, match="200 levels"):
        for _ in range(2000):
            pipe = pipe.map_batches(torch.neg)
    joined = dt.Pipe({"id": [1, 2]})
    for number in range(150):
        joined = joined.join({"id": [2, 1], f"lab{number}": [number, 0]}, "id")
    assert whole(dt.TorchDataset(joined, x=["lab3", "lab149"]))[0].tolist() == [[0, 0], [3, 149]]


def test_sparse_rows_survive_an_empty_draw():
    data = dt.TorchDataset(TensorDataset(torch.eye(16).to_sparse(), torch.arange(16)), seed=1)
    assert (0, 16) in [x.shape for x, _, _ in data.dataloader(1, poisson=True)]
    empty = [x for x, _, w in data.generate_batches(1, poisson=True) if w is not None]
    assert empty[0].is_sparse and empty[0].shape == (1, 16)


@pytest.mark.parametrize("value", [{"ids": 9, "y": -100}, {0: 9, "tags": -100}])
def test_a_padding_value_per_field(value):
    table = {"ids": [[5, 6], [8]], "other": [[1, 1], [1]], "tags": [[1, 2], [2]]}
    (ids, other), y, _ = whole(dt.TorchDataset(table, dt.Pad(value), x=["ids", "other"], y="tags"))
    assert (ids[1, 1], other[1, 1], y[1, 1]) == (9, 0, -100)
    with pytest.raises(ValueError, match="'idz'"):
        whole(dt.TorchDataset(table, dt.Pad({"idz": 1}), x="ids"))


def test_classes_stated_as_a_tuple_stay_one():
    dataset = TensorDataset(torch.ones(2))
    dataset.get_data_specs = lambda: {"classes": (2, 1)}
    assert dt.TorchDataset(dataset).get_data_specs().classes == (2, 1)


def test_a_source_written_for_the_first_release(tmp_path):
    class Scaled(Source):
        dense = True

        def __init__(self, source, factor):
            self.children, self.factor = (source,), factor

        def __len__(self):
            return len(self.children[0])

        def take(self, indices):
            return self.children[0].take(indices) * self.factor

        def rows(self, indices):
            return list(self.take(indices))

        def stamp(self):
            yield self.factor

    for factor, values in [(2, [1]), (3, [1]), (3, [2])]:
        source = Scaled(as_source(torch.tensor(values)), factor)
        assert source.info.dense and dt.Pipe(source).cache(tmp_path)[0] == factor * values[0]
