"""With `person`, the unit of sampling, of clipping and of every report is a person."""

import collections
import itertools
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from helpers import ByRow, whole
from loopback import client_network
from scipy import stats
from test_poisson import assert_law, membership
from test_private_client import Dot, run
from test_sensitivity import loader_for_opacus
from test_trainer import trainer
from torch import nn
from torch.utils.data import Subset, TensorDataset

import declearn_torchdata as dt
from declearn_torchdata.pipes.persons import person_codes
from declearn_torchdata.sources.adapt import as_source
from declearn_torchdata.sources.table import Table
from declearn_torchdata.sources.table_columns import NumbersAndWords

pytestmark = pytest.mark.filterwarnings("ignore:The training data has a seed")
OWNERS = np.array([0, 1, 0, 2, 3, 3, 0, 4, 0])


def visits(n=200, first=0):
    rng = np.random.default_rng(first)
    return pd.DataFrame(
        {"pid": first + np.arange(n) // 4, "a": rng.normal(size=n), "y": np.arange(n) % 2}
    )


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("route", ["generate_batches", "dataloader"])
def test_routes_that_clip_per_row_get_one_row_of_each_drawn_person(route, seed):
    data = dt.TorchDataset(TensorDataset(torch.ones(9), torch.arange(9)), seed=seed, person=OWNERS)
    epochs = (getattr(data, route)(2, poisson=True) for _ in range(2000))
    draws = [y.tolist() if w is None else [] for epoch in epochs for _, y, w in epoch]
    persons = [OWNERS[draw].tolist() for draw in draws]
    assert len(draws) == 4000 and all(len(set(drawn)) == len(drawn) for drawn in persons)
    assert_law(membership(persons, 5).tolist(), 5, 0.4)
    counts = collections.Counter(itertools.chain(*draws))
    assert stats.chisquare([counts[row] for row in (0, 2, 6, 8)]).pvalue > 1e-3
    assert data.get_data_specs().n_samples == 5
    assert sorted(next(iter(getattr(data, route)(9, shuffle=True)))[1].tolist()) == list(range(9))


def test_the_trainer_draws_any_few_rows_of_a_person_alike():
    source = ByRow([(torch.ones(4), 0) for _ in OWNERS])
    private = trainer(
        data=dt.TorchDataset(source, person=OWNERS, rows_per_person=2), batch_size=5, steps=300
    )
    pairs = collections.Counter()
    source.read.clear()
    for _ in private.gradients():
        assert len(set(source.read)) == len(source.read) == 7
        pairs[frozenset(row for row in source.read if OWNERS[row] == 0)] += 1
        source.read.clear()
    assert len(pairs) == 6 and stats.chisquare(list(pairs.values())).pvalue > 1e-3
    assert private.spent().unit == "person" and "person" in repr(private.spent())


def test_seeded_draws_resume_and_ignore_workers():
    def data(**options):
        return dt.TorchDataset(visits(), seed=1, y="y", person="pid", **options)

    expected = [x.tolist() for x, _, _ in data().generate_batches(10, poisson=True)]
    first, resumed = data(), data(num_workers=1)
    next(first.generate_batches(10, poisson=True))
    resumed.load_state_dict(first.state_dict())
    assert [x.tolist() for x, _, _ in resumed.generate_batches(10, poisson=True)] == expected[1:]


def test_make_private_counts_persons():
    data = dt.TorchDataset(TensorDataset(torch.randn(80, 4), torch.arange(80) // 4), person=1)
    ((_, y, _),) = loader_for_opacus(data)
    assert y.tolist() == list(range(20))


def test_the_id_is_never_served_by_default():
    schema = dt.Schema({"x": {"a": {}}, "person": "patient"})
    for data in (
        dt.TorchDataset(visits(), y="y", person="PID"),
        dt.TorchDataset(visits(), schema=schema, columns={"patient": "pid"}),
    ):
        assert (data.get_data_specs().feature_names, data.get_data_specs().n_samples) == (["a"], 50)
    tuples = TensorDataset(torch.ones(4, 2), torch.ones(4), torch.tensor([7, 7, 8, 9]))
    for dataset in (tuples, ByRow(tuples)):
        assert whole(dt.TorchDataset(dataset, person=2))[2] is None


@pytest.mark.parametrize("missing", [None, np.nan, "", "n/a", pd.NA])
def test_a_missing_id_is_an_error(missing):
    with pytest.raises(ValueError, match="sample 1.*has no id"):
        dt.TorchDataset({"a": [1, 2], "pid": ["p", missing]}, x="a", person="pid")


def test_an_id_is_one_however_it_is_spelt():
    ids = [7, 7.0, "007", "p1", "P1 ", "p10"]
    assert dt.TorchDataset(torch.ones(6), person=ids).get_data_specs().n_samples == 3


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("step", [lambda pipe: pipe, lambda pipe: pipe.map(tuple), dt.Pipe.cache])
def test_windows_of_one_person_may_overlap(step):
    def windows(**options):
        return dt.TorchDataset(
            step(dt.Pipe(visits()).rolling(2, horizon=1, **options)), x="a", y="a", person="pid"
        )

    assert windows(by="pid").get_data_specs().n_samples == 50
    assert trainer(nn.Linear(2, 1), windows(by="pid"), F.mse_loss)
    with pytest.raises(ValueError, match="sample 2 is not of exactly one person"):
        windows()


def test_windows_may_share_no_reading_between_persons():
    windows = dt.Pipe(torch.randn(23)).rolling(4, horizon=1)
    with pytest.raises(ValueError, match="several persons"):
        trainer(
            nn.Linear(4, 1),
            dt.TorchDataset(windows, person=np.arange(19) // 5),
            F.mse_loss,
            batch_size=1,
        )


def test_slices_and_joined_sources():
    scans = dt.Pipe([{"pid": pid, "scan": torch.randn(3, 4)} for pid in range(12)])
    slices = dt.Pipe(Subset(scans, np.arange(36) // 3)).zip(range(36))
    slices = slices.map(lambda pair: {"pid": pair[0]["pid"], "slice": pair[0]["scan"][pair[1] % 3]})
    labelled = slices.join({"pid": range(12), "y": [0, 1] * 6}, "pid")
    data = dt.TorchDataset(labelled, y="y", person="pid")
    assert data.get_data_specs().n_samples == 12 and len(list(trainer(data=data).gradients())) == 5


def test_a_person_on_both_sides_is_refused():
    def client(valid, **options):
        train = dt.TorchDataset(visits(), y="y", person="pid")
        return dt.PrivateClient(
            client_network(), train, dt.TorchDataset(valid, x=["a"], y="y", **options)
        )

    assert client(visits(first=50), person="pid")
    for valid, options in [
        (visits(first=49), {}),
        (visits(first=49).astype({"pid": str}), {"person": "pid"}),
    ]:
        with pytest.raises(ValueError, match="person is in both"):
            client(valid, **options)


def test_a_federation_reports_per_person(capsys):
    train, valid = (dt.TorchDataset(visits(first=first), y="y", person="pid") for first in (0, 50))
    result = run(
        lambda network: dt.PrivateClient(network, train, valid, verbose=False), nn.Linear(1, 2)
    )
    assert result.ok and result.replies[0]["site"].n_steps == 5
    assert result.clients["site"].trainmanager.get_privacy_spent().unit == "person"
    by_array = dt.TorchDataset(visits(), x=["a"], y="y", person=visits().pid)
    history = dt.simulate(nn.Linear(1, 2), nn.CrossEntropyLoss(), [by_array], rounds=1, epsilon=3)
    assert history[0]["unit"] == "person" and "per person" in capsys.readouterr().out


def test_a_keyed_split_never_moves_a_sample():
    def held_out(frame, seed=0):
        return {
            int(row["pid"]) for row in dt.Pipe(frame).split([0.8, 0.2], key="pid", seed=seed)[1]
        }

    earlier, later = held_out(visits(2000)), held_out(visits(4000)[::-1].astype({"pid": str}))
    assert earlier == {pid for pid in later if pid < 500} and 170 < len(later) < 230
    assert sorted(earlier)[:5] == [0, 8, 17, 19, 27]  # every release must place a key alike
    assert held_out(visits(2000), seed=1) != earlier
    with pytest.raises(ValueError, match="shares"):
        dt.Pipe(visits()).split([150, 50], key="pid")


@pytest.mark.parametrize("per_person", [True, False])
def test_an_audit_that_plants_persons_of_50_rows(per_person):
    """Each has a weight of its own, so one run holds many independent trials."""
    trials = 400
    owners, planted = torch.arange(2 * trials).repeat(50), torch.arange(2 * trials) % 2 == 0
    data = dt.TorchDataset(
        TensorDataset(owners, planted[owners].float()),
        **{"person": owners, "rows_per_person": 50} if per_person else {},
    )
    module, count = nn.Embedding(2 * trials, 1), data.get_data_specs().n_samples
    private = trainer(module, data, Dot(), batch_size=count // 2, steps=8, epsilon=2)
    moved = sum(-module.weight.grad[:, 0] * (count // 2) for _ in private.gradients())
    guessed = moved > (2 if per_person else 100)  # half of what a planted person adds
    hits, false_alarms = int(guessed[planted].sum()), int(guessed[~planted].sum())
    least_hit_rate = stats.beta.ppf(0.025, hits, trials - hits + 1)
    most_false_rate = stats.beta.ppf(0.975, false_alarms + 1, trials - false_alarms)
    reported, delta = private.spent()
    lower_bound = np.log((least_hit_rate - delta) / most_false_rate)
    assert 0 < lower_bound < reported if per_person else lower_bound > reported


def test_a_column_of_ids_is_read_as_a_function_of_each_row_is():
    ids = [7, "007", " 7.0", "P7", "p7 ", "0e12", "1e3", 1000, "-03", -3.0, 2.5, "2.5", "2.50"]
    source = as_source({"pid": ids})
    codes, found = person_codes(source, "pid")
    assert codes.tolist() == [0, 0, 0, 1, 1, 2, 3, 4, 5, 5, 6, 6, 7]
    assert found == ["7", "p7", "0e12", "1e3", "1000", "-3", "2.5", "2.50"]
    assert person_codes(source, lambda row: [row["pid"]])[1] == found


@pytest.mark.parametrize("absent", [None, " NA ", float("nan"), float("inf")])
def test_the_first_row_with_no_id_is_named(absent):
    with pytest.raises(ValueError, match="sample 2 has no id"):
        person_codes(as_source({"pid": ["a", "a", absent, "", absent]}), "pid")


LONG_IDS = [1_850_340_000_123 + 7_654_321 * n for n in range(20)]


@pytest.mark.parametrize(
    "ids, is_rounded",
    [
        ([f"{one:.5E}" for one in LONG_IDS] + [17], True),
        ([f"{one:.5E}".replace(".", ",") for one in LONG_IDS], True),
        ([f"{one * 10**6:.2E}" for one in LONG_IDS], True),
        ([round(one, -7) for one in LONG_IDS], True),
        ([one * 10**5 + 21_000 for one in LONG_IDS], True),
        (LONG_IDS, False),
        (range(10**9, 10**9 + 20), False),
        ([99_999, "1e+05", 10**6, "0e123456"], False),
    ],
)
def test_ids_that_a_spreadsheet_rounded_are_named(tmp_path, ids, is_rounded):
    (file := tmp_path / "a.csv").write_text("pid;a\n" + "".join(f"{one};1\n" for one in ids))
    with warnings.catch_warnings(record=True, action="always") as caught:
        dt.TorchDataset(dt.read_table(file), x=["a"], person="pid").get_data_specs()
    assert any("rounded by a spreadsheet" in str(one.message) for one in caught) == is_rounded


def test_chunks_of_text_are_joined_once(monkeypatch):
    joins, join = [], pa.concat_arrays
    monkeypatch.setattr(pa, "concat_arrays", lambda parts: joins.append(1) or join(parts))
    texts = pa.chunked_array([["01"] * 300, ["x"] * 300])
    column = NumbersAndWords(np.ones(600), np.arange(600) >= 300, texts)
    table = Table(["pid"], [column], written={0: texts})
    for _ in range(2):
        assert person_codes(table, "pid")[1] == ["1", "x"]
        assert column.rows(np.array([0, 599])) == [1, "x"]
    assert len(joins) == 2  # the text as written, and the words among the numbers


def test_an_id_with_a_fraction_keeps_its_side_however_it_is_spelt():
    def held_out(ids):
        table = {"pid": ids, "row": list(range(40))}
        return [row["row"] for row in dt.Pipe(table).split([0.5, 0.5], key="pid", seed=1)[1]]

    texts = [f"{centre}.0010" for centre in range(1, 41)]
    assert held_out(texts) == held_out(list(map(float, texts)))
