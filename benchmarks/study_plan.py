"""The interval widths that `plan` gives, against those of real runs on public tables."""

import numpy as np

from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.made_up import Guesses
from declearn_torchdata.study.plan import plan_of, width_of
from declearn_torchdata.study.report.words import Row

from . import study_tables
from .harness import Result
from .study import dealt, run

RUNS, EPSILON = 7, 3
TABLES = {  # the features, the group, and the follow-up time with its horizon
    "flchain": ("age sex kappa lambda", "sex", "futime", 3650),
    "nafld": ("age male", "male", "futime", 3650),
    "nwtco": ("age histol instit", "histol", "edrel", 1825),
}


def guessed(rows, schema, sites):
    """Someone who plans well knows each field's own rate or SD, and nothing of how they relate."""
    rates, sds = {}, {}
    for name, rule in (schema["x"] | schema["y"]).items():
        if "time" in rule:
            rates[name, None] = ((rows[name] == 1) & (rows[rule["time"]] <= rule["horizon"])).mean()
        elif "range" in rule:
            sds[name] = rows[name].std()
        else:
            rates[name, None] = (rows[name] == rows[name].max()).mean()
    return Guesses(list(map(len, sites)), rates, sds)


def planned_widths():
    for name, (x, by, time, horizon) in TABLES.items():
        table = study_tables.TUNED_ON[name]
        rows, whole = study_tables.read(table._replace(unused=""))
        x, sites = {field: whole["x"][field] for field in x.split()}, dealt(rows)
        timed = {table.target: {"time": time, "event": [1], "horizon": horizon}}
        for title, y, analysis in [
            ("Table 1", whole["y"], {"kind": "describe", "by": by}),
            ("odds ratios", whole["y"], {"kind": "regression"}),
            ("hazard ratios", timed, {"kind": "regression"}),
            ("survival", timed, {"kind": "survival", "by": by}),
            ("prediction", whole["y"], {"kind": "prediction"}),
        ]:
            schema, more = {"x": x, "y": y}, {"analysis": {"it": analysis}}
            names = [f"site-{number}" for number in range(len(sites))]
            content = {"name": name, "sites": names, "schema": schema} | more
            study = study_of(content | {"privacy": {"epsilon": EPSILON}})
            planned = plan_of(study, guessed(rows, schema, sites)).widths["it"]
            real = {}
            for _ in range(RUNS):
                for row in run(schema, EPSILON, sites, **more).results["it"].values:
                    real.setdefault(tuple(row[:3]), []).append(width_of(Row(*row)))
            pairs = [(one.width, np.median(real.get(one[:3], np.inf))) for one in planned]
            ratios = np.array([mine / its for mine, its in pairs if 0 < its < np.inf])
            work = f"{name}, {title}, ε={EPSILON}"
            yield Result(work, "planned ÷ real width, median", np.median(ratios), 0.7, 1.4)
            within = np.mean((ratios >= 0.7) & (ratios <= 1.4))
            yield Result(work, f"share of its {len(ratios)} widths from 0.7 to 1.4", within)


BENCHMARKS = [planned_widths]
