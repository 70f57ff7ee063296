import dataclasses

import numpy as np
import pytest
import torch
from declearn import messaging
from declearn.dataset import DataSpecs
from helpers import ByRow, numbered

import declearn_torchdata as dt
from declearn_torchdata.specs.model import Specs


def over_the_wire(specs):
    sent = messaging.MetadataReply(dataclasses.asdict(specs)).serialize()
    return messaging.SerializedMessage.from_bin_message(sent).deserialize().data_info


def stating(specs):
    dataset = numbered(5)
    dataset.get_data_specs = lambda: specs
    return dt.TorchDataset(dataset)


def test_specs_need_no_help_and_read_few_rows():
    source = ByRow([(np.zeros((3, 4)), 1)] * 10_000)
    data = dt.TorchDataset(source)
    for _ in range(3):
        info = over_the_wire(data.get_data_specs())
    assert (info["n_samples"], info["features_shape"]) == (10_000, [3, 4])
    assert (info["data_type"], info["classes"]) == ("float64", None)
    assert len(source.read) <= 8


def test_an_axis_that_varies_is_none():
    def shape(rows, collate_fn):
        return dt.TorchDataset(rows, collate_fn).get_data_specs().features_shape

    one_odd_row = [torch.ones(5 + (i == 417), 2) for i in range(1000)]
    assert shape(one_odd_row, dt.collate_with_padding) == (None, 2)
    assert shape(one_odd_row, dt.Pad(mask=True, length=9)) == (9, 2)
    assert shape([torch.ones(2, n) for n in (1, 2, 3)], dt.Pad()) == (2, None)
    assert shape([torch.ones(n) for n in (1, 2)], lambda rows: rows[0][0][None]) == (None,)


def test_classes_appear_when_declared():
    info = over_the_wire(dt.TorchDataset(numbered(2), classes=np.arange(3)).get_data_specs())
    assert (info["classes"], info["class_names"]) == ({0, 1, 2}, None)
    with pytest.raises(ValueError, match="sample 2, field y holds 2"):
        dt.TorchDataset(numbered(3), classes=["no", "yes"])


@pytest.mark.parametrize("form", [dict, DataSpecs])
def test_a_datasets_own_specs_are_used_and_made_safe(form):
    own = form(
        n_samples=np.int64(5),
        features_shape=torch.Size([7]),
        classes=frozenset(np.arange(2)),
        data_type=torch.float16,
    )
    info = over_the_wire(stating(own).get_data_specs())
    assert list(info.values())[:4] == [5, [7], {0, 1}, "float16"]


def test_a_false_count_or_an_unknown_field_is_refused():
    with pytest.raises(ValueError, match="2000.* 5"):
        stating({"n_samples": 2000}).get_data_specs()
    with pytest.raises(ValueError, match="2000"):
        stating(DataSpecs(2000)).generate_batches(2, poisson=True)
    with pytest.raises(ValueError, match="colour"):
        dt.TorchDataset.check_dataset_specs({"colour": 1})


USUAL = Specs(9, (2,), {0, 1, 2}, "float32", ["age", "bmi"], ["a", "b", "c"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"features_shape": (3,)}, ["features_shape", "(3,)", "(2,)"]),
        ({"data_type": "float64"}, ["data_type", "float64", "float32"]),
        ({"feature_names": ["bmi", "age"]}, ["feature_names", "order", "'bmi', not 'age'"]),
        ({"class_names": ["b", "a", "c"]}, ["class_names", "order"]),
        ({"class_names": ["a", "c"]}, ["class_names", "'c', not 'b'"]),
        ({"n_samples": "many"}, ["n_samples", "invalid"]),
        ({"feature_names": ["x"] * 10**6}, ["limit"]),
    ],
)
def test_compare_names_the_odd_client(change, words):
    report = dt.compare_specs({"odd": dataclasses.replace(USUAL, **change), "b": USUAL, "c": USUAL})
    assert not report.ok and len(report.problems) == 1 and report.problems[0].startswith("'odd'")
    assert all(word in report.problems[0] and word in str(report) for word in words)


def test_unknown_values_and_lacking_classes_are_notes():
    fewer = dataclasses.replace(
        USUAL, classes={0, 1}, class_names=["A", "b"], features_shape=[None]
    )
    report = dt.compare_specs({"a": USUAL, "b": fewer, "stock": DataSpecs(4)})
    assert report.ok and "unknown" in str(report) and "'b' lacks the classes 'c'" in str(report)


def test_a_varying_axis_does_not_hide_a_clash():
    shapes = {"a": (None,), "b": (None,), "c": (3,), "d": (4,)}
    assert not dt.compare_specs({n: DataSpecs(5, shape) for n, shape in shapes.items()}).ok


def test_several_inputs_are_compared():
    def specs(width):
        return dt.TorchDataset([[torch.ones(2), torch.ones(width)]]).get_data_specs()

    assert "input_shapes" in dt.compare_specs({"a": specs(3), "b": specs(4)}).problems[0]


def test_text_from_other_machines_stays_text():
    hostile = dataclasses.replace(USUAL, data_type="\x1b[2J", class_names=["\x1b]0;x\x07\n"])
    assert "\x1b" not in str(dt.compare_specs({"\x1b[31m": hostile, "b": USUAL}))
