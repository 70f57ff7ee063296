import pytest
import torch
from helpers import ByRow, numbered, whole

import declearn_torchdata as dt


@pytest.mark.parametrize("size", [0, -1, 2.0, True, "4", None])
@pytest.mark.parametrize("method", ["generate_batches", "dataloader"])
def test_a_bad_batch_size_fails_at_the_call(size, method):
    with pytest.raises(ValueError, match="batch_size must be a positive integer"):
        getattr(dt.TorchDataset(numbered(8)), method)(size)


@pytest.mark.parametrize("options", [{}, {"poisson": True, "drop_remainder": False}])
def test_an_oversized_batch_gives_both_numbers(options):
    with pytest.raises(ValueError, match="32.* 10 "):
        dt.TorchDataset(numbered(10)).generate_batches(32, **options)


def test_datasets_that_cannot_be_sampled():
    class NoLength(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return index

    for dataset, error, words in [
        ([], ValueError, "empty"),
        (torch.empty(0, 3), ValueError, "empty"),
        (NoLength(), TypeError, "__len__"),
        (iter([1]), TypeError, r"cache\(\)"),
        ("data.csv", TypeError, "read_table"),
    ]:
        with pytest.raises(error, match=words):
            dt.TorchDataset(dataset)


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ((torch.ones(5), 0), r"sample 6, field x has shape \(5,\).*\(3,\).*Pad"),
        ((torch.ones(3, 1), 0), r"sample 6, field x has shape \(3,\)|number of axes"),
        ((torch.ones(3), None), "sample 6, field y is None"),
        ((torch.ones(3), "secret.png"), "sample 6, field y is text"),
        ((torch.ones(3),), "sample 6 has 1 entries"),
        (torch.ones(3), "sample 6 is numeric"),
    ],
)
def test_a_bad_sample_is_named(odd, words):
    rows = [(torch.ones(3), 0)] * 8
    rows[6] = odd
    with pytest.raises((ValueError, TypeError), match=words):
        list(dt.TorchDataset(ByRow(rows), seed=0).generate_batches(4))


def test_repr_holds_no_value_or_file_name(tmp_path):
    (tmp_path / "alice.csv").write_text("age,class\n1,cancer\n")
    (tmp_path / "alice.png").write_text("no image")
    for action in [
        lambda: whole(dt.TorchDataset([(torch.ones(1), "cancer")])),
        lambda: dt.TorchDataset(dt.read_table(tmp_path / "alice.csv"), y="class", classes=["flu"]),
        lambda: dt.list_files(tmp_path, "*.png").map(dt.decode_image)[0],
        lambda: dt.read_table(tmp_path / "alice.tsv"),
    ]:
        with pytest.raises(Exception, match="alice|cancer") as caught:
            action()
        assert "alice" not in repr(caught.value) and "cancer" not in repr(caught.value)


def test_a_users_own_exception_keeps_its_type_and_gains_the_index():
    with pytest.raises(KeyError, match="sample 1"):
        next(dt.TorchDataset(ByRow({0: 1.0, 2: 1.0})).generate_batches(2))


def test_deep_nesting_is_refused():
    sample = torch.ones(1)
    for _ in range(2000):
        sample = [sample]
    with pytest.raises(ValueError, match="levels deep"):
        whole(dt.TorchDataset([sample]))
