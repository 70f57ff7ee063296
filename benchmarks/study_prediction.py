"""A linear model's calibration at new sites, and the coverage of a prediction's intervals."""

import importlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

from declearn_torchdata.study.run_folder import save_model

from .harness import Result, Unavailable
from .study import dealt, run
from .study_effects import Table, read

PERSONS, RUNS, COVERAGE_RUNS = 20_000, 10, 300
# No constant was tuned on these tables.
TABLES = [
    Table("DAAG/nassCDS", "odds", "dead == 'dead'", "dvcat airbag seatbelt frontal sex ageOFocc"),
    Table("COUNT/rwm", "odds", "docvis > 0", "age educ hhninc"),
    Table("AER/CPS1988", "odds", "wage > 800", "education experience ethnicity smsa region"),
    Table("AER/CPSSW8", "odds", "earnings > 25", "gender age region education"),
    Table("AER/Fertility", "odds", "morekids == 'yes'", "age afam hispanic other work"),
]


def made_up(features, intercept):
    draws = np.random.default_rng(0)
    x = draws.normal(size=(10 * PERSONS, features))
    weights = draws.normal(size=features)
    risks = special.expit(intercept + 1.3 * x @ weights / np.linalg.norm(weights))
    rows = pd.DataFrame(50 + 10 * x).add_prefix("x")
    schema = {"x": {name: {"range": [0, 200]} for name in rows}, "y": {"y": {"classes": [0, 1]}}}
    rows["y"] = (draws.random(len(rows)) < risks) * 1
    return f"made-up, {features} numbers, {rows.y.mean():.0%} events", rows, schema


def calibration():
    try:
        import statsmodels.api as sm
    except ImportError:
        raise Unavailable("install statsmodels") from None
    cases = [made_up(5, -1), made_up(10, -3.8), made_up(30, -2)]
    for name, rows, schema in cases + [(table.source, *read(table)) for table in TABLES]:
        slopes, errors = [], []
        for seed in range(RUNS):
            shuffled = rows.sample(frac=1, random_state=seed)
            trained, apart = shuffled[:PERSONS], shuffled[PERSONS : 6 * PERSONS]
            with tempfile.TemporaryDirectory() as folder:
                risks = (done := run(schema, 1, dealt(trained))).predict(apart).p_1
                save_model(Path(folder), done._study, done.module)  # a report is slow to draw
                analysis = {"new": {"kind": "validation", "model": folder}}
                found = run(schema, 1, dealt(apart[:PERSONS]), analysis=analysis).results["new"]
            logits = sm.add_constant(special.logit(risks.clip(1e-9, 1 - 1e-9)))
            slopes.append(sm.Logit(apart.y, logits).fit(disp=0).params.iloc[1])
            errors.append(found.set_index("measure").estimate["calibration_slope"] - slopes[-1])
        work = f"{name}: {PERSONS:,} persons at 4 sites, ε=1"
        measure = "calibration slope at new sites"
        yield Result(work, f"{measure}, median run", np.median(slopes), 0.9, 1.1)
        yield Result(work, f"{measure}, farthest run", max(slopes, key=lambda s: abs(s - 1)))
        yield Result(work, "median error of a validation's slope", np.nanmedian(np.abs(errors)))


def coverage():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    try:
        tests = importlib.import_module("test_evaluation")
    except ImportError:
        raise Unavailable("install pytest, statsmodels and lifelines") from None
    for kind, persons, base, epsilon in [
        ("classes", 20_000, -3, 1),
        ("classes", 5000, -3, 2),
        ("classes", 1000, -1, 10),
        ("time", 4000, -1.5, 3),
        ("count", 3000, -1, 3),
    ]:
        held = tests.coverage(tests.trials(kind, persons, base, epsilon, COVERAGE_RUNS, 2_000_000))
        work = f"{kind}: {persons:,} persons at 3 sites, ε={epsilon}"
        yield from (Result(work, f"coverage of {name}", one, 0.92) for name, one in held.items())


def coverage_on_a_real_table():
    """The persons kept apart are the population, from which each validation draws its own."""
    try:
        import statsmodels.api as sm
        from sklearn import metrics
    except ImportError:
        raise Unavailable("install statsmodels and scikit-learn") from None
    rows, schema = read(table := TABLES[0])
    trained = rows.sample(PERSONS, random_state=0)
    apart, held = rows.drop(trained.index), []
    risks = (done := run(schema, 1, dealt(trained))).predict(apart).p_1
    fit = sm.Logit(apart.y, sm.add_constant(special.logit(risks))).fit(disp=0)
    true = pd.Series(
        {
            "auc": metrics.roc_auc_score(apart.y, risks),
            "brier": metrics.brier_score_loss(apart.y, risks),
            "observed_expected": apart.y.sum() / risks.sum(),
            "calibration_slope": fit.params.iloc[1],
        }
    )
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), done._study, done.module)
        analysis = {"new": {"kind": "validation", "model": folder}}
        for seed in range(COVERAGE_RUNS):
            sites = dealt(apart.sample(frac=1, replace=True, random_state=seed))
            found = run(schema, 1, sites, analysis=analysis).results["new"].set_index("measure")
            held.append(true.between(found.low[true.index], found.high[true.index]))
    work = f"{table.source}: {len(apart):,} persons at 4 sites, ε=1"
    for name, share in pd.DataFrame(held).mean().items():
        yield Result(work, f"coverage of {name}", share, 0.92)


BENCHMARKS = [calibration, coverage, coverage_on_a_real_table]
