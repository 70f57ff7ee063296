"""Whole studies with their default settings: what they learn, and how they scale."""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

import declearn_torchdata as dt

from . import study_tables
from .harness import Result, Unavailable, in_fresh_process, seconds

RUNS = 30
FIELDS = 50


def run(schema, epsilon, sites, out=None, **more):
    """Run a study with one site for each table."""
    data = {f"site-{number}": rows for number, rows in enumerate(sites)}
    content = {"name": "bench", "sites": list(data), "schema": schema, "privacy": {}} | more
    content["privacy"] = content["privacy"] | {"epsilon": epsilon}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "study.toml").write_text(tomli_w.dumps(content))
        return dt.run_study(file, data, out)


def dealt(rows, sites=4):
    return [rows.iloc[site::sites] for site in range(sites)]


def heart():
    sites, test = study_tables.heart()
    for epsilon, target in [(3, 0.78), (1, 0.76)]:
        runs = [run(study_tables.HEART, epsilon, sites).predict(test) for _ in range(RUNS)]
        accuracy = float(np.mean([one["prediction"] == test["num"] for one in runs]))
        yield Result(f"heart disease at 4 hospitals, ε={epsilon}", "accuracy", accuracy, target)


def pooled_scores(schema, train, test):
    """The yardstick: logistic regression on the same features, exactly scaled, with no privacy."""
    from sklearn.linear_model import LogisticRegression

    def served(rows):
        return next(dt.TorchDataset(rows, schema=exact).generate_batches(len(rows)))[:2]

    exact = dt.Schema(schema).fit(train)
    model = LogisticRegression(max_iter=1000).fit(*served(train))
    return model.decision_function(served(test)[0])


def auc_lost(tables):
    from sklearn.metrics import roc_auc_score

    for name, table in tables.items():
        (rows, schema), losses = study_tables.read(table), []
        positive = schema["y"][table.target]["classes"][1]
        for seed in range(RUNS):
            sites, test = study_tables.split(table, rows, seed % 10)
            private = run(schema, 1, sites).predict(test)[f"p_{positive}"]
            pooled, truth = pooled_scores(schema, pd.concat(sites), test), test[table.target]
            losses.append(
                roc_auc_score(truth == positive, pooled) - roc_auc_score(truth == positive, private)
            )
        work = f"{name}: {len(rows) - len(test):,} persons at {len(sites)} sites, ε=1"
        yield Result(work, "AUC below pooled, no privacy", float(np.mean(losses)), at_most=0.025)


def tuned_tables():
    yield from auc_lost(study_tables.TUNED_ON)


def other_tables():
    yield from auc_lost(study_tables.KEPT_APART)


def made_up(rows, seed, fields=FIELDS, intercept=0.0):
    draw = np.random.default_rng(seed)
    x = draw.standard_normal((rows, fields), np.float32)
    risk = intercept + x[:, :5].sum(axis=1) * 0.6
    frame = pd.DataFrame(50 + 5 * x).add_prefix("x")
    return frame.assign(y=(risk + draw.logistic(size=rows) > 0).astype(int))


def schema_of(fields):
    x = {f"x{number}": {"range": [0, 1000]} for number in range(fields)}
    return {"x": x, "y": {"y": {"classes": [0, 1]}}}


def rare_outcome():
    """The truth is each run's model's AUC on 500,000 new persons."""
    from sklearn.metrics import roc_auc_score

    new, widths, covered = made_up(500_000, 10**6, 10, -3.95), [], []
    for seed in range(200):
        found = run(schema_of(10), 3, dealt(made_up(20_000, seed, 10, -3.95)))
        low, high = found.results["model"].set_index("measure").loc["auc", ["low", "high"]]
        widths.append(high - low)
        covered.append(low <= roc_auc_score(new.y, found.predict(new).p_1) <= high)
    work = f"20,000 persons at 4 sites, {new.y.mean():.1%} events, ε=3"
    yield Result(work, "median width of the AUC's interval", np.median(widths), at_most=0.13)
    yield Result(work, "the widest", np.max(widths))
    yield Result(work, "coverage in 200 runs", np.mean(covered), 0.93)


def in_one_process():
    try:
        from interpret.privacy import DPExplainableBoostingClassifier
    except ImportError:
        raise Unavailable("install interpret-core") from None
    rows = made_up(20_000, 0, 20)
    x, sites = rows.drop(columns="y"), dealt(rows)
    bounds = {"feature_types": ["continuous"] * 20, "privacy_bounds": dict.fromkeys(x, (0, 100))}
    ours, theirs = seconds(
        {
            "ours": lambda: run(schema_of(20), 3, sites),
            "theirs": lambda: DPExplainableBoostingClassifier(epsilon=3, **bounds).fit(x, rows.y),
        }
    ).values()
    work = "run_study on 20,000 persons × 20 fields"
    yield Result(work, "seconds", ours)
    yield Result(work, "time ÷ DP-EBM's on the pooled table", ours / theirs, at_most=1)


def cost(file, schema, rounds):
    """Return the processor seconds and the peak MB of a study with one site."""
    run(schema, 1, [pd.read_parquet(file.with_name("tiny.parquet"))])
    start = time.process_time()
    with tempfile.TemporaryDirectory() as out:
        run(schema, 1, [file], out, training={"rounds": rounds})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, peak / 1024


def growth(folder):
    def measured(rows, fields=5, categories=0, rounds=10):
        table, schema = made_up(rows, 0, fields), schema_of(fields)
        if categories:
            table["code"] = np.arange(rows) % categories
            schema["x"]["code"] = {"categories": list(range(categories))}
        table.to_parquet(file := folder / "site.parquet")
        table[:50].to_parquet(folder / "tiny.parquet")
        return in_fresh_process(cost, file, schema, rounds)

    for work, small, large in [
        (f"a million rows × {FIELDS} fields ÷ 100,000", (10**5, FIELDS), (10**6, FIELDS)),
        ("a million rows with 2,000 categories ÷ 200", (10**6, 5, 200), (10**6, 5, 2000)),
        ("1,000 rounds ÷ 100, with 2,000 categories", (5000, 5, 2000, 100), (5000, 5, 2000, 1000)),
    ]:
        small, large = measured(*small), measured(*large)
        yield Result(work, "time", large[0] / small[0], at_most=12)
        yield Result(work, "peak memory", large[1] / small[1], at_most=12)
        yield Result(work, "processor seconds of the larger", large[0])
        yield Result(work, "peak MB of the larger", large[1])


BENCHMARKS = [heart, tuned_tables, other_tables, rare_outcome, in_one_process, growth]
