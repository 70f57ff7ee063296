"""Boosted trees at 5 sites and ε=1, beside two peers that see the pooled table.

All three are trained on the same rows, so the study holds none out. DP-EBM is told each number's
true bounds, which the study is not.
"""

import time
import warnings

import numpy as np
import pandas as pd

from . import study_tables
from .harness import Result, Unavailable
from .study import dealt, made_up, run, schema_of
from .study_sharing import WAYS, privacy

RUNS, SITES = 3, 5


def table(source, target, unused=""):
    return study_tables.Table(source, target, unused, (1,) * SITES)


TUNED_ON = {
    "crashes": table("DAAG/nassCDS", "dead", "weight injSeverity caseid"),
    "wives' insurance": table("Ecdat/HI", "whi", "wght"),
    "smoking": table("AER/SmokeBan", "smoker"),
    "nafld": table("survival/nafld1", "status", "id case.id futime"),
    "votes": table("stevedata/TV16", "votetrump", "uid"),
    "part time": table("AER/CPS1988", "parttime"),
    "happiness": table("wooldridge/happiness", "vhappy", "happy"),
    "Vietnam": table("Ecdat/VietNamI", "insurance", "commune"),
}
KEPT_APART = {
    "mothers' work": table("wooldridge/labsup", "worked", "weeks hours labinc faminc"),
    "wages": table("stevedata/gss_wages", "gender", "occ10"),
    "youth survey": table("openintro/yrbss", "gender"),
    "health survey": table("stevedata/mm_nhis", "hi", "perweight"),
    "taxi": table("modeldata/taxi", "tip"),
    "third child": table("AER/Fertility2", "morekids"),
}


def peers(table, schema, train, test, seed):
    """Return the AUC of DP-EBM at ε=1, and that of scikit-learn's boosting with no privacy."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    try:
        from interpret.privacy import DPExplainableBoostingClassifier
    except ImportError:
        raise Unavailable("install interpret-core") from None
    x = pd.concat([train, test])[list(schema["x"])]
    listed = [name for name, rule in schema["x"].items() if "categories" in rule]
    coded = x.assign(**{name: x[name].astype("category") for name in listed})
    # DP-EBM takes no missing value, so one gets a level of its own, or a value below all others.
    filled = x.assign(**{name: x[name].map(str) for name in listed})
    filled = filled.fillna(1.1 * x.drop(columns=listed).min() - 0.1 * x.drop(columns=listed).max())
    kinds = ["nominal" if name in listed else "continuous" for name in x]
    private = DPExplainableBoostingClassifier(
        feature_types=kinds, epsilon=1, delta=1e-5, random_state=seed, n_jobs=1
    )
    for model, rows in (private, filled), (HistGradientBoostingClassifier(random_state=0), coded):
        with warnings.catch_warnings(action="ignore"):
            model.fit(rows.iloc[: len(train)], train[table.target])
        yield auc(test[table.target], model.predict_proba(rows.iloc[len(train) :])[:, 1])


def auc(truth, scores):
    from sklearn.metrics import roc_auc_score

    return roc_auc_score(truth, scores)


def compared(tables):
    for name, table in tables.items():
        (rows, schema), found = study_tables.read(table), []
        for seed in range(RUNS):
            sites, test = study_tables.split(table, rows, seed)
            found.append([*peers(table, schema, pd.concat(sites), test, seed)])
            for is_shared in WAYS.values():
                more = {"model": {"kind": "trees"}, "training": {"held_out": 0}}
                risks = run(schema, 1, sites, **more, **privacy(SITES, is_shared)).predict(test)
                found[-1].append(auc(test[table.target], risks.iloc[:, -1]))
        private, exact, *ours = np.mean(found, axis=0)
        for way, own in zip(WAYS, ours, strict=True):
            work = f"{name}: {len(rows):,} persons, {way}"
            yield Result(work, "AUC below DP-EBM's", private - own, at_most=0)
            yield Result(work, "AUC below boosting with no privacy", exact - own, at_most=0.035)


def tuned_tables():
    yield from compared(TUNED_ON)


def other_tables():
    yield from compared(KEPT_APART)


def cost():
    sites, taken = dealt(made_up(100_000, 0, 20), SITES), {}
    for kind in ("linear", "trees") * 2:
        start = time.process_time()
        run(schema_of(20), 1, sites, model={"kind": kind})
        taken[kind] = time.process_time() - start
    work = "a study of 100,000 persons and 20 fields"
    yield Result(work, "time of trees ÷ the linear model's", taken["trees"] / taken["linear"])


BENCHMARKS = [tuned_tables, other_tables, cost]
