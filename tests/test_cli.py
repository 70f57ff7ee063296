import functools
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from helpers import ByRow, numbered, pack, png
from typer.testing import CliRunner

import declearn_torchdata as dt
from declearn_torchdata.cli.main import app

PATIENTS = str(Path(__file__).parents[1] / "examples/patients.csv")
FIELDS = ["--x", "age,bmi,pressure", "--y", "class", "--classes", "well,sick"]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})


def final_accuracy(result):
    assert result.exit_code == 0, result.output
    return float(re.search(r"Final held-out accuracy ([\d.]+)%", result.output)[1])


def final_loss(result):
    assert result.exit_code == 0, result.output
    return float(re.search(r"Final held-out loss (\w+(\.\d+)?)", result.output)[1])


def test_the_private_demo():
    result = run("demo")
    assert final_accuracy(result) >= 80 and "client-3  479" in result.output
    assert re.search(
        r"ε spent per row: client-1 (2.99|3.00), client-2 .*, client-3 ", result.output
    )


def test_the_demo_without_privacy():
    assert final_accuracy(run("demo", "--no-private")) >= 93


def test_following_the_messages_leads_to_a_working_command():
    arguments = ["inspect", PATIENTS]
    for _ in range(3):
        result = run(*arguments)
        assert result.exit_code == 1 and len(result.stderr.splitlines()) == 1
        arguments += re.search(r"(--\w+) ([\w=,]*\w)", result.stderr).groups()
    result = run(*arguments)
    assert re.search(r"X +\(256, 6\) +float32", result.output)
    assert re.search(r"sick +418", result.output) and "rows per second" in result.output


def slow_rows():
    return dt.Pipe(ByRow(numbered(50))).map(lambda row: (row[0] * sum(range(9999)), row[1] % 2))


def test_inspect_measures_what_a_cache_would_gain():
    assert re.search(
        r"your transforms +\d+%(?s:.*)times as fast", run("inspect", "test_cli:slow_rows").output
    )


def test_archives_and_caches_are_data(tmp_path):
    files = {f"[red]\x1b[2J{i % 2}/{i}.png": png(np.zeros((9, 9), np.uint8)) for i in range(6)}
    archive = pack(tmp_path, "tgz", files)
    dt.image_folder(archive, classes="infer").cache(tmp_path / "cache")
    for data in ([archive, "--classes", "infer"], [tmp_path / "cache"]):
        output = run("inspect", *data).output
        assert "(6, 3, 9, 9)" in output and "[red]" in output and "\x1b[2J" not in output


def test_json_specs_and_compare(tmp_path):
    for name, classes in [("a", "well,sick"), ("b", "well,sick"), ("odd", "sick,well")]:
        result = run("inspect", PATIENTS, *FIELDS[:-1], classes, "--json")
        (tmp_path / f"{name}.json").write_text(result.stdout)
    assert json.loads(result.stdout)["version"] == 2 and "418" not in result.stdout
    assert run("compare", tmp_path / "a.json", tmp_path / "b.json").exit_code == 0
    result = run("compare", *tmp_path.iterdir())
    assert result.exit_code == 1 and "'odd' has class_names" in result.output
    assert "not valid JSON" in run("compare", PATIENTS).stderr


def test_a_private_simulation_with_a_plot(tmp_path):
    options = ["--epsilon", 3, "--partition", "dirichlet", "--alpha", 5, "--rounds", 3]
    result = run("simulate", PATIENTS, *FIELDS, *options, "--plot", tmp_path / "run.png")
    assert final_accuracy(result) > 70 and "ε does not cover" in result.output
    assert dt.decode_image(tmp_path / "run.png").float().std() > 10


def own_model():
    return torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2))


def test_regression_natural_sites_and_a_users_model():
    sites = ["--partition", "column", "--by", "city", "--rounds", 2]
    result = run("simulate", PATIENTS, "--x", "age,bmi", "--y", "pressure", *sites)
    assert final_loss(result) < 1
    result = run("simulate", PATIENTS, *FIELDS, "--model", "test_cli:own_model", "--epsilon", 3)
    assert result.exit_code == 1 and "batch norm" in result.stderr


@pytest.mark.parametrize("privacy", [[], ["--epsilon", 3]])
def test_the_default_rates_fit_a_quantity_from_many_correlated_fields(tmp_path, privacy):
    normal = np.random.default_rng(0).normal
    causes = normal(size=(1500, 3))
    fields = causes @ normal(size=(3, 300)) + normal(scale=0.5, size=(1500, 300))
    rows = np.column_stack([fields, causes[:, 0] + normal(scale=0.3, size=1500)])
    header = ",".join([*(f"x{i}" for i in range(300)), "y"])
    np.savetxt(table := tmp_path / "t.csv", rows, "%.4f", ",", header=header, comments="")
    assert final_loss(run("simulate", table, "--y", "y", *privacy)) < 0.4


