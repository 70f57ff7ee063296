"""A study of images through a pretrained encoder. Its first run embeds 5,000 of them."""

import os
import uuid
from unittest import mock

import numpy as np
import pandas as pd
import tomli_w
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV

import declearn_torchdata as dt

from .harness import Result, fashion_mnist, seconds

IMAGES, TEXTS = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
SCAN = {"image": True, "encoder": IMAGES, "size": [224, 224]}  # as `draft` proposes
PERSONS, NEW_PERSONS, SITES, RUNS = 4000, 1000, ["lyon", "lille", "paris"], 3


def as_files(folder, part, count):
    pixels, labels = fashion_mnist(part)
    paths = [str(folder / f"{part}-{number}.png") for number in range(count)]
    for path, image in zip(paths, pixels, strict=False):
        Image.fromarray(image.reshape(28, 28)).save(path)
    return pd.DataFrame({"scan": paths, "kind": labels[:count]})


def vectors_of(rows, name, entry):
    data = dt.TorchDataset(rows, schema=dt.Schema({"x": {name: entry}}))
    return next(data.generate_batches(len(rows)))[0].numpy()


def _accuracy_of_study(folder, entry, rows, new):
    schema = {"x": {"scan": entry}, "y": {"kind": {"classes": list(range(10))}}}
    study = {"name": "bench", "sites": SITES, "schema": schema, "privacy": {"epsilon": 3}}
    (folder / "study.toml").write_text(tomli_w.dumps(study))
    sites = {site: rows[number :: len(SITES)] for number, site in enumerate(SITES)}
    runs = (dt.run_study(folder / "study.toml", sites) for _ in range(RUNS))
    return np.mean([(run.predict(new).prediction == new.kind).mean() for run in runs])


def accuracy(folder):
    """All models are measured on the same new persons. The pooled one tunes its penalty."""
    tables = as_files(folder, "train", PERSONS), as_files(folder, "t10k", NEW_PERSONS)
    vectors = [vectors_of(rows, "scan", SCAN) for rows in tables]
    pooled = LogisticRegressionCV(Cs=np.logspace(-3, 0, 4), cv=3, max_iter=500)
    best = pooled.fit(vectors[0], tables[0].kind).score(vectors[1], tables[1].kind)
    plain = [rows.assign(scan=list(own)) for rows, own in zip(tables, vectors, strict=True)]
    for form, entry, (rows, new) in [
        ("PNG files", SCAN, tables),
        ("plain vectors", {"shape": [vectors[0].shape[1]]}, plain),
    ]:
        ours = _accuracy_of_study(folder, entry, rows, new)
        work = f"Fashion-MNIST as {form}, {PERSONS:,} persons at {len(SITES)} sites, ε=3"
        yield Result(work, "accuracy", ours)
        yield Result(work, "below a pooled logistic regression", best - ours, at_most=0.07)


def _against(bare, rows, name, entry, folder):
    def ours():
        with mock.patch.dict(os.environ, DECLEARN_TORCHDATA_CACHE=str(folder / uuid.uuid4().hex)):
            vectors_of(rows, name, entry)

    times = seconds({"ours": ours, "bare": torch.inference_mode()(bare)}, repeats=2)
    work = f"embedding {len(rows):,} rows with {entry['encoder']}"
    measure = "time ÷ that of a transformers loop over batches of 32"
    return Result(work, measure, times["ours"] / times["bare"], at_most=1.15)


def image_time(folder):
    from transformers import AutoImageProcessor, AutoModel

    def bare():
        model = AutoModel.from_pretrained(IMAGES)
        prepare = AutoImageProcessor.from_pretrained(IMAGES, backend="pil")
        for start in range(0, len(rows), 32):
            images = [Image.open(path).convert("RGB") for path in rows.scan[start : start + 32]]
            model(**prepare(images, return_tensors="pt"))

    rows = as_files(folder, "train", 128)
    yield _against(bare, rows, "scan", SCAN, folder)


def text_time(folder):
    """The notes have from 10 to 200 words, and the loop pads each batch to its longest."""
    from transformers import AutoModel, AutoTokenizer

    def bare():
        model, prepare = AutoModel.from_pretrained(TEXTS), AutoTokenizer.from_pretrained(TEXTS)
        for start in range(0, len(notes), 32):
            model(**prepare(notes[start : start + 32], padding=True, return_tensors="pt"))

    draws, words = np.random.default_rng(0), ["no", "chest", "pain", "fever", "since", "monday"]
    notes = [" ".join(draws.choice(words, size)) for size in draws.integers(10, 200, 256)]
    entry = {"text": True, "encoder": TEXTS}
    yield _against(bare, pd.DataFrame({"note": notes}), "note", entry, folder)


BENCHMARKS = [accuracy, image_time, text_time]
