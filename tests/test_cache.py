import collections
import dataclasses
import datetime
import json
import multiprocessing
import os
import pickle
import resource
import signal
import time

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ByRow, assert_same, pack, whole

import declearn_torchdata as dt
from declearn_torchdata.columns.stacking import Stacker
from declearn_torchdata.columns.tree import leaves
from declearn_torchdata.columns.types import IN_BATCH, ObjectColumn, bare
from declearn_torchdata.sources import sharing

fork = multiprocessing.get_context("fork")


def sample(i):
    return {
        "image": torch.full((2, 2), i, dtype=torch.bfloat16),
        "signal": np.arange(i % 4, dtype=np.float32),
        "tokens": list(range(i % 3)),
        "pair": (i, [torch.ones(1), np.int8(1)]),
        "text": ("é" * i, b"\0" * i, ["w"] * (i % 2 + 1), datetime.date(2020, 1, 1 + i)),
        "gap": None if i % 3 == 0 else i / 2,
        "never": None,
    }


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


def test_samples_come_back_as_they_were_and_are_read_once(path):
    source = ByRow(list(map(sample, range(20))))
    cached = dt.Pipe(source).cache(path)
    assert_same(list(cached), source.rows)
    assert source.read == list(range(20))


def test_cached_batches_equal_uncached_ones(path):
    pair = collections.namedtuple("Pair", "x y")
    rows = ByRow([pair([i, 2 * i], i if i < 9 else i / 2) for i in range(12)])
    cached = dt.Pipe(rows).cache(path)
    assert [row.y for row in cached] == [row.y for row in rows.rows]
    for collate_fn in (None, dt.Pad()):
        assert_same(
            whole(dt.TorchDataset(cached, collate_fn)), whole(dt.TorchDataset(rows, collate_fn))
        )


def test_streams(path):
    def refill():
        buffer = np.zeros(2)
        for i in range(9):
            buffer[:] = i
            yield buffer, i

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return refill()

    for stream in (refill(), Stream()):
        with pytest.raises(TypeError, match=r"cache\(\)"):
            dt.TorchDataset(stream)
        data = dt.TorchDataset(dt.Pipe(stream).cache(path))
        assert whole(data)[0][:, 0].tolist() == list(range(9)) and data._plan.source.info.dense


def test_unlike_samples_are_refused(path):
    with pytest.raises(ValueError, match="sample 7.*dtype"):
        dt.Pipe([torch.ones(1)] * 7 + [torch.ones(1).long()]).cache(path)


def test_it_is_private_mapped_and_never_pickled(tmp_path):
    cached = dt.Pipe(torch.zeros(1000, 100)).cache(tmp_path / "c")
    assert len(pickle.dumps(cached)) < 2000
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))
    assert [np.load(file, allow_pickle=False).size for file in tmp_path.rglob("*.npy")] == [100_000]
    with pytest.raises(TypeError, match="never pickles"):
        dt.Pipe([object()]).cache(tmp_path / "d")


def test_it_is_reused_until_the_version_or_length_changes(tmp_path):
    def reads(n, version):
        source = ByRow(range(n))
        assert list(dt.Pipe(source).cache(tmp_path, version=version)) == list(range(n))
        return len(source.read)

    assert [reads(3, None), reads(3, None), reads(4, None), reads(4, 2), reads(4, 2)] == [
        3,
        0,
        4,
        4,
        0,
    ]
    assert len(list(tmp_path.glob("*.npy"))) == 1


@pytest.mark.parametrize("kind", ["dir", "tgz", "zip"])
def test_a_changed_file_is_never_served_stale(tmp_path, kind):
    for content in (b"1", b"2"):
        time.sleep(0.02)  # past the file system's clock tick
        root = pack(tmp_path, kind, {"a": content})
        os.utime(root / "a" if kind == "dir" else root, (1, 1))
        assert dt.list_files(root).map(lambda f: f.read_bytes()).cache(tmp_path / "c")[0] == content


def test_changed_tables_tensors_views_and_generators_are_never_stale(tmp_path):
    for n in (1, 2):
        (tmp_path / "t.csv").write_text(f"a,b\n{n},x\n")
        assert dt.read_table(tmp_path / "t.csv").cache(tmp_path / "a")[0]["a"] == n
        assert dt.Pipe(torch.tensor([n])).cache(tmp_path / "b")[0] == n
        assert dt.Pipe(ByRow(range(9)))[n : n + 1].cache(tmp_path / "c")[0] == n
        assert len(dt.Pipe(iter(range(n))).cache(tmp_path / "d")) == n


