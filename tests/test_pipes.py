import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ByRow, assert_same, numbered, pack, whole
from hypothesis import given
from hypothesis import strategies as st

import declearn_torchdata as dt


def test_a_pipe_is_a_lazy_torch_dataset():
    source = ByRow(range(10))
    pipe = dt.Pipe(source).map(lambda n: n * n)
    assert len(pipe) == 10 and not source.read
    assert (pipe[-1], list(pipe[1:4]), source.read) == (81, [1, 4, 9], [9, 1, 2, 3])
    assert next(iter(torch.utils.data.DataLoader(pipe, batch_size=3))).tolist() == [0, 1, 4]
    with pytest.raises(IndexError):
        pipe[10]


def test_map_batches_runs_once_per_batch():
    sizes = []

    def scale(batch):
        sizes.append(len(batch[0]))
        return batch[0].numpy() / 2, batch[1]

    pipe = dt.Pipe(numbered(8)).map_batches(scale)
    assert_same(list(dt.TorchDataset(pipe).generate_batches(4))[1][0], numbered(8)[4:][0] / 2)
    assert sizes == [4, 4]
    with pytest.raises(ValueError, match="use filter"):
        dt.Pipe(torch.ones(4, 2)).map_batches(lambda x: x[:1]).__getitems__([0, 1])


def test_filter_shuffle_batch_zip_and_apply():
    calls = []
    odd = dt.Pipe(range(10)).filter(lambda n: calls.append(n) or n % 2)
    assert (len(odd), list(odd), calls) == (5, [1, 3, 5, 7, 9], list(range(10)))
    assert list(odd.shuffle(1)) == list(odd.shuffle(1)) != sorted(odd.shuffle(1)) == list(odd)
    assert list(odd.batch(2)) == [[1, 3], [5, 7], [9]]
    assert odd.zip(list("abcde"), odd)[1] == (3, "b", 3)
    assert list(odd.apply(lambda pipe: pipe.map(str)).apply(list)) == list("13579")
    with pytest.raises(ValueError, match=r"\[5, 2\]"):
        odd.zip([1, 2])


def test_join():
    left = dt.Pipe({"id": ["b", "a", "b"], "n": [1, 2, 3]})
    pairs = left.join(["A", "B"], "id", str.lower)
    assert [(row["n"], letter) for row, letter in pairs] == [(1, "B"), (2, "A"), (3, "B")]
    with pytest.raises(ValueError, match="unmatched: 'a'"):
        left.join(["B"], "id", str.lower)
    with pytest.raises(ValueError, match="'a' is a duplicate.*sample 0 and sample 2"):
        left.join(["A", "B", "a"], "id", str.lower)
    with pytest.warns(UserWarning) as caught:
        assert len(left.join(["B", "C"], "id", str.lower, unmatched="drop")) == 2
    assert "'a'" in str(caught[0].message) and "'c'" in str(caught[1].message)
    assert len(dt.Pipe(torch.arange(3)).join([2, 1, 0], lambda key: key)) == 3


@given(
    st.lists(st.integers(0, 2), min_size=20, max_size=40),
    st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2)),
    st.sampled_from([torch.tensor, np.array, list]),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore:rolling")
def test_rolling_equals_a_plain_loop(groups, sizes, form, grouped):
    size, step, horizon = sizes
    expected = []
    for group in dict.fromkeys(groups) if grouped else [None]:
        series = [i for i, g in enumerate(groups) if group in (g, None)]
        starts = range(0, len(series) - size - horizon + 1, step)
        expected += [series[start : start + size + horizon] for start in starts]
    series = dt.Pipe(form(range(len(groups))))
    windows = series.rolling(size, step, horizon=horizon, by=groups if grouped else None)
    x, y, _ = whole(dt.TorchDataset(windows))
    assert (torch.cat([x, y], dim=1) if horizon else x).tolist() == expected


def test_rolling_over_a_table():
    table = dt.Pipe({"who": list("aaabbbc"), "hr": np.arange(7.0)})
    with pytest.warns(UserWarning, match="too short.*'c'"):
        windows = table.rolling(2, horizon=1, by="who")
    expected = torch.tensor([[0.0, 1], [3, 4]]), torch.tensor([[2.0], [5]]), None
    assert_same(whole(dt.TorchDataset(windows, x="hr", y="hr")), expected)
    with pytest.raises(ValueError, match="needs 8 rows.*has 7"):
        table.rolling(8)


@pytest.mark.parametrize("step", ["map", "filter", "map_batches"])
def test_an_error_names_the_step_the_index_and_the_file(tmp_path, step):
    def parse(content):
        return [int(c) for c in content] if isinstance(content, list) else int(content)

    files = dt.list_files(pack(tmp_path, "zip", {"a.txt": b"1", "b.txt": b"x"}))
    contents = files.map(lambda file: file.read_bytes())
    with pytest.raises(
        RuntimeError, match=rf"{step}\(parse\).*sample 1 \(file 'b.txt'\): ValueError"
    ):
        list(getattr(contents, step)(parse))


def assert_partition(parts, n):
    assert all(map(len, parts)) and sorted(i for part in parts for i in part) == list(range(n))


