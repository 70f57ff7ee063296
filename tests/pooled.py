"""Whole studies on one table, and a quick stand-in for the sites in tests of coverage."""

import numpy as np

from declearn_torchdata.privacy.core.curator import exact_sum
from declearn_torchdata.privacy.core.rows import Rows
from declearn_torchdata.privacy.core.sums import GRID
from declearn_torchdata.study.ask import NoisySum
from declearn_torchdata.study.export import Export
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.parties import simulate


def study(x, y, epsilon=3, sites=2, person=None, folder=None, **sections):
    schema = {"x": x, "y": y} | ({"person": person} if person else {})
    content = {"name": "t", "sites": [f"s{n}" for n in range(sites)], "schema": schema}
    return study_of(content | {"privacy": {"epsilon": epsilon}} | sections, folder)


def run(study, rows, out=None):
    """Deal the persons out in turn."""
    keys = rows[study.schema.to_dict().get("person")] if study.unit == "person" else rows.index
    turns = np.asarray(keys) % len(study.sites)
    parts = {site: Export(rows[turns == n]) for n, site in enumerate(study.sites)}
    return simulate(study, {site: lambda part=part: part for site, part in parts.items()}, out)


class PooledSites:
    """The real queries and bounds on all rows at once, with the noise of all the study's sites."""

    def __init__(self, study, columns, draws, persons=None):
        count = len(next(iter(columns.values())))
        persons = np.arange(count) if persons is None else persons
        self._rows = Rows(columns, persons, np.bincount(persons)[persons])
        self._draws, self.mu, self.spent = draws, study.mu, 0
        self.names = study.sites
        each = len(np.unique(persons)) / len(study.sites)
        self.sizes = {site: each + draws.normal(0, 8 / self.mu) for site in study.sites}

    def sum(self, query, share, side, max_rows):
        total, self.spent = exact_sum(self._rows, query, max_rows) / GRID, self.spent + share
        std = (len(self.sizes) / share) ** 0.5 / self.mu
        noisy = total + self._draws.normal(0, std, len(total))
        return NoisySum(noisy, std, sum(self.sizes.values()), tuple(self.sizes))

    def begin(self, title):
        pass

    def end(self, *words):
        pass
