"""What every query must satisfy: rows stay apart, and a person pulls a sum by at most 1."""

import dataclasses
import itertools
import tracemalloc
import typing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from studies import request

from declearn_torchdata.privacy.core import curator
from declearn_torchdata.privacy.core.budget import Refusal
from declearn_torchdata.privacy.core.curator import Step, exact_sum
from declearn_torchdata.privacy.core.queries import Query, regression
from declearn_torchdata.privacy.core.queries.counts import (
    Count,
    Groups,
    Histogram,
    Offsets,
    RowsPerPerson,
    Spread,
    Stages,
)
from declearn_torchdata.privacy.core.queries.evaluation import (
    Errors,
    Placements,
    Risks,
    Scores,
    Timing,
    Totals,
)
from declearn_torchdata.privacy.core.queries.fitting import Curvature, Gradient
from declearn_torchdata.privacy.core.queries.follow_up import FollowUp
from declearn_torchdata.privacy.core.queries.forest import Cuts, Forest, Leaves, Subsets
from declearn_torchdata.privacy.core.queries.model import (
    Features,
    Lookup,
    Network,
    Vector,
)
from declearn_torchdata.privacy.core.queries.predictors import Constant
from declearn_torchdata.privacy.core.queries.summary import Moments, Summary
from declearn_torchdata.privacy.core.queries.targets import Censoring, Classes, Counts, Quantity
from declearn_torchdata.privacy.core.rows import Rows
from declearn_torchdata.privacy.core.sums import GRID, Dense, OneHot, Outer, bounded_sum
from declearn_torchdata.study.messages import BadMessage, Release, Request, decode

NUMBERS = tuple(f"n{number}" for number in range(12))
LEVELS = {"sex": 2, "ward": 40, "sick": 2, "grade": 3, "stage": 4}
EXTREMES = [np.nan, np.inf, -np.inf, 1e308, -1e200, 1e30, 1e-170, 5e-324, 0.0]
ANY_QUERY = pytest.mark.parametrize("kind", typing.get_args(Query), ids=lambda kind: kind.kind)


def examples(rng, hostile):
    """Return queries by their class. Hostile numbers span every size that a message may hold."""

    def draw(*shape):
        sizes = 10.0 ** rng.choice([-300, -20, -8, 0, 0, 0, 8, 16, 29], shape) if hostile else 1
        return rng.normal(size=shape) * sizes

    def number():
        return float(abs(draw()))

    def network(outputs, hidden):
        scaling = rng.normal(size=17), abs(draw(17)), abs(draw(17)) + 1
        features = Features(NUMBERS, NUMBERS[:2], (("sex", 2),), *scaling)
        first = draw(outputs + hidden, 17)
        lookup = Lookup("ward", rng.normal(size=40), rng.normal(size=(outputs + hidden, 40)))
        return Network(features, (lookup,), first, draw(outputs, hidden))

    def forest(outputs):
        splits = Cuts("n0", draw(3), draw(3)), Subsets("ward", draw(2, 30))
        return Forest(splits, rng.integers(0, 5, (3, 2)) * 1.0, draw(outputs, 12))

    two, three = Classes("sick", abs(draw(2))), Classes("grade", abs(draw(3)))
    plain, logged = (
        Quantity("stay", 0.5, number(), number(), (-9, 9), log) for log in (False, True)
    )
    tasks = [(network(1, 0), two), (network(1, 20), two), (network(3, 9), three)]
    tasks += [(network(1, 0), plain), (network(1, 9), logged)]
    risk = Classes("sick", np.ones(2), Censoring("stay", np.arange(-1.0, 2), draw(3), number()))
    tasks += [(network(1, 0), risk), (network(1, 9), Counts("stay", "n0", number(), number()))]
    by_sex, risks = Groups("sex", 3), [*tasks[:2], tasks[5]]
    families = [
        regression.Odds("sick", 1),
        regression.Mean("stay", 1.0, 0.5, number(), number()),
        regression.Rate("stay", "n0", number(), number()),
        regression.Hazard("sick", "stay", abs(draw(11)), abs(draw(11)), number()),
    ]
    bounds = number(), number(), number()
    models = [
        regression.Regression(tasks[0][0].features, ((1, 15),), draw(13, 18), family, *bounds)
        for family in families
    ]
    seen = Features((), (), (), draw(10), abs(draw(10)), abs(draw(10)), (Vector("scan", draw(9)),))
    tasks += [(Network(seen, (), draw(3, 10), draw(3, 0)), three)]
    shares = ("n0", 0, number()), ("ward", 40, number())
    return {
        Count: [Count()],
        Offsets: [Offsets(Vector("scan", draw(9)), number())],
        Stages: [Stages(3)],
        FollowUp: [FollowUp("stay", "sick", abs(draw(4)), Groups("sex", 3))],
        Summary: [
            Summary(
                Groups("sex", 3),
                (Moments("n0", number(), number()), Moments("n1", 0.5, number(), True)),
                (Groups(), Groups("ward", 41)),
                (Histogram("n0", draw(3), Groups("sex", 3)),),
            )
        ],
        Histogram: [Histogram("n0", draw(5)), Histogram("n1", draw(3), Groups("sex", 3))],
        regression.Score: list(map(regression.Score, models)),
        regression.Information: [regression.Information(model, draw(1)) for model in models],
        regression.ScoreSpread: [regression.ScoreSpread(model, 2, number()) for model in models],
        RowsPerPerson: [RowsPerPerson(np.array([4.0, 1, 2]))],
        Spread: [Spread(NUMBERS, draw(12), draw(12), number(), shares)],
        Gradient: [Gradient(*task, number()) for task in tasks],
        Curvature: [Curvature(*task, number(), number()) for task in tasks],
        Leaves: [
            Leaves(forest(len(model.last)), target, 2, draw(4, 4), (number(), number()))
            for model, target in (tasks[2], tasks[6])
        ],
        Errors: [Errors(*task, number(), by_sex) for task in [*tasks, (Constant(draw(3)), three)]],
        Totals: [Totals(*task, number(), by_sex) for task in [*tasks[3:5], tasks[6]]],
        Risks: [Risks(*task, draw(6), by_sex) for task in risks],
        Timing: [Timing(*tasks[5], 0.1, draw(3), by_sex)],
        Scores: [Scores(*task, draw(6)) for task in tasks],
        Placements: [Placements(*task, np.sort(draw(6)), draw(6, 6), by_sex) for task in risks],
    }


