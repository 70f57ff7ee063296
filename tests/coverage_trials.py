"""One analysis on pooled columns, and how often its intervals hold the truth."""

import collections
import warnings

import numpy as np
from pooled import PooledSites

from declearn_torchdata.study.analyses.base import HeadStart
from declearn_torchdata.study.ask import Ask
from declearn_torchdata.study.conduct import conduct


def analysed(study, columns, draws, persons=None):
    """Return the study's only result, and its figures by measure, term and group."""
    sites = PooledSites(study, columns, draws, persons)
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "With about")
        (result,) = conduct(study, Ask(sites, 0.985), HeadStart())[1].values()
    assert 0.98 < sites.spent < 0.985 + 1e-9
    assert all(low <= value <= high for *_, (value, low, high) in result.table + result.curves)
    return result, {row[:3]: row.figure for row in result.table}


def coverage(trials):
    """Each trial is its figures and their true values. Return the share held, by measure."""
    held = collections.defaultdict(list)
    for figures, truths in trials:
        for key, truth in truths.items():
            held[key[0]].append(figures[key].low - 1e-9 <= truth <= figures[key].high + 1e-9)
    return {measure: float(np.mean(found)) for measure, found in held.items()}
