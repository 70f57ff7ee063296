"""Objects that a release pickled must load, and work, in every later one."""

from pathlib import Path

import pytest
import torch
from declearn.model.torch import TorchModel

import declearn_torchdata as dt

X = torch.tensor([[3.0]])


def load(name):
    return torch.load(Path(__file__).parent / f"stored/pickles-1/{name}.pt", weights_only=False)


def test_what_was_spent():
    spent, ledger = load("spent"), load("ledger")
    assert type(ledger) is dt.Ledger and type(spent) is type(ledger.spent())
    assert (spent.delta, spent.unit) == (1e-5, "row")
    assert 0.5 < spent.epsilon == pytest.approx(ledger.spent().epsilon, abs=0.02)


def test_a_keyword_module_alone_and_in_a_message():
    assert type(load("keyword")) is dt.KeywordModule
    assert load("keyword")(X).tolist() == [[3, 6]]
    assert TorchModel.from_config(load("message")).get_wrapped_model()(X).tolist() == [[3, 6]]


@pytest.mark.parametrize("mode", ["hooks", "ghost"])
def test_a_module_from_make_private(mode):
    assert load(mode)(X).tolist() == load(mode).eval()(X).tolist() == [[3, 6]]


def test_a_dataset():
    data = load("dataset")
    assert [part.tolist() for part in next(data.generate_batches(2))[:2]] == [[[0], [1]], [0, 1]]
    assert data.get_data_specs() == load("specs")
    assert load("schema").fit(data).to_dict()["x"]["a"]["centre"] == 9.5


def test_a_fairness_dataset():
    data = load("fairness")
    assert type(data) is dt.FairnessDataset
    assert list(data.get_sensitive_group_counts().values()) == [5] * 4
    x, _, _ = next(data.get_sensitive_group_subset((1, 0)).generate_batches(2))
    assert x.tolist() == [[1], [5]] and len(list(data.generate_batches(5))) == 4


def test_the_smaller_parts():
    assert [row["a"] for row in load("pipe")] == [2, 3]
    assert len(list(load("sampler"))) == 4
    padded = dt.TorchDataset([torch.ones(1), torch.ones(2)], load("pad"))
    assert next(padded.generate_batches(2))[0].tolist() == [[1, 0, 0], [1, 1, 0]]
