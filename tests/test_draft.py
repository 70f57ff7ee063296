import datetime
import tomllib
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import declearn_torchdata as dt
from declearn_torchdata.cli.demo_data import write_demo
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
    columns = {"age": AGES, "y": [0, 1]} | columns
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
        batches.append(next(data.generate_batches(len(rows))))
    model, (x, y, _) = LogisticRegression().fit(*batches[0][:2]), batches[1]
    assert 0.82 < roc_auc_score(y, model.decision_function(x)) < 0.88
    new = dt.read_table(demo.new_patients)
    assert len(new) == 5 and "outcome" not in new[0]
    assert write_demo(tmp_path).new_patients.read_text() == demo.new_patients.read_text()


def test_a_hospitals_export_gives_a_study_that_says_what_it_left_out(demo, tmp_path):
    schema, text, warned = drafted(dt.read_table(demo.exports["lille"]), "STATUT", sites=["a", "b"])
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
    data = dt.TorchDataset(dt.read_table(demo.exports["lille"]), schema=with_days)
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


@pytest.mark.parametrize(
    "columns, person",
    [
        ({"Patient No": range(ROWS), "stay_id": range(100)}, "Patient No"),
        ({"id": range(50), "visit_id": range(ROWS)}, "id"),
        ({"dossier": range(4_000_001, 4_000_080)}, "dossier"),
        ({"id": range(ROWS), "hospital_id": range(20)}, None),
        ({"patient_id": [*range(50), None]}, None),
    ],
)
def test_the_person_is_proposed_or_its_absence_is_said_loudly(columns, person):
    schema, text, warned = drafted(table(**columns))
    assert (schema.get("person"), list(schema["x"])) == (person, ["age"])
    assert ("NO PERSON IS SET" in text) == ("NO PERSON IS SET" in warned) == (person is None)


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
    assert drafted(dt.read_table(file, decimal=","))[0]["x"] == {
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
    assert "'pidnum': an id" in warned and "--person" in warned
