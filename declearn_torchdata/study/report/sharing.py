"""The guarantee of a study that shares its noise, in the same words wherever it is shown."""

import numpy as np

from ..definition import SITE, Study


def assumption(honest: int, sites: int) -> str:
    return f"at least {honest} of the {sites} sites {'is' if honest == 1 else 'are'} honest"


def rounded_up(epsilon: float) -> str:
    """Never show more protection than there is."""
    return f"{np.ceil(round(100 * epsilon, 6)) / 100:g}"


def guarantee(epsilon: float, alone: float, honest: int, sites: int) -> str:
    return (
        f"ε={epsilon:g} holds if {assumption(honest, sites)}. Whatever the others do, a site's own "
        f"noise gives ε={rounded_up(alone)}."
    )


def guarantee_of(study: Study) -> str:
    return guarantee(study.epsilon, study.epsilon_alone, study.honest_sites or 1, len(study.sites))


def own_noise(study: Study) -> str:
    parts = [f"the counts of {study.unit}s"]
    for name, table in study.analyses.items():
        if (by := table.get("by")) == SITE or (isinstance(by, list) and SITE in by):
            parts.append(f"{name} (by site)")
        if study.keeps_own_noise(name) and table["kind"] in ("prediction", "validation"):
            parts.append(f"{name} (own model)")
    return f"These keep each site's own noise: {', '.join(parts)}."
