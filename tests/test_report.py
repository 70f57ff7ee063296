import dataclasses
import re
from html.parser import HTMLParser
from math import inf, nan
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pooled
import pytest
import torch

from declearn_torchdata.study.analyses import analyses_of
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.models import TableModel
from declearn_torchdata.study.report import figures
from declearn_torchdata.study.report.page import report, summary
from declearn_torchdata.study.report.words import Row, results_in_words

AGE = {"age": {"range": [18, 100], "unit": "years", "centre": 57.91, "scale": 12.08}}


def figure(value, margin=0.04):
    return {"value": value, "low": value - margin, "high": value + margin}


def study(y=None, x=AGE, name="liver", person="id", **analysis):
    schema = {"x": x, "y": {name: y or {"classes": ["alive", "dead"]}}}
    schema |= {"person": person} if person else {}
    content = {"name": name, "sites": ["a"], "schema": schema, "privacy": {"epsilon": 3}}
    return study_of(content | ({"analysis": {"model": analysis}} if analysis else {}))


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
        "curves": {},
        "flow": [],
        "summaries": {},
    } | changes


def linear(weights, biases):
    module = TableModel(len(weights[0]), len(weights), hidden=0)
    module.linear.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(biases)})
    return module


def numbers(names):
    return {name: {"range": [0, 1]} for name in names}


class Page(HTMLParser):
    def __init__(self, study, history, module=None, rows=None):
        super().__init__()
        self.tags, self.text = [], ""
        found = history["results"].items()
        rows = rows or [(m, "", "all", *(f.values() if f else [nan] * 3)) for m, f in found]
        self.html, self.figures = report(study, history, {"model": pd.DataFrame(rows)}, module)
        self.feed(self.html)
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
    text = Page(study(person=unit == "person" and "id"), history(unit=unit)).text
    assert "(ε = 3, δ = 0.00001)" in text and "≈ 20.1 times" in text
    assert f"adding or removing one {unit}" in text
    assert ("several rows is protected less" in text) == (unit == "row")
    assert "against the server and the other sites" in text and "honest" not in text


def test_a_shared_noise_is_never_stated_without_its_assumption():
    agreed = dataclasses.replace(study(), sites=[*"abcd"], honest_sites=3, factory="own.py:make")
    told = history(honest_sites=3, epsilon_alone=agreed.epsilon_alone)
    told["sites"] *= 2
    text, said = Page(agreed, told).text, " ".join(summary(told, Path("run")))
    assumed = "at least 3 of the 4 sites are honest"
    assert len(re.findall(rf"at that site ?, provided that {assumed}", text)) == 2
    assert text.count("differentially private") == 2 and f"ε=3 holds if {assumed}" in said
    alone = re.findall(
        r"(?:assumption, (?:the guarantee is \()?ε = |gives ε=)(\d\.\d+)", text + said
    )
    assert len(alone) == 3 and all(0 <= float(one) - agreed.epsilon_alone < 0.01 for one in alone)
    assert "own noise: the counts of persons, model (own model)." in text and "own noise." in said
    assert "against the server and the other sites" not in text and "charged at each" not in text


@pytest.mark.parametrize("curve", [[0.6, None, 0.7, 0.9], [0.5], [None, None], [], [4e7, 0.1]])
def test_the_curve_has_a_point_for_each_known_round(curve):
    shown = Page(study({"range": [0, 1e8]}), history(curve, "mae", results={}))
    points = [use for use in shown.all("use") if "fill: #1d63a8" in use["style"]]
    heights = [-float(point["y"]) for point in points]
    assert np.argsort(heights).tolist() == np.argsort(list(filter(None, curve))).tolist()
    assert bool(shown.figures) == any(curve)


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
    assert len(several.all("i")) == 600


@pytest.mark.parametrize("is_quantity", [False, True])
def test_users_text_stays_text_and_nothing_is_fetched(is_quantity):
    odd = '"></title><script src=x>$\\a$'
    y = {"range": [0, 1], "unit": odd} if is_quantity else {"classes": [odd, "b"]}
    x = {odd: {"categories": [odd]}, "d": {"days": [odd, odd], "range": [0, 1], "unit": odd}}
    past = history(metric="mae" if is_quantity else "accuracy", run=odd, notes={odd: [odd]})
    past["sites"][0]["name"] = odd
    shown = Page(study(y, x, odd), past, linear(np.zeros((1, 2)), np.zeros(1)))
    assert odd in shown.text and not shown.all("script")
    links = [v for _, tag in shown.tags for k, v in tag.items() if k.endswith(("src", "href"))]
    assert all(link.startswith("#") for link in links)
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


SEX = {"sex": {"categories": ["f", "m"], "reference": "m"}}
DEATH = {"time": "days", "event": [1], "horizon": 1000}