def test_it_never_overwrites_a_foreign_folder(tmp_path):
    (tmp_path / "manifest.json").write_text('{"mine": 1}')
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(ValueError, match="not a cache"):
            dt.Pipe([1]).cache(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"mine": 1}']


def test_damage_is_rebuilt_but_a_later_format_is_kept(tmp_path):
    dt.Pipe(range(99)).cache(tmp_path)
    os.truncate(next(tmp_path.glob("*.npy")), 200)
    assert list(dt.Pipe(range(99)).cache(tmp_path)) == list(range(99))
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(ValueError, match="version 99"):
        dt.Pipe(range(99)).cache(tmp_path)


def in_processes(*jobs):
    processes = [fork.Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


@pytest.mark.parametrize("fault", ["killed", "disk full"])
def test_a_failed_build_leaves_the_earlier_cache_and_no_other(tmp_path, fault):
    def build(version, fail=False):
        def row(i):
            if fail and fault == "killed" and i == 150:
                os.kill(os.getpid(), signal.SIGKILL)
            return np.full(100, version)

        if fail and fault == "disk full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        return dt.Pipe(range(200)).map(row).cache(tmp_path, version=version)

    build(1)
    before = (tmp_path / "manifest.json").read_text()
    assert in_processes(lambda: build(2, fail=True)) != [0]
    assert build(1)[199][0] == 1 and (tmp_path / "manifest.json").read_text() == before
    assert build(2)[199][0] == 2 and len(list(tmp_path.glob("*.npy"))) == 1


def test_two_builds_at_once_read_the_data_once(tmp_path):
    reads = fork.Value("i", 0)

    def slow(i):
        reads.value += 1
        time.sleep(0.005)
        return i

    def build():
        assert list(dt.Pipe(range(50)).map(slow).cache(tmp_path / "c")) == list(range(50))

    assert in_processes(build, build) == [0, 0] and reads.value == 50


def test_lists_of_any_length_and_reused_buffers(path):
    buffer = np.zeros(1)
    refilled = dt.Pipe(range(20)).map(lambda i: buffer.fill(i) or buffer)
    boxes = dt.Pipe([{"boxes": [{"at": torch.ones(2) * i}] * i} for i in range(5)])
    for pipe in (boxes, dt.Pipe(torch.arange(5)).batch(2), dt.Pipe([[], ["a"]])):
        assert_same(list(pipe.cache(path)), list(pipe))
    assert [row[0] for row in refilled.cache(path)] == list(range(20))


@dataclasses.dataclass
class Record:
    value: float


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda v: {"a": {"b": {"c": [v]}}}, lambda row: row["a"]["b"]["c"][0]),
        (Record, lambda row: row.value),
        (lambda v: pd.Series([v]), lambda row: row[0]),
        (lambda v: pd.Timedelta(days=v), lambda row: row.days),
    ],
)
def test_any_value_in_a_list_counts_as_a_change(wrap, unwrap, tmp_path):
    def cached(value):
        pipe = dt.Pipe([wrap(value)]).map(unwrap).cache(tmp_path / "c")
        return pipe[0], (tmp_path / "c/manifest.json").read_text()

    first, again, changed = cached(1.0), cached(1.0), cached(9.0)
    assert first == again and (first[0], changed[0]) == (1, 9)


def test_paths_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    dt.read_table("~/t.csv").cache("~/c")
    assert len(dt.list_files("~/c", "manifest.json")) == 1


def mapped(file, mode="r"):
    return np.memmap(file, np.float32, mode, shape=(8, 2))


def token(folder):
    return json.loads((folder / "manifest.json").read_text())["token"]


@pytest.mark.parametrize("view", [slice(None), slice(None, None, -2)])
def test_a_write_through_a_memmap_rebuilds_its_cache(tmp_path, view):
    x, folder = mapped(tmp_path / "x", "w+"), tmp_path / "cache"
    for value in (1, 2):
        x[:] = value
        assert dt.Pipe(x[view]).cache(folder)[0].tolist() == [value] * 2
    built = token(folder)
    dt.Pipe(x[view]).cache(folder)
    assert token(folder) == built
    x[:] = 3
    assert dt.Pipe(mapped(tmp_path / "x")[view]).cache(folder)[0].tolist() == [3, 3]


