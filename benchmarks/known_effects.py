"""Made-up patients whose true effects are known, with a schema for each kind of outcome."""

import numpy as np
import pandas as pd

X = {
    "age": {"range": [0, 120], "per": 10},
    "lab": {"range": [0, 500]},
    "sex": {"categories": [0, 1]},
    "stage": {"categories": [0, 1, 2, 3]},
}
EFFECTS = np.array([0.4, 0.02, 0.4, 0.3, 0.7, 1.2])
Y = {
    "odds": {"classes": [0, 1]},
    "clustered odds": {"classes": [0, 1]},
    "skewed differences": {"range": [-500, 500]},
    "overdispersed rates": {"count": True, "range": [0, 1000], "exposure": "days"},
    "hazards": {"time": "days", "event": [1], "horizon": 1800},
}


def schema_of(kind):
    return {"x": X, "y": {"y": Y[kind]}} | ({"person": "id"} if "clustered" in kind else {})


def patients(kind, count, draws):
    """Clustered rows share their person's luck, which leaves each row's true odds as they are."""
    ids = np.arange(count).repeat(draws.integers(1, 5, count) if "clustered" in kind else 1)
    age, stage = draws.normal(60, 10, count), draws.choice(4, count, p=[0.5, 0.3, 0.15, 0.05])
    rows = {
        "id": ids,
        "age": age[ids],
        "sex": draws.integers(0, 2, count)[ids],
        "stage": stage[ids],
    }
    rows["lab"] = np.exp(draws.normal(3, 0.5, len(ids)) + (rows["age"] - 60) / 40)
    stages = rows["stage"][:, None] == [1, 2, 3]
    risk = np.c_[rows["age"] / 10 - 6, rows["lab"] - 23, rows["sex"] - 0.5, stages] @ EFFECTS
    if "odds" in kind:
        rows["y"] = (risk + draws.logistic(size=count)[ids] > 1.6) * 1
    elif "differences" in kind:
        rows["y"] = risk + draws.lognormal(0, 0.8, count)
    elif "rates" in kind:
        rows["days"] = draws.uniform(100, 900, count)
        rows["y"] = draws.poisson(np.exp(risk) * rows["days"] / 300 * draws.gamma(2, 0.5, count))
    else:
        times = 5000 * (draws.exponential(size=count) / np.exp(risk)) ** 1.25
        ends = draws.uniform(0, 3000, count)
        rows["days"], rows["y"] = np.minimum(times, ends), (times <= ends) * 1
    return pd.DataFrame(rows)


def on_linear_scale(table):
    ends = table[["estimate", "low", "high"]].to_numpy().T
    with np.errstate(divide="ignore"):
        return ends if "difference" in set(table.measure) else np.log(ends)
