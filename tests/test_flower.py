"""examples/flower, by the commands of its README. `make test-flower` installs Flower for it."""

import contextlib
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
SITES = ("lyon", "lille")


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
def federation():
    """Start a SuperLink and two SuperNodes, and at the end kill them without warning."""
    ports = {port: str(free_port()) for port in ("8000", "9094", "9095")}
    text = re.sub("|".join(ports), lambda match: ports[match[0]], README)
    Path("config.toml").write_text("\n".join(lines_of(text, "toml")[0]))
    with contextlib.ExitStack() as stack:
        parties = zip(("link", *SITES), lines_of(text, "sh")[0], ports.values(), strict=True)
        for name, command, port in parties:
            with open(f"{name}.log", "a") as log:
                process = subprocess.Popen(
                    shlex.split(command), stdout=log, stderr=log, start_new_session=True
                )
            stack.callback(process.wait)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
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
