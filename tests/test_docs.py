"""Run the examples, and the code in the README and the manual."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from declearn.main import FederatedServer
from declearn.model.torch import TorchModel
from helpers import pack, png
from loopback import free_port
from test_cli import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if blocks(p, "python")], ids=lambda p: p.name
)
def test_python_in_the_manual(page):
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert names.keys() & {"dt", "TorchDataset"}


def test_the_readmes_trainer_and_client():
    trainer_script, client_script = blocks(PAGES[0], "python")
    port, names = free_port(), {}
    server = FederatedServer(
        TorchModel(torch.nn.Linear(3, 2), torch.nn.CrossEntropyLoss()),
        {"protocol": "websockets", "host": "127.0.0.1", "port": port, "heartbeat": 0.01},
        {"client_opt": {"lrate": 0.01}},
    )
    config = {
        "rounds": 2,
        "register": {"max_clients": 1, "timeout": 60},
        "training": {"batch_size": 64},
    }
    with ThreadPoolExecutor() as pool:
        serving = pool.submit(
            server.run, config | {"privacy": {"budget": (3, 1e-5), "sclip_norm": 1}}
        )
        exec(client_script.replace("8765", str(port)), names)
        serving.result()
    exec(trainer_script, names)
    assert 2.98 < names["client"].trainmanager.get_privacy_spent()[0] <= 3
    x, y, _ = next(names["data"].generate_batches(900))
    assert (names["model"](x).argmax(1) == y).float().mean() > 0.8
    assert 2.9 < names["trainer"].spent()[0] <= 3


@pytest.mark.parametrize("page", ["README.md", "docs/command-line.md"])
def test_commands(page):
    lines = "".join(blocks(ROOT / page, "sh")).splitlines()
    for line in (line for line in lines if line.startswith("declearn-torchdata")):
        command, _, target = line.partition(" > ")
        result = run(*shlex.split(command)[1:])
        assert result.exit_code == 0, result.output
        if target:
            Path(target).write_text(result.stdout)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_separate_server_and_clients_over_tls():
    (script,) = blocks(ROOT / "docs/federation.md", "sh")
    certify, *commands = map(shlex.split, script.replace("8765", str(free_port())).splitlines())
    subprocess.run(certify, check=True, capture_output=True)
    seeded_python = [sys.executable, ROOT / "tests/entropy.py"]
    processes = [
        subprocess.Popen([*seeded_python, *command[1:]], stdout=subprocess.PIPE, text=True)
        for command in commands
    ]
    try:
        server, *clients = (process.communicate(timeout=120)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert float(re.search(r"accuracy: ([\d.]+)%", server)[1]) > 75
    assert all("(2.99" in output for output in clients) and Path("lyon.json").exists()


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
            path = page.parent / target
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
