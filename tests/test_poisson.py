import collections
import itertools

import numpy as np
import pytest
import torch
from helpers import ByRow, assert_same, numbered, row_numbers
from scipy import stats

import declearn_torchdata as dt


def sampler(n, rate, steps, seed=0, **options):
    return dt.PoissonSampler(n, rate, torch.Generator().manual_seed(seed), steps=steps, **options)


def assert_law(outcomes, bits, rate):
    """Every pattern of `bits` coin flips must be as frequent as independence makes it."""
    counts = collections.Counter(map(tuple, outcomes))
    patterns = list(itertools.product([False, True], repeat=bits))
    expected = [len(outcomes) * rate ** sum(p) * (1 - rate) ** (bits - sum(p)) for p in patterns]
    assert stats.chisquare([counts[p] for p in patterns], expected).pvalue > 1e-3


def membership(draws, n):
    return np.array([np.isin(np.arange(n), draw) for draw in draws])


@pytest.mark.parametrize("rate", [0.2, 0.5, 0.85])
def test_subset_frequencies(rate):
    assert_law(membership(sampler(5, rate, 30_000), 5).tolist(), 5, rate)


def test_steps_are_independent():
    assert_law(membership(sampler(2, 0.3, 30_000), 2).reshape(-1, 6).tolist(), 6, 0.3)


def test_the_law_holds_through_the_dataset_and_across_epochs():
    data = dt.TorchDataset(numbered(3), seed=5)
    epochs = [row_numbers(data.generate_batches(2, poisson=True)) for _ in range(6000)]
    assert_law(membership([draw for (draw,) in epochs], 3).reshape(-1, 6).tolist(), 6, 2 / 3)


def test_batch_sizes_are_binomial_and_rows_distinct():
    draws = list(sampler(5000, 0.02, 4000))
    sizes = np.array(list(map(len, draws)))
    assert all(len(set(draw)) == len(draw) for draw in draws)
    assert abs(sizes.mean() - 100) < 0.6 and abs(sizes.var() / 98 - 1) < 0.08
    assert stats.chisquare(np.bincount(np.concatenate(draws), minlength=5000)).pvalue > 1e-3


def test_a_tiny_rate_is_exact():
    indices = np.concatenate(list(sampler(10**9, 1e-8, 5000)))
    assert abs(len(indices) - 50_000) < 4 * 50_000**0.5
    assert stats.kstest(indices / 10**9, "uniform").pvalue > 1e-3
    assert stats.chisquare(np.bincount(indices.astype(int) % 64)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("n", "size", "drop", "steps"),
    [(2976, 32, True, 93), (2976, 32, False, 93), (1000, 300, True, 3), (1000, 300, False, 4)],
)
def test_steps_are_counted_with_integers(n, size, drop, steps):
    data = dt.TorchDataset(numbered(n))
    assert len(list(data.generate_batches(size, drop_remainder=drop, poisson=True))) == steps
    assert len(data.dataloader(size, drop_remainder=drop, poisson=True)) == steps


def test_the_samplers_default_length():
    pairs = [(n, size) for n in range(1, 3000, 7) for size in (1, 3, 32, 49) if size <= n]
    assert all(len(dt.PoissonSampler(n, size / n)) == n // size for n, size in pairs)
    assert list(dt.PoissonSampler(3, 1.0)) == [[0, 1, 2]]


def test_empty_draws_are_kept_unless_asked():
    draws = list(sampler(10, 0.05, 200))
    assert len(draws) == 200 and [] in draws
    assert list(sampler(10, 0.05, 200, skip_empty=True)) == [draw for draw in draws if draw]


def stack_and_scale(rows):
    return [torch.stack([x for x, _ in rows]) * 3], torch.stack([y for _, y in rows])


@pytest.mark.parametrize("collate_fn", [None, stack_and_scale, dt.Pad(mask=True)])
def test_an_empty_first_draw(collate_fn):
    def make(seed):
        return dt.TorchDataset(ByRow(numbered(20)), collate_fn, seed)

    seed = next(
        s for s in range(50) if not next(iter(make(s).dataloader(1, poisson=True).batch_sampler))
    )
    usual = next(make(0).generate_batches(1))
    x, y, w = next(make(seed).generate_batches(1, poisson=True))
    ones = [torch.ones_like(t) for t in usual[0]] if collate_fn else torch.ones(1, 2)
    assert_same((x, y, w), (ones, torch.tensor([0]), torch.zeros(1)))
    x, y, w = next(iter(make(seed).dataloader(1, poisson=True)))
    assert_same((x, y, w), ([t[:0] for t in ones] if collate_fn else ones[:0], usual[1][:0], None))


@pytest.mark.real_entropy
def test_unseeded_draws_are_secret():
    runs = []
    for _ in range(2):
        torch.manual_seed(0), np.random.seed(0)
        batches = dt.TorchDataset(numbered(500)).generate_batches(50, poisson=True)
        runs.append((row_numbers(batches), list(dt.PoissonSampler(500, 0.1))))
    assert runs[0][0] != runs[1][0] and runs[0][1] != runs[1][1]


def test_every_bit_of_a_seed_counts():
    def draws(seed):
        data = dt.TorchDataset(numbered(500), seed=seed)
        return str(row_numbers(data.generate_batches(50, poisson=True)))

    assert draws(1) == draws(1)
    assert len({draws(1 + high) for high in (0, 2**32, 2**63, 2**64, 2**200)}) == 5
    assert list(sampler(500, 0.1, 3, 1)) == list(sampler(500, 0.1, 3, 1))
    assert list(sampler(500, 0.1, 3, 1)) != list(sampler(500, 0.1, 3, 1 + 2**40))


@pytest.mark.parametrize("arguments", [(0, 0.5), (5, 0), (5, 1.5), (5, float("nan")), (2**53, 0.1)])
def test_bad_sampler_arguments(arguments):
    with pytest.raises(ValueError):
        dt.PoissonSampler(*arguments)
