"""TorchDataset against the installed declearn."""

import collections
import pickle

import numpy as np
import pytest
import torch
from declearn.dataset import Dataset
from declearn.dataset import torch as theirs
from helpers import Augmented, ByRow, assert_same, numbered, row_numbers, whole
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, random_split

import declearn_torchdata as dt
from declearn_torchdata.sources.adapt import as_source

Point = collections.namedtuple("Point", "x y")


def datasets(n):
    x, y, w = torch.randn(n, 3), torch.randint(5, (n,)), torch.rand(n).double()
    pair = TensorDataset(x, y)
    gathered = {
        "tensor": x,
        "strided": torch.randn(3, n).T,
        "long rows": torch.randn(n, 200).bfloat16(),
        "array": x.numpy().astype(np.float64),
        "flat array": np.arange(n, dtype=np.int16),
        "weighted": TensorDataset(x, y, w),
        "subset": Subset(Subset(pair, list(range(n))[::-1]), torch.arange(-n, 0)),
        "split": random_split(pair + pair, [n, n])[0],
        "concat": ConcatDataset([Subset(pair, [0]), pair, pair]),
        "stack": StackDataset(pair, y.numpy()),
    }
    return gathered, {
        "python numbers": [(float(i), i, i > 2) for i in range(n)],
        "numpy rows": ByRow([(x[i].numpy(), y.numpy()[i]) for i in range(n)]),
        "list inputs": ByRow([([x[i], w[i], i, 0.5], y[i]) for i in range(n)]),
        "list of numbers": [[i, i / 2] for i in range(n)],
        "namedtuple": [Point(x[i], y[i]) for i in range(n)],
        "dict inside": [({"a": x[i]}, y[i]) for i in range(n)],
        "mixed stack": StackDataset(ByRow(x), y),
        "mixed concat": ConcatDataset([pair, ByRow(pair)]),
    }


@pytest.mark.parametrize("kind", [name for group in datasets(3) for name in group])
@given(st.integers(1, 70), st.integers(0, 2**63), st.tuples(*[st.booleans()] * 3), st.data())
def test_batches_equal_declearns_epoch_after_epoch(kind, n, seed, flags, data):
    gathered, by_row = datasets(n)
    dataset, size = (gathered | by_row)[kind], data.draw(st.integers(1, n))
    ours, reference = dt.TorchDataset(dataset, seed=seed), theirs.TorchDataset(dataset, seed=seed)
    for _ in range(3):
        assert_same(
            list(ours.generate_batches(size, *flags)),
            list(reference.generate_batches(size, *flags)),
        )
    assert torch.equal(ours.gen.get_state(), reference.gen.get_state())


def test_torch_wrappers_are_gathered():
    assert all(as_source(dataset).info.dense for dataset in datasets(5)[0].values())


@given(st.lists(st.integers(0, 6), min_size=1, max_size=8))
def test_padding_equals_declearns(lengths):
    samples = [([torch.randn(n, 2), torch.arange(n)], torch.tensor(n), None) for n in lengths]
    assert_same(dt.collate_with_padding(samples), theirs.collate_with_padding(samples))


def test_it_is_a_declearn_dataset_with_the_same_attributes():
    source = numbered(4)
    data = dt.TorchDataset(source, seed=3)
    assert isinstance(data, Dataset) and data.typekey != theirs.TorchDataset.typekey
    assert (data.dataset, data.seed, data.gen.initial_seed()) == (source, 3, 3)
    assert data.collate_fn is torch.utils.data.default_collate
    assert_same(data.collate_to_batch([source[0], source[1]]), next(data.generate_batches(2)))


@pytest.mark.parametrize("collate_fn", [None, dt.collate_with_padding])
def test_none_labels_and_weights(collate_fn):
    x = torch.ones(2)
    assert whole(dt.TorchDataset([(x, None)] * 3, collate_fn))[1:] == (None, None)
    _, y, w = whole(dt.TorchDataset([(x, None, 0.5)] * 3, collate_fn))
    assert y is None and w.tolist() == [0.5] * 3


