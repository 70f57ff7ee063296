"""A study's own model is tried before anything is spent, and keeps its frozen weights."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from studies import (
    Parties,
    content,
    export,
    killed_at,
    site_of,
    wait_until,
    write_exports,
    write_study,
)
from typer.testing import CliRunner

import declearn_torchdata as dt
from declearn_torchdata.cli.main import app
from declearn_torchdata.errors import OptionError
from declearn_torchdata.study import parties
from declearn_torchdata.study.coordinator import Coordinator
from declearn_torchdata.study.definition import FROZEN
from declearn_torchdata.study.file import read_study, study_of
from declearn_torchdata.study.models import build_model
from declearn_torchdata.study.rehearsal import rehearsed
from declearn_torchdata.study.run_folder import load_model, save_model

MODEL = {"factory": "own.py:make"}
LOADED = "torch.tensor(float(open('frozen.txt').read()))"
HOLDERS = [
    f"self.gain = nn.Parameter({LOADED}.bfloat16(), requires_grad=False)",
    f"self.register_buffer('gain', {LOADED})",
    f"self.register_buffer('gain', {LOADED}, persistent=False)",
    f"self.gain = {LOADED}",
]
TOKENS = "self.words = nn.Embedding(20, 5)", "self.head(self.words(x).mean(1)).squeeze()"
IDS = np.random.default_rng(0).integers(0, 20, (60, 3))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("frozen.txt").write_text("2")


def write_model(made="pass", output="self.head(x * self.gain)", more=""):
    Path("own.py").write_text(
        "import numpy, torch\nfrom pathlib import Path\nfrom torch import nn\n"
        "class make(nn.Module):\n"
        f"  def __init__(self):\n    super().__init__(); self.head = nn.Linear(5, 1); {made}\n"
        f"  def forward(self, x): return {output}\n  {more}\n"
    )
    return study_of(content(model=MODEL, sites=["lyon"]))


def token_study():
    schema = {"x": {"ids": {"shape": [3], "missing": "drop"}}, "y": {"y": {"classes": [0, 1]}}}
    return write_study(model=MODEL, sites=["lyon"], more={"schema": schema}, rounds=1, epsilon=0.2)


def token_rows(ids):
    return pd.DataFrame({"ids": list(ids), "y": np.arange(len(ids)) % 2})


def test_token_ids_are_trained_on_and_predicted_from():
    write_model(*TOKENS)
    run = dt.run_study(token_study(), {"lyon": token_rows(IDS)}, "run")
    assert not torch.equal(run.module.words.weight, build_model(run._study)[0].words.weight)
    wanted = run.module(torch.tensor(IDS[:1])).sigmoid().item()
    with pytest.warns(UserWarning, match="1 of 2 rows have no prediction"):
        found = dt.predict("run", {"ids": [None, IDS[0].tolist()]}).p_1
    assert found.tolist() == pytest.approx([np.nan, wanted], nan_ok=True)


def test_a_site_and_inspect_try_the_types_and_the_ids_of_the_export():
    write_model(*TOKENS)
    study = read_study(token_study())
    with pytest.raises(OptionError, match=r"(?s)of torch.float32.*types of this export"):
        site_of(study, token_rows(IDS / 1))
    with pytest.warns(UserWarning, match="fails on some rows.*IndexError"):
        site_of(study, token_rows(IDS + 1))
    token_rows(IDS / 1).to_parquet("a.parquet")
    said = CliRunner().invoke(app, ["inspect", "a.parquet", "--study", "study.toml"])
    assert said.exit_code == 1
    assert "types of this export" in said.output


@pytest.mark.parametrize("holder", HOLDERS)
def test_frozen_weights_are_compared_and_saved(holder):
    study = rehearsed(write_model(holder + "; self.mask = torch.tensor(-torch.inf)"))
    save_model(Path("run"), study, build_model(study)[0])
    Path("frozen.txt").write_text("3")
    other = rehearsed(dataclasses.replace(study, frozen=None))
    assert other.terms()[FROZEN] != study.terms()[FROZEN]
    assert load_model("run")[1].gain == 2
    with pytest.raises(OptionError, match="other frozen weights"):
        build_model(study)


def test_a_site_with_other_frozen_weights_is_refused():
    write_model(HOLDERS[0])
    write_study(model=MODEL, sites=["lyon"])
    write_exports([20])

    def swap():
        Path("frozen.txt").write_text("3")

    federation = Parties()
    try:
        server = federation.serve()
        wait_until(lambda: "Serving" in server.output)
        assert "its frozen weights" in federation.join("lyon", prepare=swap).fails()
    finally:
        federation.stop()
    assert not Path("lyon.json").exists()


def test_a_run_that_began_without_the_hash_keeps_its_name_and_goes_on(monkeypatch):
    write_model(HOLDERS[1])
    study = write_study(model=MODEL, sites=["lyon"], rounds=1, epsilon=0.2)
    data = {"lyon": export(50)}
    with monkeypatch.context() as earlier, killed_at(monkeypatch, Coordinator, "train"):
        earlier.setattr(parties, "rehearsed", lambda study: study)
        dt.run_study(study, data, "run")
    began = json.loads(Path("run/progress/run.json").read_text())
    assert FROZEN not in began["study"]
    with killed_at(monkeypatch, Coordinator, "train"):
        dt.run_study(study, data, "run")
    Path("frozen.txt").write_text("3")
    with pytest.raises(OptionError, match="differs in.*frozen weights"):
        dt.run_study(study, data, "run")
    Path("frozen.txt").write_text("2")
    name = dt.run_study(study, data, "run").history["run"]
    assert name == read_study(study).run_name(began["run"])


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (["self.gain = torch.tensor(numpy.random.default_rng().random())"], "seed what it draws"),
        (["pass", "self.head(x).detach()"], "cannot be trained"),
        (["self.gain = 1", "self.head(x)", "def get_extra_state(self): return {}"], "be saved"),
        (["self.file = nn.Parameter(torch.ones(1))", "self.head(x)"], "be saved and loaded"),
        (["pass", "self.head(x)", "def load_state_dict(self, _): pass"], "other outputs"),
        (["pass", "self.head(x.squeeze().flatten(1))"], "predict for one row"),
    ],
)
def test_a_model_that_would_be_lost_is_refused(model, said):
    with pytest.raises(OptionError, match=said):
        rehearsed(write_model(*model))


def test_a_file_that_the_run_folder_would_lack_is_named():
    study = write_model("self.gain = numpy.loadtxt(Path(__file__).with_name('frozen.txt')).item()")
    with pytest.warns(UserWarning, match="none beside it.*frozen.txt"):
        rehearsed(study)
