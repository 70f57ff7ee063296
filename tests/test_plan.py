import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pooled
import pytest
from typer.testing import CliRunner

from declearn_torchdata.cli.main import app
from declearn_torchdata.privacy.core.queries import Count
from declearn_torchdata.study.made_up import Guesses, MadeUp
from declearn_torchdata.study.plan import plan_of

STUDY = """
name = "liver <b>"
sites = ["lyon", "lille"]
privacy.epsilon = 1
schema.x.sex.categories = ["f", "m"]
schema.x.age.range = [18, 100]
schema.y.outcome.classes = ["alive", "dead"]
analysis.baseline = { kind = "describe" }
analysis.effects = { kind = "regression", share = 3 }
"""
X = {"sex": {"categories": ["f", "m"]}, "age": {"range": [18, 100]}}
Y = {"ill": {"classes": ["no", "yes"]}}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("study.toml").write_text(STUDY)
    return lambda words: CliRunner().invoke(app, ["plan", "study.toml", *words.split()])


@pytest.mark.parametrize("persons", [2000, 2_000_000])
def test_the_width_without_noise_is_the_textbook_one_at_any_size(persons):
    study = pooled.study(X, Y, epsilon=1, analysis={"effects": {"kind": "regression"}})
    guesses = Guesses([persons // 2] * 2, {("ill", None): 0.2, ("sex", "f"): 0.3})
    found, _ = plan_of(study, guesses).widths["effects"]
    woolf = 2 * 1.96 * (persons * 0.2 * 0.8 * 0.3 * 0.7) ** -0.5
    assert found.without_noise == pytest.approx(woolf, rel=0.1)
    assert (found.width > 1.1 * found.without_noise) == (persons == 2000)


def test_made_up_rows_follow_the_guesses():
    x = {"age": {"range": [20, 80]}, "crp": {"range": [0, 999], "log": True, "centre": 3}}
    x["ward"] = {"categories": ["a", "b", "c"], "missing": "flag"}
    y = {"death": {"time": "days", "event": [1], "horizon": 100}}
    y["visits"] = {"count": True, "range": [0, 100]}
    study = pooled.study(x, y, analysis={"baseline": {"kind": "describe"}})
    rates = {("ward", "a"): 0.6, ("death", None): 0.1, ("visits", None): 4}
    made_up = MadeUp(study, Guesses([300, 100], rates, {"crp": 10, "visits": 5}))
    found = made_up.columns(10_000, np.random.default_rng(0))
    assert np.bincount(found["site"]).tolist() == [7500, 2500]
    assert np.bincount(found["x.ward"]).tolist() == [6000, 2000, 2000]
    assert found["y.death"].sum() == (found["time.death"] < 100).sum() == 1000
    spreads = found["x.age"].std(), np.exp(found["x.crp"]).std(), found["y.visits"].std()
    assert (*spreads, found["y.visits"].mean()) == pytest.approx((10, 10, 5, 4), rel=0.05)
    assert "ward: a 60.0%, b 20.0%, c 20.0%." in made_up.in_words()


def test_the_stand_in_keeps_the_sides_apart():
    columns, draws = {"site": np.zeros(1000, int)}, np.random.default_rng(0)
    sites = pooled.PooledSites(pooled.study(X, Y), columns, draws, copies=3, mu=1000)
    counts = [sites.sum(Count(), 1, side, 1).values[0] for side in ("all", "trained", "held_out")]
    assert counts == pytest.approx([3000, 2400, 600], abs=7)


def test_the_protocol_names_the_file_and_the_budget_adds_up(plan):
    result = plan("--persons 300,200 --rate outcome=0.3 --json --out protocol.html")
    found, page = json.loads(result.stdout), Path("protocol.html").read_text()
    assert sum(found["budget"].values()) == pytest.approx(1) and found["budget"]["Counts"] == 0.015
    assert "outcome: alive 70.0%, dead 30.0%." in found["guesses"]
    assert [row["term"] for row in found["widths"]["effects"]] == ["sex=m", "age"]
    assert hashlib.sha256(Path("study.toml").read_bytes()).hexdigest() in page
    for said in ("liver &lt;b&gt;", "(ε = 1, δ = 0.00001)", "not covered", "officer, lille"):
        assert said in page


def test_sharing_is_offered_to_three_sites_and_wins_what_it_promises(plan):
    five = STUDY.replace('"lille"', '"lille", "c", "d", "e"').replace("analysis.effects", "#")
    Path("study.toml").write_text(five)
    words = "--persons 300,300,300,300,300"
    offer = " ".join(plan(words).stdout.split())
    assert "Without noise If shared" in offer and "with honest_sites = 4, under" in offer
    assert "ε=1 holds if at least 4 of the 5 sites are honest" in offer and "ε=2.16." in offer
    before = json.loads(plan(f"{words} --json").stdout)["widths"]["baseline"][0]
    Path("study.toml").write_text(f"{five}privacy.honest_sites = 4")
    after = json.loads(plan(f"{words} --json").stdout)["widths"]["baseline"][0]
    assert before["measure"] == "persons" and "if_shared" not in after  # whose width is all noise
    assert before["if_shared"] == pytest.approx(after["width"], rel=0.05)
    assert before["if_shared"] == pytest.approx(before["width"] / 4**0.5, rel=0.1)


def test_a_shared_plan_has_its_reserve_and_both_epsilons(plan):
    three = STUDY.replace('"lille"', '"lille", "c"').replace(
        '"describe"', '"describe", by = "site"'
    )
    Path("study.toml").write_text(f"{three}privacy.honest_sites = 2\ntraining.min_sites = 2")
    said = plan("--persons 300,300,300 --out protocol.html").stdout
    page = " ".join(Path("protocol.html").read_text().split())
    assert "2.5%  Reserve for drop-outs" in said and "If shared" not in said
    assert sum(map(float, re.findall(r"^ +([\d.]+)%", said, re.M))) == pytest.approx(100, abs=0.2)
    assert "ε=1.47." in said and "Without that assumption, the guarantee is (ε = 1.47," in page
    for text in (said, page):
        assert "at least 2 of the 3 sites are honest" in text
        assert "own noise: the counts of rows, baseline (by site)." in text


def test_a_hopeless_study_is_called_so(plan):
    result = plan("--persons 10,10")
    assert result.exit_code == 0 and "cannot give a useful result" in result.stderr
    assert "At ε=1" in result.stdout and "Without noise" in result.stdout
    assert "shared" not in result.stdout


def test_an_own_model_keeps_its_share_and_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    x, model = {"scan": {"shape": [4]}}, {"factory": "own.py:make"}
    found = plan_of(pooled.study(x, Y, folder=tmp_path, model=model), Guesses([500, 500]))
    assert not found.widths and "not planned" in found.warnings[0]
    assert found.budget["Analysis model"] > 0.8


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--persons 300", "needs 2 numbers"),
        ("--persons 300,0", "whole numbers"),
        ("--persons 9,9 --rate outcom=0.1", "'sex', 'outcome'"),
        ("--persons 9,9 --rate outcome=4", "write 4% as 0.04"),
        ("--persons 9,9 --rate outcome=nan", "above 0"),
        ("--persons 9,9 --rate sex=x:0.1", "no level 'x'"),
        ("--persons 9,9 --sd sex=2", "no number"),
        ("--persons 9,9 --out study.toml", "would overwrite"),
    ],
)
def test_a_bad_guess_is_refused_with_the_fix(plan, words, said):
    result = plan(words)
    assert result.exit_code == 1 and said in result.stderr