@pytest.mark.parametrize("system_tells", [True, False])
def test_a_memmap_of_a_replaced_file_keeps_its_own_rows(tmp_path, monkeypatch, system_tells):
    if not system_tells:
        monkeypatch.setattr(sharing, "_path_now", lambda root: None)
    file, folder = tmp_path / "x", tmp_path / "cache"
    np.zeros(16, np.float32).tofile(file)
    old = dt.Pipe(mapped(file))
    shared = sharing.Shared(mapped(file))
    assert shared.fingerprint() == ("<f4", (8, 2), (8, 4), 0, sharing.file_fingerprint(file))
    np.ones(16, np.float32).tofile(tmp_path / "new")
    os.replace(tmp_path / "new", file)
    assert old.cache(folder)[0].tolist() == [0, 0]
    assert dt.Pipe(mapped(file)).cache(folder)[0].tolist() == [1, 1]
    file.unlink()
    assert not pickle.loads(pickle.dumps(shared)).array.any()


MISSING = [None, pd.NaT, pd.NA, np.datetime64("NaT", "s"), np.ma.masked, np.ma.array(7, mask=True)]
DAY = datetime.datetime(2020, 1, 2)


@pytest.mark.parametrize("missing", MISSING, ids=repr)
def test_every_missing_value_comes_back_as_none(path, missing):
    def rows(gap):
        values = [(DAY, "a", 1), (gap, gap, gap)] * 3
        return [{"day": d, "deep": ({"text": t}, ["b", t]), "n": n} for d, t, n in values[1:]]

    assert list(dt.Pipe(rows(missing)).cache(path)) == rows(None)


@pytest.mark.parametrize("leading", [0, 1, 9])
@pytest.mark.parametrize("value", ["a", DAY, ["a", "b"], [1, 2], {"k": 1}], ids=repr)
def test_nan_is_missing_in_a_field_that_holds_no_single_numbers(path, leading, value):
    def rows(gap):
        return [{"v": v} for v in [gap] * leading + [None, value, gap, value]]

    assert list(dt.Pipe(rows(np.nan)).cache(path)) == rows(None)


@pytest.mark.parametrize("values", [[np.nan, None, np.nan, 1.5], [np.nan] * 3, [[np.nan], [1.5]]])
def test_nan_among_numbers_stays(path, values):
    rows = [{"v": value} for value in values]
    assert repr(list(dt.Pipe(rows).cache(path))) == repr(rows)


MASKED = np.ma.masked_equal([21.5, -9999.0], -9999)


@pytest.mark.parametrize(
    ("whole_row", "masked_row"),
    [(np.ones(2), MASKED), ([[1.0, 2.0]], [MASKED]), ([1.0, 2.0], [1.0, np.ma.masked])],
)
def test_a_cache_refuses_a_masked_array(path, whole_row, masked_row):
    with pytest.raises(ValueError, match="sample 1.* has masked entries"):
        dt.Pipe([{"v": whole_row}, {"v": masked_row}]).cache(path)


@pytest.mark.parametrize("lists", ["inputs", "sequence", "array"])
@pytest.mark.parametrize(
    "rows",
    [
        [MASKED, MASKED],
        [torch.ones(2), MASKED],
        [1.0, np.ma.masked],
        [[1.0, 2.0], [1.0, np.ma.masked]],
        [[[MASKED]], [[MASKED]]],
        [{"a": (MASKED, 1)}] * 2,
        [collections.deque([MASKED])] * 2,
    ],
)
def test_stacking_never_exposes_what_a_mask_hides(lists, rows):
    columns = list(leaves(Stacker(lists)(ObjectColumn(rows), IN_BATCH, 1)))
    assert any(isinstance(column, ObjectColumn) for column in columns)
    assert not any((bare(c) == -9999).any() for c in columns if not isinstance(c, ObjectColumn))


def test_a_masked_array_with_nothing_masked_is_an_array(path):
    rows = [np.ma.array([1.0, 2.0], mask=False)] * 2
    assert Stacker()(ObjectColumn(rows), IN_BATCH).tolist() == [[1, 2]] * 2
    assert dt.Pipe(rows).cache(path)[1].tolist() == [1, 2]