def trials(kind, seeds):
    """Yield each example under every mix of plain and hostile numbers and rows."""
    for seed, hostile, extreme in itertools.product(range(seeds), [False, True], [False, True]):
        rng = np.random.default_rng([seed, hostile, extreme])
        for query in examples(rng, hostile)[kind]:
            yield query, rng, extreme


def rows_of(persons, rng, extreme=False):
    persons, columns = np.array(persons, int), {}
    for name in (*NUMBERS, "stay"):
        is_odd = rng.random(len(persons)) < 0.15 * extreme
        odd = rng.choice(EXTREMES, len(persons))
        columns[name] = np.where(is_odd, odd, rng.normal(size=len(persons)))
    for name, size in LEVELS.items():
        least = -1 if name in ("sex", "ward") else 0
        columns[name] = rng.integers(least, size, len(persons), np.int32)
    columns["scan"] = np.column_stack([columns[name] for name in NUMBERS[:9]])
    return Rows(columns, persons, np.bincount(persons)[persons])


def vector_of(blocks, row):
    """Return all that a row's part of the sum is made from, with one spelling of NaN and of 0."""
    parts = [part[..., row] for block in blocks for part in block if isinstance(part, np.ndarray)]
    parts += [block.squared_norms()[row] for block in blocks]
    values = np.concatenate([np.ravel(part) for part in parts]) + 0.0
    return np.where(np.isnan(values), np.nan, values).tobytes()


def squared_norm(steps):
    return sum(value**2 for value in steps.tolist())


@ANY_QUERY
def test_a_person_has_the_same_bits_alone_and_in_a_chunk(kind):
    for query, rng, extreme in trials(kind, 2):
        rows = rows_of(np.sort(rng.integers(0, 60, 67)), rng, extreme)
        with np.errstate(all="ignore"):
            together = query.contribute(rows)
            for row in (0, 1, 7, 32, 63, 64, 66):
                own = np.flatnonzero(rows.persons == rows.persons[row])
                assert vector_of(query.contribute(rows.take(own)), row - own[0]) == vector_of(
                    together, row
                )


@ANY_QUERY
def test_one_person_moves_a_sum_by_their_own_vector_of_norm_at_most_one(kind, monkeypatch):
    monkeypatch.setattr(curator, "_VALUES_AT_ONCE", 0)
    monkeypatch.setattr(curator, "_FEWEST_ROWS", 32)
    pulls = []
    for query, rng, extreme in trials(kind, 3):
        for own, max_rows in [(1, 1), (7, 3), (2, 4), (3, -5)]:
            rows = rows_of(rng.permutation([0] * own + [*rng.integers(1, 20, 40)]), rng, extreme)
            sides = rows, rows.take(rows.persons > 0), rows.take(rows.persons == 0)
            everyone, others, person = (exact_sum(side, query, max_rows) for side in sides)
            assert everyone.dtype == np.int64 and (everyone - others == person).all()
            pulls.append(squared_norm(person))
            assert pulls[-1] * max(own, max_rows) ** 2 <= (GRID * own) ** 2
    assert max(pulls) > 0.98 * GRID**2


