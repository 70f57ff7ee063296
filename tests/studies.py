"""Made-up exports and studies, and a study's parties, in this process or as real ones."""

import contextlib
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
from loopback import free_port

from declearn_torchdata.cli.main import app
from declearn_torchdata.study import messages, parties
from declearn_torchdata.study.coordinator import Coordinator
from declearn_torchdata.study.export import Export
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.progress import Progress
from declearn_torchdata.study.site import Site
from declearn_torchdata.study.site_config import SiteConfig
from declearn_torchdata.study.transport.local import LocalTransport

SITES = ["lyon", "lille", "paris"]
TARGETS = {
    "sick": {"classes": ["no", "yes"]},
    "grade": {"classes": ["a", "b", "c"]},
    "stay": {"range": [0, 1000]},
}


def export(persons=600, seed=0, visits=2):
    rng = np.random.default_rng(seed)
    age, marker = rng.normal(60, 10, persons), rng.lognormal(0, 0.5, persons)
    risk = (age - 60) / 5 + 2 * np.log(marker)
    frame = pd.DataFrame(
        {
            "pid": [f"p{seed}-{i}" for i in range(persons)],
            "age": age.round(1),
            "marker": np.where(rng.random(persons) < 0.1, np.nan, marker.round(2)),
            "sex": rng.choice(["f", "m"], persons),
            "sick": np.where(risk + rng.logistic(size=persons) > 0, "yes", "no"),
            "grade": np.array(["a", "b", "c"])[np.digitize(risk, [-1, 1])],
            "stay": (40 + 4 * risk + rng.normal(0, 2, persons)).round(1),
        }
    )
    return frame.loc[frame.index.repeat(rng.integers(1, visits + 1, persons))]


def content(y="sick", sites=SITES, epsilon=3.0, person="pid", model=None, more=None, **training):
    x = {
        "age": {"range": [0, 120]},
        "marker": {"range": [0, 100], "missing": "flag"},
        "sex": {"categories": ["f", "m"]},
    }
    return {
        "name": "trial",
        "sites": sites,
        "schema": {"x": x, "y": {y: TARGETS[y]}} | ({"person": person} if person else {}),
        "model": model or {},
        "training": {"rounds": 3} | training,
        "privacy": {"epsilon": epsilon},
    } | (more or {})


def own_model(code="nn.Linear(features, outputs)"):
    """Write a factory, and return the `[model]` table that names it."""
    source = f"from torch import nn\ndef make(features, outputs):\n    return {code}\n"
    Path("models.py").write_text(source)
    return {"factory": "models.py:make"}


def write_study(path="study.toml", **options):
    Path(path).write_text(tomli_w.dumps(content(**options)))
    return path


def write_exports(sizes=(600, 600, 600)):
    for seed, (site, persons) in enumerate(zip(SITES, sizes, strict=False)):
        export(persons, seed).to_csv(f"{site}.csv", index=False)
    return [f"{site}.csv" for site in SITES[: len(sizes)]]


def history(folder="run"):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(Path(folder, "history.json").read_text(), parse_constant=refuse)


def sent(site):
    lines = Path(f"{site}-sent.jsonl").read_text().splitlines()
    return [json.loads(line)["message"] for line in lines]


def site_of(study=None, rows=None, name="lyon", **options):
    """Start a site. One that is started again finds its files."""
    options = {"ledger": Path(f"{name}.json")} | options
    config = SiteConfig(study=study or study_of(content()), name=name, **options)
    return Site(config, Export(export(200) if rows is None else rows))


def request(body, run=7, has_joined=False):
    return messages.encode(messages.Request(run, has_joined, "", body))


def ask(site, body, **options):
    return messages.decode(site.handle(request(body, **options)), messages.Reply)


def conduct(study, handlers, out="run", say=lambda _: None):
    """Coordinate a study. `handlers` may change meanwhile, as sites come and go."""
    progress = Progress(Path(out), study)
    coordinator = Coordinator(study, LocalTransport(handlers), progress, say)
    return parties._conduct(study, coordinator, progress, Path(out), say)


class Killed(BaseException):
    """Stands for the end of a process, so no `except Exception` sees it."""


@contextlib.contextmanager
def killed_at(monkeypatch, owner, method, when=lambda *_: True):
    """Stop the block just before the first such call, which must come."""
    real = getattr(owner, method)

    def patched(self, *arguments):
        if when(*arguments):
            raise Killed
        return real(self, *arguments)

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(owner, method, patched)
        yield
        raise AssertionError(f"{method} was never reached")


def wait_until(holds, seconds=90):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def _command(words, log, prepare):
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    if prepare:
        prepare()
    app(words)


class Party:
    """One command in a forked process. `prepare` runs there first."""

    def __init__(self, label, words, prepare=None):
        self._log = Path(f"{label}.log")
        self._log.touch()
        self._process = multiprocessing.get_context("fork").Process(
            target=_command, args=(list(map(str, words)), self._log, prepare), name=label
        )
        self._process.start()

    @property
    def output(self):
        return self._log.read_text()

    def signal(self, number):
        os.kill(self._process.pid, number)

    def end(self):
        self._process.join(120)
        return self._process.exitcode

    def succeeds(self):
        assert self.end() == 0, self.output
        return self.output

    def fails(self):
        assert self.end() == 1, self.output
        return self.output


class Parties:
    def __init__(self):
        self.port, self._started = free_port(), []

    def _start(self, name, words, prepare):
        self._started.append(Party(f"{name}-{len(self._started)}", words, prepare))
        return self._started[-1]

    def serve(self, *more, study="study.toml", prepare=None):
        return self._start("server", ["serve", study, "--port", self.port, *more], prepare)

    def join(self, name, *more, study="study.toml", scheme="ws", prepare=None):
        server = f"{scheme}://127.0.0.1:{self.port}"
        words = ["join", study, f"{name}.csv", "--server", server, "--name", name, *more]
        return self._start(name, words, prepare)

    def stop(self):
        for party in self._started:
            party._process.kill()
            party._process.join()
