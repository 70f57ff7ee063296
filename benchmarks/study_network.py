"""The round trips of a whole study, with the real commands and TLS, over a slow link."""

import collections
import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import tomli_w

from declearn_torchdata.study.keys import make_key

from .harness import Result
from .relay import Relay
from .study import dealt
from .study_curves import SCHEMA, made_up

SITES, PERSONS, DELAY = ["lyon", "lille", "paris"], 6000, 0.05
STAGES = {"Counts": "joining and counts", "Round": "training"}
STUDY = {
    "name": "bench",
    "sites": SITES,
    "privacy": {"epsilon": 3},
    "schema": SCHEMA | {"y": SCHEMA["y"] | {"ill": {"classes": [0, 1]}}},
    "analysis": {
        "describe": {"kind": "describe", "by": "arm"},
        "survival": {"kind": "survival", "y": "death", "by": "arm", "times": [1, 5, 10]},
        "regression": {"kind": "regression", "y": "death"},
        "prediction": {"kind": "prediction", "y": "ill"},
    },
}


def trips_by_stage(folder, is_shared):
    """A stage ends with the server's line about it. Its count is that of the busiest site."""

    def start(words):
        command = [Path(sys.executable).with_name("declearn-torchdata"), *words.split()]
        party = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
        stack.enter_context(party)
        stack.callback(party.kill)
        return party

    def end(stage):
        trips[stage] += max(relay.round_trips for relay in relays) - trips.total()

    folder.mkdir()
    study, trips = tomli_w.dumps(STUDY), collections.Counter()
    if is_shared:
        study = study.replace("[privacy]", f"[privacy]\nhonest_sites = {len(SITES) - 1}")
        study += "\n".join(["[keys]", *(make_key(s, folder / f"{s}.key") for s in SITES)])
    (folder / "study.toml").write_text(study)
    draws = np.random.default_rng(0)
    rows = made_up(PERSONS, draws)
    rows["ill"] = ((rows.age - 60) / 12 + draws.logistic(size=PERSONS) > 0).astype(int)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        start("credentials study.toml --host 127.0.0.1").wait()
        server = start(f"serve study.toml --port {port} --credentials credentials/server")
        server.stdout.readline()
        relays, parties = [stack.enter_context(Relay(port, DELAY)) for _ in SITES], []
        for name, own, relay in zip(SITES, dealt(rows, len(SITES)), relays, strict=True):
            own.to_csv(folder / f"{name}.csv", index=False)
            link = f"--server wss://127.0.0.1:{relay.port} --credentials credentials/sites/{name}"
            key = f"--key {name}.key" * is_shared
            parties.append(start(f"join study.toml {name}.csv --name {name} {link} {key}"))
        for line in server.stdout:
            if "ε spent" in line:
                stage = line.split()[0]
                end(STAGES.get(stage, stage.lower()))
        assert not any(party.wait() for party in [server, *parties]), "a party failed"
        end("results and closing")
    return trips


def round_trips(folder):
    for noise in ("own", "shared"):
        trips = trips_by_stage(folder / noise, noise == "shared")
        work = f"four analyses at {len(SITES)} sites, {noise} noise, {DELAY * 1000:g} ms each way"
        yield Result(work, "round trips", trips.total(), at_most=150)
        yield from (Result(work, f"of which: {stage}", count) for stage, count in trips.items())


BENCHMARKS = [round_trips]
