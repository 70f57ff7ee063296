"""Run the examples, and the code in the README and the manual."""

import io
import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from functools import partial
from itertools import pairwise
from pathlib import Path
from string import Template

import numpy as np
import pytest
import torch
from declearn.main import FederatedServer
from declearn.model.torch import TorchModel
from helpers import pack, png
from loopback import free_port
from test_cli import run

from declearn_torchdata.cli import study_demo
from declearn_torchdata.cli.demo_data import write_demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TESTED_APART = {"README.md", "deployment.md", "federation.md", "paper.md", "tutorial.md"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    images = {
        f"{('cat', 'dog')[i % 2]}/{i}.png": png(np.full((9, 9), i, np.uint8)) for i in range(20)
    }
    pack(tmp_path, "dir", images).rename(tmp_path / "pets")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("script", "holds"),
    [
        ("table", lambda v: v["accuracy"] > 0.85),
        ("dict_samples", lambda v: v["loss"] < 0.3),
        ("road_scenes", lambda v: v["y"].unique().tolist() == [0, 1, 2]),
        (
            "prices",
            lambda v: list(map(len, v["groups"])) == [4, 4, 1] and v["windows"][1][0] == 275.36,
        ),
        ("landmarks", lambda v: v["images"].shape == (4, 3, 32, 32) and v["landmarks"].max() <= 1),
    ],
)
def test_examples(script, holds):
    assert holds(runpy.run_path(f"examples/{script}.py", run_name="__main__"))


def test_the_ragged_example():
    history = runpy.run_path("examples/ragged.py", run_name="__main__")["history"]
    assert history[-1]["loss"] < 0.3 and history[-1]["epsilon"] <= 3


def follow(page):
    """Do as a reader would, block by block, and return the names that the page's Python made.

    A block that begins with a file's name in a comment is saved as that file. A block of text is
    the output of the block before it.
    """
    names, variables = {}, {}
    found = re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S)
    for (language, code), (following, shown) in pairwise([*found, ("", "")]):
        shown = shown if following == "text" else ""
        if file := re.match(r"# (\w+\.(py|toml))\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            check_output(shown, run_python(code, names))
        elif language == "sh":
            output = run_shell(code, variables, fails=shown.startswith("Error"))
            check_output(shown, output)
    return names


def check_output(shown, output):
    """Each line shown must be in the output, but for what the secret noise decides."""

    def pattern(text):
        text = re.sub(r"\b[0-9a-f]{12}\b|\d+(\.\d+)?|,(alive|dead),", "#", text)
        return re.sub(" +", " ", text)

    for line in shown.splitlines():
        assert line == "..." or pattern(line) in pattern(output), output


def run_python(code, names):
    with redirect_stdout(io.StringIO()) as output:
        if "ws://127.0.0.1:8765" in code:
            with declearn_server() as port:
                exec(code.replace("8765", str(port)), names)
        else:
            exec(code, names)
    return output.getvalue()


def run_shell(code, variables, fails):
    output = ""
    for line in code.splitlines():
        line = Template(line).safe_substitute(variables)
        if assignment := re.fullmatch(r"([A-Z]+)=(\S+)", line):
            variables[assignment[1]] = assignment[2]
        elif line.startswith("cd "):
            os.chdir(line.removeprefix("cd "))
        elif line.startswith("declearn-torchdata"):
            command, _, target = line.partition(" > ")
            result = run(*shlex.split(command)[1:])
            assert result.exit_code == int(fails), result.output
            if target:
                Path(target).write_text(result.stdout)
            output += result.output
    if "demo --study" in code:  # the tutorial goes on to show an export
        output += Path("lyon.csv").read_text()[:500]
    return output


@contextmanager
def declearn_server():
    port = free_port()
    server = FederatedServer(
        TorchModel(torch.nn.Linear(3, 2), torch.nn.CrossEntropyLoss()),
        {"protocol": "websockets", "host": "127.0.0.1", "port": port, "heartbeat": 0.01},
        {"client_opt": {"lrate": 0.01}},
    )
    config = {
        "rounds": 2,
        "register": {"max_clients": 1, "timeout": 60},
        "training": {"batch_size": 64},
        "privacy": {"budget": (3, 1e-5), "sclip_norm": 1},
    }
    with ThreadPoolExecutor() as pool:
        serving = pool.submit(server.run, config)
        yield port
        serving.result()


def run_script(command):
    sys.argv = command[1:]
    runpy.run_path(command[1], run_name="__main__")


def side_by_side(function, commands):
    """Return what each command printed. They are forked, which saves importing torch again."""

    def party(name, command):
        with open(name, "w") as log, redirect_stdout(log):
            function(command)

    fork, logs = multiprocessing.get_context("fork"), [f"{n}.log" for n in range(len(commands))]
    processes = [
        fork.Process(target=party, args=(log, command), name=log)
        for log, command in zip(logs, commands, strict=True)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(60)
        assert [process.exitcode for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [Path(log).read_text() for log in logs]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in TESTED_APART], ids=lambda p: p.name
)
def test_the_manual(page):
    for library in re.findall(
        r"^(?:import|from) (datasets|lightning|monai|transformers)", page.read_text(), re.M
    ):
        pytest.importorskip(library)
    follow(page)


def test_the_readme():
    names = follow(ROOT / "README.md")
    x, y, _ = next(names["data"].generate_batches(900))
    assert (names["model"](x).argmax(1) == y).float().mean() > 0.8
    assert 2.9 < names["trainer"].spent()[0] <= 3


@pytest.mark.parametrize("page", ["tutorial.md", "paper.md"])
def test_a_page_that_starts_from_the_demo(monkeypatch, page):
    """The demo only writes its exports here, since test_study.py runs its study."""
    monkeypatch.setattr(study_demo, "run", write_demo)
    follow(ROOT / "docs" / page)


def test_the_federation_page():
    client = follow(ROOT / "docs/federation.md")["client"]
    assert 2.98 < client.trainmanager.get_privacy_spent()[0] <= 3


def test_the_deployment_guide():
    """Its commands run on loopback, with TLS, in place of the machines that it names."""
    shutil.copy("examples/patients.csv", "export.csv")
    draft = run("draft", "export.csv", "--y", "class", "--sites", "lyon,lille")
    Path("study.toml").write_text(draft.stdout)
    page = Path("deployment.md")
    text = (ROOT / "docs" / page).read_text().replace("8765", str(free_port()))
    page.write_text(re.sub(r"fl\.example\.org|0\.0\.0\.0", "127.0.0.1", text))
    *preparation, parties = blocks(page, "sh")
    check_output(*blocks(page, "text"), run_shell("".join(preparation), {}, fails=False))
    side_by_side(partial(run_shell, variables={}, fails=False), parties.splitlines())
    assert Path("run/report.html").exists() and Path("lille-sent.jsonl").exists()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_separate_server_and_clients_over_tls():
    (script,) = blocks(ROOT / "docs/federation.md", "sh")
    certify, *commands = map(shlex.split, script.replace("8765", str(free_port())).splitlines())
    subprocess.run(certify, check=True, capture_output=True)
    server, *clients = side_by_side(run_script, commands)
    assert float(re.search(r"accuracy: ([\d.]+)%", server)[1]) > 75
    assert all("(2.99" in output for output in clients) and Path("lyon.json").exists()


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
            path = page.parent / target
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, (page.name, target, anchor)