def linear(outputs):
    return functools.partial(torch.nn.Linear, 1, outputs)


one_output, two_outputs = linear(1), linear(2)


def labelled(folder, label):
    values = np.random.default_rng(0).normal(size=200)
    values += np.sign(values) / 2  # a margin between the classes
    (table := folder / "t.csv").write_text("a,y\n" + "".join(f"{a},{label(a)}\n" for a in values))
    return "simulate", table, "--y", "y", "--clients", 2, "--rounds", 5, "--learning-rate", 0.4


@pytest.mark.parametrize(
    ("label", "model"),
    [
        (lambda a: a > 0, []),
        (lambda a: float(a > 0), ["--model", "test_cli:two_outputs"]),
        (lambda a: 1 + (a > 0), ["--model", "test_cli:two_outputs"]),
        (lambda a: int(a > 0), ["--model", "test_cli:one_output"]),
    ],
)
def test_two_classes_however_they_are_written(tmp_path, label, model):
    assert final_accuracy(run(*labelled(tmp_path, label), *model)) > 85


def test_a_users_model_fits_a_quantity(tmp_path):
    command = *labelled(tmp_path, lambda a: 2 * a), "--learning-rate", 0.2, "--model"
    assert "Final held-out loss 0.0000" in run(*command, "test_cli:one_output").output
    assert "gives 2 values" in run(*command, "test_cli:two_outputs").stderr
    command = *labelled(tmp_path, lambda a: int(abs(a))), "--model", "test_cli:one_output"
    assert "--regression" in run(*command).stderr


@pytest.mark.parametrize(
    ("option", "words"), [(["--plot", "run.txt"], ".png"), (["--learning-rate", 0], "above 0")]
)
def test_bad_options_fail_before_training(option, words):
    result = run("simulate", PATIENTS, *FIELDS, *option)
    assert words in result.stderr and "Round" not in result.output


def encoded_by_collate_fn():
    def collate(samples):
        x, labels = zip(*samples, strict=True)
        return torch.stack(x), torch.tensor([label == "high" for label in labels]).long()

    samples = [(x + x.sign(), "high" if x > 0 else "low") for x in torch.randn(300, 1)]
    return dt.TorchDataset(samples, collate)


def test_labels_are_those_that_a_collate_fn_makes():
    assert final_accuracy(run("simulate", "test_cli:encoded_by_collate_fn")) > 85


def test_a_failed_simulation_says_why_in_one_line():
    command = [Path(sys.executable).with_name("declearn-torchdata"), "simulate", PATIENTS, *FIELDS]
    options = ["--batch-size", "5000", "--epsilon", "3"]
    (line,) = subprocess.run(
        [*command, *options], capture_output=True, text=True
    ).stderr.splitlines()
    assert line.startswith("Error") and "5000" in line


def talkative():
    print("Loading")
    return numbered(3)


def test_json_output_holds_nothing_else():
    assert json.loads(run("inspect", "test_cli:talkative", "--json").stdout)["version"] == 2


def test_an_output_never_replaces_the_data(tmp_path):
    (table := tmp_path / "t.csv").write_text("a,b\n1,2\n")
    assert (
        run("preview", table, "--out", table).exit_code == 1 and table.read_text() == "a,b\n1,2\n"
    )


@pytest.mark.parametrize("fault", ["interrupt", "dead client", "dead parent"])
def test_no_process_is_left_behind(fault):
    command = [Path(sys.executable).with_name("declearn-torchdata"), "simulate", PATIENTS, *FIELDS]
    with subprocess.Popen(
        [*command, "--rounds", "9999"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        next(line for line in process.stdout if line.startswith("Round"))
        children = psutil.Process(process.pid).children()
        if fault == "interrupt":
            os.killpg(process.pid, signal.SIGINT)
        else:
            (children[-1] if fault == "dead client" else process).kill()
        output = process.stdout.read()  # ends once every process has closed it
    assert len(children) == 4 and process.returncode != 0 and "Traceback" not in output
    assert ("was killed by SIGKILL" in output) == (fault == "dead client")
    alive = psutil.wait_procs(children, timeout=2)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_the_advice_for_a_table_with_no_header_works(tmp_path):
    (path := tmp_path / "heart.data").write_text(
        "".join(f"{50 + i},1,1,{i % 2}\n" for i in range(12))
    )
    advice = re.search(r"such as (.*?)\. ", run("inspect", path).output)[1]
    assert json.loads(run("inspect", path, *advice.split(), "--json").stdout)["n_samples"] == 12


def test_a_folder_of_parquet_parts_is_a_table(tmp_path):
    pd.read_csv(PATIENTS).to_parquet(tmp_path / "parts", partition_cols=["city"])
    assert (
        json.loads(run("inspect", tmp_path / "parts", *FIELDS, "--json").stdout)["n_samples"] == 900
    )
