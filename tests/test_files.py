import gc
import gzip
import io
import struct
import tarfile
import tempfile
import zlib
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
from helpers import pack, png, whole
from PIL import Image

import declearn_torchdata as dt

KINDS = ["dir", "tar", "tgz", "zip"]
VISIBLE = ["B.PNG", "a/b/c.png", "a/d.txt", "a/é" + "x" * 120 + ".png", "z.png"]
HIDDEN = [".git/x.png", "a/._d.png", "__MACOSX/a/e.png", ".DS_Store"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_container_lists_alike(tmp_path, kind):
    root = pack(tmp_path, kind, {name: name.encode() for name in HIDDEN + VISIBLE[::-1]})
    files = dt.list_files(root)
    assert [file.path for file in files] == list(map(PurePosixPath, VISIBLE))
    assert [file.open().read().decode() for file in files] == VISIBLE
    for pattern in ["*.png", "a/*", "B/*.pNg", "*/*/*"]:
        expected = [name for name in VISIBLE if PurePosixPath(name.lower()).match(pattern.lower())]
        assert [str(file.path) for file in dt.list_files(root, pattern)] == expected
    with pytest.raises(ValueError, match=r"No file .* matches '\*.jpg'"):
        dt.list_files(root, "*.jpg")
    with pytest.raises(ValueError, match="max_files"):
        dt.list_files(root, max_files=2)


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_tar_formats(tmp_path, form):
    root = pack(tmp_path, "dir", {"é" * 40 + "/" + "n" * 90: b"long", "short": b"x" * 600})
    with tarfile.open(tmp_path / "t.tar", "w", format=form) as tar:
        tar.add(root, ".")
    found, expected = (dt.list_files(path) for path in (tmp_path / "t.tar", root))
    assert [(f.path, f.read_bytes()) for f in found] == [(f.path, f.read_bytes()) for f in expected]


def content_as_number(file):
    return int(file.read_bytes())


@pytest.mark.parametrize("kind", KINDS[1:])
def test_workers_read_the_right_bytes(tmp_path, kind):
    root = pack(tmp_path, kind, {f"{i:04}": b"%200d" % i for i in range(1500)})
    data = dt.TorchDataset(dt.list_files(root).map(content_as_number), num_workers=2)
    assert torch.cat([x for x, _, _ in data.generate_batches(10)]).tolist() == list(range(1500))


def test_a_compressed_tar_is_expanded_once_and_cleaned_up(tmp_path, monkeypatch):
    root = pack(tmp_path, "tgz", {"a.png": b"1", "b.txt": b"2"})
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    listings = dt.list_files(root, "*.png"), dt.list_files(root, "*.txt")
    assert [path.stat().st_mode & 0o077 for path in scratch.iterdir()] == [0]
    del listings
    gc.collect()
    assert not list(scratch.iterdir())


def test_links_and_escaping_paths_are_left_out(tmp_path):
    root = pack(tmp_path, "dir", {"real": b"1"})
    (root / "link").symlink_to(root / "real")
    (root / "loop").symlink_to(root)
    with tarfile.open(tmp_path / "t.tar", "w") as tar:
        tar.add(root, ".")
        tar.addfile(tarfile.TarInfo("../outside"))
    for path in (root, tmp_path / "t.tar"):
        with pytest.warns(UserWarning, match="'link', 'loop'"):
            assert [str(file.path) for file in dt.list_files(path)] == ["real"]


@pytest.mark.parametrize("kind", KINDS[1:])
def test_oversized_truncated_and_changed_archives(tmp_path, kind):
    files = {str(i): np.random.default_rng(i).bytes(4096) for i in range(20)}
    root = pack(tmp_path, kind, files)
    with pytest.raises(ValueError, match="max_bytes"):
        dt.list_files(root, max_bytes=10_000)
    listed = dt.list_files(root)
    root.write_bytes(root.read_bytes()[: 10 * (4096 + 512)])
    with pytest.raises(ValueError, match="cannot be read"):
        dt.list_files(root)
    if kind != "tgz":
        with pytest.raises(ValueError, match="changed"):
            listed[0].read_bytes()


def test_a_file_that_is_no_archive(tmp_path):
    (tmp_path / "t.gz").write_bytes(gzip.compress(b"just text" * 100))
    with pytest.raises(ValueError, match="a tar or a zip"):
        dt.list_files(tmp_path / "t.gz")


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK"])
def test_every_file_gives_the_declared_mode(mode):
    content = saved(Image.new("RGB", (6, 4), "white").convert(mode), "TIFF")
    for wanted in ("RGB", "L", "RGBA", "LA"):
        image = dt.decode_image(content, wanted, size=(2, 3))
        assert image.dtype == torch.uint8 and image.shape == (len(wanted), 2, 3)
        assert (image == 255).all()


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_pixels_and_exif_rotation(form):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    assert np.array_equal(dt.decode_image(png(pixels)).permute(1, 2, 0), pixels)
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = dt.decode_image(png(pixels, format=form, exif=exif))
    assert np.array_equal(turned.permute(1, 2, 0), np.rot90(pixels, -1))


def test_16_bit_images_need_a_range():
    content = png(np.array([[0, 2048, 4095]], np.uint16))
    with pytest.raises(ValueError, match="16-bit.*value_range"):
        dt.decode_image(content)
    assert dt.decode_image(content, "L", value_range=(0, 4095)).tolist() == [[[0, 128, 255]]]
    assert dt.decode_mask(content).tolist() == [[0, 2048, 4095]]


def test_masks_keep_palette_indices():
    mask = Image.fromarray(np.array([[0, 7], [200, 3]], np.uint8))
    mask.putpalette(bytes(range(256))[::-1] * 3)
    ids = dt.decode_mask(saved(mask), size=(6, 4))
    assert ids.dtype == torch.int64 and ids[::3, ::2].tolist() == [[0, 7], [200, 3]]
    assert set(ids.unique().tolist()) == {0, 3, 7, 200}
    with pytest.raises(ValueError, match="colour"):
        dt.decode_mask(saved(Image.new("RGB", (2, 2), "red")))


def test_the_pixel_limit_and_several_frames():
    with pytest.raises(ValueError, match="max_pixels"):
        dt.decode_image(png(np.zeros((20, 20), np.uint8)), max_pixels=399)
    page = Image.new("L", (2, 2))
    with pytest.raises(ValueError, match="several frames"):
        dt.decode_image(saved(page, "TIFF", save_all=True, append_images=[page]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("top", ["", "pets/"])
def test_image_folder_indices_hold_at_a_site_that_lacks_a_class(tmp_path, kind, top):
    image = png(np.zeros((4, 4), np.uint8))
    files = {"Fox/a.png": image, "cat/x/b.PNG": image, "cat/Thumbs.db": b"", "README": b""}
    root = pack(tmp_path, kind, {top + name: content for name, content in files.items()})
    images = dt.image_folder(root, classes=["cat", "dog", "fox"], size=(2, 3))
    for pipe in (images, images.cache(tmp_path / "cache").map_batches(tuple)):
        data = dt.TorchDataset(pipe)
        x, y, _ = whole(data)
        assert (x.shape, x.dtype, y.tolist()) == ((2, 3, 2, 3), torch.uint8, [2, 0])
        assert data.get_data_specs().class_names == ["cat", "dog", "fox"]
    with pytest.raises(ValueError, match="'Fox'"):
        dt.image_folder(root, classes=["cat", "dog"])
    assert dt.TorchDataset(dt.image_folder(root)).get_data_specs().class_names is None
    with pytest.raises(ValueError, match="to image_folder"):
        dt.TorchDataset(dt.image_folder(root), classes=["cat", "dog", "fox"])


def test_stored_depths_that_pillow_rescales():
    def raw_png(depth, colour_type, row):
        def chunk(kind, data):
            return (
                struct.pack(">I", len(data))
                + kind
                + data
                + struct.pack(">I", zlib.crc32(kind + data))
            )

        header = struct.pack(">IIBBBBB", 1, 1, depth, colour_type, 0, 0, 0)
        parts = [(b"IHDR", header), (b"IDAT", zlib.compress(b"\0" + row)), (b"IEND", b"")]
        return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)

    assert dt.decode_mask(raw_png(2, 0, b"\x80")).item() == 2
    with pytest.raises(ValueError, match="16-bit colour"):
        dt.decode_image(raw_png(16, 2, bytes(6)), value_range=(0, 4095))


def test_splits_are_not_taken_for_classes(tmp_path):
    names = [f"{split}/{pet}/0.png" for split in ("train", "Val") for pet in ("cat", "dog")]
    root = pack(tmp_path, "dir", dict.fromkeys(names, png(np.zeros((2, 2), np.uint8))))
    with pytest.raises(ValueError, match="look like splits"):
        dt.image_folder(root)
    assert [label for _, label in dt.image_folder(root / "train")] == [0, 1]
