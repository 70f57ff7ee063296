"""What a study learns: its scaling, its models and its recipe, without a network."""

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from declearn_torchdata import PrivateTrainer, Schema, TorchDataset
from declearn_torchdata.errors import OptionError
from declearn_torchdata.privacy.sgd.clipping import Method
from declearn_torchdata.privacy.statistics import NoisySum
from declearn_torchdata.schema.schema import rules_of
from declearn_torchdata.study.file import Study
from declearn_torchdata.study.models import (
    build_model,
    feature_names,
    input_shapes,
    linear_weights,
)
from declearn_torchdata.study.recipe import Recipe
from declearn_torchdata.study.scaling import Scaling

pytestmark = pytest.mark.filterwarnings("ignore:Filled")

X = {
    "narrow": {"range": [0, 100_000]},
    "skewed": {"range": [0, 1000], "log": True, "missing": "fill"},
    "patchy": {"range": [-50, 50], "missing": "flag"},
    "ward": {"categories": ["a", "b"], "other": True, "missing": "flag"},
    "given": {"centre": 0, "scale": 2},
}
TWO = {"classes": [0, 1]}


def study_of(y=TWO, x=X, folder=None, **sections):
    content = {"name": "test", "sites": ["a", "b"], "privacy": {"epsilon": 3}} | sections
    return Study.of(content | {"schema": {"x": x, "y": {"y": y}}}, folder)


def rows_of(count, label=lambda a, b, noise: (2 * a + b + noise > 4).astype(int), seed=0):
    draw = np.random.default_rng(seed)
    a, b, c, d = draw.normal(size=(4, count))
    return {
        "narrow": 700 + 20 * a,
        "skewed": np.where(draw.random(count) < 0.2, np.nan, np.expm1(2.5 + c / 2)),
        "patchy": np.where(draw.random(count) < 0.4, np.nan, 10 + d),
        "ward": draw.choice(["a", "b", "c"], count).tolist(),
        "given": 2 * b,
        "y": label(a, b, draw.logistic(size=count)),
    }


def served(rows, schema):
    return next(TorchDataset(rows, schema=schema).generate_batches(len(rows["y"])))[:2]


def measured(scaling, rows, deviation):
    draw, estimate = np.random.default_rng(0), scaling.first_estimate()
    x, y = (part.numpy() for part in served(rows, scaling.measuring))
    for _ in range(scaling.stages):
        total = scaling.contributions(estimate, x, y).sum(axis=0)
        noisy = total + draw.normal(0, deviation, scaling.size)
        estimate = scaling.refined(estimate, [NoisySum(noisy, deviation, len(y))])
    return estimate


def trained(study, rows):
    """One site with all its rows in each step and next to no noise, so that a run repeats."""
    scaling, count = Scaling(study.schema), len(rows["y"])
    estimate, recipe = measured(scaling, rows, 1), Recipe.of(study, [count])
    (module, loss), schema = build_model(study, estimate), scaling.fitted(estimate)
    trainer = PrivateTrainer(
        module,
        loss,
        TorchDataset(rows, schema=schema),
        batch_size=recipe.batch_size(count),
        max_grad_norm=recipe.clip_norm,
        steps=study.rounds * recipe.steps_per_round,
        noise_multiplier=0.5,
        accountant="rdp",
    )
    assert trainer._clipped_sum.method is Method.TAPPED
    weights = parameters_to_vector(module.parameters()).detach().numpy()
    for number in range(1, study.rounds + 1):
        assert recipe.train(module, trainer, number) == recipe.steps_per_round
        reply = parameters_to_vector(module.parameters()).detach().numpy()
        weights = recipe.average(weights, [(count, reply)])
    assert recipe.train(module, trainer, study.rounds) == 0
    vector_to_parameters(torch.tensor(weights), module.parameters())
    x, y = served(rows, schema)
    return module, x, y, module(x).detach()


def test_scaling_finds_features_that_fill_a_sliver_of_their_range():
    study = study_of(TWO | {"weights": "balanced"})
    scaling, rows = Scaling(study.schema), rows_of(4000)
    fitted = scaling.fitted(measured(scaling, rows, 30))
    found = rules_of(fitted, "x")
    truths = {"narrow": (700, 20), "skewed": (2.5, 0.5), "patchy": (10, 1)}
    for name, (centre, scale) in truths.items():
        assert found[name].centre == pytest.approx(centre, abs=0.3 * scale)
        assert found[name].scale == pytest.approx(scale, rel=0.3)
    assert found["given"].scaling == (0, 2)
    assert found["skewed"].missing == "fill"
    odds = rows["y"].mean() / (1 - rows["y"].mean())
    assert rules_of(fitted, "y")["y"].weights == pytest.approx([odds, 1], rel=0.3)


def test_a_quantity_that_is_mostly_zero_keeps_a_scale():
    scaling = Scaling(study_of({"range": [0, 100]}, {"dose": {"range": [0, 100]}}).schema)
    values = np.tile([0.0] * 9 + [20.0], 1000)
    fitted = scaling.fitted(measured(scaling, {"dose": values, "y": values}, 5))
    assert 1 < rules_of(fitted, "x")["dose"].scale < 12
    assert 4 < rules_of(fitted, "y")["y"].scale < 15


