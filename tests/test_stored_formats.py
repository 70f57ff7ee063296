"""Files that a release wrote must open whole in every later one. Never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ByRow, assert_same, numbered, row_numbers
from test_cache import sample
from test_private_client import prepared, private
from test_rounds import inspecting, labelled, run, two_sites
from test_schema import TABLE

import declearn_torchdata as dt
from declearn_torchdata.cache.folder import open_cache
from declearn_torchdata.specs.model import Specs, read_specs


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored", tmp_path / "stored")


def test_cache_version_1(stored):
    source = ByRow(list(map(sample, range(5))))
    assert_same(list(dt.Pipe(open_cache(stored / "cache-1"))), source.rows)
    assert_same(list(dt.Pipe(source).cache(stored / "cache-1", version="a")), source.rows)
    assert not source.read


@pytest.mark.parametrize(
    ("mode", "rest"),
    [
        ("shuffle", [[[7, 8, 11, 5], [4, 2, 1, 3]], [[8, 10, 11, 0], [4, 5, 6, 9], [3, 2, 7, 1]]]),
        ("poisson", [[[2, 3, 11], [0, 3, 6, 8, 9]], [[10], [5, 6, 10], [1, 7, 8, 9, 10]]]),
    ],
)
def test_state_version_1(stored, mode, rest):
    data = dt.TorchDataset(numbered(12), seed=5)
    data.load_state_dict(torch.load(stored / f"state-1-{mode}.pt", weights_only=True))
    assert [row_numbers(data.generate_batches(4, **{mode: True})) for _ in range(2)] == rest


def test_ledger_version_1(stored):
    manager = prepared(private(ledger=stored / "ledger-1.json"))
    assert manager.get_privacy_spent()[0] == pytest.approx(3, abs=0.011)


def test_schema_version_1(stored):
    assert dt.Schema.load(stored / "schema-1.toml").to_dict() == TABLE


def test_specs_version_2(stored):
    specs = read_specs(stored / "specs-2.json")
    assert (specs.target_name, specs.target_kind, specs.schema_fingerprint) == (
        "class",
        "classes",
        "none",
    )


def test_specs_version_1(stored):
    names = ["age", "bmi"], ["well", "sick"]
    expected = Specs(900, (2,), {0, 1}, "float32", *names, [(2,)], ["float32"])
    assert read_specs(stored / "specs-1.json") == expected


def test_a_checkpoint_that_lacks_an_array_is_refused(stored):
    path = stored / "checkpoint-1" / "progress.npz"
    with np.load(path) as whole:
        arrays = {name: whole[name] for name in whole if name != "best/module.bias"}
    np.savez(path, **arrays)
    result = run(torch.nn.Linear(4, 2), {}, server=inspecting(checkpoint=str(path.parent)))
    assert "damaged" in str(result.server_error)


def test_checkpoint_version_1(stored):
    module = torch.nn.Linear(4, 2)
    optim = {"client_opt": {"lrate": 0.1}, "server_opt": {"lrate": 0.1, "modules": ["adam"]}}
    server = inspecting(checkpoint=str(stored / "checkpoint-1"))
    result = run(module, two_sites(*labelled()), server=server, rounds=3, optim=optim)
    assert result.ok and len(result.replies) == 1
    losses = [entry["loss"] for entry in result.server.history]
    assert losses == pytest.approx([0.755855, 0.680047, 0.621527], rel=1e-4)  # an unbroken run's
