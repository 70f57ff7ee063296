import datetime
import tomllib
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import declearn_torchdata as dt
from declearn_torchdata.cli.demo_data import write_demo
from declearn_torchdata.cli.main import app
from declearn_torchdata.errors import DataError, OptionError
from declearn_torchdata.study.draft.file import draft
from declearn_torchdata.study.file import read_study, study_of

ROWS = 200
NORMAL = np.random.default_rng(0).normal(size=ROWS)
AGES = (55 + 10 * NORMAL).round(1).tolist()


def drafted(rows, y="y", **options):
    """Return the schema, the text and the warnings of a draft, which must serve its own data."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        text = draft(dt.Pipe(rows), y, name="test", **options)
        warned = "\n".join(str(warning.message) for warning in caught)
        schema = study_of(tomllib.loads(text)).schema
        dt.TorchDataset(rows, schema=schema, columns=options.get("columns"))
    table = schema.to_dict()
    for entry in table["x"].values():
        if entry["missing"] == "fill":  # as for every feature that has no gap here
            del entry["missing"]
    return table, text, warned


def table(**columns):
    columns = {"age": AGES, "y": [0, 1, 1, 0, 0]} | columns
    return {name: (list(values) * ROWS)[:ROWS] for name, values in columns.items()}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo"))


def test_the_made_up_exports_fit_their_study_and_can_be_learnt(demo, tmp_path):
    schema, batches = read_study(demo.study).schema, []
    for site, persons in {"lyon": 3000, "lille": 2000, "paris": 4000}.items():
        rows = dt.read_table(demo.exports[site])
        data = dt.TorchDataset(rows, schema=schema, columns=demo.columns[site])
        assert data.get_data_specs().n_samples == persons < len(rows)
        x, y, _ = next(data.generate_batches(len(rows)))
        batches.append((x, y[0]))
    model, (x, y) = LogisticRegression().fit(*batches[0]), batches[1]
    assert 0.82 < roc_auc_score(y, model.decision_function(x)) < 0.88
    new = dt.read_table(demo.new_patients)
    assert len(new) == 5 and "outcome" not in new[0]
    assert write_demo(tmp_path).new_patients.read_text() == demo.new_patients.read_text()


def test_a_hospitals_export_gives_a_study_that_says_what_it_left_out(demo, tmp_path):
    rows, later = dt.read_table(demo.exports["lille"]), ["days_followed", "died"]
    schema, text, warned = drafted(rows, "STATUT", sites=["a", "b"], exclude=later)
    (file := tmp_path / "study.toml").write_text(text)
    assert read_study(file).sites == ["a", "b"]
    assert schema["person"] == "IPP"
    assert " ".join(schema["x"]) == "age sexe etiologie bili_totale albumine plaquettes"
    assert schema["x"]["bili_totale"]["log"] and "log" not in schema["x"]["age"]
    assert schema["y"] == {"statut": {"classes": ["alive", "dead"]}}
    comments = text.replace("\n# ", " ")
    for said in ["'date_entree': a date", "'note': free text", "[-999]", "with public ones"]:
        assert said in comments and said in warned
    with_days = study_of(tomllib.loads(text.replace("# days = ", "days = "))).schema
    data = dt.TorchDataset(rows, schema=with_days)
    assert "days" in data.get_data_specs().feature_names


@pytest.mark.parametrize(
    "values, entry",
    [
        (["F", "m", "f ", "F"], {"categories": ["F", "m"]}),
        ([1, 2, 3, None], {"categories": [1, 2, 3], "missing": "flag"}),
        (["none", "light", "?"], {"categories": ["light", "none"], "missing": "flag"}),
        (["yes", ""], {"categories": ["yes"], "missing": "flag"}),
        (["01", "02", "13"], {"categories": ["01", "02", "13"]}),
        (["a", "b"] * 99 + ["Kuru"] * 2, {"categories": ["a", "b"], "other": True}),
        (AGES, {"range": [20, 80]}),
        ([-age for age in AGES[1:]] + [np.inf], {"range": [-80, -20], "missing": "flag"}),
        (AGES[2:] + [-999] * 2, {"range": [20, 80]}),
        (
            [*map(str, AGES[2:]), "?", "ND"],
            {"range": [20, 80], "missing": "flag", "missing_codes": ["?", "ND"]},
        ),
    ],
)
def test_a_column_gets_the_entry_that_fits_it(values, entry):
    assert drafted(table(c=values))[0]["x"]["c"] == entry


@pytest.mark.parametrize(
    "values, why",
    [
        ([3], "constant"),
        (["", "NA"], "empty"),
        (range(ROWS), "an id"),
        ([f"X{n:05d}" for n in range(ROWS)], "an id"),
        ([f"Seen {n} times" for n in range(ROWS)], "free text"),
        (["2024-01-31T10:00:00", "2024-02-01"], "a date"),
        ([20240131, 20231201], "a date"),
        ([datetime.date(2024, 1, 31), None], "a date"),
        ([[1, 2], [3, 4]], "its name is repeated, or it does not hold one value"),
        ([str(age).replace(".", ",") for age in AGES], "a number with a decimal comma"),
    ],
)
def test_a_column_that_cannot_be_a_feature_is_left_out_with_its_reason(values, why):
    schema, text, warned = drafted(table(c=values))
    assert list(schema["x"]) == ["age"]
    assert f"'c': {why}" in text and f"'c': {why}" in warned


def test_a_value_is_rare_if_few_persons_have_it_however_many_rows():
    rows = table(who=np.arange(ROWS) // 10, c=["Kuru"] * 10 + ["flu"] * 190)
    schema, text, _ = drafted(rows, person="who")
    assert schema["x"]["c"] == {"categories": ["flu"], "other": True}
    assert "Kuru" not in text


def draws(values, size=ROWS):
    return np.random.default_rng(len(values)).choice(values, size).tolist()


WHO = np.arange(ROWS) // 4  # each patient has two stays of two rows
PATIENTS, STAYS = 10_000_019 + 7919 * WHO, 20_000_003 + 104_729 * (np.arange(ROWS) // 2)
SERIAL = 141_168 + 37 * np.arange(ROWS)
LAYOUTS = {  # the person, the columns of codes, the quantities, and all the columns
    "eICU": (
        "uniquepid",
        "unitvisitnumber",
        "admissionweight",
        {
            "patientunitstayid": SERIAL,
            "patienthealthsystemstayid": STAYS,
            "hospitalid": WHO % 13 + 56,
            "wardid": WHO // 2 + 80,
            "unitvisitnumber": [1, 2],
            "admissionweight": AGES,
            "uniquepid": [f"00{n % 7}-{100 + 37 * n}" for n in WHO],
        },
    ),
    "MIMIC": (
        "SUBJECT_ID",
        "ITEMID ICD9_CODE",
        "LOS",
        {
            "ROW_ID": range(ROWS),
            "SUBJECT_ID": PATIENTS,
            "HADM_ID": STAYS,
            "ICUSTAY_ID": SERIAL,
            "ITEMID": draws(range(50_800, 50_812)),
            "ICD9_CODE": draws([4019, 4280, 42731, 5849]),
            "LOS": AGES,
        },
    ),
    "OMOP person": (
        "person_id",
        "gender_concept_id race_concept_id",
        "year_of_birth",
        {
            "person_id": range(ROWS),
            "gender_concept_id": [8507, 8532],
            "year_of_birth": draws(range(1930, 2000)),
            "race_concept_id": draws([0, 8515, 8516, 8527]),
            "location_id": draws(range(150)),
            "provider_id": draws(range(120)),
            "care_site_id": draws(range(4)),
            "person_source_value": SERIAL,
        },
    ),
    "OMOP visit_occurrence": (
        "person_id",
        "visit_concept_id",
        "",
        {
            "visit_occurrence_id": SERIAL,
            "person_id": WHO,
            "visit_concept_id": draws([9201, 9202, 9203, 581477]),
            "preceding_visit_occurrence_id": [n if n % 4 else None for n in range(ROWS)],
        },
    ),
    "REDCap": (
        "record_id",
        "redcap_event_name race___1",
        "num_medications",
        {
            "record_id": WHO + 1,
            "redcap_event_name": ["baseline_arm_1", "month_6_arm_1"],
            "race___1": [0, 1, 1],
            "num_medications": draws(range(25)),
        },
    ),
    "French": (
        "N° patient",
        "Code postal DP",
        "durée séjour",
        {
            "N° séjour": STAYS,
            "N° patient": PATIENTS,
            "Code postal": draws([59000, 59100, 62300]),
            "DP": draws(["I214", "J189", "K703"]),
            "durée séjour": draws(range(40)),
        },
    ),
    "German": (
        "Patienten-Nr.",
        "PLZ",
        "Geburtsgewicht",
        {
            "Fallnummer": STAYS,
            "Patienten-Nr.": PATIENTS,
            "PLZ": draws([10115, 20095, 80331]),
            "Geburtsgewicht": draws(range(2000, 4500)),
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_codes_and_quantities_are_told_apart(layout):
    person, codes, quantities, columns = LAYOUTS[layout]
    schema = drafted({name: table(**columns)[name] for name in [*columns, "y"]})[0]
    assert schema["person"] == person
    for key, names in {"categories": codes, "range": quantities}.items():
        assert " ".join(name for name, entry in schema["x"].items() if key in entry) == names


@pytest.mark.parametrize(
    "columns",
    [
        {"id": range(50), "visit_id": range(ROWS)},
        {"dossier": range(4_000_001, 4_000_080)},
        {"hadm_id": SERIAL},
        {"patient_id": [*range(50), None]},
        {"patient_id": SERIAL, "hash": [f"{n * 7919:x}f0" for n in PATIENTS]},
        {"patient_id": range(50), "subject_id": range(49)},
    ],
)
def test_the_user_chooses_where_the_person_is_in_doubt(columns):
    with pytest.raises(DataError, match="not clear which column") as refusal:
        drafted(table(**columns))
    assert all(repr(name) in str(refusal.value) for name in columns)
    schema, _, warned = drafted(table(**columns), person=False)
    assert (schema.get("person"), list(schema["x"])) == (None, ["age"])
    assert "NO PERSON" not in warned


def test_of_two_ids_of_patients_the_one_that_holds_the_other_is_the_person():
    assert drafted(table(patient_id=STAYS, mrn=PATIENTS))[0]["person"] == "mrn"


def test_a_table_with_no_hint_of_a_person_is_drafted_with_a_warning():
    schema, text, warned = drafted(table(id=range(ROWS), hospital_id=range(20), pt=AGES))
    assert (schema.get("person"), list(schema["x"])) == (None, ["age", "pt"])
    assert "NO PERSON IS SET" in text and "NO PERSON IS SET" in warned


def command(tmp_path, rows, *words):
    pd.DataFrame(rows).to_csv(file := tmp_path / "export.csv", index=False)
    return CliRunner().invoke(app, ["draft", str(file), "--y", "y", *words])


def test_the_refusal_names_flags_that_work(tmp_path):
    rows = table(stay_id=STAYS)
    refusal = command(tmp_path, rows)
    assert refusal.exit_code and "--person" in refusal.stderr and "--no-person" in refusal.stderr
    assert "person" not in tomllib.loads(command(tmp_path, rows, "--no-person").stdout)["schema"]
    assert "either" in command(tmp_path, rows, "--no-person", "--person", "stay_id").stderr


@pytest.mark.parametrize("values", [["Y", ""], ["1", ""], ["Y", "", "NA"]])
def test_an_outcome_that_is_marked_or_blank_has_two_classes(tmp_path, values):
    schema = study_of(tomllib.loads(command(tmp_path, table(y=values)).stdout)).schema
    with warnings.catch_warnings(action="ignore"):
        data = dt.TorchDataset(dt.read_table(tmp_path / "export.csv"), schema=schema)
    assert next(data.generate_batches(6))[1].tolist() == [1, 0] * 3


@pytest.mark.parametrize("mark", ".,")
def test_censored_cells_count_as_their_bound(tmp_path, mark):
    cells = [*map(str, AGES[10:]), "<0.5", "<1", "≤2", "> 89", ">=95", ">99.5", "ND"]
    rows = pd.DataFrame(table(c=[cell.replace(".", mark) for cell in cells]))
    rows.to_csv(file := tmp_path / "a.csv", index=False, sep=";", decimal=mark)
    entry = drafted(dt.read_table(file, decimal=mark))[0]["x"]["c"]
    assert entry == {
        "range": [0, 120],
        "censored": True,
        "missing": "flag",
        "missing_codes": ["ND"],
    }


def test_bands_are_categories_and_not_censored_numbers():
    assert list(drafted(table(c=["<40", "40-60", ">60"]))[0]["x"]["c"]) == ["categories"]


def test_a_birth_date_gives_the_age_at_the_start():
    dates = {"date_sortie": ["25/01/2021"], "Date de naissance": ["25/01/1950", "25/01/1980"]}
    rows = table(**dates, date_entree=["25/01/2020"])
    assert "years" not in drafted(rows)[0]["x"]["age"]
    del rows["age"]
    assert drafted(rows)[0]["x"]["age"] == {
        "years": ["Date de naissance", "date_entree"],
        "date_format": "%d/%m/%Y",
        "range": [0, 120],
    }


def test_paths_to_images_are_offered_in_a_comment():
    _, text, _ = drafted(table(scan=[f"scans/{n}.PNG" for n in range(ROWS)]))
    assert '\n# scan = { image = true, encoder = "facebook/dinov2-small", size = [224, 224]' in text


def test_columns_are_renamed_and_excluded_in_any_letter_case():
    rows = table(ANS=AGES, IPP=range(50), leak=[0, 1])
    columns = {"years": "ans", "patient": "IPP", "died": "Y"}
    schema, _, warned = drafted(rows, "Died", person="ipp", exclude=["LEAK"], columns=columns)
    assert (schema["person"], *schema["x"], *schema["y"]) == ("patient", "age", "years", "died")
    assert "leak" not in warned


def test_a_target_gets_classes_or_a_range_and_is_never_filled():
    assert drafted(table(y=[2, 4, None]))[0]["y"]["y"] == {"classes": [2, 4], "missing": "drop"}
    assert drafted(table(y=[None, *AGES]))[0]["y"]["y"] == {"range": [20, 80], "missing": "drop"}
    assert "could identify" in drafted(table(y=["rare"] + ["a", "b"] * 100))[2]


@pytest.mark.parametrize("load", [load_breast_cancer, load_diabetes, load_wine])
def test_ranges_of_public_tables_lie_beyond_their_extremes(load):
    frame = load(as_frame=True).frame
    features = drafted(frame, "target")[0]["x"]
    assert list(features) == list(frame)[:-1]
    for name in features.keys() - {"sex"}:
        low, high = features[name]["range"]
        assert (low == 0 or low < frame[name].min()) and high > frame[name].max()


def test_odd_names_and_values_stay_text():
    odd = ['a"b\\', "x\n[privacy]\nepsilon = 99", "a.b", "\x1b[2J\x7f", "é\u2028", "{y}"]
    rows = table(**dict.fromkeys(odd, odd), **{f"{name} 2": [1] for name in odd})
    schema, text, warned = drafted(rows)
    assert list(schema["x"]) == ["age", *odd]
    assert sorted(schema["x"]["a.b"]["categories"]) == sorted(value.strip() for value in odd)
    assert (text + warned).replace("\n", "").isprintable()


def test_a_messy_file_is_served_by_its_draft(tmp_path):
    lines = [f"{n};{age};{n % 3},5;1;2;{n % 2}".replace(".", ",") for n, age in enumerate(AGES)]
    (file := tmp_path / "a.csv").write_text("\n".join([";age;dose;b;b;y", *lines, "0;?;ND;1;2;"]))
    assert drafted(dt.read_table(file, decimal=","), person=False)[0]["x"] == {
        "age": {"range": [20, 80], "missing": "flag"},
        "dose": {"range": [0, 3], "missing": "flag", "missing_codes": ["ND"]},
    }


WORDS = ["", "?", "none", "-", "NA", "1", "1.0", "01", "2", "true", "a", "A ", "inf", "1e999", "<5"]


@settings(max_examples=50)
@given(st.lists(st.sampled_from(WORDS) | st.floats().map(str), min_size=1, max_size=14))
def test_whatever_a_column_holds_the_draft_serves_it(values):
    schema, text, _ = drafted(table(c=values))
    assert "c" in schema["x"] or "# - 'c': " in text or schema["person"] == "c"


@pytest.mark.parametrize(
    "rows, options, error, message",
    [
        (table(), {"y": "z"}, DataError, "no column 'z'"),
        (table(y=[1, None]), {}, DataError, "fill the gaps"),
        (table(y=[1]), {}, DataError, "'y' cannot be the target: constant"),
        (table(y=[f"t {n}" for n in range(99)]), {}, DataError, "different texts"),
        (table(), {"exclude": ["age"]}, DataError, "No column can be a feature"),
        (table(), {"person": "y"}, OptionError, "both the target and the person"),
        (table(who=[1, None]), {"person": "who"}, DataError, "sample 1 has no id"),
        (table(), {"sites": ["a/b"]}, OptionError, "sites must be"),
    ],
)
def test_a_draft_that_could_not_work_is_refused(rows, options, error, message):
    with pytest.raises(error, match=message):
        drafted(rows, **options)


def test_true_and_one_are_drafted_as_one_value():
    assert drafted(table(flag=["True", "False", 1, 0]))[0]["x"]["flag"] == {"categories": [0, 1]}


def test_whole_numbers_that_never_repeat_are_an_id_if_their_name_suggests_it():
    serial = np.random.default_rng(0).permutation(ROWS) ** 2 + 7
    rows = table(pidnum=serial, caseno=serial, cost=serial, lipid=serial / 8, acid=serial % 97)
    schema, _, warned = drafted(rows)
    assert list(schema["x"]) == ["age", "cost", "lipid", "acid"]
    assert "'caseno': an id" in warned and schema["person"] == "pidnum"


@pytest.mark.parametrize(
    "columns",
    [{"id": PATIENTS}, {"study_id": PATIENTS}, {"patient_id": SERIAL, "household_id": PATIENTS}],
)
def test_a_plain_persons_id_needs_no_flag(columns):
    assert drafted(table(**columns))[0]["person"] == next(iter(columns))


def test_a_column_that_repeats_the_outcome_is_left_out_with_its_time(demo):
    schema, text, _ = drafted(dt.read_table(demo.exports["lyon"]), "outcome")
    assert not {"died", "days_followed"} & set(schema["x"]) and "sex" in schema["x"]
    assert "'died': an outcome under another name" in text


def test_a_drafted_time_to_an_event_has_a_model():
    text = drafted(table(time=range(4, 204), death=[0, 0, 1]), "death", exclude="y")[1]
    assert tomllib.loads(text)["analysis"]["model"] == {"kind": "prediction", "y": "death"}
