"""Whole studies on one table, and a quick stand-in for the sites in tests of coverage."""

import numpy as np

from declearn_torchdata.study.export import Export
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.parties import simulate
from declearn_torchdata.study.pooled import PooledSites as PooledSites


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
