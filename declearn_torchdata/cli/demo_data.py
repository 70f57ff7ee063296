"""The demo's study, and made-up exports with the flaws of real ones. No row is a real patient."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from .. import storage

_PATIENTS = {"lyon": 3000, "lille": 2000, "paris": 4000}
_FRENCH = {
    "patient_id": "IPP",
    "sex": "sexe",
    "cause": "etiologie",
    "bilirubin": "bili_totale",
    "albumin": "albumine",
    "platelets": "plaquettes",
    "admitted": "date_entree",
    "discharged": "date_sortie",
    "outcome": "statut",
}
_CAUSES = {"alcohol": 0.45, "viral": 0.25, "metabolic": 0.26, "autoimmune": 0.03, "wilson": 0.01}
_NOTES = [
    "",
    "Seen in clinic, next visit in {} weeks",
    "Tired for {} days; eats little",
    'Says "much better", home after {} days of rest',
    "Scan booked, family called on ext. 41{}",
]
_STUDY = """\
# Who is at risk of dying within two years of a stay for liver disease?
# Every site holds this same file. The hospitals and their patients are made up.
format = "{format}"
version = {version}

name = "liver"
sites = ["lyon", "lille", "paris"]

[schema]
person = "patient_id"       # a patient is protected with all of their visits

[schema.x]                  # wide ranges from a textbook, never from the exports
age       = {{ range = [18, 100], unit = "years", per = 10 }}
sex       = {{ categories = ["f", "m"] }}
cause     = {{ categories = ["alcohol", "viral", "metabolic"], other = true, missing = "flag" }}
bilirubin = {{ range = [0, 50], unit = "mg/dL", log = true }}
albumin   = {{ range = [1, 6], unit = "g/dL", missing = "flag" }}
platelets = {{ range = [0, 1000], per = 50, missing = "flag", missing_codes = [-999] }}
stay      = {{ days = ["admitted", "discharged"], date_format = "%d/%m/%Y", range = [0, 90] }}

[schema.y]
outcome = {{ classes = ["alive", "dead"] }}
died    = {{ time = "days_followed", event = [1], horizon = 730 }}

[analysis.baseline]         # Table 1
kind = "describe"
x = ["age", "sex", "cause", "bilirubin", "albumin"]
by = "outcome"

[analysis.curves]
kind = "survival"
y = "died"
by = "sex"
times = [180, 365, 730]

[analysis.effects]
kind = "regression"
y = "died"
x = ["age", "sex", "cause", "bilirubin"]

[analysis.risk]
kind = "prediction"
y = "outcome"

[model]
kind = "linear"

[training]
rounds = 10
rows_per_person = 1         # the outcome is a patient's, so each patient counts once
held_out = 0.2              # the share of patients kept aside to measure the model

[privacy]
epsilon = 3.0               # per patient, for all that leaves a site
delta = 1e-5
"""


class Demo(NamedTuple):
    study: Path
    exports: dict[str, Path]
    columns: dict[str, dict[str, str]]  # by site, from the schema's names to the site's
    new_patients: Path


def write_demo(folder: Path) -> Demo:
    """Write the study, each site's export and some new patients: the same files every time."""
    rng = np.random.default_rng(0)
    demo = Demo(
        folder / "study.toml",
        {site: folder / f"{site}.csv" for site in _PATIENTS},
        {site: dict(_FRENCH) if site == "lille" else {} for site in _PATIENTS},
        folder / "new_patients.csv",
    )
    folder.mkdir(parents=True, exist_ok=True)
    demo.study.write_text(_STUDY.format(**storage.header("study")), encoding="utf-8")
    for site, patients in _PATIENTS.items():
        visits = _visits(rng, site[:2].upper(), patients).rename(columns=demo.columns[site])
        visits.to_csv(demo.exports[site], sep=";" if demo.columns[site] else ",", index=False)
    new = (
        _visits(rng, "NEW", 5)
        .drop_duplicates("patient_id")
        .drop(columns=["outcome", "days_followed", "died"])
    )
    new.to_csv(demo.new_patients, index=False)
    return demo


def _visits(rng: np.random.Generator, prefix: str, patients: int) -> pd.DataFrame:
    """A patient's hidden severity shows, blurred, in each visit's measures and in the outcome."""
    severity = rng.normal(rng.normal(0, 0.15), 1, patients)
    age = rng.normal(58, 12, patients).clip(19, 92)
    sex = rng.choice(["F", "M"], patients, p=[0.4, 0.6])
    cause = rng.choice(list(_CAUSES), patients, p=list(_CAUSES.values()))
    risk = 2.2 * severity + 0.05 * (age - 58) + 0.3 * (sex == "M") + 0.6 * (cause == "alcohol")
    died = risk + rng.logistic(size=patients) > 1.5

    who = np.repeat(np.arange(patients), rng.geometric(0.5, patients).clip(max=8))
    rows = len(who)

    def measured(weight: float) -> np.ndarray:
        return weight * severity[who] + rng.normal(0, (1 - weight**2) ** 0.5, rows)

    def lacking(values: np.ndarray, share: float, mark: object = None) -> pd.Series:
        return pd.Series(values).mask(rng.random(rows) < share, mark)

    waits = pd.Series(rng.integers(45, 200, rows)).groupby(who).cumsum().to_numpy()
    admitted = np.datetime64("2018-01-01") + rng.integers(0, 900, patients)[who] + waits
    stay = np.exp(1.5 + 0.6 * measured(0.4)).astype(int)
    ids = rng.choice(10**6, patients, replace=False)
    visits = pd.DataFrame(
        {
            "patient_id": [f"{prefix}{number:06d}" for number in ids[who]],
            "admitted": pd.DatetimeIndex(admitted).strftime("%d/%m/%Y"),
            "discharged": pd.DatetimeIndex(admitted + stay).strftime("%d/%m/%Y"),
            "age": (age[who] + waits / 365).astype(int),
            "sex": sex[who],
            "cause": lacking(cause[who], 0.04),
            "bilirubin": np.exp(0.5 + 0.9 * measured(0.8)).round(1),
            "albumin": lacking((3.5 - 0.5 * measured(0.7)).round(1), 0.08),
            "platelets": lacking(np.exp(5.1 - 0.4 * measured(0.5)).astype(int), 0.05, -999),
            "note": list(map(str.format, rng.choice(_NOTES, rows), rng.integers(2, 40, rows))),
            "outcome": np.where(died, "dead", "alive")[who],
        }
    )
    days = np.random.default_rng(patients).beta(1, 1 + np.exp(risk / 4).clip(0, 3))[who] * 730
    return visits.assign(
        days_followed=np.where(died[who], days, 730).astype(int), died=died[who] * 1
    )
