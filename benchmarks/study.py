"""Whole studies with their default settings: what they learn, and how they scale."""

import functools
import resource
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import declearn_torchdata as dt
from declearn_torchdata.study.export import Export, read_export
from declearn_torchdata.study.file import Study
from declearn_torchdata.study.simulation import simulate_study

from . import study_tables
from .harness import Result, in_fresh_process

RUNS = 10
FIELDS = 50


def warm_up():
    """Import what a private step needs once, and not in each forked process."""
    rows = torch.utils.data.TensorDataset(torch.ones(4, 1), torch.ones(4, 1))
    plan = {"batch_size": 4, "max_grad_norm": 1, "steps": 1, "epsilon": 1}
    list(dt.PrivateTrainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), rows, **plan).gradients())


def export(path):
    return Export(read_export(path))


def predictions(schema, epsilon, files, test, name):
    """Run a study with one site for each file. Its name decides who is held out."""
    exports = {file.stem: functools.partial(export, file) for file in files}
    content = {"sites": list(exports), "schema": schema, "privacy": {"epsilon": epsilon}}
    with tempfile.TemporaryDirectory() as folder:
        simulate_study(Study.of(content | {"name": name}), exports, Path(folder) / "run")
        return dt.predict(Path(folder) / "run", test)


def saved(sites, folder):
    files = [folder / f"site-{number}.parquet" for number in range(len(sites))]
    for rows, file in zip(sites, files, strict=True):
        rows.to_parquet(file, index=False)
    return files


def heart(folder):
    warm_up()
    sites, test = study_tables.heart()
    files = saved(sites, folder)
    for epsilon, target in [(3, 0.775), (1, 0.755)]:
        runs = [
            predictions(study_tables.HEART, epsilon, files, test, f"run {n}") for n in range(RUNS)
        ]
        accuracy = float(np.mean([run["prediction"] == test["num"] for run in runs]))
        yield Result(f"heart disease at 4 hospitals, ε={epsilon}", "accuracy", accuracy, target)


def pooled_scores(schema, train, test):
    """The yardstick: logistic regression on the same features, exactly scaled, with no privacy."""
    from sklearn.linear_model import LogisticRegression

    def served(rows):
        return next(dt.TorchDataset(rows, schema=exact).generate_batches(len(rows)))[:2]

    exact = dt.Schema(schema).fit(train)
    model = LogisticRegression(max_iter=1000).fit(*served(train))
    return model.decision_function(served(test)[0])


def auc_lost(tables, folder):
    from sklearn.metrics import roc_auc_score

    warm_up()
    for name, table in tables.items():
        (rows, schema), losses = study_tables.read(table), []
        positive = schema["y"][table.target]["classes"][1]
        for seed in range(RUNS):
            sites, test = study_tables.split(table, rows, seed)
            private = predictions(schema, 1, saved(sites, folder), test, name)[f"p_{positive}"]
            pooled, truth = pooled_scores(schema, pd.concat(sites), test), test[table.target]
            losses.append(
                roc_auc_score(truth == positive, pooled) - roc_auc_score(truth == positive, private)
            )
        work = f"{name}: {len(rows) - len(test):,} persons at {len(sites)} sites, ε=1"
        yield Result(work, "AUC below pooled, no privacy", float(np.mean(losses)), at_most=0.025)


def tuned_tables(folder):
    yield from auc_lost(study_tables.TUNED_ON, folder)


def other_tables(folder):
    yield from auc_lost(study_tables.KEPT_APART, folder)


def made_up(rows, seed):
    draw = np.random.default_rng(seed)
    x = draw.standard_normal((rows, FIELDS), np.float32)
    frame = pd.DataFrame(50 + 5 * x).add_prefix("x")
    return frame.assign(y=(x[:, :10].sum(axis=1) / 2 + draw.logistic(size=rows) > 0).astype(int))


def cost(files):
    """Return a study's processor seconds, and the peak memory of its largest process."""
    x = {f"x{number}": {"range": [0, 1000]} for number in range(FIELDS)}
    predictions({"x": x, "y": {"y": {"classes": [0, 1]}}}, 1, files, made_up(10, 9), "scale")
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def million_rows(folder):
    small, large = (
        in_fresh_process(cost, saved([made_up(rows, seed) for seed in range(3)], folder))
        for rows in (10**5, 10**6)
    )
    work = f"3 sites of a million rows × {FIELDS} fields"
    yield Result(work, "processor seconds, all parties", large[0])
    yield Result(work, "peak MB of a site", large[1])
    yield Result(work, "time ÷ that of 100,000 rows", large[0] / small[0], at_most=12)
    yield Result(work, "peak memory ÷ that of 100,000 rows", large[1] / small[1], at_most=12)


BENCHMARKS = [heart, tuned_tables, other_tables, million_rows]
