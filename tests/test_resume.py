import io

import pytest
import torch
from helpers import Augmented, ByRow, assert_same, numbered, row_numbers

import declearn_torchdata as dt

MODES = [
    {"drop_remainder": False},
    {"shuffle": True, "drop_remainder": False},
    {"shuffle": True, "replacement": True, "drop_remainder": False},
    {"poisson": True, "drop_remainder": False},
]


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    assert file.tell() < 8000
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize(("delivered", "workers"), [(0, 0), (2, 0), (2, 2), (5, 0), (6, 0)])
def test_a_seeded_run_resumes_exactly(options, delivered, workers):
    def make(workers=0):
        return dt.TorchDataset(Augmented(range(22)), seed=7, num_workers=workers)

    unbroken, broken, resumed = make(), make(workers), make(workers)
    expected = [batch for _ in range(4) for batch in unbroken.generate_batches(4, **options)]
    found = list(broken.generate_batches(4, **options))
    batches = broken.generate_batches(4, **options)
    found += [next(batches) for _ in range(delivered)]
    resumed.load_state_dict(stored(broken.state_dict()))
    resumed.load_state_dict(stored(resumed.state_dict()))
    while len(found) < len(expected):
        found += (epoch := list(resumed.generate_batches(4, **options)))
        assert epoch
    assert_same(found, expected)


def test_a_late_poisson_step_is_reached_directly():
    data, twin = (dt.TorchDataset(numbered(50_000), seed=0) for _ in range(2))
    batches = data.generate_batches(500, poisson=True)
    for _ in range(37):
        next(batches)
    twin.load_state_dict(data.state_dict())
    assert row_numbers(twin.generate_batches(500, poisson=True)) == row_numbers(batches)


def test_an_unseeded_shuffle_finishes_its_epoch_without_reading_earlier_rows():
    data, source = dt.TorchDataset(numbered(20)), ByRow(numbered(20))
    batches = data.generate_batches(5, shuffle=True)
    next(batches)
    resumed = dt.TorchDataset(source)
    resumed.load_state_dict(stored(data.state_dict()))
    rest = row_numbers(batches)
    assert row_numbers(resumed.generate_batches(5, shuffle=True)) == rest
    assert source.read == sum(rest, [])


@pytest.mark.real_entropy
def test_unseeded_poisson_state_holds_no_key():
    states, rests = [], []
    for _ in range(2):
        data = dt.TorchDataset(numbered(500))
        next(data.generate_batches(50, poisson=True))
        states.append(data.state_dict())
        data.load_state_dict(states[0])
        rests.append(row_numbers(data.generate_batches(50, poisson=True)))
    assert states[0] == states[1] and len(rests[0]) == 9 and rests[0] != rests[1]


def test_state_that_does_not_fit_is_refused():
    data = dt.TorchDataset(numbered(20), seed=0)
    next(data.generate_batches(5))
    state = data.state_dict()
    for other, change, words in [
        (dt.TorchDataset(numbered(21), seed=0), {}, "20 samples.*21"),
        (dt.TorchDataset(numbered(20)), {}, "seed"),
        (data, {"version": 2}, "version 2"),
        (data, {"step": 99}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=words):
            other.load_state_dict(state | change)
    data.load_state_dict(state)
    for arguments in [(4,), (5, True), (5, False, False)]:
        with pytest.raises(ValueError, match="same batch options"):
            data.generate_batches(*arguments)
    assert len(list(data.generate_batches(5))) == 3


def test_a_dataloader_refuses_state_for_other_options():
    data = dt.TorchDataset(numbered(10), seed=0)
    next(data.generate_batches(2))
    data.load_state_dict(data.state_dict())
    with pytest.raises(ValueError, match="same batch options"):
        next(iter(data.dataloader(5)))
