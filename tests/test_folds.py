"""Folds, and partitions by group or by a quantity."""

import numpy as np
import pytest
import torch

import declearn_torchdata as dt

RNG = np.random.default_rng(0)
PID = RNG.integers(0, 90, 600)
TABLE = dt.Pipe({"row": np.arange(600), "pid": PID, "y": PID % 5 == 0, "site": PID % 3})


def values(pipe, name="row"):
    return [np.asarray(row[name]).item() for row in pipe]


@pytest.mark.parametrize("group", [None, "pid"])
@pytest.mark.parametrize("stratify", [None, "y"])
def test_folds_cover_the_data_once(group, stratify):
    folds = TABLE.folds(4, group, stratify)
    assert sorted(row for _, valid in folds for row in values(valid)) == list(range(600))
    for train, valid in folds:
        assert sorted(values(train) + values(valid)) == list(range(600))
        assert len(valid) == pytest.approx(150, abs=15 * bool(group))
        assert set(values(train, "pid")).isdisjoint(values(valid, "pid")) == bool(group)
        if stratify:
            assert np.mean(values(valid, "y")) == pytest.approx((PID % 5 == 0).mean(), abs=0.04)
    again, other = (TABLE.folds(4, group, stratify, seed)[0][1] for seed in (0, 1))
    assert values(again) == values(folds[0][1]) != values(other)


@pytest.mark.parametrize(("k", "group"), [(1, None), (601, None), (4, "site")])
def test_too_few_or_too_many_folds(k, group):
    with pytest.raises(ValueError, match="at least 2|fewer"):
        TABLE.folds(k, group)


@pytest.mark.parametrize(
    ("scheme", "by"), [("iid", None), ("dirichlet", "y"), ("shards", "y"), ("column", "site")]
)
def test_a_partition_keeps_groups_whole(scheme, by):
    sites = TABLE.partition(3, scheme, by=by, group="pid")
    assert sorted(row for site in sites for row in values(site)) == list(range(600))
    assert sum(len(set(values(site, "pid"))) for site in sites) == len(set(PID))
    assert all(map(len, sites))


def test_a_group_at_two_sites_is_refused():
    with pytest.raises(ValueError, match="at several sites"):
        TABLE.partition(3, "column", by="site", group=PID % 7)


@pytest.mark.parametrize("kind", ["floats", "column", "costs"])
@pytest.mark.parametrize("scheme", ["dirichlet", "shards"])
def test_a_partition_by_a_quantity_gives_unlike_sites(kind, scheme, recwarn):
    y = torch.rand(3000)
    labels = {"floats": y, "column": y[:, None], "costs": (y * 10**5).long()}[kind]
    sites = dt.Pipe(y).zip(labels).partition(3, scheme, alpha=0.05)
    for site in sites:  # an alike site would have a tenth of its samples in each tenth
        assert np.histogram(values(site, 0), 10, (0, 1))[0].min() < 0.02 * len(site)
    assert any("bins" in str(one.message) for one in recwarn) == (scheme == "dirichlet")


def test_many_classes_are_no_quantity(recwarn):
    dt.Pipe({"y": np.arange(3000) % 100}).partition(3, "dirichlet", by="y")
    assert not recwarn
