"""How long whole commands take on a tiny input, beside the imports that they cannot avoid."""

import functools
import itertools
import socket
import subprocess
import sys
import time

from .harness import Result

REPEATS = 5
PEER = [sys.executable, "-c", "import torch, pandas"]
CLI = [sys.executable, "-u", "-c", "from declearn_torchdata.cli.main import app; app()"]
STUDY = """name = "tiny"
sites = ["a"]
schema = {person = "id", x.age.range = [0, 100], y.ill.classes = [0, 1]}
training.rounds = 1
privacy.epsilon = 3
"""


def to_the_end(command, folder):
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def to_the_first_line(command, folder):
    """For a command that goes on to wait for its peers."""
    start, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdout=pipe, stderr=pipe, text=True) as process:
        line = process.stdout.readline()
        elapsed = time.perf_counter() - start
        process.kill()
        if not line:
            raise RuntimeError(process.stderr.read())
    return elapsed


def commands(folder):
    rows = "".join(f"{i},{i % 100},{int(i % 100 > 50)}\n" for i in range(400))
    (folder / "a.csv").write_text("id,age,ill\n" + rows)
    (folder / "s.toml").write_text(STUDY)
    numbers = itertools.count()

    def timed(clock, words):
        return clock([*CLI, *words.format(next(numbers)).split()], folder)  # {} is a fresh name

    timed(to_the_end, "simulate a.csv --study s.toml --out run")
    with socket.socket() as deaf:  # holds a port on which nothing answers
        deaf.bind(("127.0.0.1", 0))
        join = f"join s.toml a.csv --name a --server ws://127.0.0.1:{deaf.getsockname()[1]}"
        work = {
            "inspect": (to_the_end, "inspect a.csv --x age --y ill"),
            "inspect --study": (to_the_end, "inspect a.csv --study s.toml"),
            "predict": (to_the_end, "predict run a.csv"),
            "serve": (to_the_first_line, "serve s.toml --port 0 --out run-{}"),
            "join": (to_the_first_line, join + " --ledger a-{}.json"),
        }
        jobs = {name: functools.partial(timed, *how) for name, how in work.items()}
        jobs["peer"] = functools.partial(to_the_end, PEER, folder)
        turns = [{name: job() for name, job in jobs.items()} for _ in range(REPEATS)]
    best = {name: min(turn[name] for turn in turns) for name in jobs}
    for name in work:
        ratio = best[name] / best["peer"]
        yield Result(f"`{name}`, 400 rows", "time ÷ importing torch and pandas", ratio, at_most=1.4)


BENCHMARKS = [commands]
