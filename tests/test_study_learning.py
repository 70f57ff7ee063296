"""What a study learns, and whether its figures are honest."""

import numpy as np
import pandas as pd
import pooled
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score

from declearn_torchdata import Schema, TorchDataset
from declearn_torchdata.errors import OptionError
from declearn_torchdata.privacy.core.queries.model import Features, Network
from declearn_torchdata.schema.schema import rules_of
from declearn_torchdata.study.ask import Ask
from declearn_torchdata.study.export import Export, encode
from declearn_torchdata.study.methods.evaluation import Evaluation
from declearn_torchdata.study.methods.network_fit import NetworkFit
from declearn_torchdata.study.methods.scaling import Scaling
from declearn_torchdata.study.models import build_model, feature_names, input_shapes

pytestmark = pytest.mark.filterwarnings("ignore:.*Filled")

X = {
    "narrow": {"range": [0, 100_000]},
    "skewed": {"range": [0, 1000], "log": True, "missing": "fill"},
    "patchy": {"range": [-50, 50], "missing": "flag"},
    "ward": {"categories": ["a", "b"], "other": True, "missing": "flag"},
    "given": {"centre": 0, "scale": 2},
}
TWO = {"classes": [0, 1]}


def study_of(y=TWO, x=X, **options):
    return pooled.study(x, {"y": y}, **options)


def rows_of(count, label=lambda a, b, noise: (2 * a + b + noise > 4).astype(int), seed=0):
    draw = np.random.default_rng(seed)
    a, b, c, d = draw.normal(size=(4, count))
    columns = {
        "narrow": 700 + 20 * a,
        "skewed": np.where(draw.random(count) < 0.2, np.nan, np.expm1(2.5 + c / 2)),
        "patchy": np.where(draw.random(count) < 0.4, np.nan, 10 + d),
        "ward": draw.choice(["a", "b", "c"], count).tolist(),
        "given": 2 * b,
        "y": label(a, b, draw.logistic(size=count)),
    }
    return pd.DataFrame(columns)


def served(rows, schema):
    return next(TorchDataset(rows, schema=schema).generate_batches(len(rows["y"])))[:2]


def asking(study, rows):
    columns = encode(study.schema, Export(rows)).columns
    return Ask(pooled.PooledSites(study, columns, np.random.default_rng(0)), 1)


def fitted(study, rows):
    return Scaling(study.schema).run(asking(study, rows)).schema


def test_scaling_finds_features_that_fill_a_sliver_of_their_range():
    schema = fitted(study_of(TWO | {"weights": "balanced"}), rows := rows_of(4000))
    found = rules_of(schema, "x")
    truths = {"narrow": (700, 20), "skewed": (2.5, 0.5), "patchy": (10, 1)}
    for name, (centre, scale) in truths.items():
        assert found[name].centre == pytest.approx(centre, abs=0.3 * scale)
        assert found[name].scale == pytest.approx(scale, rel=0.3)
    assert found["given"].scaling == (0, 2)
    assert found["skewed"].missing == "fill"
    odds = rows["y"].mean() / (1 - rows["y"].mean())
    assert rules_of(schema, "y")["y"].weights == pytest.approx([odds, 1], rel=0.3)


def test_a_quantity_that_is_mostly_zero_keeps_a_scale():
    values = np.tile([0.0] * 9 + [20.0], 1000)
    study = study_of({"range": [0, 100]}, {"dose": {"range": [0, 100]}}, epsilon=8)
    schema = fitted(study, {"dose": values, "y": values})
    assert 1 < rules_of(schema, "x")["dose"].scale < 12
    assert 4 < rules_of(schema, "y")["y"].scale < 15


def test_scaling_falls_back_on_the_range_where_noise_drowns_it():
    found = rules_of(fitted(study_of(epsilon=0.03), rows_of(30)), "x")["narrow"]
    assert found.scaling == pytest.approx((50_000, 45_000), rel=0.15)


@pytest.mark.parametrize("y", [TWO | {"weights": "balanced"}, {"range": [0, 9], "log": True}])
def test_any_estimate_is_safe_to_use(y):
    scaling, draw = Scaling(study_of(y).schema), np.random.default_rng(0)
    for _ in range(15):
        estimate = draw.choice([-1e308, -1, 0, 1e-308, 1, 1e308], len(scaling.first_estimate()))
        with np.errstate(over="raise", invalid="raise", divide="raise"):
            schema = scaling.statistics(estimate).schema
        assert served(rows_of(50), schema)[0].isfinite().all()


