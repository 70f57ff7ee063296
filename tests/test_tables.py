import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers import ByRow, assert_same, whole
from PIL import Image

import declearn_torchdata as dt

COLUMNS = {"age": [50, 61, 47], "bmi": [21.5, 30.0, 25.25], "city": ["Lyon", "Nice", "Lyon"]}
COLUMNS["class"] = ["well", "sick", "sick"]
OPTIONS = {
    "y": "class",
    "classes": ["well", "sick"],
    "categories": {"city": ["Paris", "Lyon", "Nice"]},
}
EXPECTED = (
    torch.tensor([[50, 21.5, 0, 1, 0], [61, 30, 0, 0, 1], [47, 25.25, 0, 1, 0]]),
    torch.tensor([0, 1, 1]),
    None,
)
KINDS = {
    "pandas": pd.DataFrame,
    "pandas extension": lambda c: pd.DataFrame(c, index=[7, 5, 3]).convert_dtypes(),
    "arrow": pa.table,
    "arrow from pandas": lambda c: pa.Table.from_pandas(pd.DataFrame(c, index=[7, 5, 9])),
    "polars": pl.DataFrame,
    "dict": dict,
    "hugging face": lambda c: pytest.importorskip("datasets").Dataset.from_dict(c),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_table_gives_the_same_batch(kind):
    data = dt.TorchDataset(KINDS[kind](COLUMNS), **OPTIONS)
    assert_same(whole(data), EXPECTED)
    assert data._plan.source.info.dense
    specs = data.get_data_specs()
    assert specs.feature_names == ["age", "bmi", "city=Paris", "city=Lyon", "city=Nice"]
    assert (specs.class_names, specs.classes) == (["well", "sick"], {0, 1})


@pytest.mark.parametrize("kind", KINDS)
def test_sequence_columns(kind):
    table = KINDS[kind](
        {"ids": [[1, 2], [], [3]], "ecg": [[0.5], [1.5], [2.5]], "y": [1.5, 2, 3.0]}
        | {"y": [1.5, 2.0, 3.0]}
    )
    (ids, ecg), y, _ = whole(dt.TorchDataset(table, dt.Pad(), y="y"))
    assert_same(ids, torch.tensor([[1, 2], [0, 0], [3, 0]]))
    assert_same((ecg, y), (torch.tensor([[0.5], [1.5], [2.5]]), torch.tensor([1.5, 2, 3])))


def test_dict_samples_and_cached_rows_equal_the_table():
    rows = pd.DataFrame(COLUMNS).to_dict("records")
    for dataset in (ByRow(rows), dt.Pipe(rows).cache(), dt.Pipe(COLUMNS).map_batches(dict)):
        assert_same(whole(dt.TorchDataset(dataset, **OPTIONS)), EXPECTED)
    assert_same(dt.TorchDataset(COLUMNS, **OPTIONS).collate_to_batch(rows), EXPECTED)


def test_hugging_face_selections_transforms_and_images():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"a": [1, 2, 3], "y": [0, 1, 0]})
    assert whole(dt.TorchDataset(table.select([2, 0]), y="y"))[0].tolist() == [[3], [1]]
    doubled = table.with_transform(lambda b: b | {"a": [2 * a for a in b["a"]]})
    assert whole(dt.TorchDataset(doubled, y="y"))[0].tolist() == [[2], [4], [6]]
    images = datasets.Dataset.from_dict({"img": [Image.new("RGB", (5, 4))] * 2, "y": [0, 1]})
    assert whole(dt.TorchDataset(images, x="img", y="y"))[0].shape == (2, 3, 4, 5)


def test_dtypes():
    table = pd.DataFrame({"a": [1, 2], "k": np.int8([0, 1]), "t": [0.1, 0.2], "n": [1, 3]})
    for dtype, floats in [(None, torch.float32), (torch.float64, torch.float64)]:
        batch = whole(dt.TorchDataset(table, x="a", y="k", w="n", dtype=dtype))
        assert [part.dtype for part in batch] == [floats, torch.int64, floats]
        assert whole(dt.TorchDataset(table, y="t", dtype=dtype))[1].dtype == floats
    x, y, _ = whole(dt.TorchDataset([(np.ones(2), np.int32(1))], dtype=torch.float16))
    assert (x.dtype, y.dtype) == (torch.float16, torch.int32)
    with pytest.raises(ValueError, match="sample 1, column 'b' is too large"):
        dt.TorchDataset({"a": [1, 2], "b": [1, 1e300], "y": [0, 1]}, y="y")


def test_sites_agree_whatever_their_column_order_and_values():
    other = {"Class": [" Sick"], "CITY": ["nice "], "BMI": [30], "Age ": [61]}
    data = dt.TorchDataset(other, x=["age", "bmi", "city"], **OPTIONS)
    assert_same(whole(data)[:2], (EXPECTED[0][1:2], EXPECTED[1][1:2]))
    assert dt.compare_specs(
        {"a": data.get_data_specs(), "b": dt.TorchDataset(COLUMNS, **OPTIONS).get_data_specs()}
    ).ok