@given(st.integers(40, 200), st.integers(0, 99))
def test_split_is_complete_stratified_and_keeps_groups_together(n, seed):
    rng, pipe = np.random.default_rng(seed), dt.Pipe(range(n))
    labels, patients = rng.integers(3, size=n), rng.integers(n // 4, size=n)
    parts = pipe.split([0.7, 0.2, 0.1], seed=seed, stratify=labels)
    assert_partition(parts, n)
    for part, share in zip(parts, [0.7, 0.2, 0.1], strict=True):
        assert abs(len(part) - share * n) < 1
        counts = np.bincount(labels[list(part)], minlength=3)
        assert (abs(counts - share * np.bincount(labels, minlength=3)) <= 2).all()
    for stratify in (None, labels):
        train, test = pipe.split([0.75, 0.25], seed=seed, group=patients, stratify=stratify)
        assert_partition([train, test], n)
        assert not set(patients[list(train)]) & set(patients[list(test)])
        assert abs(len(test) - n / 4) <= np.bincount(patients).max() + 2


def test_split_is_the_same_in_another_process():
    call = "dt.Pipe(range(26)).split([.5, .5], group=[chr(97 + i % 9) for i in range(26)])[0]"
    code = f"import declearn_torchdata as dt; print(list({call}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str(
        list(eval(call))
    )


@pytest.mark.parametrize("fractions", [[0.5, 0.4], [1.2, -0.2], [0.99, 0.01], 0.8, [3, 3]])
def test_bad_fractions(fractions):
    with pytest.raises(ValueError, match="fractions"):
        dt.Pipe(range(10)).split(fractions)


@pytest.mark.filterwarnings("ignore:The iid scheme")
@pytest.mark.parametrize("scheme", ["iid", "dirichlet", "shards"])
@given(st.integers(1, 6), st.integers(0, 99))
def test_partitions_are_disjoint_complete_and_filled(scheme, clients, seed):
    parts = dt.Pipe(range(60)).partition(clients, scheme, by=np.arange(60) % 5, seed=seed)
    assert len(parts) == clients
    assert_partition(parts, 60)


def test_partition_schemes_differ_as_described():
    pipe = dt.Pipe([(i, i % 10) for i in range(1000)])

    def classes_per_client(*arguments, **options):
        return np.mean(
            [len({y for _, y in part}) for part in pipe.partition(5, *arguments, **options)]
        )

    assert classes_per_client("iid") == classes_per_client("dirichlet", alpha=100) == 10
    assert classes_per_client("shards") == 2 and classes_per_client("dirichlet", alpha=0.05) < 6
    table = dt.Pipe({"site": list("babc"), "n": range(4)})
    assert [[r["n"] for r in part] for part in table.partition(3, "column", by="site")] == [
        [1],
        [0, 2],
        [3],
    ]
    with pytest.raises(ValueError, match="3 sites"):
        table.partition(2, "column", by="site")
    with pytest.raises(ValueError, match="Raise alpha"):
        pipe.partition(200, "dirichlet", alpha=1e-3)


def test_a_map_that_edits_its_sample_leaves_the_source_alone():
    def scale(row):
        row["s"] *= 10
        return row

    for source in ([{"s": np.ones(1)}], {"s": [np.ones(1)]}):
        pipe = dt.Pipe(source).map(scale)
        assert pipe[0]["s"] == pipe[0]["s"] == 10


def test_map_batches_tells_rows_from_inputs_when_their_counts_coincide():
    per_row = dt.Pipe(["ab", "cd"]).map_batches(lambda texts: [torch.ones(len(t)) for t in texts])
    inputs = dt.Pipe(torch.ones(2, 2)).map_batches(lambda x: [x, x])
    assert_same(next(dt.TorchDataset(per_row).generate_batches(2))[0], torch.ones(2, 2))
    assert_same(next(dt.TorchDataset(inputs).generate_batches(2))[0], [torch.ones(2, 2)] * 2)


def test_windows_of_several_columns_go_side_by_side():
    windows = dt.Pipe({"u": [1, 2, 3], "v": [4, 5, 6]}).rolling(2, horizon=1)
    (x,), _, _ = whole(dt.TorchDataset(windows, x=[["u", "v"]], y="u"))
    assert_same(x, torch.tensor([[[1.0, 4], [2, 5]]]))


def test_the_seed_changes_a_split_of_unequal_groups():
    patients = np.arange(20).repeat(np.arange(5, 25))
    pipe = dt.Pipe(patients)
    assert (
        len({frozenset(pipe.split([0.8, 0.2], seed=s, group=patients)[1]) for s in range(5)}) == 5
    )


def test_field_names_reach_through_several_joins():
    a, b, c = ({"id": [1, 2, 3, 4], name: [0, 0, 1, 1]} for name in "abc")
    joined = dt.Pipe(a).join(b, "id").join(c, "ID")
    for part in joined.split([0.5, 0.5], stratify="c"):
        x, y, _ = next(dt.TorchDataset(part, x=["a", "b"], y="c").generate_batches(2))
        assert x.tolist() == [[0, 0], [1, 1]] and y.tolist() == [0, 1]


def test_a_list_of_field_names_is_one_key():
    left, right = {"id": [1, 1], "visit": [1, 2]}, {"id": [1, 1], "visit": [2, 1]}
    assert [pair[1]["visit"] for pair in dt.Pipe(left).join(right, ["id", "visit"])] == [1, 2]


def test_iid_says_that_it_ignores_a_field():
    with pytest.warns(UserWarning, match="column scheme"):
        dt.Pipe({"site": list("abab")}).partition(2, by="site")
