"""Images in folders and archives, caches, workers, and windows."""

import multiprocessing
import tarfile

import numpy as np
import torch
from PIL import Image

import declearn_torchdata as dt

from .harness import Result, drain, epoch, gather, in_fresh_process, seconds, status_bytes


def photo(rng, side):
    """Smooth colours with a little noise, which compress about as a photograph does."""
    coarse = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + rng.normal(0, 6, smooth.shape)).clip(0, 255).astype(np.uint8))


def scenes(root, count):
    """Write images and masks of 64 x 64 as a folder, and as a tar.gz in another order."""
    rng, files = np.random.default_rng(0), []
    for part in ("images", "labels"):
        (root / part).mkdir(parents=True)
    for i in range(count):
        files += [root / f"images/{i}.png", root / f"labels/{i}_P.png"]
        image = photo(rng, 64)
        image.save(files[-2], compress_level=1)
        image.convert("L").point(lambda value: value // 32).save(files[-1])
    with tarfile.open(root.with_suffix(".tgz"), "w:gz", compresslevel=1) as tar:
        for index in rng.permutation(len(files)):
            tar.add(files[index], files[index].relative_to(root))
    return root, root.with_suffix(".tgz")


def joined_epoch(root):
    def job():
        images, masks = dt.list_files(root, "images/*"), dt.list_files(root, "labels/*")
        pairs = images.join(masks, lambda f: f.path.stem, lambda f: f.path.stem.removesuffix("_P"))
        decoded = pairs.map(lambda pair: (dt.decode_image(pair[0]), dt.decode_mask(pair[1])))
        drain(dt.TorchDataset(decoded).generate_batches(50, shuffle=True))

    return job


def archive(folder):
    plain, packed = scenes(folder / "large", 5000)
    roots = {"folder": plain, "tgz": packed, "tenth": scenes(folder / "small", 500)[1]}
    best = seconds({name: joined_epoch(root) for name, root in roots.items()}, 5)
    work = "5,000 PNGs and masks in a tar.gz: list, join, one epoch"
    yield Result(work, "time ÷ a folder's", best["tgz"] / best["folder"], at_most=1.5)
    yield Result(work, "time ÷ that of 500", best["tgz"] / best["tenth"], at_most=12)


class PillowRows(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        pixels = np.array(Image.open(self.paths[index]).convert("RGB"))
        return torch.from_numpy(pixels).permute(2, 0, 1), int(self.paths[index].parent.name)


def decode(paths):
    drain(np.asarray(Image.open(path).convert("RGB")) for path in paths)


def jpegs(folder):
    rng, paths = np.random.default_rng(0), [folder / f"jpegs/{i % 4}/{i}.jpg" for i in range(2048)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(rng, 224).save(path, quality=90)
    images, work = dt.image_folder(folder / "jpegs"), "2,048 JPEGs of 224 × 224, batch 32"
    loader = torch.utils.data.DataLoader(
        PillowRows(paths), 32, True, num_workers=2, persistent_workers=True
    )
    jobs = {
        "ours": epoch(dt.TorchDataset(images), 32, shuffle=True),
        "pillow": lambda: decode(paths),
        "workers": epoch(dt.TorchDataset(images, num_workers=2), 32, shuffle=True),
        "loader": lambda: drain(loader),
    }
    with multiprocessing.Pool(2) as pool:
        jobs["halves"] = lambda: pool.map(decode, [paths[::2], paths[1::2]])
        best = seconds(jobs, 20)
    yield Result(work, "speed ÷ a bare Pillow loop's", best["pillow"] / best["ours"], 0.85)
    yield Result(f"{work}, 2 workers", "speed ÷ no workers'", best["ours"] / best["workers"], 1.5)
    yield Result(
        f"{work}, 2 workers", "speed ÷ `DataLoader`'s with 2", best["loader"] / best["workers"], 1
    )
    yield Result(
        "the bare Pillow loop, in 2 processes", "speed ÷ one's", best["pillow"] / best["halves"]
    )
    x, y, _ = next(dt.TorchDataset(images).generate_batches(len(images)))
    for place, path in [("in memory", None), ("on disk", folder / "cache")]:
        cached = dt.TorchDataset(images.cache(path))
        best = seconds({"ours": epoch(cached, 32, shuffle=True), "gather": gather(x, y, 32)}, 15)
        yield Result(
            f"{work}, cached {place}", "speed ÷ gather's", best["gather"] / best["ours"], 0.8
        )


def window_memory():
    series = torch.randn(10**7)
    assert dt.TorchDataset and dt.Pipe
    before = status_bytes("VmRSS")
    drain(dt.TorchDataset(dt.Pipe(series).rolling(64, horizon=1)).generate_batches(256, True))
    return (status_bytes("VmHWM") - before) / (8 * len(series))


def windows():
    series, few = torch.randn(10**7), 200

    def generated():
        pairs = ((series[i : i + 64], series[i + 64 : i + 65]) for i in range(len(series) - 64))
        while True:
            yield [
                torch.stack(part) for part in zip(*(next(pairs) for _ in range(256)), strict=True)
            ]

    data, work = (
        dt.TorchDataset(dt.Pipe(series).rolling(64, horizon=1)),
        "windows of 64 over 10⁷ points",
    )
    best = seconds({"ours": epoch(data, 256), "generator": lambda: drain(generated(), few)}, 3)
    ratio = best["generator"] / few / (best["ours"] / (len(series) // 256))
    yield Result(work, "speed ÷ a Python generator's", ratio, 20)
    yield Result(
        f"{work}, shuffled",
        "added memory ÷ one index",
        in_fresh_process(window_memory),
        at_most=1.1,
    )


BENCHMARKS = [archive, jpegs, windows]
