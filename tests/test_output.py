"""A command's output replaces a user's file whole, and never replaces one of ours."""

import os
import shutil
import stat
from pathlib import Path

import pytest
from typer.testing import CliRunner

from declearn_torchdata.cli.main import app
from declearn_torchdata.cli.output import check_output, writing
from declearn_torchdata.errors import OptionError

resource = pytest.importorskip("resource")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored", tmp_path / "stored"))


def write(path, text="new\n"):
    check_output(Path(path))
    with writing(Path(path)) as file:
        file.write(text)


@pytest.mark.parametrize(
    ("name", "noun"),
    [
        ("ledger-1.json", "a ledger file"),
        ("ledger-2.json", "a ledger file"),
        ("unfinished-run-1/lyon-key.json", "a key file"),
        ("unfinished-run-1/lyon-sent.jsonl", "a log of sent messages"),
        ("unfinished-run-1/study.toml", "a study file"),
        ("unfinished-run-1/run/progress/round-1.npz", "a file of the run"),
        ("run-1/weights.npz", "a file of the run"),
        ("run-1/history.json", "a file of the run"),
        ("run-2/results/effects.csv", "a file of the run"),
        ("credentials-1/server/key.pem", "a credentials file"),
        ("credentials-1/sites/lyon/secret.json", "a credentials file"),
        ("checkpoint-1/progress.npz", "a checkpoint file"),
        ("cache-1/1adf7745ed92d503-0.npy", "a file of a cache"),
    ],
)
def test_a_stored_file_is_refused_under_any_name(name, noun):
    os.symlink(name, "link.csv")
    for path in (name, "link.csv"):
        with pytest.raises(OptionError, match=f"would overwrite {noun}"):
            check_output(Path(path))


@pytest.mark.parametrize("path", ["run-1/scores.csv", "run-2/results/scores.csv"])
def test_a_users_file_in_a_run_is_replaced(path):
    write(path, 'schema,"format": "declearn-torchdata/run"\n')
    write(path)
    assert Path(path).read_text() == "new\n"


def test_a_full_disk_keeps_the_earlier_file():
    write("scores.csv")
    files, limits = set(os.listdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OptionError, match="'scores.csv' cannot be written.*unchanged. Free some"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            write("scores.csv", "0.5\n" * 5000)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("scores.csv").read_text() == "new\n" and set(os.listdir()) == files


def test_permissions_are_ordinary_and_a_link_stays_one():
    Path("plain.csv").touch()
    write("scores.csv", "old\n")
    assert os.stat("scores.csv").st_mode == os.stat("plain.csv").st_mode
    os.chmod("scores.csv", 0o640)
    os.symlink("scores.csv", "link.csv")
    write("link.csv")
    assert os.path.islink("link.csv") and Path("scores.csv").read_text() == "new\n"
    assert stat.S_IMODE(os.stat("scores.csv").st_mode) == 0o640


def test_an_open_stream_is_written_in_place(capfd):
    write("/dev/stdout")
    assert capfd.readouterr().out == "new\n"


def test_predict_writes_scores_and_spares_a_ledger():
    def predict(out):
        arguments = ["predict", "run-1", "unfinished-run-1/lyon.csv", "--out", out]
        return CliRunner().invoke(app, arguments)

    assert (result := predict("scores.csv")).exit_code == 0, result.output
    rows = Path("unfinished-run-1/lyon.csv").read_text().count("\n")
    assert Path("scores.csv").read_text().count("\n") == rows
    assert "would overwrite a ledger" in predict("ledger-2.json").stderr
