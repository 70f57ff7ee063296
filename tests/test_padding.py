import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same, whole
from hypothesis import given
from hypothesis import strategies as st

import declearn_torchdata as dt


@given(
    st.integers(1, 3).flatmap(
        lambda axes: st.lists(st.tuples(*[st.integers(0, 4)] * axes), min_size=1, max_size=5)
    ),
    st.none() | st.integers(1, 5),
)
def test_any_axis_is_padded_like_a_plain_loop(shapes, length):
    rows = [torch.rand(shape) for shape in shapes]
    target = np.max(shapes, axis=0)
    target[0] = length or target[0]
    expected = torch.full((len(rows), *target), -1.0)
    for out, row in zip(expected, rows, strict=True):
        out[tuple(map(slice, row.shape))] = row[: target[0]]
    pad = dt.Pad(-1, True, length, truncate=length is not None)
    assert_same(pad(rows)[0], [expected, expected >= 0])
    for stored in (dt.Pipe(rows).cache(), dt.Pipe([row.numpy() for row in rows])):
        assert_same(whole(dt.TorchDataset(stored, pad))[0], [expected, expected >= 0])


def test_every_kind_of_value():
    def objects(*entries):
        return np.array([*entries, None], dtype=object)[:-1]

    samples = [
        (objects(np.ones(2, np.float32), [1, 2], 3, None), 0.5),
        (objects(torch.ones(1), [], 4, None), 1),
    ]
    inputs = [
        torch.tensor([[1.0, 1], [1, 0]]),
        torch.tensor([[1, 2], [0, 0]]),
        torch.tensor([3, 4]),
    ]
    assert_same(
        dt.collate_with_padding(samples), ([*inputs, None], torch.tensor([0.5, 1]).double())
    )


def test_nothing_is_cast_or_dropped_silently():
    assert dt.collate_with_padding([([1],), ([0.5, 2],)])[0].tolist() == [[1, 0], [0.5, 2]]
    with pytest.raises(ValueError, match="dtype"):
        dt.collate_with_padding([(torch.tensor([1]),), (torch.tensor([0.5, 2]),)])
    with pytest.raises(ValueError, match="entries"):
        dt.collate_with_padding([([torch.ones(1)],), ([torch.ones(1), torch.ones(1)],)])
    with pytest.raises(TypeError, match="None"):
        dt.collate_with_padding([([1], None), ([1], 2)])
    with pytest.raises(TypeError, match="does not fit"):
        dt.Pad(0.5)([([1],), ([1, 2],)])
    with pytest.raises(ValueError, match="sample 1.*length 3.*truncate=True"):
        dt.Pad(length=2)([([1],), ([1, 2, 3],)])


FRAME = pd.DataFrame(
    {"a": [1, 2], "b": [3, 4], "ecg": [np.ones(2), np.ones(3)], "ppg": [[1], [1, 2]], "t": [0.5, 1]}
)


@pytest.mark.parametrize(
    ("pad", "shapes"),
    [
        (dt.Pad(mask=True), [2, 3, 2, 2, 3, 2]),
        (dt.Pad(mask=["ppg", 1]), [2, 3, 2, 2, 3]),
        (dt.Pad(length=5), [2, 5, 5]),
        (dt.Pad(length={"ppg": 4}), [2, 3, 4]),
    ],
)
def test_masks_and_lengths_by_name(pad, shapes):
    x, y, _ = whole(dt.TorchDataset(FRAME, pad, x=[["a", "b"], "ecg", "ppg"], y="t"))
    assert [part.shape[1] for part in x] == shapes and y.shape == (2,)
    assert all(mask.dtype == torch.bool for mask in x[3:])


def test_labels_follow_the_length_only_if_they_run_in_step():
    tagged = dt.TorchDataset([([7] * n, [1] * n) for n in (1, 2)], dt.Pad(length=4))
    classed = dt.TorchDataset([([7] * n, [1]) for n in (1, 2)], dt.Pad(length=4))
    assert [y.shape for _, y, _ in tagged.generate_batches(1)] == [(1, 4)] * 2
    assert [y.shape for _, y, _ in classed.generate_batches(1)] == [(1, 1)] * 2


def test_unequal_shapes_without_padding():
    with pytest.raises(ValueError, match=r"'ecg' has shape \(3,\).*\(2,\).*Pad\(\)"):
        whole(dt.TorchDataset(FRAME, x="ecg", y="t"))
    with pytest.raises(ValueError, match="'egg'.*'ecg'"):
        whole(dt.TorchDataset(FRAME, dt.Pad(mask=["egg"]), x="ecg", y="t"))


def test_the_labels_width_does_not_depend_on_the_rows_seen():
    tagged = [([7] * n, [1] * n) for n in [6, 3] + [6] * 98]
    data = dt.TorchDataset(tagged, dt.Pad(length=4, truncate=True))
    assert {y.shape for _, y, _ in data.generate_batches(5)} == {(5, 4)}
    one_hot = [(torch.ones(3, 5), torch.eye(3)[0])] * 9
    assert {dt.Pad(length=6)(one_hot[:n])[1].shape[1] for n in (1, 4)} == {3}


def test_sixteen_bit_images():
    (x,) = dt.Pad()([np.full((n, n), 65535, np.uint16) for n in (1, 2)])
    assert x.dtype == torch.uint16 and x[0].tolist() == [[65535, 0], [0, 0]]


def test_what_is_not_a_collate_fn_is_refused_at_once():
    with pytest.raises(ValueError, match="parentheses"):
        dt.TorchDataset(torch.ones(2), dt.Pad)
    with pytest.raises(ValueError, match="TensorDataset"):
        dt.TorchDataset(torch.ones(2), torch.ones(2))
    with pytest.raises(ValueError) as caught:
        dt.Pad([torch.tensor(61)])
    assert "61" not in repr(caught.value)