def test_classes_name_check_or_are_inferred():
    def labels(values, classes):
        data = dt.TorchDataset({"a": [0] * len(values), "y": values}, y="y", classes=classes)
        return whole(data)[1].tolist(), data.get_data_specs().class_names

    assert labels([1, 1], ["no", "yes"]) == ([1, 1], ["no", "yes"])
    assert labels([4, 2], [2, 4]) == ([4, 2], None)
    assert labels([2, 1], ["1", "2", "3a"])[0] == [1, 0]
    assert labels(["b", "A ", "a", "a"], "infer") == ([1, 0, 0, 0], ["a", "b"])
    rows = ByRow([(torch.ones(1), label) for label in "cab"])
    assert whole(dt.TorchDataset(rows, classes="infer"))[1].tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"classes": None}, r'classes=\["sick", "well"\].*classes="infer"'),
        ({"categories": None}, r'categories=\{"city": \["Lyon", "Nice"\]\}'),
        ({"classes": ["well"]}, "sample 1, column 'class' holds 'sick'"),
        ({"categories": {"city": ["Lyon"]}}, "holds 'Nice'"),
        ({"classes": ["well", "Sick", "SICK"]}, "could be any of"),
        ({"classes": {"well", "sick"}}, "ordered"),
        ({"x": ["agee", "city"]}, "closest names are: 'age'"),
        ({"x": ["age"]}, "x does not include"),
        ({"y": None, "classes": None, "categories": None}, "'age', 'bmi'.*TorchDataset\\(data, x="),
    ],
)
def test_mistakes_show_what_to_pass(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        dt.TorchDataset(COLUMNS, **OPTIONS | options)


def test_names_that_differ_only_in_case_are_ambiguous():
    with pytest.raises(ValueError, match="ambiguous"):
        dt.TorchDataset({"Age": [1], "AGE ": [2], "y": [0]}, x=["age"], y="y")


def test_unused_columns_and_rows_cannot_fail():
    table = pd.DataFrame({"a": [1, np.nan], "y": [0, 1], "junk": [object(), [1, "x"]]})
    kept = dt.Pipe(table).filter(lambda row: row["y"] == 0)
    assert whole(dt.TorchDataset(kept, x="a", y="y"))[0].tolist() == [1]


def test_gaps_are_refused_dropped_or_filled():
    table = {"a": [1, None, np.inf, 4], "s": [[1.0], [1.0], [1.0], [np.nan]], "y": [0, 1, 0, 1]}
    with pytest.raises(ValueError, match="sample 1, column 'a'.*2 of 4 rows.*missing="):
        dt.TorchDataset(table, y="y")
    with pytest.warns(UserWarning, match="Dropped 3 of 4"):
        assert whole(dt.TorchDataset(table, y="y", missing="drop"))[1].tolist() == [0]
    with pytest.warns(UserWarning, match="Filled 3 "):
        (a, s), _, _ = whole(dt.TorchDataset(table, y="y", missing=-1))
    assert (a.tolist(), s[3].item()) == ([1, -1, -1, 4], -1)
    with pytest.raises(ValueError, match="column 'y'"):
        dt.TorchDataset({"a": [1, 2], "y": [0, None]}, y="y", missing=0)
    with pytest.raises(ValueError, match="sample 1, field 'a'"):
        whole(dt.TorchDataset([{"a": 1.0}, {"a": np.nan}], x=["a"]))


def test_dict_samples_with_several_inputs():
    rows = ByRow(
        [
            {
                "image": np.ones((4, 6, 6)),
                "marks": np.ones((48, 2)),
                "labels": np.array([i]),
                "f": f,
            }
            for i, f in enumerate(["a.png", None])
        ]
    )
    data = dt.TorchDataset(rows, x=["image", "marks"], y="labels", dtype=torch.float32)
    assert_same(
        whole(data),
        ([torch.ones(2, 4, 6, 6), torch.ones(2, 48, 2)], torch.tensor([[0], [1]]), None),
    )
    with pytest.raises(TypeError, match="'image', 'marks', 'labels', 'f'.*x="):
        whole(dt.TorchDataset(rows))


def test_a_collate_fn_gets_the_picked_fields():
    seen = []
    data = dt.TorchDataset(COLUMNS, lambda rows: seen.extend(rows) or rows[0], **OPTIONS)
    next(data.generate_batches(1))
    assert_same(seen[-1], (EXPECTED[0][0], EXPECTED[1][0]))


@pytest.mark.parametrize(
    "step", [lambda p, _: p.map(dict), lambda p, _: p.map_batches(dict), dt.Pipe.cache]
)
def test_steps_keep_a_tables_rules(step, tmp_path):
    table = dt.Pipe({"a": [5, 6], "y": [2, 1], "n": [1, 3], "s": [[1.0], [np.inf]]})
    options = {"x": "a", "y": "y", "w": "n", "classes": ["1", "2", "3a"]}
    derived = step(table, tmp_path)
    assert_same(
        whole(dt.TorchDataset(derived, **options)), whole(dt.TorchDataset(table, **options))
    )
    with pytest.raises(ValueError, match="non-finite"):
        whole(dt.TorchDataset(derived, x="s"))


def test_what_a_tables_library_does_to_labels_and_indices_is_undone():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        a=datasets.Value("int8"), y=datasets.ClassLabel(names=["pos", "neg"])
    )
    coded = datasets.Dataset.from_dict({"a": [1, 2], "y": [0, 1]}, features)
    assert whole(dt.TorchDataset(coded, y="y", classes=["neg", "pos"]))[1].tolist() == [1, 0]
    frame = pd.DataFrame({"id": [7, 8], "a": [1, 2], "y": [None, 1]}).set_index("id")
    for table in (frame, pa.Table.from_pandas(frame)):
        with pytest.warns(UserWarning, match="Dropped 1"):
            data = dt.TorchDataset(table, y="y", classes=[0, 1], missing="drop")
        assert_same(whole(data), (torch.tensor([[2.0]]), torch.tensor([1]), None))


