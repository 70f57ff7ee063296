"""How many of a person's rows count in full.

If each person weighed the same, a row's risk would be wrong wherever the number of rows depends on
the outcome. But room for more rows means more noise on each, so the two are weighed.
"""

import dataclasses

import numpy as np

from ...privacy.core.queries.counts import RowsPerPerson
from ..ask import Ask

SHARE = 0.015
_EDGES = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256])
_USUAL_ROWS = np.append((np.append(0, _EDGES[:-1]) + 1 + _EDGES) / 2, 2 * _EDGES[-1])
_NOISE_GAIN = 20  # from the noise on a mean to the relative error of a risk, roughly


def weighing_rows(ask: Ask, given: int | None) -> Ask:
    """Return an `Ask` with what is left of the budget, which weighs rows alike."""
    found = ask(RowsPerPerson(_EDGES.astype(float)), SHARE)
    persons = np.where(found.values > 4.5 * found.noise_std, found.values, 0)
    persons[0] = max(persons[0], found.weight - persons[1:].sum(), 1)
    choices = _EDGES if given is None else np.array([given])
    counted = np.minimum(_USUAL_ROWS, choices[:, None]) @ persons
    lost, noise = 1 - counted / (_USUAL_ROWS @ persons), ask.noise_std() * choices / counted
    best = int(np.hypot(lost, _NOISE_GAIN * noise).argmin())
    weight = counted[best] / choices[best] / persons.sum()
    return dataclasses.replace(ask.part(1 - SHARE), max_rows=int(choices[best]), mean_weight=weight)


def rows_in_words(most: int) -> str:
    if most == 1:
        return (
            "Each person counts once, so the rows of a person with few rows weigh more. If persons "
            "have several rows, the results are those of a random person's row."
        )
    return (
        f"The results are those of a random row. Every row counts the same, but a "
        f"person with over {most} rows counts as {most} rows in all."
    )
