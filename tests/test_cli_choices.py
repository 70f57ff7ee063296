"""The commands train what was named, and say early what cannot work."""

import math
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ByRow
from test_cli import FIELDS, PATIENTS, final_accuracy, run

import declearn_torchdata as dt
from declearn_torchdata.cli import trial

CODES = (44054006, 900000000000207009)
EXPERIMENT = """import torch
def data():
    return [(torch.randn(4), i % 2) for i in range(40)]
class Net(torch.nn.Linear):
    folder = {!r}
def model():
    return Net(4, 2)
"""


def entry(number, **figures):
    plain = {"loss": 0.5, "accuracy": None, "epsilon": None, "client_epsilon": {}, "unit": None}
    return plain | {"round": number} | figures


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Record what would be trained, in a folder of its own."""
    seen = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(trial, "simulate", lambda *a, **k: seen.append((*a, k)) or [entry(1)])
    yield seen
    for name in ("exp", "layers"):
        sys.modules.pop(name, None)


@pytest.fixture
def experiments(tmp_path):
    for folder in ("a", "b", "."):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "exp.py").write_text(EXPERIMENT.format(folder))


@pytest.mark.parametrize(("model", "folder"), [("b/exp.py", "b"), ("exp", "."), ("a/exp.py", "a")])
def test_the_named_file_is_run(calls, experiments, model, folder):
    assert run("simulate", "a/exp.py:data", "--model", f"{model}:model").exit_code == 0
    assert calls[0][0].folder == folder


def test_both_files_classes_reach_a_spawned_process(calls, experiments):
    run("simulate", "a/exp.py:data", "--model", "b/exp.py:model")
    code = "import pickle, sys; print(*(c.folder for c in pickle.load(sys.stdin.buffer)))"
    output = subprocess.check_output(
        [sys.executable, "-P", "-c", code],
        input=pickle.dumps([sys.modules["exp"].Net, calls[0][0]]),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert output.split() == [b"a", b"b"]


def test_a_missing_file_and_a_shadowed_neighbour_are_told(calls, experiments, tmp_path):
    assert "no file" in run("simulate", "a/exp.py:data", "--model", "c/exp.py:model").stderr
    del sys.modules["exp"]
    for folder in "ab":
        (tmp_path / folder / "layers.py").touch()
        (tmp_path / folder / "exp.py").write_text("import layers\n" + EXPERIMENT.format(folder))
    assert "Rename one" in run("simulate", "a/exp.py:data", "--model", "b/exp.py:model").stderr


def tuples(codes=CODES):
    values = torch.linspace(-1, 1, 200)[:, None]
    return [(x + x.sign(), codes[int(x > 0)]) for x in values]


def signs():
    return tuples((-1, 1))


def small_codes():
    return tuples((1, 2))


def by_row():
    return ByRow(tuples())


def tensors():
    return torch.utils.data.TensorDataset(*torch.utils.data.default_collate(tuples()))


def dicts():
    return dt.TorchDataset([{"a": x, "y": torch.tensor(y)} for x, y in tuples()], y="y")


def ragged():
    rows = [(x.repeat(2 + i % 5), y) for i, (x, y) in enumerate(tuples())]
    return dt.TorchDataset(rows, dt.Pad())


def collated():
    return dt.TorchDataset(tuples(), lambda rows: torch.utils.data.default_collate(rows))


@pytest.mark.parametrize(
    "source",
    ["t.csv", "cache", "tuples", "signs", "by_row", "tensors", "dicts", "ragged", "collated"],
)
def test_two_classes_give_two_outputs(calls, tmp_path, source):
    (tmp_path / "t.csv").write_text("a,y\n" + "".join(f"{x.item()},{y}\n" for x, y in tuples()))
    dt.read_table("t.csv").cache("cache")
    data = [source, "--y", "y"] if os.path.exists(source) else [f"test_cli_choices:{source}"]
    result = run("simulate", *data)
    assert result.exit_code == 0, result.output
    module, _, clients, _ = calls[0]
    for part in clients["client-1"]:
        x, y, _ = next(part.generate_batches(part.get_data_specs().n_samples))
        assert module(x).shape[1] == 2 and y.tolist() == (x[:, 0] > 0).tolist()


def test_small_codes_stay_unless_the_model_lacks_their_outputs(calls):
    command = "simulate", "test_cli_choices:small_codes"
    assert "from 0" not in run(*command).output
    assert "from 0" in run(*command, "--model", "test_cli:two_outputs").output and len(calls) == 2


@pytest.mark.parametrize("options", [[], ["--epsilon", 8]])
def test_renumbered_classes_are_learnt(options):
    result = run("simulate", "test_cli_choices:ragged", "--clients", 1, "--rounds", 3, *options)
    assert final_accuracy(result) > 85 and "Warning" not in result.output


@pytest.mark.parametrize(
    "command",
    [
        "simulate TABLE --delta 1e-5",
        "simulate TABLE --max-grad-norm 2",
        "simulate TABLE --alpha 0.1",
        "simulate TABLE --clients 1 --weighting size",
        "simulate TABLE --size 8,8",
        "simulate test_cli_choices:tuples --sep ;",
        "demo --no-private --epsilon 3",
        "inspect TABLE --json --batch-size 8",
        "inspect TABLE --json --num-workers 2",
        "preview TABLE --num-workers 2",
        "preview test_cli_choices:tuples --dtype float64",
    ],
)
def test_an_option_without_effect_gets_a_warning(calls, command):
    words = [
        w for word in command.split() for w in ([PATIENTS, *FIELDS] if word == "TABLE" else [word])
    ]
    result = run(*words)
    assert result.exit_code == 0 and f"Warning: {words[-2]} has no effect" in result.stderr
    assert "Warning" not in run(*words[:-2]).stderr


@pytest.mark.parametrize("path", ["missing/run.png", "folder.png", "long" * 99 + ".png"])
def test_outputs_are_checked_first(calls, tmp_path, path):
    (tmp_path / "folder.png").mkdir()
    for command in (["demo", "--plot"], ["simulate", PATIENTS, *FIELDS, "--plot"]):
        assert run(*command, path).exit_code == 1 and not calls
    assert "Errno" not in run("preview", PATIENTS, "--out", path).stderr


def test_checking_an_output_changes_nothing(calls, experiments, tmp_path):
    assert run("simulate", "absent.csv", "--plot", "run.png").exit_code == 1
    assert not (tmp_path / "run.png").exists()
    assert "overwrite" in run("preview", "a/exp.py:data", "--out", "a/exp.py").stderr


@pytest.mark.parametrize(
    ("sites", "options", "advice"),
    [
        ("AABBC", "--partition column --by site --clients 3", "have one: 'C'. Remove"),
        ("AABBC", "--partition column --by site --clients 2", "have one: 'C'. Remove"),
        ("AABB", "--partition column --by site --clients 9", "Pass --clients 2."),
        ([*range(70)] * 2, "--partition column --by site", "fewer values"),
        ("AABBC", "--clients 4", "Lower --clients to 2."),
        ("A", "--clients 1", "Use more data."),
    ],
)
def test_advice_about_clients_leads_somewhere(calls, tmp_path, sites, options, advice):
    rows = "".join(f"{i / 7},{site},{i % 2}\n" for i, site in enumerate(sites))
    (tmp_path / "t.csv").write_text("a,site,y\n" + rows)
    assert advice in run("simulate", "t.csv", "--x", "a", "--y", "y", *options.split()).stderr


def test_weighting_is_passed_on_only_when_given(calls):
    run("simulate", PATIENTS, *FIELDS)
    run("simulate", PATIENTS, *FIELDS, "--weighting", "size")
    assert "weighting" not in calls[0][-1] and calls[1][-1]["weighting"] == "size"


@pytest.mark.parametrize(
    ("figures", "line"),
    [
        ({"accuracy": 0.9, "auc": 0.95}, r"accuracy 90.0%, AUC 0.950, from round 1, at ε=2.00"),
        ({"mae": 12.5}, r"loss 0.5000, mean absolute error 12.5, from round 1, at ε=2.00"),
        (None, r"No round ended with finite weights, at ε=2.00"),
    ],
)
def test_a_diverged_run_reports_its_kept_round(monkeypatch, tmp_path, figures, line):
    history = [entry(1, kept=True, epsilon=1, **figures)] if figures else []
    history.append(entry(len(history) + 1, loss=math.nan, kept=False, epsilon=2))
    monkeypatch.setattr(trial, "simulate", lambda *_, **__: history)
    result = run("simulate", PATIENTS, *FIELDS, "--epsilon", 3, "--plot", tmp_path / "run.png")
    assert result.exit_code == 0 and re.search(line, result.output)
    assert (tmp_path / "run.png").stat().st_size


def test_the_default_model_gives_a_quantity_in_its_own_unit(calls):
    run("simulate", PATIENTS, "--x", "age,bmi", "--y", "pressure")
    module, _, clients, _ = calls[0]
    x, y, _ = next(clients["client-1"][0].generate_batches(64))
    assert np.isclose(module(x).mean().item(), y.float().mean(), rtol=0.1)
