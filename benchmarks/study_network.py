"""The round trips of a whole study, with the real commands and TLS, over a slow link."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import tomli_w

from .harness import Result
from .relay import Relay
from .study import dealt
from .study_curves import SCHEMA, made_up

SITES, PERSONS, DELAY = ["lyon", "lille", "paris"], 6000, 0.05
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


def trips_by_stage(folder, study, joining=""):
    """A stage ends with the server's line about it. Its count is that of the busiest site."""

    def start(words):
        command = [Path(sys.executable).with_name("declearn-torchdata"), *words.split()]
        party = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
        stack.enter_context(party)
        stack.callback(party.kill)
        return party

    def end(stage):
        trips[stage] = max(relay.round_trips for relay in relays) - sum(trips.values())

    (folder / "study.toml").write_text(tomli_w.dumps(study))
    draws = np.random.default_rng(0)
    rows = made_up(PERSONS, draws)
    rows["ill"] = ((rows.age - 60) / 12 + draws.logistic(size=PERSONS) > 0).astype(int)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        start("credentials study.toml --host 127.0.0.1").wait()
        server = start(f"serve study.toml --port {port} --credentials credentials/server")
        server.stdout.readline()
        relays, trips, parties = [stack.enter_context(Relay(port, DELAY)) for _ in SITES], {}, []
        for name, own, relay in zip(SITES, dealt(rows, len(SITES)), relays, strict=True):
            own.to_csv(folder / f"{name}.csv", index=False)
            link = f"--server wss://127.0.0.1:{relay.port} --credentials credentials/sites/{name}"
            words = f"join study.toml {name}.csv --name {name} {link} {joining.format(name)}"
            parties.append(start(words))
        for line in server.stdout:
            if "ε spent" in line:
                stage = line.split()[0]
                trips.pop(stage, 0)
                end(stage)
        assert not any(party.wait() for party in [server, *parties]), "a party failed"
        end("results and closing")
    return trips


def round_trips(folder):
    trips = trips_by_stage(folder, STUDY)
    work = f"four analyses at {len(SITES)} sites, {DELAY * 1000:g} ms each way"
    yield Result(work, "round trips", sum(trips.values()), at_most=150)
    yield from (Result(work, f"of which: {stage}", count) for stage, count in trips.items())


BENCHMARKS = [round_trips]
