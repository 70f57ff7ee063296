import functools

import numpy as np
import pytest
import torch
from declearn.dataset import DataSpecs, InMemoryDataset
from declearn.main import FederatedClient
from declearn.model.sklearn import SklearnSGDModel
from helpers import numbered
from loopback import federate
from torch import nn

import declearn_torchdata as dt

TABLE = {"age": [0.1] * 8, "bmi": [0.2] * 8, "class": ["sick", "well"] * 4}


def site(x=("age", "bmi"), classes=("sick", "well"), rows=8, **options):
    table = {name: column[:rows] for name, column in TABLE.items()}
    return dt.TorchDataset(table, x=x, y="class", classes=classes, **options)


def run(sites, model=None, details=False, training=None):
    clients = {
        n: functools.partial(FederatedClient, train_data=d, verbose=False) for n, d in sites.items()
    }
    server = functools.partial(dt.InspectingServer, details=details)
    training = training or {"batch_size": 4}
    return federate(model or nn.Linear(2, 2), clients, server=server, training=training)


def stock(**options):
    return InMemoryDataset(np.ones((8, 2), np.float32), np.arange(8) % 2, **options)


def test_specs_are_collected_and_shown(capsys):
    result = run({"ours": site(), "stock": stock()})
    specs = result.server.client_specs
    assert result.ok and isinstance(specs["stock"], DataSpecs)
    assert (specs["ours"].features_shape, specs["ours"].feature_names) == ((2,), None)
    table = capsys.readouterr().out
    assert "n_samples" in table and "stock" in table and "unknown" in table


def test_a_model_that_needs_data_info():
    model = SklearnSGDModel.from_parameters(kind="classifier", loss="log_loss")
    result = run({"a": stock(expose_classes=True, expose_data_type=True)}, model)
    assert result.ok and model.get_weights().coefs["coef"].shape == (1, 2)
    model = SklearnSGDModel.from_parameters(kind="classifier", loss="log_loss")
    assert "classes" in str(run({"a": stock()}, model).errors["a"])


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (site(x=["age"]), "'odd' has features_shape (1,)"),
        (site(x=["bmi", "age"]), "'odd' has feature_names"),
        (site(classes=["well", "sick"]), "'odd' has class_names"),
        (site(dtype=torch.float64), "'odd' has data_type"),
        (site(rows=3), "'odd' has n_samples 3, too few for batch_size 4"),
    ],
)
def test_everyone_hears_of_a_problem_before_any_training(odd, words):
    result = run({"a": site(), "b": site(), "odd": odd}, details=True)
    assert all(words in str(error) for error in [result.server_error, *result.errors.values()])
    assert not result.replies


def test_details_from_a_dataset_that_has_none():
    result = run({"ours": site(), "stock": stock()}, details=True)
    for error in (result.server_error, result.errors["ours"]):
        assert "'stock' has a dataset that cannot give" in str(error)
    assert "feature_names" in str(result.errors["stock"])


def test_bad_specs_from_a_client(capsys):
    odd = stock()
    odd.get_data_specs = lambda: DataSpecs("\x1b[2J")
    result = run({"\x1b[31m": odd})
    assert "n_samples is invalid" in str(result.server_error)
    assert "\x1b" not in capsys.readouterr().out + str(result.server_error)


def test_a_stock_client_takes_a_step_for_every_draw():
    data = dt.TorchDataset(torch.utils.data.Subset(numbered(40), [0, 1] * 20), seed=0)
    result = run({"a": data}, training={"batch_size": 1, "poisson": True})
    assert result.ok and result.replies[0]["a"].n_steps == 40
    assert all(t.isfinite().all() for t in result.server.model.get_weights().coefs.values())
