"""Files that a release wrote must open whole in every later one. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from helpers import ByRow, assert_same, numbered, row_numbers
from studies import ask, conduct, content, export, history, sent, site_of, write_study
from test_cache import sample
from test_private_client import prepared, private
from test_rounds import inspecting, labelled, run, two_sites
from test_schema import TABLE
from test_study import ok, refused
from test_trainer import trainer

import declearn_torchdata as dt
from declearn_torchdata.cache.folder import open_cache
from declearn_torchdata.specs.model import Specs, read_specs
from declearn_torchdata.study.export import read_export
from declearn_torchdata.study.file import read_study, study_of
from declearn_torchdata.study.keys import read_keyring
from declearn_torchdata.study.messages import Open

NEW_PATIENTS = {"age": [40, 80], "marker": [1, None], "sex": ["f", "m"]}
UNFINISHED_RUN = 71673377484574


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


@pytest.fixture
def finished(stored, monkeypatch):
    """Return the chances that the run's model gave to the new patients."""
    monkeypatch.chdir(stored)
    return pytest.approx(json.loads(Path("run-1/expected.json").read_text()), rel=1e-5)


def test_study_and_run_version_1(finished):
    assert dt.predict("run-1", NEW_PATIENTS).p_yes.tolist() == finished
    loaded = dt.load_run("run-1")
    assert loaded.predict(NEW_PATIENTS).p_yes.tolist() == finished
    accuracy, auc = loaded.results["model"].to_numpy().tolist()
    assert accuracy == ["accuracy", "", "all", *history("run-1")["results"]["accuracy"].values()]
    assert auc[0] == "auc" and np.isnan(auc[3:]).all() and loaded.history == history("run-1")
    study = Path("run-1/study.toml")
    study.write_text(study.read_text().replace("version = 1", "version = 99"))
    assert "Upgrade" in refused("serve", study)


def test_the_progress_of_run_version_1_gives_its_results_again(finished):
    before = history("run-1")
    for name in ("history.json", "weights.npz", "study.toml"):
        Path("run-1", name).unlink()
    assert "finished" in ok("serve", write_study(rounds=2), "--port", 0, "--out", "run-1")
    after = history("run-1")
    for key in before.keys() - {"version", "sites", "recipe"}:
        assert after[key] == before[key]
    for site, earlier in zip(after["sites"], before["sites"], strict=True):
        assert (site["persons"], site["rounds"]) == (earlier["persons"], earlier["rounds"])
        assert site["epsilon"] == pytest.approx(earlier["epsilon"], abs=0.005)
    assert after["recipe"].keys() == before["recipe"].keys()
    assert dt.predict("run-1", NEW_PATIENTS).p_yes.tolist() == finished


def test_a_finished_run_of_version_1_keeps_its_account_of_how_it_was_trained(finished):
    before = history("run-1")
    ok("serve", write_study(rounds=2), "--port", 0, "--out", "run-1")
    assert history("run-1")["recipe"] == before["recipe"]
    assert history("run-1")["sites"] == before["sites"]


@pytest.fixture
def unfinished(stored, monkeypatch):
    monkeypatch.chdir(stored / "unfinished-run-1")
    return read_study("study.toml")


def test_an_unfinished_run_of_version_1_goes_on_within_its_budget(unfinished):
    sites = {
        n: site_of(unfinished, read_export(f"{n}.csv"), n, max_epsilon=3) for n in unfinished.sites
    }
    result = conduct(unfinished, {name: site.handle for name, site in sites.items()})
    assert result.history["run"] == "13b0ed9123b0"
    assert [entry["sites"] for entry in result.history["rounds"]] == [unfinished.sites] * 4
    assert result.history["notes"]["model"][1].startswith("Each person counts once")
    for name in sites:
        assert 2.9 < dt.Ledger(f"{name}.json").spent().epsilon <= 3
        assert history(f"{name}-13b0ed9123b0") == history()
    cohort = sites["lyon"]._cohort
    held_out = sorted(
        {int(cohort._ids[p % len(cohort._ids)][3:]) for p in cohort.side("held_out").persons}
    )
    assert (len(held_out), sum(held_out), held_out[:6]) == (
        73,
        15004,
        [14, 16, 18, 21, 25, 35],
    )  # as the release had it
    new = export(1000, seed=9)
    assert (result.predict(new).prediction == new.sick).mean() > 0.75
    with pytest.warns(UserWarning, match="adds to"):
        assert not ask(site_of(unfinished), Open(), run=8).refusal


def test_an_unfinished_run_of_version_1_is_not_given_up_or_changed_unasked(unfinished):
    assert ask(site_of(unfinished), Open(), run=8).refusal == "unfinished_run"
    fewer = site_of(unfinished, pd.read_csv("lyon.csv").query("pid != 'p0-0'"))
    assert ask(fewer, Open(), run=UNFINISHED_RUN).refusal == "changed_export"
    assert "now has 399" in str(fewer.error)


@pytest.mark.parametrize(("version", "person"), [(1, None), (2, "pid")])
def test_an_old_ledger_adds_up_with_a_study(stored, monkeypatch, version, person):
    monkeypatch.chdir(stored)
    path, oracle = Path(f"ledger-{version}.json"), PLDAccountant(value_discretization_interval=1e-3)
    for old in json.loads(path.read_text())["runs"].values():
        step = PoissonSampledDpEvent(old["sample_rate"], GaussianDpEvent(old["noise_multiplier"]))
        oracle.compose(step, old["steps"])
    study = study_of(content(sites=["lyon"], person=person))
    with pytest.warns(UserWarning, match="adds to"):
        conduct(study, {"lyon": site_of(study, ledger=path).handle})
    total = oracle.compose(GaussianDpEvent(1 / study.mu)).get_epsilon(1e-5)
    assert total > 3.3 and dt.Ledger(path).spent().epsilon == pytest.approx(total, rel=0.003)


def test_run_version_2(stored):
    loaded = dt.load_run(stored / "run-2")
    assert loaded.predict(NEW_PATIENTS).p_yes.tolist() == pytest.approx([0.0378386, 0.954155], 1e-5)
    age = loaded.results["effects"].set_index("term").loc["age", ["estimate", "low", "high"]]
    assert age.tolist() == pytest.approx([1.177721, 1.158872, 1.196876])
    assert loaded.history == history(stored / "run-2")


def test_ledger_version_3_with_its_keypair_and_log(stored, monkeypatch):
    monkeypatch.chdir(stored / "run-2" / "site")
    study, before = read_study("../study.toml"), sent("a")
    assert dt.Ledger("a.json").spent().epsilon == pytest.approx(2.997)
    site = site_of(study, name="a", keyring=read_keyring(study, "a", Path("a.key")))
    with pytest.warns(UserWarning, match="adds to"):
        assert not ask(site, Open()).refusal
    assert sent("a")[: len(before)] == before and len(sent("a")) > len(before)


def test_trainer_version_1(stored):
    resumed = trainer()
    resumed.load_state_dict(torch.load(stored / "trainer-1.pt", weights_only=True))
    assert resumed.steps_left == 2 and resumed.spent().epsilon == pytest.approx(2.7302, abs=0.005)