def test_names_and_shapes_are_those_that_are_served():
    schema = Schema({"x": {"ecg": {"shape": [3]}} | X, "y": {"y": TWO}})
    inputs, _ = served(rows_of(4).to_dict("list") | {"ecg": np.zeros((4, 3))}, schema)
    assert input_shapes(schema) == [tuple(part.shape[1:]) for part in inputs]
    specs = TorchDataset(rows_of(4), schema=study_of().schema).get_data_specs()
    assert feature_names(schema) == specs.feature_names


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_the_saved_model_is_the_one_that_was_trained(kind):
    study = study_of(
        {"classes": [0, 1, 2]}, X | {"code": {"categories": [*range(40)]}}, model={"kind": kind}
    )
    rows = rows_of(300, lambda a, b, _: np.digitize(a + b, [-1, 1])).assign(code=[*range(30)] * 10)
    statistics = Scaling(study.schema).run(ask := asking(study, rows))
    (fit := NetworkFit(ask, study, statistics, 10, None)).round()
    module = build_model(study)[0]
    module.load_state_dict({name: torch.tensor(part) for name, part in fit.state().items()})
    outputs = module(served(rows, statistics.schema)[0]).detach().numpy()
    assert np.abs(outputs).max() > 0.5
    assert np.allclose(outputs, fit.model.outputs(ask.sites._sides["all"]).T, atol=0.003)


def logits(run, rows):
    scores = run.predict(rows)
    return np.log(scores.p_1 / scores.p_0).to_numpy()


def test_with_little_noise_the_coefficients_are_the_pooled_fits_small_categories_too():
    draws, count = np.random.default_rng(1), 30_000
    level, age = draws.choice(4, count, p=[0.03, 0.57, 0.3, 0.1]), draws.uniform(16, 90, count)
    risk = -3.5 + np.log([0.2, 1, 4, 30])[level] + 0.03 * (age - 40)
    rows = pd.DataFrame({"level": level, "age": age, "y": risk + draws.logistic(size=count) > 0})
    x = {"level": {"categories": [0, 1, 2, 3]}, "age": {"range": [0, 100]}}
    study = study_of(x=x, epsilon=100, sites=1, training={"held_out": 0})
    probes = pd.DataFrame({"level": [1, 0, 2, 3, 1], "age": [50, 50, 50, 50, 60]})
    found = logits(pooled.run(study, rows.astype({"y": int})), probes)
    terms = np.column_stack([level[:, None] == [0, 2, 3], age / 10])
    exact = LogisticRegression(C=1e9, solver="newton-cholesky").fit(terms, rows.y).coef_[0]
    design, risks = np.column_stack([terms, np.ones(count)]), 1 / (1 + np.exp(-risk))
    errors = np.linalg.inv(design.T * risks * (1 - risks) @ design).diagonal()[:4] ** 0.5
    assert (np.abs(found[1:] - found[0] - exact) < errors * [1, 0.25, 0.25, 0.25]).all() and found[
        1
    ] < found[0] - 1


@pytest.mark.parametrize("rounds", [1, 100])
def test_a_rare_class_gets_true_probabilities(rounds):
    run = pooled.run(study_of(training={"rounds": rounds}), rows := rows_of(6000))
    assert run.predict(rows).p_1.mean() == pytest.approx(rows.y.mean(), rel=0.15)
    assert len(run.history["rounds"]) == rounds


def test_a_rows_risk_is_right_when_rows_end_at_the_event():
    death = np.random.default_rng(0).geometric(0.05, 4000)
    rows = pd.DataFrame({"id": np.arange(4000).repeat(np.minimum(death, 8))})
    rows["visit"] = rows.groupby("id").cumcount() + 1
    rows["y"] = (rows.visit == death[rows.id]).astype(int)

    def risks(**training):
        study = study_of(x={"visit": {"range": [1, 8]}}, epsilon=8, person="id", training=training)
        run = pooled.run(study, rows)
        return run.predict({"visit": [1, 8]}).p_1.tolist(), run.history["notes"]["model"][0]

    found, note = risks()
    assert found == pytest.approx([0.05, 0.05], rel=0.25) and "over 8 rows" in note
    found, note = risks(rows_per_person=1)
    assert found[0] > 0.2 and "few rows weigh more" in note


