"""What a study wins by sharing its noise among the sites, and what the masks cost."""

import time

import numpy as np

from declearn_torchdata.privacy.core.curator import Step
from declearn_torchdata.privacy.core.masks import unmasked
from declearn_torchdata.privacy.core.queries import Histogram
from declearn_torchdata.privacy.core.sums import GRID
from declearn_torchdata.study.export import Export
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.keys import throwaway_keyrings
from declearn_torchdata.study.messages import Open, Release, Reply, Request, decode, encode
from declearn_torchdata.study.site import Site
from declearn_torchdata.study.site_config import SiteConfig

from . import known_effects, study_tables
from .harness import Result
from .study import RUNS, dealt, made_up, run, schema_of
from .study_effects import KEPT_APART, REGRESSION, TUNED_ON, beside_pooled, read

WAYS = {"each site's own noise": False, "shared noise": True}


def privacy(sites, is_shared):
    """All sites but one are taken to be honest."""
    return {"privacy": {"honest_sites": sites - 1} if is_shared else {}}


def noise():
    """Real sites sum a histogram that nobody is in, beyond its first bin. So it is all noise."""
    names, empty = list("abcdefghij"), Histogram("x.x0", np.linspace(2000, 3000, 3001))
    content = {"name": "bench", "sites": names, "schema": schema_of(5)}
    study = study_of(content | {"privacy": {"epsilon": 1, "honest_sites": 9}})
    sites = [
        Site(SiteConfig(study=study, name=name, keyring=keyring), Export(made_up(50, 0, 5), {}))
        for name, keyring in throwaway_keyrings(study, 1).items()
    ]

    def ask(body):
        return [decode(site.handle(encode(Request(1, False, "", body))), Reply) for site in sites]

    roster = tuple(zip(names, (reply.tag for reply in ask(Open())), strict=True))
    for number, (way, is_shared) in enumerate(WAYS.items()):
        totals, share = [], 0.004
        for step in range(1 + number, 200, 2):
            body = Release(Step(step, share), empty, roster if is_shared else None)
            replies = [reply.values for reply in ask(body)]
            totals.append((unmasked(replies) if is_shared else sum(replies))[1:] / GRID)
        ratio = np.std(totals) / (share**-0.5 / study.mu)
        work = f"a sum over 10 sites, {way}"
        yield Result(work, "noise ÷ one curator's", ratio, at_most=1.06 if is_shared else None)


def heart():
    sites, test = study_tables.heart()
    for way, is_shared in WAYS.items():
        runs = [run(study_tables.HEART, 1, sites, **privacy(4, is_shared)) for _ in range(RUNS)]
        accuracy = np.mean([one.predict(test)["prediction"] == test["num"] for one in runs])
        work = f"heart disease at 4 hospitals, ε=1, {way}"
        yield Result(work, "accuracy", float(accuracy), 0.775 if is_shared else None)


def odds_ratios():
    made = known_effects.patients("odds", 8000, np.random.default_rng(0))
    tables = {"made up": (made, known_effects.schema_of("odds"))}
    tables["flchain"] = read(TUNED_ON["flchain, odds"])
    tables["pensions"] = read(KEPT_APART["pensions, odds"])
    for name, (rows, schema) in tables.items():
        rows = rows.sample(min(len(rows), 8000), random_state=0)
        for way, is_shared in WAYS.items():
            width, distance = beside_pooled(rows, schema, 1, 10, **privacy(10, is_shared))
            work = f"{name}: {len(rows):,} persons at 10 sites, ε=1, {way}"
            yield Result(
                work, "width ÷ the pooled fit's", width, at_most=1.5 if is_shared else None
            )
            yield Result(work, "standard errors from it", distance)


def masks():
    """One process does the work of every site in turn, so this is that of all parties together."""
    analyses = {"one": {"kind": "describe"}, "model": {"kind": "prediction"}}
    analyses |= REGRESSION["analysis"]
    for sites, target in [(10, 1.2), (64, 2)]:
        tables, best = dealt(made_up(800 * sites, 0, 10), sites), {False: np.inf, True: np.inf}
        for is_shared in [False, True] * 3:
            start = time.process_time()
            run(schema_of(10), 1, tables, analysis=analyses, **privacy(sites, is_shared))
            best[is_shared] = min(best[is_shared], time.process_time() - start)
        work = f"three analyses of 10 fields, at {sites} sites of 800 persons"
        yield Result(
            work, "processor time with masks ÷ without", best[True] / best[False], None, target
        )
        yield Result(work, "processor seconds with masks", best[True])


BENCHMARKS = [noise, heart, odds_ratios, masks]
