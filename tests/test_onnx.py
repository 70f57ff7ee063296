"""An exported model answers in onnxruntime as `predict` does."""

import logging
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from typer.testing import CliRunner

import declearn_torchdata as dt
from declearn_torchdata.cli.main import app
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.models import build_model
from declearn_torchdata.study.run_folder import save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = 300
X = {
    "age": {"range": [0, 100], "centre": 60, "scale": 12, "missing": "drop", "unit": "years"},
    "sex": {"categories": {"F": ["f", "Femme", 2], "M": ["m", 1]}, "missing": "fill"},
    "x": {"range": [1, 500], "log": True, "missing": "flag", "missing_codes": [999, -9.9, "?"]},
    "ward": {
        "categories": ["réa", "a+b (c)", "none", "Hb", "HB", 2.5],
        "other": True,
        "missing": "flag",
        "missing_codes": [99, "unknown"],
    },
    "linear": {"centre": 1, "scale": 2, "missing": "fill"},
    "smokes": {"categories": [False, True], "missing": "drop"},
}
CELLS = {
    "age": [-5, 20, 55.5, 70, 130, 81, 64, np.nan],
    "sex": ["F", "f", " FEMME ", "2", "2.0", "m", "1", "true", "", "N/A"],
    "x": [0, 1, 3.7, 800, 999, -9.9, np.nan, np.inf],
    "ward": [
        "RÉA",
        "re\u0301a",
        "A+B (c)",
        "aab c",
        "None",
        "Hb",
        "HB",
        "2.50",
        "99.0",
        "Unknown",
        "",
    ],
    "linear": [-3, 0.5, 4, np.nan],
    "smokes": ["True", "false", "0", "1", "1.0", "TRUE", ""],
    "years": [0.5, 3, -1, np.nan],
}
OWN = """import torch
from torch import nn
class make(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 2), nn.Linear(7, 1)
    def forward(self, ids, table, ecg):
        return self.head(torch.cat([self.words(ids).mean(1), table, ecg.flatten(1)], 1))[:, 0]
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging.disable(logging.DEBUG)  # pytest would turn torch's slow tracing log on
    yield
    logging.disable(logging.NOTSET)


def save(x, y, model):
    content = {"name": "s", "sites": ["a"], "privacy": {"epsilon": 1}, "model": model}
    study = study_of(content | {"schema": {"x": x, "y": {"fate": y}}, "training": {"rounds": 1}})
    module = build_model(study)[0]
    for values in module.state_dict().values():
        if not values.is_floating_point():
            values.random_(1000)
        elif values.max() < 1e30:
            values.normal_(0, 0.3)
    save_model(Path("run"), study, module)


def export():
    return CliRunner().invoke(app, ["export", "run", "--onnx", "model.onnx"])


def answers(rows):
    session = onnxruntime.InferenceSession("model.onnx")
    found = session.run(None, {one.name: rows[one.name] for one in session.get_inputs()})
    return pd.DataFrame(dict(zip((one.name for one in session.get_outputs()), found, strict=True)))


def check(x, y, model, **arrays):
    save(x, y, model)
    assert (done := export()).exit_code == 0, done.output
    onnx.checker.check_model("model.onnx", full_check=True)
    rng = np.random.default_rng(0)
    rows = {name: rng.choice(cells, ROWS) for name, cells in CELLS.items()} | arrays
    wanted = dt.predict("run", {name: values.tolist() for name, values in rows.items()})
    if "classes" in y:
        wanted["prediction"] = ["" if pd.isna(one) else str(one) for one in wanted.prediction]
    assert wanted.iloc[:, -1].nunique() > ROWS / 5
    for count in (ROWS, 1):
        found = answers({name: values[:count] for name, values in rows.items()})
        pd.testing.assert_frame_equal(found, wanted[:count], check_dtype=False, atol=1e-6)
    return rows


def test_classes_from_a_linear_model():
    rows = check(X, {"classes": ["a", "b", "c"]}, {})
    for name, cell in [("sex", "x"), ("ward", "hb")]:  # which predict refuses
        found = answers(rows | {name: np.full(ROWS, cell)})
        assert found.p_a.isna().all()
        assert set(found.prediction) == {""}
    about = onnxruntime.InferenceSession("model.onnx").get_modelmeta()
    assert "derived fields" in about.description
    assert about.custom_metadata_map["input.age"] == "A number in years. NaN is missing."
    assert str(Path(dt.__file__).parent).encode() not in Path("model.onnx").read_bytes()


def test_a_risk_from_trees():
    check(X, {"time": "days", "event": [1], "horizon": 365}, {"kind": "trees"})


def test_a_count_from_an_mlp_with_a_vector_beside_the_table():
    scan = np.random.default_rng(1).normal(size=(ROWS, 6)).astype("f")
    scan[::9] = np.nan
    x = {"scan": {"shape": [6], "missing": "fill"}} | X
    y = {"count": True, "range": [0, 20], "exposure": "years", "missing_codes": [-1]}
    check(x, y, {"kind": "mlp"}, scan=scan)


def test_a_quantity_from_an_own_model():
    Path("own.py").write_text(OWN)
    rng = np.random.default_rng(1)
    ids, ecg = rng.integers(0, 9, (ROWS, 3)), rng.normal(size=(ROWS, 2, 2)).astype("f")
    ecg[::9, 1, 0] = np.nan
    x = {"ids": {"shape": [3]}, "age": X["age"]}
    x["ecg"] = {"shape": [2, 2], "range": [-1, 2], "missing": "drop"}
    check(x, {"range": [2, 50], "log": True}, {"factory": "own.py:make"}, ids=ids, ecg=ecg)


def test_a_model_that_is_traced_wrongly_is_refused():
    Path("own.py").write_text(
        "import random, torch\nclass make(torch.nn.Linear):\n"
        "    def forward(self, x): return x + random.random()\n"
    )
    save({"age": X["age"]}, {"range": [0, 1]}, {"factory": "own.py:make"})
    assert "other outputs than in torch" in export().output
    assert not Path("model.onnx").exists()


def test_the_extra_is_named_when_it_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install ".[onnx]"' in export().output
