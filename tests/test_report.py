import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.models import TableModel
from declearn_torchdata.study.report.page import page, results_in_words

AGE = {"age": {"range": [18, 100], "unit": "years", "centre": 57.91, "scale": 12.08}}


def figure(value, margin=0.04):
    return {"value": value, "low": value - margin, "high": value + margin}


def study(y=None, x=AGE, name="liver"):
    schema = {"x": x, "y": {name: y or {"classes": ["alive", "dead"]}}}
    return study_of({"name": name, "sites": ["a"], "schema": schema, "privacy": {"epsilon": 3}})


def history(curve=(0.6, 0.7, 0.8), metric="accuracy", **changes):
    shares = {"statistics_share": 0.15, "training_share": 0.7, "evaluation_share": 0.15}
    return {
        "run": "9f2c",
        "epsilon": 3.0,
        "delta": 1e-5,
        "unit": "person",
        "sites": [
            {"name": "lyon", "persons": 3000, "rounds": 2, "batch_size": 500, "epsilon": 2.99},
            {"name": "paris", "persons": None, "rounds": 0, "batch_size": None, "epsilon": 0},
        ],
        "recipe": shares | {"steps_per_round": 5, "clip_norm": 1.0, "learning_rate": 0.5},
        "rounds": [{"round": n, metric: v and figure(v)} for n, v in enumerate(curve, 1)],
        "results": {"accuracy": figure(0.81), "auc": None},
        "notes": {"model": []},
    } | changes


def linear(weights, biases):
    module = TableModel(len(weights[0]), len(weights), hidden=0)
    module.linear.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(biases)})
    return module


def numbers(names):
    return {name: {"range": [0, 1]} for name in names}


class Page(HTMLParser):
    def __init__(self, study, history, module=None):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page(study, history, module))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += f" {data}"

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_results_are_put_in_words():
    *lines, remedy = results_in_words(history())
    assert "a larger held_out" in remedy and remedy in Page(study(), history()).text
    assert lines == [
        "Accuracy: 81.0% (95% interval: 77.0% to 85.0%)",
        "AUC: too few persons to tell",
    ]
    assert results_in_words(history(results={"mae": figure(1234.4, 1230)})) == [
        "Mean absolute error: 1,234 (95% interval: 4.4 to 2,464)"
    ]
    (line,) = results_in_words(history(results={}))
    assert "No person was held out" in line and line in Page(study(), history(results={})).text


def test_the_page_has_the_study_its_sites_and_its_results():
    text = Page(study(), history()).text
    assert "age 18 to 100 (years) 57.9 12.1" in text
    assert "lyon 3,000 2 of 3 500 2.99 paris never joined" in text
    assert "Accuracy 81.0% 95% interval: 77.0% to 85.0%" in text
    assert "AUC too few persons to tell" in text
    assert "Weights" not in text


@pytest.mark.parametrize("unit", ["person", "row"])
def test_the_privacy_statement_names_what_is_protected(unit):
    text = Page(study(), history(unit=unit)).text
    assert "(ε = 3, δ = 0.00001)" in text and "≈ 20.1 times" in text
    assert f"adding or removing one {unit}" in text
    assert ("several rows is protected less" in text) == (unit == "row")


@pytest.mark.parametrize("curve", [[0.6, None, 0.7, 0.9], [0.5], [None, None], [], [4e7, 0.1]])
def test_the_curve_has_a_point_in_its_frame_for_each_known_round(curve):
    points = Page(study({"range": [0, 1e8]}), history(curve, "mae", results={})).all("circle")
    heights = [100 - float(point["cy"][:-1]) for point in points]
    assert np.argsort(heights).tolist() == np.argsort(list(filter(None, curve))).tolist()
    assert all(0 <= height <= 100 for height in heights)


def test_weights_are_listed_by_size_under_their_class():
    two = Page(study(x=numbers("ab")), history(), linear([[0.5, -2]], [0.25])).text
    assert "log-odds of dead against alive" in two and "not causal" in two
    assert "b -2.00 a +0.50 Intercept: +0.25" in two
    x, module = numbers(f"f{n}" for n in range(200)), linear(np.eye(3, 200), np.zeros(3))
    several = Page(study({"classes": ["I", "II", "III"]}, x), history(), module)
    assert re.findall(r"(I+) (f\d) \+1.00", several.text) == [
        ("I", "f0"),
        ("II", "f1"),
        ("III", "f2"),
    ]
    assert len(several.all("rect")) == 600


@pytest.mark.parametrize("is_quantity", [False, True])
def test_users_text_stays_text_and_nothing_is_fetched(is_quantity):
    odd = '"></title><script src=x>'
    y = {"range": [0, 1], "unit": odd} if is_quantity else {"classes": [odd, "b"]}
    x = {odd: {"categories": [odd]}, "d": {"days": [odd, odd], "range": [0, 1], "unit": odd}}
    past = history(metric="mae" if is_quantity else "accuracy", run=odd, notes={odd: [odd]})
    past["sites"][0]["name"] = odd
    shown = Page(study(y, x, odd), past, linear(np.zeros((1, 2)), np.zeros(1)))
    assert odd in shown.text and not shown.all("script")
    assert not any({"src", "href"} & attributes.keys() for _, attributes in shown.tags)
    assert "url(" not in shown.text and "@import" not in shown.text


def test_the_page_explains_what_is_easily_misread():
    merged = study(x={"sex": {"categories": {"F": ["W"], "M": ["M"]}}})
    text = Page(merged, history(), linear(np.ones((1, 2)), np.zeros(1))).text
    for said in ("never to both", "not shares of ε", "only the diff", "sex F, M", "Counts include"):
        assert said in text


def test_an_analysis_notes_stand_beside_its_results():
    past = history(notes={"model": ["These results are without paris."]})
    assert "These results are without paris." in results_in_words(past)
    assert "These results are without paris." in Page(study(), past).text
