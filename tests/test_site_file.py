"""A site's own file and linked tables in the commands, and the file that inspect proposes."""

import io
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from test_cli import run

import declearn_torchdata as dt
from declearn_torchdata.errors import DataError
from declearn_torchdata.study.file import read_study
from declearn_torchdata.study.site_file import read_site_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STUDY = """
name = "kidney"
sites = ["lyon", "lille"]
privacy.epsilon = 100
training.rounds = 1
[schema]
person = "pid"
cohort = { keep = ["age >= 18", "ward != 'ICU'"], row = { first = "admitted" } }
y.outcome = { classes = ["alive", "dead"] }
[schema.x]
age = { years = ["born", "admitted"], range = [0, 100] }
sex = { categories = ["f", "m"] }
crea = { table = "labs", column = "value", where = "test == 'crea'", take = "max", range = [0, 20] }
"""
LILLE = """
[read]
decimal = ","
encoding = "cp1252"
[tables]
labs = "bio.csv"
[fields]
sex = { column = "Sexé", values = { H = "m" } }
admitted.date_format = "%d.%m.%Y"
labs.pid = "IPP"
labs.value = { column = "valeur", factor = 0.01 }
"""
LYON = ["lyon.csv", "--study", "study.toml", "--table", "labs=labs.csv"]
BARE = ["lille/stays.csv", "--study", "study.toml"]
OWN = [*BARE, "--site-file", "lille/site.toml"]


@pytest.fixture(autouse=True)
def stays(tmp_path, monkeypatch):
    """Both sites have the same patients, each in its own spelling."""
    monkeypatch.chdir(tmp_path)
    rng, size = np.random.default_rng(0), 120
    stays = pd.DataFrame({"pid": rng.integers(0, 60, size)})
    stays["born"] = [f"{1950 + pid}-01-01" for pid in stays.pid]
    stays["admitted"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(size), "D")
    for name, levels in {"sex": "f m", "ward": "ICU med med", "outcome": "alive dead"}.items():
        stays[name] = rng.choice(levels.split(), size)
    labs = pd.DataFrame({"pid": range(60), "test": "crea", "value": rng.integers(1, 40, 60) / 8})
    stays.to_csv("lyon.csv", index=False)
    labs.to_csv("labs.csv", index=False)
    Path("lille").mkdir()
    french = {"index": False, "sep": ";", "decimal": ",", "encoding": "cp1252"}
    own = stays.replace({"m": "H"}).rename(columns={"sex": "Sexé"})
    own.to_csv("lille/stays.csv", date_format="%d.%m.%Y", **french)
    own = labs.assign(value=labs.value * 100).rename(columns={"pid": "IPP", "value": "valeur"})
    own.to_csv("lille/bio.csv", **french)
    Path("study.toml").write_text(STUDY)
    Path("lille/site.toml").write_text(LILLE, "utf-8")
    return stays


def ok(*words):
    assert (result := run(*words)).exit_code == 0, result.output
    return result.stdout


def refused(*words):
    assert (result := run(*words)).exit_code == 1, result.output
    return result


def test_a_site_with_its_file_shows_what_a_clean_one_does(stays):
    shown = ok("inspect", *LYON)
    assert ok("inspect", *OWN) == shown
    assert ok("inspect", *OWN, "--json") == ok("inspect", *LYON, "--json")
    adults = stays[stays.pid <= 52]
    left = adults[adults.ward != "ICU"]
    everyone, grown, kept = (frame.pid.nunique() for frame in (stays, adults, left))
    assert f"age >= 18: removes {everyone - grown}, leaves {grown}\n" in shown
    assert f"ward != 'ICU': removes {grown - kept}, leaves {kept}\n" in shown
    assert f"by admitted: leaves out {len(left) - kept} of {len(left)} rows\n" in shown


def test_flags_win_over_the_file_key_by_key():
    shown = ok("inspect", *OWN)
    Path("lille/bio.csv").rename("moved.csv")
    wrong = LILLE.replace('"Sexé"', '"ward"').replace("cp1252", "utf-16")
    Path("lille/site.toml").write_text(wrong)
    flags = ["--columns", "SEX=Sexé", "--encoding", "cp1252", "--table", "labs=moved.csv"]
    assert ok("inspect", *OWN, *flags) == shown
    assert "is not utf-8" in refused("inspect", *OWN, *flags, "--encoding", "utf-8").output


