"""Pair images/NAME.png with labels/NAME_P.png in three ways that give the same batches."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import declearn_torchdata as dt


def make_scenes(root):
    rng = np.random.default_rng(0)
    palette = np.array([[120, 170, 230], [70, 70, 80], [200, 40, 40]], np.uint8)  # sky, road, car
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    for number in range(12):
        ids = np.zeros((48, 64), np.uint8)
        ids[rng.integers(16, 28) :] = 1
        ids[30:40, (left := rng.integers(48)) : left + 16] = 2
        Image.fromarray(palette[ids]).save(root / f"images/{number:04}.png")
        mask = Image.fromarray(ids)
        mask.putpalette(palette.tobytes())
        mask.save(root / f"labels/{number:04}_P.png")
    return shutil.make_archive(str(root), "gztar", root)


def decode(pair):
    image, mask = pair
    return dt.decode_image(image), dt.decode_mask(mask)


with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch) / "scenes"
    archive = Path(make_scenes(root)).rename(root.with_suffix(".tgz"))
    images = dt.list_files(root, "images/*.png")

    by_name = images.map(lambda image: (image, root / "labels" / f"{image.path.stem}_P.png"))
    # zip trusts that both lists sort alike. join checks.
    by_zip = images.zip(dt.list_files(root, "labels/*.png"))
    by_join = dt.list_files(archive, "images/*.png").join(
        dt.list_files(archive, "labels/*.png"),
        key=lambda image: image.path.stem,
        other_key=lambda mask: mask.path.stem.removesuffix("_P"),
    )

    epochs = [
        list(dt.TorchDataset(pairs.map(decode), seed=0).generate_batches(4, shuffle=True))
        for pairs in (by_name, by_zip, by_join)
    ]

torch.testing.assert_close(epochs[1], epochs[0])
torch.testing.assert_close(epochs[2], epochs[0])
x, y, _ = epochs[0][0]
print(f"All three agree: images {tuple(x.shape)}, masks {tuple(y.shape)}")
