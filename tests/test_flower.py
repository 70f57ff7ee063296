"""The deployment guide and examples/flower, by their own commands. Run `make test-flower`."""

import contextlib
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from loopback import free_port

import declearn_torchdata as dt
from declearn_torchdata.privacy.core.ledger import entries_of

pytest.importorskip("flwr")
pytestmark = pytest.mark.timeout(900)

EXAMPLES = Path(__file__).parents[1] / "examples"
README = (EXAMPLES / "flower/README.md").read_text()
MANUAL = (EXAMPLES.parent / "docs/guides/deployment.md").read_text().split("## On Flower")[1]
SITES = ("lyon", "lille")
STUDY = """
name = "pilot"
sites = ["lyon", "lille", "paris"]
schema.x.age = { range = [0, 110] }
schema.y.class = { classes = ["well", "sick"] }
analysis.baseline = { kind = "describe" }
privacy = { epsilon = 8, honest_sites = 2 }

[keys]
"""


def lines_of(text, language):
    return [block.splitlines() for block in re.findall(rf"```{language}\n(.*?)```", text, re.S)]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("FLWR_DISABLE_UPDATE_CHECK", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for command in lines_of(README, "sh")[1][:2]:
        subprocess.run(command, shell=True, check=True)


@contextlib.contextmanager
def running(name, command):
    """At the end, kill it without warning."""
    with open(f"{name}.log", "a") as log:
        process = subprocess.Popen(
            shlex.split(command), stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def federation(page=README, names=SITES):
    """Start a SuperLink and a SuperNode for each name."""
    ports = {port: str(free_port()) for port in re.findall(r"--port (\d+)", page)}
    text = re.sub("|".join(ports), lambda match: ports[match[0]], page)
    commands = re.findall(r"^flower-super.*", text, re.M)
    Path("config.toml").write_text("\n".join(lines_of(text, "toml")[0]))
    with contextlib.ExitStack() as stack:
        for name, command, port in zip(("link", *names), commands, ports.values(), strict=True):
            process = stack.enter_context(running(name, command))
            while not is_listening(int(port)):
                assert process.poll() is None, Path(f"{name}.log").read_text()
                time.sleep(0.2)
        yield


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def flwr_run(settings):
    """Return the server's log, with each run of spaces as one."""
    command = [*shlex.split(lines_of(README, "sh")[1][2]), "--run-config", settings]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return " ".join(done.stdout.split())


def steps_taken(site):
    return {name: entry.steps for name, entry in entries_of(dt.Ledger(f"{site}.json")).items()}


def test_one_budget_covers_all_rounds_and_restarts_and_no_record_reaches_the_server():
    with federation():
        log = flwr_run("rounds=2")
    assert log.count("2 results and 0 failures") == 2, log
    assert "{1: {}, 2: {}}" in log, log  # no metric came, but for the steps that weigh the mean
    for site in SITES:
        assert steps_taken(site) == {"pilot": 40}
        assert 2 < dt.Ledger(f"{site}.json").spent().epsilon < 2.9

    with federation():
        log = flwr_run("rounds=2")
        assert re.findall(r"(\d) results and", log) == ["2", "0"], log
        assert log.count("budget of this plan is spent") == 2
        trained = dict(np.load("weights.npz"))

        # A new plan opens no new budget at Lyon, and Lille meets a bad record.
        pd.read_csv("lille.csv").replace("sick", "Jane Doe").to_csv("lille.csv", index=False)
        log = flwr_run("rounds=1 plan='another'")
    assert "over this site's max_budget" in log and "details are in its own log" in log, log
    assert "Jane Doe" in Path("lille.log").read_text()
    assert "Jane" not in log + Path("link.log").read_text()
    np.testing.assert_equal(dict(np.load("weights.npz")), trained)
    for site in SITES:
        assert steps_taken(site) == {"pilot": 60}
        assert 2.9 < dt.Ledger(f"{site}.json").spent().epsilon <= 3

    task = runpy.run_path("examples/flower/private_app/task.py")
    data = dt.TorchDataset(dt.read_table("examples/patients.csv"), schema=dt.Schema(task["SCHEMA"]))
    x, y, _ = (part if part is None else part.numpy() for part in next(data.generate_batches(900)))
    accuracy = ((x @ trained["weight"].T + trained["bias"]).argmax(1) == y).mean()
    assert accuracy > 0.7  # the noise is the real one, so this leaves much room


def wait_for(words, file, process):
    while words not in Path(file).read_text():
        assert process.poll() is None, Path(file).read_text()
        time.sleep(0.1)


def test_a_study_with_shared_noise_outlasts_a_wrong_file_a_killed_site_and_a_killed_superlink():
    keygens, _, (lyon, lille, paris), (flwr,) = lines_of(MANUAL, "bash")
    keys = [subprocess.check_output(shlex.split(command), text=True) for command in keygens]
    Path("study.toml").write_text(study := STUDY + "".join(keys))
    Path("other.toml").write_text(study.replace("epsilon = 8", "epsilon = 7"))
    rows, sites, nodes = pd.read_csv("examples/patients.csv"), (*SITES, "paris"), "abc"
    for number, site in enumerate(sites):
        rows[number::3].to_csv(f"{site}.csv", index=False)

    with contextlib.ExitStack() as stack:
        joined = [stack.enter_context(running("lille", lille))]
        with federation(MANUAL, nodes), running("lyon", lyon), running("first", flwr) as server:
            with running("other", paris.replace("study.toml", "other.toml")) as other:
                wait_for("differs from the server's in 'privacy.epsilon'", "first.log", server)
                assert other.wait(60) == 1
            assert "differs from the server's in 'privacy.epsilon'" in Path("other.log").read_text()
            with running("paris", paris):
                wait_for("paris has joined", "first.log", server)
            wait_for("paris has left", "first.log", server)
            joined.append(stack.enter_context(running("paris", paris)))
            wait_for("Counts", "first.log", server)
        joined.append(stack.enter_context(running("lyon", lyon)))
        with federation(MANUAL, nodes), running("second", flwr) as server:
            wait_for("Going on with the unfinished run", "second.log", server)
            wait_for("report.html", "second.log", server)
            assert [site.wait(60) for site in joined] == [0, 0, 0]

    found = dt.load_run("run").results["baseline"]
    mean = found.query("measure == 'mean' and term == 'age'")["estimate"].item()
    assert mean == pytest.approx(rows["age"].mean(), abs=3)  # the noise is the real one
    for site in sites:
        (folder,) = Path().glob(f"{site}-*/results")
        assert (folder / "baseline.csv").read_text() == Path("run/results/baseline.csv").read_text()
        shown = ["declearn-torchdata", "ledger", f"{site}.json", "--json"]
        spent = json.loads(subprocess.check_output(shown))
        assert 7.9 < spent["epsilon"] <= 8 < spent["epsilon_alone"]
        sent = [*map(json.loads, Path(f"{site}-sent.jsonl").read_text().splitlines())]
        assert {line["to"] for line in sent} == {f"flower:{site}.sock"}
        assert [sent[0]["message"]["kind"], sent[-1]["message"]["kind"]] == ["hello", "done"]