def test_unseeded_shuffles_follow_the_global_seed():
    orders = []
    for kind, seed in [(dt, 1), (theirs, 1), (dt, 2)]:
        torch.manual_seed(seed)
        orders.append(row_numbers(kind.TorchDataset(numbered(50)).generate_batches(10, True)))
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"poisson": True}])
def test_a_seed_leaves_the_global_generators_alone(options):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    data = dt.TorchDataset(Augmented(range(20)), seed=0)
    data.get_data_specs()
    list(data.generate_batches(5, **options)), list(data.dataloader(5, **options))
    assert_same((torch.get_rng_state(), np.random.get_state()[1]), before)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"poisson": True}])
def test_pickling_keeps_the_position(options):
    data = dt.TorchDataset(numbered(30), seed=1)
    first = row_numbers(data.generate_batches(10, **options))
    twin = pickle.loads(pickle.dumps(data))
    second = row_numbers(data.generate_batches(10, **options))
    assert row_numbers(twin.generate_batches(10, **options)) == second != first


def test_a_memmap_pickles_as_its_path(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(200_000.0).reshape(-1, 4))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")[10::2, 1:]
    pickled = pickle.dumps(dt.TorchDataset(mapped))
    assert len(pickled) < 5000
    assert_same(whole(pickle.loads(pickled))[0], torch.tensor(np.array(mapped)))


def test_overridden_indexing_is_never_bypassed():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return (self.tensors[0][index] * 2,)

    class Negated(StackDataset):
        def __getitem__(self, index):
            return (-super().__getitem__(index)[0],)

    class Shifted(dt.Pipe):
        def __getitem__(self, index):
            return super().__getitem__(index) + 1

    x = torch.arange(4.0)
    assert whole(dt.TorchDataset(Subset(Doubled(x), [3, 1])))[0].tolist() == [6, 2]
    assert whole(dt.TorchDataset(Negated(x)))[0].tolist() == [0, -1, -2, -3]
    assert whole(dt.TorchDataset(Shifted(x).map(float)))[0].tolist() == [1, 2, 3, 4]


def test_getitems_is_called_once_per_batch():
    class Batched(ByRow):
        def __getitems__(self, indices):
            self.read.append(indices)
            return [self.rows[index] for index in indices]

    source = Batched(torch.arange(6.0))
    list(dt.TorchDataset(Subset(source, [5, 4, 3, 2])).generate_batches(2))
    assert source.read == [[5, 4], [3, 2]]


@pytest.mark.parametrize("collate_fn", [None, lambda rows: rows[0][0][None]])
@pytest.mark.parametrize("make", [torch.zeros, np.zeros, lambda s: TensorDataset(torch.zeros(s))])
def test_writing_into_a_batch_leaves_the_source_alone(make, collate_fn):
    data = dt.TorchDataset(make((4, 2)), collate_fn)
    for x, _, _ in data.generate_batches(1):
        x += 1
    assert all(x.sum() == 0 for x, _, _ in data.generate_batches(1))


def test_changes_between_epochs_are_seen():
    base = numbered(6)
    subset = Subset(base, [0, 1])
    data = dt.TorchDataset(subset)
    subset.indices[0] = 5
    assert whole(data)[1].tolist() == [5, 1]
    base.tensors = (base.tensors[0], -base.tensors[1])
    base.tensors[1].share_memory_()
    assert whole(data)[1].tolist() == [-5, -1]
    data.dataset = numbered(3)
    assert whole(data)[1].tolist() == [0, 1, 2]


def test_a_collate_fn_gets_tuples_and_may_return_a_bare_tensor():
    data = dt.TorchDataset(torch.eye(2), lambda rows: torch.stack([x for (x,) in rows]))
    assert_same(whole(data), (torch.eye(2), None, None))


def test_mixed_dtypes_are_promoted_as_in_declearn_but_not_silently():
    mixed = TensorDataset(torch.ones(1, 2)) + TensorDataset(torch.ones(1, 2).double())
    with pytest.warns(UserWarning, match="float32 and torch.float64"):
        assert_same(whole(dt.TorchDataset(mixed)), whole(theirs.TorchDataset(mixed)))
    with pytest.raises(ValueError, match="sample 1.*dtype"):
        whole(dt.TorchDataset([torch.tensor(2**40 + 1), torch.tensor(0.5)]))
