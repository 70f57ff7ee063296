import pandas as pd
import pytest
from helpers import whole

import declearn_torchdata as dt

SERIES = {"Patient ": [1] * 4 + [2] * 4, "v": range(8), "act": ["sit", "Walk"] * 4}
ACTS = ["sit", "walk"]


@pytest.mark.parametrize("classes", [ACTS, "infer"])
def test_text_labels_and_categories(classes):
    windows = dt.Pipe(SERIES).rolling(2, 3, horizon=1)
    options = {"x": [["v", "act"]], "y": "act", "classes": classes, "categories": {"act": ACTS}}
    (x,), y, _ = whole(dt.TorchDataset(windows, **options))
    assert x.tolist() == [[[0, 1, 0], [1, 0, 1]], [[3, 0, 1], [4, 1, 0]]]
    assert y.tolist() == [[0], [1]]


def test_a_gap_is_found_at_once_on_its_own_line(tmp_path):
    lines = [f"{'' if i == 40 else i},{'' if i == 0 else i}" for i in range(60)]
    (tmp_path / "t.csv").write_text("\n".join(["v,next", *lines]))
    windows = dt.read_table(tmp_path / "t.csv").rolling(4, horizon=1)
    with pytest.raises(ValueError, match="line 42 of 't.csv'.*'v'"):
        dt.TorchDataset(windows, x="v", y="next")
    assert whole(dt.TorchDataset(windows[:30], x="v", y="next"))[1][0] == 4


@pytest.mark.parametrize("by", [None, [0, 1] * 4])
def test_unused_columns_cannot_fail(by):
    frame = pd.DataFrame({"v": range(8), "meta": [{i: i} for i in range(8)]})
    x, y, _ = whole(dt.TorchDataset(dt.Pipe(frame).rolling(3, horizon=1, by=by), x="v", y="v"))
    assert [*x[0], *y[0]] == ([0, 2, 4, 6] if by else [0, 1, 2, 3])


def test_windows_split_by_a_fields_name():
    parts = dt.Pipe(SERIES).rolling(2, horizon=1, by="patient").split([0.5, 0.5], group="patient")
    assert sorted([int(window["Patient "][0]) for window, _ in part] for part in parts) == [
        [1, 1],
        [2, 2],
    ]
