"""Write a made-up OMOP export into the folder omop. docs/topics/cohort.md studies it."""

from pathlib import Path

import numpy as np
import pandas as pd

PERSONS, VISITS, MEASUREMENTS = 2000, 4000, 12000
FEMALE, MALE, INPATIENT, OUTPATIENT, DIED = 8532, 8507, 9201, 9202, 4216643
CREATININE, SODIUM = 3016723, 3019550
rng = np.random.default_rng(0)

person = pd.DataFrame({"person_id": np.arange(PERSONS)})
person["gender_concept_id"] = rng.choice([FEMALE, MALE], PERSONS)
person["year_of_birth"] = rng.integers(1930, 2012, PERSONS)
usual_creatinine = rng.lognormal(0, 0.5, PERSONS)

visit = pd.DataFrame({"visit_occurrence_id": np.arange(VISITS)})
visit["person_id"] = who = rng.integers(0, PERSONS, VISITS)
visit["visit_concept_id"] = rng.choice([INPATIENT, OUTPATIENT], VISITS, p=[0.7, 0.3])
visit["visit_start_date"] = start = np.datetime64("2020-01-01") + rng.integers(0, 1400, VISITS)
risk = usual_creatinine[who] * (2030 - person["year_of_birth"].to_numpy()[who]) / 300
visit["discharged_to_concept_id"] = np.where(rng.random(VISITS) < risk, DIED, 0)

during, is_sodium = rng.integers(0, VISITS, MEASUREMENTS), rng.random(MEASUREMENTS) < 0.4
creatinine = usual_creatinine[who[during]] * rng.lognormal(0, 0.1, MEASUREMENTS)
measurement = pd.DataFrame({"person_id": who[during]})
measurement["measurement_concept_id"] = np.where(is_sodium, SODIUM, CREATININE)
measurement["measurement_date"] = start[during] + rng.integers(-1, 3, MEASUREMENTS)
values = np.where(is_sodium, rng.normal(140, 3, MEASUREMENTS), creatinine)
measurement["value_as_number"] = values.round(2)

(folder := Path("omop")).mkdir(exist_ok=True)
person.to_csv(folder / "person.csv", index=False)
visit.to_csv(folder / "visit_occurrence.csv", index=False)
measurement.to_csv(folder / "measurement.csv", index=False)
