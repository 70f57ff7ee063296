"""Mappings, SciPy's sparse matrices, Hugging Face's datasets, and stock collators."""

import functools
import runpy
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from declearn.model.torch import TorchModel
from helpers import assert_same, whole
from PIL import Image
from scipy import sparse

import declearn_torchdata as dt
from declearn_torchdata.batching.per_row import PerRowPlan
from declearn_torchdata.dataset import plan_of
from declearn_torchdata.sources.sparse import SparseSource

datasets, monai, transformers = map(pytest.importorskip, ["datasets", "monai", "transformers"])

EXAMPLE = Path(__file__).parents[1] / "examples/text_model.py"
DENSE = np.float32(np.arange(60).reshape(12, 5) * (np.arange(60).reshape(12, 5) % 7 == 1))
LABELS = np.arange(12) % 2
INPUTS = ["input_ids", "attention_mask"]
WORDS = "feels sleeps well wound healed walks help chest pain fever breath bleeding day"


@pytest.fixture
def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()]
    return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})


@pytest.mark.parametrize("kind", [transformers.BatchEncoding, types.MappingProxyType])
def test_any_mapping_is_a_table(kind):
    table = kind({"ids": torch.ones(4, 5, dtype=torch.long), "label": [0, 1, 0, 1]})
    x, y, _ = whole(dt.TorchDataset(table, x="ids", y="label"))
    assert_same((x, y), (table["ids"], torch.tensor([0, 1, 0, 1])))