def test_scaling_falls_back_on_the_range_where_noise_drowns_it():
    scaling = Scaling(study_of().schema)
    found = rules_of(scaling.fitted(measured(scaling, rows_of(30), 1000)), "x")["narrow"]
    assert found.scaling == pytest.approx((50_000, 45_000), rel=0.15)
    first = scaling.first_estimate()
    assert np.array_equal(scaling.refined(first, []), first)


def test_nothing_is_spent_on_statistics_where_all_is_given():
    study = study_of(x={"given": X["given"]}, training={"held_out": 0})
    recipe = Recipe.of(study, [100, 100])
    assert Scaling(study.schema).stages == recipe.statistics_share == recipe.evaluation_share == 0


@pytest.mark.parametrize("y", [TWO | {"weights": "balanced"}, {"range": [0, 9], "log": True}])
def test_any_estimate_is_safe_to_use(y):
    study, rows, draw = study_of(y), rows_of(50), np.random.default_rng(0)
    scaling = Scaling(study.schema)
    x, labels = (part.numpy() for part in served(rows, scaling.measuring))
    for _ in range(15):
        estimate = draw.choice([-1e308, -1, 0, 1e-308, 1, 1e308], len(scaling.first_estimate()))
        with np.errstate(over="raise", invalid="raise", divide="raise"):
            parts = scaling.contributions(estimate, x, labels)
            module = build_model(study, estimate)[0]
        assert parts.shape == (50, scaling.size)
        assert np.linalg.norm(parts, axis=1).max() <= 1 + 1e-6
        assert module(served(rows, scaling.fitted(estimate))[0]).isfinite().all()


def test_names_and_shapes_are_those_that_are_served():
    schema = Schema({"x": {"ecg": {"shape": [3]}} | X, "y": {"y": TWO}})
    inputs, _ = served(rows_of(4) | {"ecg": np.zeros((4, 3))}, schema)
    assert input_shapes(schema) == [tuple(part.shape[1:]) for part in inputs]
    specs = TorchDataset(rows_of(4), schema=study_of().schema).get_data_specs()
    assert feature_names(schema) == specs.feature_names


@pytest.mark.parametrize("rounds", [1, 100])
def test_a_rare_class_gets_true_probabilities(rounds):
    study = study_of(training={"rounds": rounds})
    module, x, y, logits = trained(study, rows_of(1000))
    assert logits.sigmoid().numpy().mean() == pytest.approx(y.numpy().mean(), rel=0.15)
    weights, bias = linear_weights(module)
    assert weights[0, [0, -1]] == pytest.approx([2, 1], rel=0.35)
    within = (x.abs() < 4).all(dim=1)
    assert np.allclose(x[within].numpy() @ weights.T + bias, logits[within], atol=1e-4)
    restored = build_model(study)[0]
    restored.load_state_dict(module.state_dict())
    assert torch.equal(restored(x), logits)


def test_several_classes_are_learnt():
    rows = rows_of(600, lambda a, b, _: np.digitize(a + b, [-0.6, 0.6]))
    _, _, y, logits = trained(study_of({"classes": [0, 1, 2]}), rows)
    assert (logits.argmax(dim=1) == y).float().mean() > 0.85


def test_a_quantity_with_a_wide_range_is_learnt():
    rows = rows_of(600, lambda a, b, noise: 300 + 10 * (a - b) + noise)
    _, _, y, outputs = trained(study_of({"range": [0, 100_000]}), rows)
    assert (outputs.flatten() - y.flatten()).square().mean() < 0.1 * y.var()


def test_the_mlp_learns_what_no_line_can():
    rows = rows_of(2000, lambda a, b, _: (a * b > 0).astype(int))
    module, _, y, logits = trained(study_of(model={"kind": "mlp"}), rows)
    assert ((logits.flatten() > 0) == y).float().mean() > 0.85
    assert linear_weights(module) is None


def test_a_tiny_site_counts_for_little_and_silence_changes_nothing():
    recipe = Recipe.of(study_of(), [30, 10**6])
    assert (recipe.batch_size(30), recipe.batch_size(10**6)) == (30, 4096)
    before = np.zeros(1, np.float32)
    after = recipe.average(before, [(30, np.float32([100])), (3000, np.float32([1]))])
    assert 1 < after[0] < 1.5
    assert not before.any()
    assert recipe.average(after, []) == after


def own_model(folder, code):
    (folder / "own.py").write_text(f"from torch import nn\nmake = {code}\n")
    return build_model(study_of(folder=folder, model={"factory": "own.py:make"}))[0]


def test_a_factory_builds_the_same_model_everywhere(tmp_path):
    before = torch.get_rng_state()
    one, other = (own_model(tmp_path, "lambda f, o: nn.Linear(f, o)") for _ in range(2))
    assert one.weight.shape == (1, 9)
    assert torch.equal(one.weight, other.weight)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("lambda: nn.Linear(9, 3)", r"gives \[2, 3\], but the target needs \[2, 1\]"),
        ("lambda: nn.Linear(4, 1)", "fails on inputs of shape"),
        ("lambda: 3", "Return a torch module"),
        ("lambda: 1 / 0", "failed with ZeroDivisionError"),
        ("lambda: nn.Sequential(nn.Linear(9, 500_000), nn.Linear(500_000, 1))", "5,500,001"),
    ],
)
def test_a_factory_that_does_not_fit_is_refused(tmp_path, code, said):
    with pytest.raises(OptionError, match=said):
        own_model(tmp_path, code)
