"""Small datasets and comparisons that several test modules share."""

import io
import random
import tarfile
import zipfile

import numpy as np
import torch
from PIL import Image
from torch.utils.data import TensorDataset


def assert_same(found, expected):
    """Require equal values, dtypes and structure."""
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor | np.ndarray):
        assert found.dtype == expected.dtype and found.shape == expected.shape
        assert (found == expected).all()
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)
    else:
        assert found == expected


def whole(data):
    """Return all of a TorchDataset as one batch."""
    return next(data.generate_batches(data.get_data_specs().n_samples))


def numbered(n):
    """Return a dataset whose labels are its row numbers."""
    return TensorDataset(torch.arange(2.0 * n).view(n, 2) + 10, torch.arange(n))


def row_numbers(batches):
    return [y.tolist() if w is None else [] for _, y, w in batches]


class ByRow(torch.utils.data.Dataset):
    """A user's class, which records what is read."""

    def __init__(self, rows):
        self.rows, self.read = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.read.append(index)
        return self.rows[index]


class Augmented(ByRow):
    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), np.random.rand(), random.random()]), index


def png(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(np.asarray(pixels)).save(file, options.pop("format", "PNG"), **options)
    return file.getvalue()


def pack(folder, kind, files):
    """Write `{name: bytes}` as a folder or an archive, and return its path."""
    path = folder / f"data.{kind}"
    if kind == "dir":
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    elif kind == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz" if kind == "tgz" else "w") as archive:
            for name, content in files.items():
                info = tarfile.TarInfo(f"./{name}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return path