WAYS = {
    "alone": dt.TorchDataset,
    "zipped": lambda m: dt.TorchDataset(dt.Pipe(m).zip(LABELS)),
    "named": lambda m: dt.TorchDataset({"x": m, "y": LABELS}, y="y"),
    "beside others": lambda m: dt.TorchDataset({"x": m, "a": LABELS}, x=["x", ["a"]], missing=0),
    "padded": lambda m: dt.TorchDataset(dt.Pipe(m).zip(LABELS), dt.Pad()),
    "mapped": lambda m: dt.TorchDataset(dt.Pipe(m).map(lambda row: row * 2)),
    "split": lambda m: dt.TorchDataset(dt.Pipe({"x": m, "y": LABELS}).split([0.5, 0.5])[1], y="y"),
    "own rows": lambda m: dt.TorchDataset(list(dt.Pipe(m).zip(LABELS))),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_sparse_features_give_the_batches_of_their_dense_array(way, dtype):
    dense = DENSE.astype(dtype)
    assert_same(whole(WAYS[way](sparse.csr_matrix(dense))), whole(WAYS[way](dense)))


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_every_sparse_format(layout, kind):
    matrix = getattr(sparse, f"{layout}_{kind}")(DENSE)
    for way in ("alone", "named"):
        assert_same(whole(WAYS[way](matrix))[0], torch.from_numpy(DENSE))


@pytest.fixture
def tall(monkeypatch):
    """A table whose matrix must never be made dense as a whole."""
    take = SparseSource.take

    def few(self, indices):
        assert len(indices) <= 128
        return take(self, indices)

    monkeypatch.setattr(SparseSource, "take", few)
    matrix = sparse.csr_array(np.tile(DENSE, (50, 1)))
    return {"x": matrix, "y": np.tile(["no", "yes"], 300), "id": np.arange(600) // 2}


def test_sparse_features_train_privately_and_in_declearn(tall):
    train, _ = dt.Pipe(tall).split([0.8, 0.2], group="id")
    data = dt.TorchDataset(train, x="x", y="y", classes=["no", "yes"], person="id", missing="drop")
    model, loss = torch.nn.Linear(5, 2), torch.nn.CrossEntropyLoss()
    assert data.get_data_specs().features_shape == (5,)
    for batch in data.generate_batches(1, poisson=True):  # with empty draws
        assert batch[0].shape[1:] == (5,)
    TorchModel(model, loss).compute_batch_gradients(next(data.generate_batches(8)), max_norm=1)
    plan = {"batch_size": 8, "max_grad_norm": 1, "steps": 2, "noise_multiplier": 1}
    for _ in dt.PrivateTrainer(model, loss, data, **plan).gradients():
        assert model.weight.grad.isfinite().all()


def test_sparse_features_in_workers():
    data = dt.TorchDataset({"x": sparse.coo_array(DENSE), "y": LABELS}, y="y", num_workers=1)
    assert_same(whole(data)[0], torch.from_numpy(DENSE))
    data.close()


def test_a_sparse_table_is_checked_at_once(tall):
    with pytest.raises(ValueError, match="yes"):
        dt.TorchDataset(tall, x="x", y="y", classes=["no", "maybe"])
    tall["x"].data[tall["x"].indptr[300]] = np.nan
    with pytest.raises(ValueError, match="sample 300, column 'x'"):
        dt.TorchDataset(tall, x="x")
    with pytest.warns(UserWarning, match="Dropped 1 of 600"):
        dt.TorchDataset(tall, x="x", missing="drop")


def test_a_repeated_sparse_row_is_refused_under_privacy():
    matrix = sparse.coo_array(DENSE)
    twice = torch.utils.data.ConcatDataset([dt.Pipe(matrix).zip(LABELS) for _ in range(2)])
    plan = {"batch_size": 2, "max_grad_norm": 1, "steps": 1, "noise_multiplier": 1}
    with pytest.raises(ValueError, match="repeated"):
        dt.PrivateTrainer(torch.nn.Linear(5, 2), torch.nn.CrossEntropyLoss(), twice, **plan)


def test_hugging_face_decodes_nested_images():
    image = Image.new("L", (2, 2))
    for key, value, feature in [
        (0, [image], datasets.List(datasets.Image())),
        ("front", {"front": image}, {"front": datasets.Image()}),
    ]:
        table = datasets.Dataset.from_dict({"views": [value]}, datasets.Features(views=feature))
        assert isinstance(dt.Pipe(table)[0]["views"][key], Image.Image)


@pytest.mark.parametrize(
    "form",
    [
        {"type": "torch"},
        {"type": "numpy"},
        {"type": "torch", "dtype": torch.float64},
        {"type": "torch", "columns": ["ids"]},
        {"type": "torch", "columns": ["ids"], "output_all_columns": True},
    ],
    ids=str,
)
def test_hugging_face_rows_keep_their_format(form):
    features = datasets.Features(
        ids=datasets.List(datasets.Value("int8")), y=datasets.Value("int64")
    )
    table = datasets.Dataset.from_dict({"ids": [[1, 2], [3, 4]], "y": [0, 1]}, features)
    table = table.select([1, 0]).with_format(**form)
    assert repr(list(dt.Pipe(table))) == repr(list(table))
    assert_same(whole(dt.TorchDataset(table, x="ids"))[0], torch.as_tensor(table[:]["ids"]))


def notes(tokenizer):
    texts = ["chest pain", "well", "wound healed well", "fever"]
    columns = {"text": texts, "label": [1, 0, 0, 1], "triage": ["now", "later", "later", "now"]}
    return columns | {"input_ids": tokenizer(texts)["input_ids"]}


@pytest.mark.parametrize("kind", [dict, datasets.Dataset.from_dict])
@pytest.mark.parametrize("y", ["label", "labels", "triage"])
def test_a_hugging_face_collator_pads_and_makes_the_mask(tokenizer, kind, y):
    columns, collator = notes(tokenizer), transformers.DataCollatorWithPadding(tokenizer)
    data = dt.TorchDataset(kind(columns), collator, x=INPUTS, y=y, classes=["later", "now"])
    own = tokenizer(columns["text"], padding=True, return_tensors="pt")
    expected = [own[name] for name in INPUTS], torch.tensor(columns["label"]), None
    assert_same(whole(data), expected)
    assert_same(data.collate_to_batch(list(dt.Pipe(kind(columns)))), expected)
    assert data.get_data_specs().class_names == ["later", "now"]
    groups = PerRowPlan.of(plan_of(data)).groups(np.arange(4))
    assert len(groups) == 3 and all(group.batch[0][1].all() for group in groups)  # none is padded


def test_labels_that_a_hugging_face_collator_makes(tokenizer):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    table = {"input_ids": notes(tokenizer)["input_ids"]}
    x, y, _ = whole(dt.TorchDataset(table, collator, x="input_ids", y="labels"))
    assert_same(y, x.masked_fill(x == 0, -100))
    with pytest.raises(ValueError, match="name the inputs"):
        dt.TorchDataset(notes(tokenizer), collator, y="label")


def crops(sizes):
    def crop(i, size):
        image = monai.data.MetaTensor(torch.full((1, size, size), float(i)))
        return {"image": image, "label": torch.full((1, size, size), i), "file": f"{i}.nii"}

    return [[crop(i, size), crop(i, size)] for i, size in enumerate(sizes)]


def test_monai_collators():
    data = dt.TorchDataset(crops([4] * 3), monai.data.list_data_collate, x="image", y="label")
    x, y, _ = whole(data)
    assert type(x) is torch.Tensor and y.shape == (6, 1, 4, 4)
    assert x[:, 0, 0, 0].tolist() == y[:, 0, 0, 0].tolist() == [0, 0, 1, 1, 2, 2]
    (group,) = PerRowPlan.of(plan_of(data)).groups(np.array([0, 2]))
    assert group.samples.tolist() == [0, 0, 2, 2]
    samples = [sample[0] for sample in crops([2, 4])]
    pad = functools.partial(monai.data.pad_list_data_collate, method="end")
    x, y, _ = whole(dt.TorchDataset(samples, pad, x="image", y="label"))
    assert x.shape == y.shape == (2, 1, 4, 4) and samples[0]["image"].shape == (1, 2, 2)


def test_a_label_is_never_served_silently_as_an_input(tokenizer):
    with pytest.raises(TypeError, match="Say which are inputs"):
        dt.TorchDataset(crops([4] * 2), monai.data.list_data_collate)
    with pytest.raises(TypeError, match="Say which are inputs"):
        dt.TorchDataset(notes(tokenizer), transformers.default_data_collator)
    rows = [{"image": torch.ones(2), "label": 1}] * 2
    with pytest.warns(UserWarning, match="inputs hold 'label'"):
        whole(dt.TorchDataset(rows, lambda samples: monai.data.list_data_collate(samples)))
    with pytest.warns(UserWarning, match="inputs hold 'label'"):
        whole(dt.TorchDataset([[row] for row in rows]))


def test_the_text_example(tokenizer, tmp_path, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(tmp_path), "2"])
    names = runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert 2.8 < names["trainer"].spent()[0] <= 3
    trained, saved = names["network"].bert, transformers.BertModel.from_pretrained(tmp_path)
    pairs = zip(trained.parameters(), saved.parameters(), strict=True)
    assert all(torch.equal(now, before) != now.requires_grad for now, before in pairs)


def test_a_stock_collator_does_not_round_labels():
    rows = [{"input_ids": [1, 2], "label": label} for label in (1, 2.5)]
    data = dt.TorchDataset(rows, transformers.default_data_collator, x="input_ids", y="label")
    assert next(data.generate_batches(2))[1].tolist() == [1, 2.5]


def test_a_sparse_row_that_is_repeated_is_refused_under_privacy():
    matrix = sparse.csr_array(DENSE)
    twice = [dt.Pipe({"x": matrix, "y": LABELS.tolist()}) for _ in range(2)]
    data = dt.TorchDataset(torch.utils.data.ConcatDataset(twice), x="x", y="y")
    plan = {"batch_size": 2, "max_grad_norm": 1, "steps": 1, "noise_multiplier": 1}
    with pytest.raises(ValueError, match="repeated"):
        dt.PrivateTrainer(torch.nn.Linear(5, 2), torch.nn.CrossEntropyLoss(), data, **plan)


def test_a_label_among_all_the_rest_is_warned_of():
    with pytest.warns(UserWarning, match="'label' is served as an input"):
        dt.TorchDataset({"age": [1, 2], "label": [0, 1], "p": [1, 1]}, w="p")


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_cache_keeps_sparse_rows_sparse(on_disk, tmp_path):
    rows = dt.Pipe({"x": sparse.csr_array(DENSE), "y": LABELS}).map(dict)
    cached = rows.cache(tmp_path / "cache" if on_disk else None)
    assert sparse.issparse(cached[1]["x"])
    assert (
        next(dt.TorchDataset(cached, x="x", y="y").generate_batches(12))[0].numpy() == DENSE
    ).all()
