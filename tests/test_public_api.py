import inspect
import subprocess
import sys
from pathlib import Path

import declearn_torchdata as dt

HERE = Path(__file__).parent


def plain_signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def signatures():
    for name in dt.__all__:
        public = getattr(dt, name)
        yield name + plain_signature(public)
        if name in ("Ledger", "Pipe", "PrivateTrainer", "Schema", "TorchDataset"):
            for method in vars(public):
                if callable(value := getattr(public, method)) and not method.startswith("_"):
                    yield f"{name}.{method}{plain_signature(value)}"


def test_public_names_and_signatures_are_pinned():
    assert list(signatures()) == (HERE / "public_api.txt").read_text().splitlines()


def test_heavy_imports_wait_until_they_are_needed():
    code = """
import sys, declearn_torchdata as dt, declearn_torchdata.cli.main
assert "torch" not in sys.modules
dt.TorchDataset([1.0]).get_data_specs(), dt.InspectingServer, dt.simulate, dt.Pipe
print({"opacus", "polars", "datasets", "matplotlib"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_study_loads_neither_declearn_nor_opacus(tmp_path):
    code = """
import pathlib, sys
import declearn_torchdata.study.parties, declearn_torchdata.study.scoring
print({"declearn", "opacus"} & sys.modules.keys())
import declearn_torchdata as dt
pathlib.Path("study.toml").write_text('''
name = "s"
sites = ["a"]
schema.x.age.range = [0, 9]
schema.y.ill.classes = [0, 1]
privacy.epsilon = 1
''')
dt.run_study("study.toml", {"a": {"age": [1, 8], "ill": [0, 1]}}, "run")
dt.load_run("run").predict({"age": [3]})
print({"declearn", "opacus"} & sys.modules.keys())
"""
    said = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path)
    assert said.split() == ["set()", "set()"]
