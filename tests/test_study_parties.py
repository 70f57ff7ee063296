"""`serve` and `join` as separate processes: who gets in, and what survives a failure."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from studies import SITES, Parties, history, sent, wait_until, write_exports, write_study
from test_study import ok, refused

import declearn_torchdata as dt
from declearn_torchdata.study import progress, sent_log, site
from declearn_torchdata.study.transport import client

TWO = SITES[:2]


@pytest.fixture
def parties(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_exports((200, 200, 200))
    yield (started := Parties())
    started.stop()


def spent(name):
    return dt.Ledger(f"{name}.json").spent()[0]


def stopping_before(owner, method, when, number=signal.SIGKILL):
    def prepare():
        real = getattr(owner, method)

        def patched(self, first, *rest):
            if when(first):
                os.kill(os.getpid(), number)
            return real(self, first, *rest)

        setattr(owner, method, patched)

    return prepare


def in_round_2(number):
    return stopping_before(site.Site, "_answer", lambda asked: asked.title == "Round 2/3", number)


@pytest.mark.real_entropy
def test_the_installed_commands_over_tls(parties):
    command = Path(sys.executable).with_name("declearn-torchdata")
    ok("credentials", write_study(), "--host", "127.0.0.1")
    address = ["--server", f"wss://127.0.0.1:{parties.port}"]
    lines = [
        ["join", "study.toml", f"{n}.csv", *address, "--name", n, "--ledger", f"{n}.json"]
        + ["--credentials", f"credentials/sites/{n}", "--out", f"{n}-run"]
        for n in SITES
    ]
    serve = [
        "serve",
        "study.toml",
        "--port",
        str(parties.port),
        "--credentials",
        "credentials/server",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([command, *line], **pipes) for line in [*lines, serve]]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * 4, outputs
    for name in SITES:
        assert 2.97 < spent(name) <= 3 and history(f"{name}-run") == history()
        assert Path(f"{name}-run/report.html").read_text() == Path("run/report.html").read_text()
        secret = json.loads(Path(f"credentials/sites/{name}/secret.json").read_text())["secret"]
        seen = [*outputs, Path(f"{name}-sent.jsonl").read_text()]
        assert not any(
            secret in text for text in seen + [Path("credentials/server/sites.json").read_text()]
        )


def test_strangers_are_turned_away_and_the_run_goes_on(parties):
    for folder in ("credentials", "other"):
        ok("credentials", write_study(sites=TWO), "--host", "127.0.0.1", "--out", folder)
    server = parties.serve("--credentials", "credentials/server")

    def join(name, folder, **options):
        return parties.join(name, "--credentials", folder, scheme="wss", **options)

    lyon = join("lyon", "credentials/sites/lyon")
    wider, looser = write_study("wider.toml"), write_study("looser.toml", sites=TWO, epsilon=8)
    assert "turned 'lille' away" in join("lille", "credentials/sites/lyon").fails()
    assert "turned 'paris' away" in join("paris", "credentials/sites/lyon", study=wider).fails()
    assert "not the one that the credentials name" in join("lille", "other/sites/lille").fails()
    assert "in 'privacy.epsilon'." in join("lille", "credentials/sites/lille", study=looser).fails()
    assert not Path("lille.json").exists()
    for party in (join("lille", "credentials/sites/lille"), lyon, server):
        party.succeeds()


def test_other_machines_need_tls_and_secrets(parties):
    assert "--credentials" in refused("serve", write_study(), "--host", "0.0.0.0")
    assert not Path("run").exists()
    for address in ("ws://fl.invalid:8765", "wss://fl.invalid:8765"):
        with pytest.raises(ValueError, match="--credentials"):
            client.check_address(address, has_credentials=False)


@pytest.mark.parametrize("step", ["step-2", "step-20"])
def test_a_server_that_loses_a_step_costs_nothing(parties, step):
    write_study(sites=TWO)
    sites = [parties.join(name) for name in TWO]
    dying = stopping_before(progress.Progress, "save", lambda name: name == step)
    assert parties.serve(prepare=dying).end() == -signal.SIGKILL
    assert "Going on" in parties.serve().succeeds()
    assert all("Trying again" in party.succeeds() for party in sites)
    assert [entry["sites"] for entry in history()["rounds"]] == [TWO] * 3
    assert 2.97 < spent("lyon") <= 3
    releases = [json.dumps(m) for m in sent("lyon") if "sums" in m]
    assert len(releases) == len(set(releases)) + 1
    assert "finished" in parties.serve().succeeds()


def test_a_killed_site_comes_back_only_with_its_ledger(parties):
    write_study(sites=TWO)
    server, lille = parties.serve(), parties.join("lille")
    assert parties.join("lyon", prepare=in_round_2(signal.SIGKILL)).end() == -signal.SIGKILL
    assert "ledger has no record" in parties.join("lyon", "--ledger", "new.json").fails()
    assert "lyon" in server.fails() and "The server stopped" in lille.fails()
    for party in [parties.serve(), parties.join("lyon"), parties.join("lille")]:
        party.succeeds()
    assert 2.97 < spent("lyon") <= 3 and history()["sites"][0]["rounds"] == 3


def test_a_site_killed_between_its_ledger_and_its_log_still_replies(parties):
    write_study(sites=TWO)
    server, lille = parties.serve(), parties.join("lille")
    kinds = []

    def is_last_sum(message):
        kinds.append(message["kind"])
        return kinds[-2:] == ["placements", "errors"]

    dying = stopping_before(sent_log.SentLog, "add", is_last_sum)
    assert parties.join("lyon", prepare=dying).end() == -signal.SIGKILL
    assert 2.97 < spent("lyon") <= 3
    assert all("without" not in one.succeeds() for one in [parties.join("lyon"), server, lille])
    assert [m["kind"] for m in sent("lyon")[-3:]] == ["hello", "errors", "done"]
    assert sent("lyon")[0].keys() == {"kind", "protocol", "study"}
    assert 2.97 < spent("lyon") <= 3


def test_a_server_with_a_full_disk_names_its_folder_and_can_go_on(parties):
    def fill_the_disk():
        save, (_, most) = progress.Progress.save, resource.getrlimit(resource.RLIMIT_FSIZE)

        def patched(self, step, arrays):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100 if step == "step-9" else most, most))
            try:
                save(self, step, arrays)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))

        progress.Progress.save = patched

    write_study(sites=["lyon"])
    server, lyon = parties.serve("--out", "outdir", prepare=fill_the_disk), parties.join("lyon")
    assert all(said in server.fails().splitlines()[-1] for said in ("outdir", "Make room"))
    assert "File too large" in lyon.fails() and "interrupted" not in lyon.output
    for party in [parties.serve("--out", "outdir"), parties.join("lyon")]:
        party.succeeds()
    assert 2.97 < spent("lyon") <= 3


def test_the_others_go_on_without_a_frozen_site(parties):
    write_study(min_sites=2, patience=5)
    sites = [parties.join(name) for name in TWO]
    parties.join("paris", prepare=in_round_2(signal.SIGSTOP))
    wait_until(lambda: all("Waiting" in party.output for party in sites))
    assert "did not reach 'paris'" in parties.serve().succeeds()
    assert [entry["sites"] for entry in history()["rounds"]] == [SITES, TWO, TWO]
    assert all(party.end() == 0 for party in sites)


def test_a_second_study_adds_up_and_meets_the_cap(parties):
    write_study(sites=TWO, rounds=1)
    for out in ("first", "second"):
        everyone = [
            parties.serve("--out", out),
            *(parties.join(n, "--max-epsilon", 5) for n in TWO),
        ]
        outputs = [party.succeeds() for party in everyone]
    assert "adds to what the ledger has" in outputs[1]
    assert (total := spent("lyon")) == pytest.approx(4.44, abs=0.05)  # two Gaussians of ε=3 each
    server, lyon = parties.serve("--out", "third"), parties.join("lyon", "--max-epsilon", 5)
    lille = parties.join("lille")
    assert "over its cap" in lyon.fails() and "over its cap" in server.fails() and lille.fails()
    assert spent("lyon") == total and spent("lille") == pytest.approx(total)
    assert "same commands" not in server.output and "would reach" not in server.output
    assert "reserves" not in ok("ledger", "lille.json")
