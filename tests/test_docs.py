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
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TESTED_APART = {"README.md", "deployment.md"}
ANY = None
# What secret noise, a random name or the clock decides, and how far it may be from what is shown.
NOISY = {
    r"about ([\d,]+) persons": 100,
    r"held-out accuracy about (\d+)%": 15,
    r"^Accuracy: (\S+)% \(95% interval: (\S+)% to (\S+)%": 12,
    r"^Baseline accuracy: (\S+)% \(95% interval: (\S+)% to (\S+)%": 7,
    r"^AUC: (\S+) \(95% interval: (\S+) to (\S+)\)": 0.1,
    r"^Calibration slope: (\S+) \(95% interval: (\S+) to (\S+)\)": 0.6,
    r"^ *Hazard ratio, .*: (\S+) \(95% interval: (\S+) to (\S+)\)": 0.2,
    r"^NEW\d+,\w+,(\S+),(\S+)": 0.1,
    r"^NEW795672,(\w+)": ANY,  # its risk is near one half
    r"×(\d\.\d+)": 0.25,
    r"/([0-9a-f]{12})/lyon +(\S+)": ANY,
}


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
    monkeypatch.setattr(os, "fsync", lambda _: None)  # a study waits for the disk at each sum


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
    names, variables, checks = {}, {}, 0
    found = re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S)
    for (language, code), (following, shown) in pairwise([*found, ("", "")]):
        if file := re.match(r"# (\w+\.(py|toml))\n", code):
            Path(file[1]).write_text(code)
            continue
        if language == "python":
            output = run_python(code, names)
            checks += len(re.findall(r"^assert ", code, re.M))
        elif language == "sh":
            output = run_shell(code, variables, following == "text" and shown.startswith("Error"))
        else:
            assert following != "text", f"No code is run for this output:\n{shown}"
            continue
        if following == "text":
            check_output(shown, output)
            checks += 1
    assert checks, "The page must show an output or make an assertion."
    return names


def check_output(shown, output):
    """The output must be the lines that are shown, where `...` stands for any others."""
    pattern, figures = "", []
    for line in shown.splitlines():
        spans = sorted(
            (*found.span(group), tolerance)
            for noisy, tolerance in NOISY.items()
            for found in re.finditer(noisy, line)
            for group in range(1, found.re.groups + 1)
        )
        figures += [(line[start:end], tolerance) for start, end, tolerance in spans]
        edges = [0, *(edge for span in spans for edge in span[:2]), len(line)]
        fixed = (re.escape(line[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True))
        pattern += r"(?:.*\n)*?" if line == "..." else r"(\S+)".join(fixed) + r" *\n"
    found = re.fullmatch(pattern, output)
    assert found, f"The page shows:\n{shown}\nThe output is:\n{output}"
    for (figure, tolerance), real in zip(figures, found.groups(), strict=True):
        if tolerance is not ANY:
            gap = float(figure.replace(",", "")) - float(real.replace(",", ""))
            assert abs(gap) <= tolerance, f"The page shows {figure}, and the output is:\n{output}"


@pytest.mark.parametrize(
    "wrong",
    [
        "ε spent 0.31, about 8,971 persons\nDone\n",
        "ε spent 0.30, about 8,800 persons\nDone\n",
        "Done\nε spent 0.30, about 8,971 persons\n",
        "ε spent 0.30, about 8,971 persons\n",
    ],
)
def test_a_wrong_output_is_noticed(wrong):
    output = "ε spent 0.30, about 9,000 persons\nDone\n"
    check_output("ε spent 0.30, about 8,971 persons\n...\n", output)
    with pytest.raises(AssertionError, match="The page shows"):
        check_output(wrong, output)


def test_a_page_that_checks_nothing_is_noticed():
    Path("page.md").write_text("```python\nprint(1)\n```\n")
    with pytest.raises(AssertionError, match="must show an output"):
        follow(Path("page.md"))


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
            output += result.stderr if target else result.output
        else:
            output += subprocess.check_output(shlex.split(line), text=True)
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
    "page",
    [p for p in PAGES if p.name not in TESTED_APART and blocks(p, "(?:python|sh)")],
    ids=lambda p: p.name,
)
def test_the_manual(monkeypatch, page):
    for library in re.findall(
        r"^(?:import|from) (datasets|lightning|monai|onnxruntime|transformers)",
        page.read_text(),
        re.M,
    ):
        pytest.importorskip(library)
    monkeypatch.setattr(study_demo, "run", write_demo)  # test_study.py runs the demo's study
    follow(page)


def test_the_readme():
    names = follow(ROOT / "README.md")
    x, y, _ = next(names["data"].generate_batches(900))
    assert (names["model"](x).argmax(1) == y).float().mean() > 0.8
    assert 2.9 < names["trainer"].spent()[0] <= 3


def test_the_deployment_guide():
    """Its commands run on loopback, with TLS, in place of the machines that it names."""
    shutil.copy("examples/patients.csv", "export.csv")
    draft = run("draft", "export.csv", "--y", "class", "--sites", "lyon,lille")
    Path("study.toml").write_text(draft.stdout)
    page = Path("deployment.md")
    text = (ROOT / "docs/guides" / page).read_text().replace("8765", str(free_port()))
    page.write_text(re.sub(r"fl\.example\.org|0\.0\.0\.0", "127.0.0.1", text))
    *preparation, parties = blocks(page, "sh")
    outputs = [run_shell(code, {}, fails=False) for code in preparation]
    check_output(*blocks(page, "text"), outputs[-1])
    side_by_side(partial(run_shell, variables={}, fails=False), parties.splitlines())
    assert Path("run/report.html").exists() and Path("lille-sent.jsonl").exists()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_separate_server_and_clients_over_tls():
    (script,) = blocks(ROOT / "docs/topics/federation.md", "bash")
    certify, *commands = map(shlex.split, script.replace("8765", str(free_port())).splitlines())
    subprocess.run(certify, check=True, capture_output=True)
    server, *clients = side_by_side(run_script, commands)
    assert float(re.search(r"accuracy: ([\d.]+)%", server)[1]) > 75
    assert all("(2.99" in output for output in clients) and Path("lyon.json").exists()


def test_links_lead_to_one_place():
    for page in [*PAGES, *ROOT.glob("examples/*/*.md"), *ROOT.glob("declearn_torchdata/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert slugs.count(anchor) == 1, (page.name, target, anchor)


def test_the_readme_lists_each_page():
    listed = re.findall(r"\]\((docs/[^)#]+)", PAGES[0].read_text())
    assert {ROOT / path for path in listed} == set(PAGES[1:])


def test_the_pages_that_the_code_names_exist():
    for file in [*ROOT.glob("declearn_torchdata/**/*.py"), *ROOT.glob("examples/*.py")]:
        for path in re.findall(r"docs/[\w/-]+\.md", file.read_text()):
            assert (ROOT / path).exists(), (file.name, path)
