"""A whole study in one process: its results, and sites and servers that come and go."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from entropy import seed_secret_draws
from studies import (
    SITES,
    conduct,
    content,
    export,
    history,
    killed_at,
    own_model,
    sent,
    site_of,
    write_study,
)

import declearn_torchdata as dt
from declearn_torchdata.errors import OWN_ERRORS, FederationError
from declearn_torchdata.privacy.core import curator
from declearn_torchdata.privacy.core.ledger import entries_of
from declearn_torchdata.privacy.core.rows import Cohort
from declearn_torchdata.privacy.core.sums import GRID
from declearn_torchdata.study import messages
from declearn_torchdata.study.export import Export, encode
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.own_model import served
from declearn_torchdata.study.progress import Progress
from declearn_torchdata.study.sent_log import SentLog
from declearn_torchdata.study.site_config import SiteConfig

TWO = SITES[:2]
DATA = {site: export(800, seed) for seed, site in enumerate(TWO)}
NEW = export(500, seed=9, visits=1)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spent(ledger):
    return dt.Ledger(ledger).spent().epsilon


def handlers_of(study, **options):
    return {name: site_of(study, DATA[name], name, **options).handle for name in study.sites}


def assert_same_run(one, other):
    assert one.history == other.history and one.results.keys() == other.results.keys()
    for name, frame in one.results.items():
        pd.testing.assert_frame_equal(frame, other.results[name], check_exact=True)
    pd.testing.assert_frame_equal(one.predict(NEW), other.predict(NEW), check_exact=True)


OF_RISKS = ["accuracy", "baseline_accuracy", "auc", "calibration_slope", "observed_expected"]
OF_RISKS += ["prevalence", "brier", "baseline_brier"]


@pytest.mark.parametrize(
    ("options", "measures"),
    [
        ({}, OF_RISKS),
        ({"epsilon": 0.01}, OF_RISKS),
        ({"y": "grade"}, OF_RISKS[:2]),
        ({"y": "stay", "person": None}, ["mae", "rmse", "baseline_mae"]),
        ({"y": "stay", "model": own_model, "epsilon": 1}, ["mae", "rmse", "baseline_mae"]),
        ({"held_out": 0}, []),
    ],
)
def test_a_loaded_run_is_the_one_that_was_saved(options, measures):
    options = {key: value() if callable(value) else value for key, value in options.items()}
    study = write_study(sites=TWO, more={"analysis": {"risk": {"kind": "prediction"}}}, **options)
    run = dt.run_study(study, DATA, out="run")
    for folder in ("run", "run/sites/lyon"):
        assert_same_run(run, dt.load_run(folder))
    table = pd.read_csv("run/results/risk.csv", float_precision="round_trip")
    assert list(table) == ["measure", "term", "group", "estimate", "low", "high"]
    assert list(table.measure) == measures and set(table.group) <= {"all"}
    for row in table.itertuples():
        figure = (
            None
            if np.isnan(row.estimate)
            else dict(zip(["value", "low", "high"], row[4:], strict=True))
        )
        assert figure == history()["results"][row.measure]
        assert row.low <= row.estimate <= row.high if figure else options == {"epsilon": 0.01}
    pd.testing.assert_frame_equal(
        run.predict(NEW, keep=["pid"]), dt.predict("run", NEW, keep=["pid"])
    )
    for name in TWO:
        (entry,) = entries_of(dt.Ledger(f"run/sites/{name}.json")).values()
        assert entry.account.trained == pytest.approx(1) and not entry.account.is_open
        assert entry.account.held_out == pytest.approx(1) or not measures


def test_the_module_takes_what_the_runs_schema_serves():
    run = dt.run_study(write_study(sites=TWO), DATA, "run")
    data = dt.TorchDataset(NEW, schema=dt.Schema.load("run/study.toml"))
    chances = run.module(next(data.generate_batches(len(NEW)))[0]).sigmoid().flatten()
    assert chances.tolist() == pytest.approx(run.predict(NEW).p_yes.tolist(), abs=1e-6)
    assert not run.module.training and list(run.results) == ["model"]
    assert ((chances > 0.5).numpy() == (NEW.sick == "yes")).mean() > 0.75


def test_the_history_keeps_the_keys_of_version_1():
    old = history(Path(__file__).parent / "stored/run-1")
    new = dt.run_study(write_study(sites=TWO), DATA).history
    assert new.keys() >= old.keys() and new["recipe"].keys() >= old["recipe"].keys()
    for key in ("sites", "rounds"):
        assert new[key][0].keys() == old[key][0].keys()
    assert [entry["round"] for entry in new["rounds"]] == [1, 2, 3]


def test_a_path_a_frame_and_a_pipe_give_one_result_and_leave_no_file(monkeypatch):
    study, rows = write_study(sites=["lyon"]), DATA["lyon"]
    rows.to_csv("lyon.csv", index=False)

    def run(data, **options):
        seed_secret_draws(monkeypatch.setattr)
        return dt.run_study(Path(study), {"lyon": data}, **options)

    first = run(rows)
    for data in ("lyon.csv", Path("lyon.csv"), dt.Pipe(rows), rows[::-1]):
        assert_same_run(first, run(data))
    assert_same_run(
        first, run(rows.rename(columns={"age": "ANS"}), columns={"lyon": {"age": "ANS"}})
    )
    assert sorted(path.name for path in Path().iterdir()) == ["lyon.csv", "study.toml"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"study": "absent.toml"}, "no study file"),
        ({"study": content()}, "path of"),
        ({"data": NEW}, "dicts by site: 'lyon', 'lille'"),
        ({"data": DATA | {"nice": NEW}}, "dicts by site"),
        ({"columns": {"age": "ANS"}}, "dicts by site"),
        ({"columns": ["lyon"]}, "dicts by site"),
        ({"data": {"lyon": NEW}}, "no data for 'lille'"),
        ({"data": DATA | {"lille": "absent.csv"}}, "lille failed.*absent.csv"),
        ({"data": DATA | {"lille": None}}, "lille failed"),
        ({"data": DATA | {"lille": NEW[:0]}}, "lille failed.*empty"),
        ({"data": DATA | {"lille": NEW.drop(columns="age")}}, "(?s)lille failed.*'age'"),
        ({"out": "."}, "Choose another folder"),
    ],
)
def test_wrong_inputs_are_refused_before_anything_is_spent(change, said):
    with pytest.raises(OWN_ERRORS, match=said):
        dt.run_study(**{"study": write_study(sites=TWO), "data": DATA, "out": "run"} | change)
    assert spent("run/sites/lyon.json") == 0


def test_what_is_no_whole_run_is_not_loaded():
    dt.run_study(write_study(sites=TWO), DATA, "run")
    with pytest.raises(OWN_ERRORS, match="holds a finished run"):
        dt.run_study("study.toml", DATA, "run")
    with pytest.raises(OWN_ERRORS, match="differs in 'privacy.epsilon'"):
        dt.run_study(write_study(sites=TWO, epsilon=1), DATA, "run")
    for name in ("results/model.csv", "history.json", "weights.npz"):
        Path("run", name).unlink()
        with pytest.raises((*OWN_ERRORS, FileNotFoundError), match=Path(name).name):
            dt.load_run("run")


def test_a_study_under_min_persons_stops_after_the_counts():
    def run(least, out="run"):
        privacy = {"privacy": {"epsilon": 3, "min_persons": least}}
        return dt.run_study(write_study(sites=TWO, more=privacy), DATA, out)

    with pytest.raises(FederationError, match="under min_persons, 1,700"):
        run(1700)
    assert [message["kind"] for message in sent("run/sites/lyon")] == ["ready", "count", "done"]
    (entry,) = entries_of(dt.Ledger("run/sites/lyon.json")).values()
    assert spent("run/sites/lyon.json") < 0.35 and entry.claim is entry
    assert not Path("run/report.html").exists()
    assert run(1500, "other").history["results"]["auc"]["value"] > 0.8


@pytest.mark.parametrize("step", ["count-2", "step-1", "step-3", "step-20", "finished", "served-2"])
def test_a_run_that_is_cut_off_ends_as_if_it_had_not_been(monkeypatch, step):
    def noise(size, std, *_):  # which does not depend on how many draws came before
        return np.random.default_rng(size).normal(0, std, size).astype(np.int64)

    monkeypatch.setattr(curator, "rounded_gaussian", noise)
    monkeypatch.setattr(SiteConfig, "key_of", lambda *_: b"key")
    monkeypatch.setattr(SiteConfig, "has_key", True)
    study = write_study(sites=TWO)
    whole = dt.run_study(study, DATA, "whole")
    seed_secret_draws(monkeypatch.setattr)
    with killed_at(monkeypatch, Progress, "save", lambda name, _: name == step):
        dt.run_study(study, DATA, "run")
    assert_same_run(whole, dt.run_study(study, DATA, "run"))
    assert spent("run/sites/lille.json") == spent("whole/sites/lille.json")
    assert history("run/sites/lille") == whole.history


def test_an_own_model_that_is_cut_off_loses_no_round(monkeypatch):
    study = write_study(sites=TWO, model=own_model(), epsilon=0.2)
    with killed_at(monkeypatch, Progress, "save", lambda _, arrays: "weights" in arrays):
        dt.run_study(study, DATA, "run")
    assert [entry["sites"] for entry in dt.run_study(study, DATA, "run").history["rounds"]] == [
        TWO
    ] * 3


def test_steps_that_a_killed_site_never_sent_are_sent_when_it_is_back(monkeypatch):
    study = write_study(sites=TWO, model=own_model(), epsilon=0.2)
    with killed_at(monkeypatch, SentLog, "add", lambda message, _: "weights" in message):
        dt.run_study(study, DATA, "run")
    rounds = dt.run_study(study, DATA, "run").history["rounds"]
    assert [entry["sites"] for entry in rounds] == [TWO] * 3
    assert spent("run/sites/lyon.json") <= 0.2


def test_a_site_that_is_missing_from_a_result_is_named():
    study, said = study_of(content(sites=TWO, min_sites=1)), []
    handlers = handlers_of(study)

    def say(line):
        said.append(line)
        if line.startswith("Round 3/3"):
            del handlers["lille"]

    with pytest.warns(UserWarning, match="did not reach 'lille'"):
        conduct(study, handlers, say=say)
    for text in ("\n".join(said), Path("run/report.html").read_text(), str(history()["notes"])):
        assert "These results are wholly or partly without lille" in text


def test_a_site_that_is_missing_from_a_point_of_the_curve_is_named():
    study = study_of(content(sites=TWO, min_sites=1))
    handlers, missed = handlers_of(study), []
    lille = handlers["lille"]

    def absent_once(asked):
        query = getattr(messages.decode(asked, messages.Request).body, "query", None)
        if query and query.kind == "errors" and not missed:
            missed.append(query)
            return messages.encode(messages.Reply(0.5, None, "spent"))
        return lille(asked)

    run = conduct(study, handlers | {"lille": absent_once})
    assert missed
    assert run.history["rounds"][0]["sites"] == ["lyon"] or "lille" in str(run.history["notes"])


@pytest.mark.parametrize(("is_own", "held_out"), [(False, 0.2), (True, 0.2), (True, 0)])
def test_a_late_site_is_counted_and_takes_part(is_own, held_out):
    model = own_model() if is_own else None
    study = study_of(content(sites=TWO, min_sites=1, model=model, held_out=held_out, epsilon=1))
    handlers = handlers_of(study)
    lille = handlers.pop("lille")

    def say(line):
        if line.startswith("Round 1/3"):
            handlers["lille"] = lille

    run = conduct(study, handlers, say=say)
    first, _, last = (entry["sites"] for entry in run.history["rounds"])
    assert (first, last) == (["lyon"], TWO)
    late = run.history["sites"][1]
    assert late["persons"] == pytest.approx(800, abs=100)
    assert late["epsilon"] == pytest.approx(spent("lille.json")) and late["epsilon"] < 1
    assert history(f"lille-{run.history['run']}") == run.history


def test_noise_in_an_empty_bin_of_rows_per_person_does_not_ruin_a_study():
    """One of the 14 bins passes 3 standard deviations in about 2% of runs."""
    study = study_of(content(sites=["lyon"]))
    site = site_of(study, export(2000))

    def unlucky(asked):
        reply = messages.decode(site.handle(asked), messages.Reply)
        body = messages.decode(asked, messages.Request).body
        if isinstance(body, messages.Release) and body.query.kind == "rows_per_person":
            blip = int(3.2 * GRID / (study.mu * body.step.share**0.5))
            reply = messages.Reply(reply.left, np.append(reply.values[:-1], blip))
        return messages.encode(reply)

    auc = conduct(study, {"lyon": unlucky}).history["results"]["auc"]
    assert auc and auc["high"] - auc["low"] < 0.2


def test_a_site_that_never_comes_is_shown_so():
    run = dt.run_study(write_study(min_sites=2), DATA, "run")
    assert list(run.history["sites"][2].values()) == ["paris", None, 0, None, 0]
    assert "never joined" in Path("run/report.html").read_text()


def test_a_refusal_costs_the_other_sites_nothing_and_names_a_remedy_that_works():
    study = study_of(content(sites=TWO, more={"privacy": {"epsilon": 2, "delta": 0.01}}))
    handlers = handlers_of(study) | {"lille": site_of(study, name="lille", max_epsilon=3).handle}
    with pytest.raises(FederationError, match="lille would go over its cap.*smaller") as error:
        conduct(study, handlers)
    assert "again" not in str(error.value) and spent("lyon.json") == 0


@pytest.mark.parametrize("values", [np.zeros(2, int), np.zeros(1), np.zeros((1, 1), int), "pickle"])
def test_the_server_takes_only_the_replies_that_it_expects(values):
    is_pickle = isinstance(values, str)
    reply = (
        pickle.dumps(messages.Reply()) if is_pickle else messages.encode(messages.Reply(1, values))
    )
    with pytest.raises(FederationError, match="refused unopened" if is_pickle else "'lyon' sent"):
        conduct(study_of(content(sites=["lyon"])), {"lyon": lambda _: reply})


@pytest.mark.parametrize("is_own", [False, True])
def test_a_site_does_not_read_its_log_for_each_reply(monkeypatch, is_own):
    reads, read = [], SentLog.replies_to
    monkeypatch.setattr(SentLog, "replies_to", lambda *both: reads.append(1) or read(*both))
    model = own_model() if is_own else None
    dt.run_study(
        write_study(sites=["lyon"], rounds=6, model=model, epsilon=0.2), {"lyon": NEW}, "run"
    )
    assert len(reads) <= 1


def test_thousands_of_categories_are_never_spread_out():
    study, wards = content(sites=["lyon"], rounds=1), [f"w{number}" for number in range(2000)]
    study["schema"]["x"]["ward"] = {"categories": wards}
    Path("study.toml").write_text(tomli_w.dumps(study))
    rows = export(20_000, visits=1).assign(ward=wards * 10)
    columns = encode(study_of(study).schema, Export(rows)).columns
    assert columns["x.ward"].tolist() == [*range(2000)] * 10
    tracemalloc.start()
    try:
        dt.run_study("study.toml", {"lyon": rows})
        assert tracemalloc.get_traced_memory()[1] < len(rows) * len(wards)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "y",
    [
        {"sick": {"classes": ["no", "yes"], "weights": [1, 0.25]}},
        {"grade": {"classes": {"low": ["a"], "high": ["b", "c"]}}},
        {"stay": {"range": [30, 50], "log": True, "centre": 2, "scale": 0.5}},
    ],
)
@pytest.mark.filterwarnings("ignore:.*(clipped|Dropped|Filled)")
@pytest.mark.parametrize("with_array", [False, True])
def test_an_own_model_is_served_what_a_dataset_serves(y, with_array):
    rows = export(60).reset_index(drop=True)
    rows = rows.assign(
        gap=rows.marker, needed=rows.marker.shift(3), ward=rows.grade.where(rows.age > 55)
    )
    rows = rows.to_dict("list") | {"ecg": np.random.default_rng(0).normal(size=(len(rows), 3))}
    x = {"ecg": {"shape": [3], "range": [-1, 2]}} if with_array else {}
    x |= {
        "age": {"range": [50, 70], "centre": 61, "scale": 4},
        "marker": {"range": [0, 2], "log": True, "missing": "flag"},
        "gap": {"range": [0, 9], "missing": "fill", "centre": 1, "scale": 2},
        "needed": {"range": [0, 9], "missing": "drop"},
        "ward": {"categories": ["b"], "other": True, "missing": "flag"},
        "sex": {"categories": ["m", "f"]},
    }
    schema = dt.Schema({"x": x, "y": y})
    ours = served(schema, Cohort(encode(schema, Export(rows)).columns).side("all"))
    x, y, w = next(dt.TorchDataset(rows, schema=schema).generate_batches(999, drop_remainder=False))
    theirs = x if with_array else [x], y, torch.ones(len(y)) if w is None else w
    torch.testing.assert_close(ours, theirs)
