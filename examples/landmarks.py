"""Join a table of file names, landmarks and labels to its images, and transform each sample."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import declearn_torchdata as dt

SIDE = 32
COORDINATES = ["x0", "y0", "x1", "y1"]


def make_faces(root):
    rng, lines = np.random.default_rng(0), [",".join(["file", *COORDINATES, "label"])]
    for number in rng.permutation(10):
        height, width = rng.integers(40, 80, size=2)
        pixels = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / f"face-{number}.jpg")
        points = ",".join(map(str, rng.integers([width, height] * 2)))
        lines.append(f"face-{number}.jpg,{points},{rng.choice(['neutral', 'smiling'])}")
    (root / "faces.csv").write_text("\n".join(lines))


def load(pair):
    row, file = pair
    image = dt.decode_image(file)
    _, height, width = image.shape
    points = torch.tensor([row[name] for name in COORDINATES]).view(-1, 2)
    return {
        "image": torch.nn.functional.interpolate(image[None] / 255, (SIDE, SIDE), mode="area")[0],
        "landmarks": points / torch.tensor([width, height]),
        "label": row["label"],
    }


def flip_at_random(sample):
    if torch.rand(()) < 0.5:
        sample["image"] = sample["image"].flip(-1)
        sample["landmarks"][:, 0] = 1 - sample["landmarks"][:, 0]
    return sample


with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    make_faces(root)
    faces = (
        dt.read_table(root / "faces.csv")
        .join(dt.list_files(root, "*.jpg"), "file", lambda file: file.path.name)
        .map(load)
        .cache()  # before the random step, which it would freeze
        .map(flip_at_random)
    )

data = dt.TorchDataset(faces, x=["image", "landmarks"], y="label", classes=["neutral", "smiling"])
(images, landmarks), labels, _ = next(data.generate_batches(4, shuffle=True))
print(tuple(images.shape), tuple(landmarks.shape), labels.tolist())