def test_several_classes_are_learnt():
    rows = rows_of(2000, lambda a, b, _: np.digitize(a + b, [-0.6, 0.6]))
    run = pooled.run(study_of({"classes": [0, 1, 2]}, epsilon=8), rows)
    assert (run.predict(rows).prediction == rows.y).mean() > 0.85


def test_a_quantity_with_a_wide_range_is_learnt_without_bias():
    rows = rows_of(4000, lambda a, b, noise: 300 + 10 * (a - b) + 3 * np.abs(noise))
    found = pooled.run(study_of({"range": [0, 10_000]}, epsilon=30), rows).predict(rows).prediction
    exact = LinearRegression().fit(x := rows[["narrow", "given"]], rows.y).predict(x)
    assert np.abs(found - exact).mean() < 0.5


def test_the_mlp_learns_what_no_line_can():
    rows = rows_of(3000, lambda a, b, _: (a * b > 0).astype(int))
    run = pooled.run(study_of(model={"kind": "mlp"}, sites=1), rows)
    assert (run.predict(rows).prediction == rows.y).mean() > 0.85


def test_a_category_of_many_levels_is_learnt():
    draws = np.random.default_rng(0)
    risk, code = draws.normal(0, 2, 100), draws.integers(0, 100, 8000)
    rows = pd.DataFrame({"code": code, "y": (risk[code] + draws.logistic(size=8000) > 0) * 1})
    run = pooled.run(study_of(x={"code": {"categories": [*range(100)]}}), rows)
    assert np.corrcoef(logits(run, {"code": [*range(100)]}), risk)[0, 1] > 0.9


IDENTITY = Network(
    Features(("x.a",), (), (), np.zeros(2), np.ones(2), np.full(2, 99.0)),
    (),
    np.array([[0.0, 1]]),
    np.zeros((1, 0)),
)


def two_classes(share, shift, hidden=0.0, step=0.0, size=1.0):
    """A `hidden` share of the events scores like the others."""

    def draw(draws, count):
        y = (draws.random(count) < share).astype(int)
        score = draws.normal(shift * y * (draws.random(count) >= hidden))
        return size * (np.round(score / step) * step if step else score) + np.log(share), y

    return draw


def skewed_errors(draws, count):
    score = draws.normal(size=count)
    return score, score + draws.exponential(0.5, count).clip(0, 2)


@pytest.mark.parametrize(
    ("draw", "persons", "epsilon"),
    [
        (two_classes(0.04, 1.5), 4000, 3),
        (two_classes(0.05, 1.2), 2000, 3),
        (two_classes(0.3, 3, hidden=0.5), 1500, 100),
        (two_classes(0.3, 1, step=1), 2000, 3),
        (two_classes(0.3, 0.3, size=0.1), 2000, 3),
        (two_classes(0.4, 3.5), 150, 3),
        (skewed_errors, 1000, 3),
    ],
)
def test_the_intervals_that_are_shown_cover_the_truth(draw, persons, epsilon):
    draws, is_quantity = np.random.default_rng(0), draw is skewed_errors
    target = {"range": [-9, 9], "centre": 0, "scale": 1} if is_quantity else TWO
    study = study_of(target, {"a": {"centre": 0, "scale": 1}}, epsilon=epsilon, sites=4)
    score, y = draw(draws, 400_000)
    truth = {"mae": np.abs(score - y).mean(), "rmse": np.square(score - y).mean() ** 0.5}
    if not is_quantity:
        truth = {"accuracy": ((score > 0) == y).mean(), "auc": roc_auc_score(y, score)}
    shown = {name: [] for name in truth}
    for _ in range(400):
        columns = dict(zip(["x.a", "y.y"], draw(draws, persons), strict=True))
        ask = Ask(pooled.PooledSites(study, columns, draws), 1)
        statistics = Scaling(study.schema).run(ask)
        evaluation = Evaluation(ask.part(0.87), statistics, statistics.target("y"), IDENTITY)
        evaluation.run(0.92)
        for row in evaluation.table:
            shown.get(row.measure, []).extend([row.figure] * bool(row.figure))
    for name, figures in shown.items():
        value, low, high = np.array(figures).T
        assert len(figures) > 200 and np.mean((low <= truth[name]) & (truth[name] <= high)) >= 0.92
        assert value.mean() == pytest.approx(truth[name], abs=0.03)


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