def test_a_table_has_its_own_reading_options():
    own = LILLE.replace('"bio.csv"', '{ file = "../labs.csv", decimal = "." }')
    Path("lille/site.toml").write_text(own.partition("labs.pid")[0], "utf-8")
    assert ok("inspect", *OWN) == ok("inspect", *LYON)
    Path("labs.csv").write_text("Results\n" + Path("labs.csv").read_text())
    result = refused("inspect", *LYON)
    assert "under [tables]" in result.stderr
    assert tomllib.loads(result.stdout)["tables"] == {"labs": {"file": "labs.csv", "skip_rows": 1}}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[field]", "Did you mean 'fields'"),
        ("read = 1", "read must be a table"),
        ("version = 2", "upgrade"),
        ("read.decimel = ','", r"\[read\]: .*Did you mean 'decimal'"),
        ("read.units_row = 'no'", "units_row must be"),
        ("read.numeric = 'age'", "numeric must be a list"),
        ("read.sep = ';;'", "one character"),
        ("tables.lab = 'a.csv'", "no such table. It has: 'labs'"),
        ("tables.labs.sep = ','", "must be a path"),
        ("fields.sx.column = 'a'", "'sx'. The closest names are: 'sex'"),
        ("fields.labs.valeu = 'a'", "closest names are: 'labs.value'"),
        ("fields.sex = ['a']", "column must be"),
        ("fields.crea.factor = '2'", "factor must be a number"),
        ("fields.sex = 'a'\nfields.SEX = 'b'", "given twice"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(text, words):
    Path("own.toml").write_text(text)
    with pytest.raises(DataError, match=f"In 'own.toml', .*{words}"):
        read_site_file("own.toml", read_study("study.toml").schema)


def test_a_study_runs_and_predicts_through_the_file_and_never_sends_it():
    own = ["--site-file", "lille:lille/site.toml", "--table", "lyon:labs=labs.csv"]
    ok("simulate", "lyon.csv", *BARE, *own)
    written = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert b"kidney" in written and b"valeur" not in written and b"bio.csv" not in written
    clean = dt.predict("run", "lyon.csv", tables={"labs": "labs.csv"})
    words = ["predict", "run", "lille/stays.csv", "--site-file", "lille/site.toml"]
    for scores in (
        pd.read_csv(io.StringIO(ok(*words))),
        dt.predict("run", "lille/stays.csv", site_file="lille/site.toml"),
        dt.load_run("run").predict("lille/stays.csv", site_file="lille/site.toml"),
    ):
        np.testing.assert_allclose(scores.p_dead, clean.p_dead, rtol=1e-5)
    for file in ("lille/site.toml", "lille/bio.csv"):
        before = Path(file).read_bytes()
        assert "would overwrite" in refused(*words, "--out", file).output
        assert Path(file).read_bytes() == before


def test_run_study_takes_files_and_one_export_is_dealt_with_its_tables():
    Path("study.toml").write_text(STUDY + '[analysis.all]\nkind = "describe"')
    files = dict.fromkeys(["lyon", "lille"], "lille/site.toml")
    both = dt.run_study("study.toml", dict.fromkeys(files, "lille/stays.csv"), site_files=files)
    ok("simulate", *OWN)
    persons = [
        one.results["all"].query("measure == 'persons'").estimate.item()
        for one in (both, dt.load_run("run"))
    ]
    assert persons[0] == pytest.approx(2 * persons[1], abs=6)
    assert "Leave out 'lille:'" in refused("simulate", *OWN, "--table", "lille:labs=a").output


def test_the_proposed_file_fits_once_it_is_filled_in():
    flags = ["--table", "labs=lille/bio.csv", "--columns", "labs.pid=IPP"]
    result = refused("inspect", *BARE, *flags)
    assert result.output.startswith("Error: ") and "outside [0, 20]" in result.stdout
    assert tomllib.loads(result.stdout)["fields"]["sex"]["values"] == {"H": "FILL IN"}
    (path := Path("own.toml")).write_text(result.stdout, "utf-8")
    assert refused("inspect", *BARE, "--site-file", path).stdout.count('H = "FILL IN"') == 1
    filled = result.stdout.replace('"FILL IN"', '"m"')
    path.write_text(filled, "utf-8")
    assert "is a factor needed" in ok("inspect", *BARE, "--site-file", path)
    path.write_text(filled + "crea.factor = 0.01", "utf-8")
    assert ok("inspect", *BARE, "--site-file", path) == ok("inspect", *LYON)


@pytest.mark.parametrize(
    ("day", "proposed"),
    [("25/03/2020", "%d/%m/%Y"), ("03/25/2020", "%m/%d/%Y"), ("04/03/2020", ""), ("25.03.20", "")],
)
def test_a_date_format_goes_in_the_sites_file_and_only_if_it_is_certain(stays, day, proposed):
    stays.assign(admitted=day).to_csv("lyon.csv", index=False)
    result = refused("inspect", *LYON)
    fields = tomllib.loads(result.stdout)["fields"]
    assert fields == ({"admitted": {"date_format": proposed}} if proposed else {})
    assert "--site-file" in result.stderr and "schema" not in result.stderr


def test_neither_the_person_nor_a_shared_word_makes_a_guess(stays):
    Path("study.toml").write_text(STUDY.replace("born", "birth_date_local"))
    names = {"pid": "pid_stay", "born": "exit_date_local", "ward": "WARD_NAME"}
    stays.rename(columns=names).to_csv("lyon.csv", index=False)
    text = refused("inspect", *LYON).stdout
    assert tomllib.loads(text)["fields"] == {"ward": {"column": "WARD_NAME"}}
    assert '# pid = "FILL IN"' in text


def test_odd_spellings_stay_text_in_the_proposal(stays):
    odd = ['a"b\\', "x.y", "\x1b[2J", "1.5", "é\nb"]
    stays.assign(sex=odd * 24).to_csv("lyon.csv", index=False)
    text = refused("inspect", *LYON).stdout
    assert "\x1b" not in text and list(tomllib.loads(text)["fields"]["sex"]["values"]) == odd