def test_fields_across_a_join():
    pairs = dt.Pipe({"id": [1, 2], "y": [0, 1]}).join([{"id": 2, "b": 5}, {"id": 1, "b": 6}], "id")
    assert_same(
        whole(dt.TorchDataset(pairs, x=["b"], y="y"))[:2],
        (torch.tensor([[6.0], [5]]), torch.arange(2)),
    )


def test_class_labels_are_never_renumbered_silently(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        a=datasets.Value("int8"), y=datasets.ClassLabel(names=["pos", "neg"])
    )
    coded = datasets.Dataset.from_dict({"a": [1, 2], "y": [0, 1]}, features)
    pipe = dt.Pipe(coded)
    for derived in (coded.with_transform(dict), pipe.map(dict), pipe.cache(tmp_path / "c")):
        with pytest.raises(ValueError, match="'pos', 'neg'.*in that order"):
            dt.TorchDataset(derived, y="y", classes=["neg", "pos"])
        assert whole(dt.TorchDataset(derived, y="y", classes=["pos", "neg"]))[1].tolist() == [0, 1]
    with pytest.raises(ValueError, match="in that order"):
        dt.TorchDataset(coded, y="y", classes=["negative", "pos"])


def test_a_saved_index_is_no_feature_after_a_step(tmp_path):
    pd.DataFrame({"a": [1, 2, 3], "y": 0}, index=[7, 3, 99]).to_parquet(tmp_path / "t.parquet")
    table = dt.read_table(tmp_path / "t.parquet")
    for derived in (table.map(dict), table.cache(tmp_path / "c"), table.rolling(2)):
        assert dt.TorchDataset(derived, y="y").get_data_specs().feature_names == ["a"]


@pytest.mark.parametrize(
    ("classes", "labels"), [(["1", "2", "3a"], [1, 2]), (["True", "False"], [True, False])]
)
def test_codes_do_not_depend_on_the_container(classes, labels, tmp_path):
    samples = [{"a": 0.5, "y": label} for label in labels]
    pd.DataFrame(samples).to_csv(tmp_path / "t.csv", index=False)
    for data in (samples, pd.DataFrame(samples), dt.read_table(tmp_path / "t.csv")):
        assert whole(dt.TorchDataset(data, y="y", classes=classes))[1].tolist() == [0, 1]


def test_labels_in_locate_their_name_are_refused():
    with pytest.raises(ValueError, match="add them to the table"):
        dt.TorchDataset(pd.DataFrame(np.ones((4, 3))), y=pd.Series([0, 1, 0, 1]))


def test_timestamps_are_not_served_as_numbers():
    table = {"at": np.array(["2020-01-01"] * 2, "datetime64[ns]"), "y": [0, 1]}
    with pytest.raises(TypeError, match="'at'.*not numbers"):
        dt.TorchDataset(table, y="y")


def test_an_empty_column_that_is_not_used_has_no_median():
    frame = pd.DataFrame({"a": [1, None, 3], "unused": np.nan})
    with pytest.warns(UserWarning, match="Filled 1"):
        data = dt.TorchDataset(
            frame, x="a", missing=frame.dropna(axis=1, how="all").median().reindex(frame.columns)
        )
    assert whole(data)[0].tolist() == [1, 2, 3]


def test_sequences_of_text_labels():
    table = {"tokens": [[5, 6], [7]], "tags": [["b", "a"], ["b"]]}
    data = dt.TorchDataset(table, dt.Pad(-1), x="tokens", y="tags", classes=["a", "b"])
    assert whole(data)[1].tolist() == [[1, 0], [1, -1]]
    with pytest.raises(ValueError, match="sample 0.*'a', which is not in"):
        dt.TorchDataset(table, dt.Pad(), x="tokens", y="tags", classes=["b"])