@given(arrays(np.float64, st.tuples(st.just(7), st.integers(1, 9))), st.booleans())
def test_any_rows_of_one_person_sum_to_a_norm_of_at_most_one(values, alone):
    count = values.shape[1]
    blocks = Dense(values[:2]), OneHot(np.arange(count) - 1, 3, values[2:3])
    blocks += (Outer(values[3:5], values[5:]),)
    for chosen in [[block] for block in blocks] if alone else [blocks]:
        with np.errstate(all="ignore"):
            assert squared_norm(bounded_sum(chosen, np.full(count, 1 / count))) <= GRID**2


def test_short_vectors_are_added_as_they_are():
    values = np.random.default_rng(0).uniform(-0.3, 0.3, (6, 50))
    cells = np.arange(50) % 4 - 1
    blocks = [Dense(values[:1]), OneHot(cells, 2, values[1:2]), Outer(values[2:4], values[4:])]
    by_cell = [values[1, cells == cell].sum() for cell in (0, 1)]
    expected = [values[0].sum(), *by_cell, *(values[2:4] @ values[4:].T).ravel()]
    assert bounded_sum(blocks, np.ones(50)) / GRID == pytest.approx(expected, abs=2e-4)


def altered(value):
    """Yield the value as a message spells it, with one part wrong in each."""
    if dataclasses.is_dataclass(value):
        for name, part in vars(value).items():
            yield from (vars(value) | {name: wrong} for wrong in altered(part))
    elif isinstance(value, tuple):
        yield from ((), value[1:], value + value[-1:])
        yield from ((wrong, *value[1:]) for first in value[:1] for wrong in altered(first))
    elif isinstance(value, np.ndarray):
        yield from (value[:0], value[:1], value[:2], value[..., :0], value[..., :1], value[::-1])
        yield from (value * 0, value[None], value[..., None], value.astype(int), np.array(1.0))
    elif isinstance(value, str):
        yield from ("absent", "n3", "ward")
    else:
        yield from (0, -1, 1)


def outcomes(query, exports):
    found = set()
    for rows in exports:
        try:
            found.add(len(exact_sum(rows, query, 1)))
        except Refusal as refusal:
            found.add((refusal.code, str(refusal)))
    return found


EXPORTS = [rows_of(range(size), np.random.default_rng(size), True) for size in (0, 1, 2, 17)]


@ANY_QUERY
def test_a_malformed_query_fares_the_same_on_any_export(kind):
    refused = 0
    for example in examples(np.random.default_rng(0), False)[kind]:
        for wrong in altered(example):
            try:
                query = decode(request(Release(Step(1, 1), wrong)), Request).body.query
            except BadMessage:
                refused += 1
            else:
                assert len(outcomes(query, EXPORTS)) == 1, wrong
    assert refused


def test_queries_with_nothing_in_them_fare_the_same_on_any_export():
    none, model = np.zeros(0), examples(np.random.default_rng(0), False)[Gradient][0].model
    blind = dataclasses.replace(model, lookups=(), first=model.first[:0], last=np.zeros((0, 0)))
    targets = Classes("sick", none), Classes("sick", np.ones(2))
    for network, target in itertools.product([model, blind], targets):
        for query in [
            Placements(network, target, none, np.zeros((2, 0))),
            Scores(network, target, none),
            Errors(network, target, 0),
            Gradient(network, target, 0),
            Curvature(network, target, 0, 0),
        ]:
            assert len(outcomes(query, EXPORTS)) == 1


@pytest.mark.parametrize("shares", [(), (("ward", curator.MAX_VALUES + 1, 1.0),)])
def test_a_sum_of_no_value_or_of_too_many_is_refused(shares):
    ((code, said),) = outcomes(Spread((), np.zeros(0), np.zeros(0), 1, shares), EXPORTS)
    assert code == "bad_request" and "a sum has from 1 to" in said


def test_a_short_query_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr(curator, "MAX_VALUES", 2**14)
    rows, wide, none = rows_of(range(999), np.random.default_rng(0)), np.zeros((500, 2)), ((),) * 3
    for model in [
        Constant(wide[:, 0]),
        Forest((Cuts("n0", *np.ones((2, 1))),), np.zeros((1, 1)), wide),
        Network(Features(*none, *np.ones((3, 1))), (), wide[:, :1], wide[:, :0]),
    ]:
        tracemalloc.start()
        exact_sum(rows, Scores(model, Classes("sick", np.ones(2)), np.zeros(1)), 1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 8 * 999 * 500 / 4
    with pytest.raises(ValueError, match="each level needs a centre"):
        Features((), (), (("sex", 10**10),), *np.ones((3, 1)))