def test_table_1_has_a_column_for_each_group():
    measures = {("persons", ""): 1200, ("mean", "age"): 60, ("sd", "age"): 12, ("q1", "age"): 51}
    measures |= {("median", "age"): 59, ("q3", "age"): 68, ("share", "sex=m"): 0.4}
    rows = [(*key, "all", value, 0.9 * value, 1.1 * value) for key, value in measures.items()]
    rows += [(*key, "liver=dead", nan, nan, nan) for key in measures]
    text = Page(study(x=AGE | SEX, kind="describe", by="liver"), history(), rows=rows).text
    assert "Table 1. Characteristics" in text and "Characteristic All liver=dead" in text
    assert "Persons 1,200 1,080 to 1,320 – age (years) Mean (SD) 60.0 (12.0) 54.0 to 66.0 –" in text
    assert (
        "Median (quartiles) 59.0 (51.0, 68.0) 53.1 to 64.9 – sex m 40.0% 36.0% to 44.0% –" in text
    )


def test_curves_have_their_numbers_at_risk_and_a_median_may_not_be_reached():
    rows = [("at_risk", "365", "sex=f", 1234, 1200, 1270), ("median", "", "sex=f", inf, 900, inf)]
    past = history(curves={"model": [["sex=f", 500.0, 0.8, 0.7, 0.9]]})
    shown = Page(study(DEATH, SEX, kind="survival", by="sex"), past, rows=rows)
    assert "At risk at 365 1,234 1,200 to 1,270 Median not reached 900 to not reached" in shown.text
    assert b">1,234<" in shown.figures["model.svg"] and b">sex=f<" in shown.figures["model.svg"]


def test_a_forest_plot_names_what_is_compared_and_takes_any_interval():
    odd = "$\\frac<b>$ 肝"
    terms = {"age": (1.5, 1.2, 1.9), "sex=f": (1e9, 0, inf), odd: (nan, nan, nan)}
    rows = [("odds_ratio", term, "all", *found) for term, found in terms.items()]
    x = {"age": AGE["age"] | {"per": 10}} | SEX | numbers([odd])
    shown = Page(agreed := study(x=x, kind="regression"), history(), rows=rows)
    assert "age, per 10 years 1.50 1.20 to 1.90 sex: f vs m 1,000,000,000 0 to ∞" in shown.text
    assert f"{odd} – too few persons to tell" in shown.text
    assert ">$\\frac&lt;b&gt;$ 肝<" in shown.figures["model.svg"].decode()
    assert shown.figures["model.png"].startswith(b"\x89PNG")
    methods = shown.text.partition(" Methods ")[2].partition(" Privacy ")[0]
    assert " ".join(analyses_of(agreed)["model"].method(agreed).split()) in methods
    assert "3,000 persons at 1 site (lyon)" in methods and "declearn-torchdata 0." in methods


def test_a_figure_is_drawn_once_and_is_the_same_under_any_settings():
    rows = [Row("difference", "age", "all", 1, -1, 3)]
    first = figures.forest(rows, ["age"])
    assert figures.forest(list(rows), ["age"]) is first
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True, "axes.grid": True}):
        again = figures.forest(tuple(rows), ["age"])
    assert again is not first and again == first


def test_a_predictions_further_measures_are_tabled():
    rows = [("auc", "", "all", 0.8, 0.7, 0.9), ("net_benefit", "0.1", "sex=f", 0.25, 0.2, 0.3)]
    text = Page(study(), history(), rows=rows).text
    assert (
        "Measure All sex=f AUC 0.800 0.700 to 0.900 Net benefit, 0.1 0.250 0.200 to 0.300" in text
    )


def test_a_run_saves_its_figures_and_sums_up_each_analysis(tmp_path):
    draws = np.random.default_rng(0)
    rows = {"sex": ["f", "m"] * 1500, "days": draws.exponential(900, 3000), "death": 1}
    rows["age"] = draws.normal(60, 12, 3000)
    analyses = {kind: {"kind": kind} for kind in ("describe", "survival", "regression")}
    agreed = pooled.study(SEX | AGE, {"death": DEATH}, analysis=analyses)
    run = pooled.run(agreed, pd.DataFrame(rows), tmp_path)
    saved = sorted(file.name for file in (tmp_path / "figures").iterdir())
    assert saved == ["regression.png", "regression.svg", "survival.png", "survival.svg"]
    page = (tmp_path / "report.html").read_bytes()
    assert page == (tmp_path / "sites/s1/report.html").read_bytes()
    said = "\n".join(summary(run.history, Path("run")))
    ratio = run.results["regression"].estimate[0]
    assert f"regression:\n  Hazard ratio, sex=f: {ratio:.2f} (95% interval: " in said
    assert "describe:\n  Persons: " in said and "  Restricted mean: " in said
    assert "held out" not in said and b"held out" not in page


def test_what_rules_nothing_out_is_not_shown_and_empty_groups_are_only_listed():
    rows = [("auc", "", "all", 0.8, 0.7, 0.9), ("ppv", "0.9", "all", 0.987, 0, 1)]
    rows += [("auc", "", "ward=a", nan, nan, nan), ("observed_expected", "", "ward=b", 4e8, 0, inf)]
    page = Page(study(), history(), rows=rows)
    assert "98.7%" not in page.text and "<th>ward=" not in page.html
    assert "These groups had too few persons to tell: ward=a, ward=b." in page.text
