"""`FairnessDataset`, beside declearn's own and in real fairness runs."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
from declearn.fairness.core import FairnessInMemoryDataset
from declearn.main import FederatedClient
from loopback import client_network, federate
from torch import nn

import declearn_torchdata as dt
from declearn_torchdata.errors import DataError, OptionError, PrivacyError


def patients(count=120, seed=0):
    rng = np.random.default_rng(seed)
    a, b, w = rng.normal(size=(3, count)).astype(np.float32)
    sex = rng.choice(["F", "M"], count, p=[0.3, 0.7])
    y = (a + (sex == "F") * b > 0).astype(int)
    return pd.DataFrame({"a": a, "b": b, "w": abs(w), "sex": sex, "y": y})


def ours(table, sensitive="sex", **options):
    return dt.FairnessDataset(dt.TorchDataset(table, x=["a", "b"], y="y", **options), sensitive)


def declearns(frame, **options):
    return FairnessInMemoryDataset(frame, s_attr=["sex"], target="y", f_cols=["a", "b"], **options)


def whole(data):
    return next(data.generate_batches(1000, drop_remainder=False))


class LogLoss(nn.BCELoss):
    def forward(self, scores, y):
        return super().forward(scores, y.float())


@pytest.mark.filterwarnings("ignore:Overriding Aggregator")
@pytest.mark.parametrize("algorithm", ["fairgrad", "fairbatch", "fairfed"])
def test_a_real_run_ends_on_the_weights_that_declearns_dataset_gives(algorithm):
    frames = {"a": patients(), "b": patients(seed=1).query("sex == 'M' or y == 1")}

    def trained(make):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid(), nn.Flatten(0))
        start = module[0].weight.detach().clone()
        client = functools.partial(FederatedClient, verbose=False)
        sites = {
            name: functools.partial(client, train_data=make(frame.reset_index(drop=True)))
            for name, frame in frames.items()
        }
        fairness = {"algorithm": algorithm, "f_type": "demographic_parity"}
        fairness |= {"strict": False} if algorithm == "fairfed" else {}
        optim = {"client_opt": {"lrate": 0.5}, "fairness": fairness}
        training = {"batch_size": 20, "shuffle": False}
        result = federate(module, sites, loss=LogLoss(), optim=optim, rounds=3, training=training)
        assert result.ok, (result.server_error, result.errors)
        assert not torch.allclose(module[0].weight, start, atol=0.1)
        return module[0].weight

    torch.testing.assert_close(trained(ours), trained(declearns))


@pytest.mark.parametrize("adjust", [False, True])
def test_groups_and_weights_equal_declearns(adjust):
    fair, peer = ours(patients(), w="w"), declearns(patients(), s_wght="w")
    groups = fair.get_sensitive_group_definitions()
    assert groups == peer.get_sensitive_group_definitions()
    assert fair.get_sensitive_group_counts() == peer.get_sensitive_group_counts()
    for data in (fair, fair, peer):  # setting them twice does not accumulate
        data.set_sensitive_group_weights(dict(zip(groups, [1, 2, 3, 4], strict=True)), adjust)
    subsets = [[data.get_sensitive_group_subset(g) for data in (fair, peer)] for g in groups]
    for pair in [(fair, peer), *subsets]:
        for got, expected in zip(*map(whole, pair), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-6)
    with pytest.raises(KeyError, match="No weight"):
        fair.set_sensitive_group_weights({groups[0]: 1})
    with pytest.raises(KeyError):
        fair.get_sensitive_group_subset((2, "F"))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("mode", ["shuffle", "poisson"])
def test_weights_follow_their_rows_in_the_datas_own_order(mode, workers):
    frame = patients().assign(b=lambda f: (f.sex == "F") * 1.0, id=np.arange(120) // 3)
    options = {"seed": 1, "person": "id", "dtype": torch.float64, "num_workers": workers}
    fair, plain = ours(frame, **options), dt.TorchDataset(frame, x=["a", "b"], y="y", **options)
    assert fair.get_data_specs() == plain.get_data_specs()
    for scale in (1, 5):
        groups = fair.get_sensitive_group_definitions()
        fair.set_sensitive_group_weights({g: scale * (g[0] + 2 * (g[1] == "F")) for g in groups})
        epochs = (data.generate_batches(10, **{mode: True}) for data in (fair, plain))
        for (x, y, w), expected in zip(*epochs, strict=True):
            torch.testing.assert_close((x, y), expected[:2])
            assert w.tolist() == (scale * (y + 2 * x[:, 1])).tolist()


def test_a_seeded_group_is_shuffled_anew_in_each_epoch():
    fair = ours(patients(), seed=0)
    one, two = (
        next(fair.get_sensitive_group_subset((1, "M")).generate_batches(9, True))[0] for _ in "12"
    )
    assert not torch.equal(one, two)


def test_groups_are_those_of_the_rows_that_are_served(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        "a,b,sex,old,y\n1,,F,0,no\n2,1,M,1,yes\n3,1,F,0,no\n4,1,F,0,no\n"
    )
    with pytest.warns(UserWarning, match="Dropped"):
        fair = ours(dt.read_table(path), ["sex", "old"], classes=["yes", "no"], missing="drop")
    assert fair.get_sensitive_group_counts() == {(0, "M", 1): 1, (1, "F", 0): 2}
    assert whole(fair.get_sensitive_group_subset((1, "F", 0)))[0][:, 0].tolist() == [3, 4]


def test_dict_samples_of_several_lengths():
    rows = [{"s": torch.ones(n), "y": n % 2, "sex": np.int64(n > 2)} for n in range(1, 6)]
    fair = dt.FairnessDataset(dt.TorchDataset(rows, dt.Pad(), x="s", y="y"), ["sex"])
    assert repr(fair.get_sensitive_group_counts()) == "{(0, 0): 1, (0, 1): 1, (1, 0): 1, (1, 1): 2}"
    assert whole(fair.get_sensitive_group_subset((1, 1)))[0].sum(1).tolist() == [3, 5]


def test_a_schemas_names_are_used():
    schema = dt.Schema({"x": {"sex": {"categories": ["F", "M"]}}, "y": {"y": {"classes": [0, 1]}}})
    site = patients().rename(columns={"sex": "GENDER"})
    fair = dt.FairnessDataset(
        dt.TorchDataset(site, schema=schema, columns={"sex": "GENDER"}), "sex"
    )
    assert fair.get_sensitive_group_counts() == declearns(patients()).get_sensitive_group_counts()


def test_a_quantity_as_the_target_is_left_out_of_the_groups():
    data = dt.TorchDataset(patients(), x=["a"], y=["b"])
    with pytest.raises(DataError, match="sensitive_target=False"):
        dt.FairnessDataset(data, "sex")
    fair = dt.FairnessDataset(data, "sex", sensitive_target=False)
    fair.set_sensitive_group_weights({("F",): 1, ("M",): 2})
    _, y, w = whole(fair)
    assert w.shape == y.shape == (120, 1)


@pytest.mark.parametrize(
    ("sensitive", "error", "words"),
    [
        ([], OptionError, "must name fields"),
        ("gender", DataError, "gender"),
        ("w", DataError, "Bin it"),
        ("gaps", DataError, "3 has no value"),
    ],
)
def test_bad_sensitive_fields(sensitive, error, words):
    with pytest.raises(error, match=words):
        ours(patients().assign(gaps=lambda f: f.sex.mask(f.index == 3)), sensitive)


@pytest.mark.parametrize("make", [ours, declearns])
def test_a_private_client_refuses_it_and_says_why(make):
    valid = dt.TorchDataset(patients(seed=1), x=["a", "b"], y="y")
    with pytest.raises(PrivacyError, match="exact count.*outside the privacy budget"):
        dt.PrivateClient(client_network(), make(patients()), valid)
