import functools
import gc
import gzip
import io
import itertools
import struct
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
from helpers import pack, png, whole
from PIL import Image, ImageOps, PngImagePlugin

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


def raw_png(depth, colour_type, row, width=1):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = struct.pack(">IIBBBBB", width, 1, depth, colour_type, 0, 0, 0)
    parts = [(b"IHDR", header), (b"IDAT", zlib.compress(b"\0" + row)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


def raw_tiff(values, dtype, photometric=1, packed=False, planar=1):
    data, kind, end = np.array(values, dtype).tobytes(), np.dtype(dtype), dtype[0]
    data = zlib.compress(data) if packed else data
    tags = {256: len(values), 257: 1, 258: 8 * kind.itemsize, 259: 8 if packed else 1}
    tags |= {262: photometric, 273: 8, 277: 1, 278: 1, 279: len(data), 284: planar}
    tags |= {339: " uif".index(kind.kind)}
    entries = b"".join(struct.pack(f"{end}HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    start = (b"II*\0" if end == "<" else b"MM\0*") + struct.pack(f"{end}I", 8 + len(data))
    return start + data + struct.pack(f"{end}H", len(tags)) + entries + bytes(4)


def in_every_form(decode, content, tmp_path, turned=False):
    """Return the one outcome of a path, bytes, and Pillow objects before and after loading."""

    def outcome(file):
        try:
            return decode(file).flatten().tolist()
        except ValueError as error:
            assert type(error).__name__ == "DataError"
            return "refused"

    (path := tmp_path / "picture").write_bytes(content)
    with Image.open(path) as lazy, Image.open(io.BytesIO(content)) as in_memory:
        outcomes = [outcome(file) for file in (content, path, lazy, lazy, in_memory, in_memory)]
        if outcomes[0] != "refused":
            lazy.load()
            assert outcome(lazy) in (outcomes[0], "refused" if turned else None)
    assert outcomes == outcomes[:1] * len(outcomes)
    return outcomes[0]


def two_colour_bmp():
    mask = Image.frombytes("P", (8, 1), bytes([1, 1, 1, 1, 0, 0, 1, 0]))
    mask.putpalette([0, 0, 0, 255, 255, 255])
    return saved(mask, "BMP")


MASKS = {
    "2-bit PNG": (raw_png(2, 0, b"\x80"), [2]),
    "4-bit PNG": (raw_png(4, 0, b"\x01\x23", 4), [0, 1, 2, 3]),
    "PGM up to 3": (b"P5 3 1 3\n\0\1\3", [0, 1, 3]),
    "plain PGM up to 1000": (b"P2 3 1 1000\n1 999 1000", [1, 999, 1000]),
    "white is zero": (raw_tiff([0, 1], "<u1", 0), [0, 1]),
    "int8": (raw_tiff([-1, 2], "<i1"), "refused"),
    "uint32": (raw_tiff([1, 2**32 - 1], "<u4"), "refused"),
    "infinite": (raw_tiff([1, np.inf], "<f4"), "refused"),
    "1-bit BMP": (saved(Image.new("1", (2, 1), 1), "BMP"), [1, 1]),
    "grey BMP": (saved(Image.new("L", (2, 1), 9), "BMP"), [9, 9]),
    "8-bit BMP of two colours": (two_colour_bmp(), "refused"),
    "two frames": (
        saved(
            Image.new("L", (1, 1)), "TIFF", save_all=True, append_images=[Image.new("L", (1, 1))]
        ),
        "refused",
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_gives_its_stored_ids_or_is_refused(tmp_path, name):
    assert in_every_form(dt.decode_mask, MASKS[name][0], tmp_path) == MASKS[name][1]


@pytest.mark.parametrize("kind", ["u1", "i1", "u2", "i2", "u4", "i4", "f4"])
def test_no_tiff_layout_is_misread(kind):
    for layout in itertools.product("<>", [1, 0], [False, True], [1, 2]):
        content = raw_tiff([1, 2, 100], layout[0] + kind, *layout[1:])
        try:
            assert dt.decode_mask(content).tolist() == [[1, 2, 100]], layout
        except ValueError:
            assert layout[:2] != ("<", 1) or layout[3] == 2


@pytest.mark.parametrize(
    ("content", "top", "expected"),
    [
        (b"P5 2 1 4095\n" + struct.pack(">2H", 500, 1000), 1000, [128, 255]),
        (b"P6 1 1 4095\n" + struct.pack(">3H", *[4095] * 3), 4095, [255]),
        (b"P6 1 1 65535\n" + bytes(6), 4095, "refused"),
        (raw_png(16, 2, bytes(6)), 4095, "refused"),
        (raw_tiff([0, 65535], "<u2", 0), 65535, [255, 0]),
        (raw_tiff([0, 255], "<u1", 0), 65535, [255, 0]),
    ],
    ids=range(6),
)
def test_value_range_means_the_files_own_values(tmp_path, content, top, expected):
    decode = functools.partial(dt.decode_image, mode="L", value_range=(0, top))
    assert in_every_form(decode, content, tmp_path) == expected


@pytest.mark.parametrize("bounds", [(0, np.inf), (np.nan, 1), (1, 1), ("0", "9"), 255])
def test_value_range_is_finite(bounds):
    with pytest.raises(ValueError, match="value_range must"):
        dt.decode_image(png(np.zeros((1, 1), np.uint16)), value_range=bounds)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_wherever_it_is_written(tmp_path, orientation):
    image = Image.fromarray(np.kron([[0, 50, 100], [150, 200, 250]], np.ones((8, 8))).astype("u1"))
    image.getexif()[274] = orientation
    upright = np.ravel(ImageOps.exif_transpose(image))
    entries = struct.pack("<HHII", 274, 3, 1, orientation) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    mistyped = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    text = PngImagePlugin.PngInfo()
    text.add_text("Raw profile type exif", f"\nexif\n{len(mistyped)}\n{mistyped.hex()}\n", zip=True)
    for content in [
        saved(image, "JPEG", exif=mistyped, quality=100),
        saved(image, pnginfo=text),
        saved(image, "TIFF", exif=image.getexif()),
    ]:
        decode = functools.partial(dt.decode_image, mode="L")
        assert np.allclose(
            in_every_form(decode, content, tmp_path, orientation > 4), upright, atol=1
        )


@pytest.mark.parametrize("colour", [(200, 100, 50, 0), (200, 100, 50, 2), (200, 0)])
def test_resizing_keeps_colours_under_any_alpha(colour):
    mode = "RGBA" if len(colour) == 4 else "LA"
    small = dt.decode_image(saved(Image.new(mode, (4, 4), colour)), mode, (2, 2))
    assert tuple(small[:, 0, 0].tolist()) == colour


def test_a_pillow_object_keeps_its_edits_and_the_pixel_limit():
    image = Image.open(io.BytesIO(png(np.zeros((1, 2), np.uint8))))
    image.putpixel((1, 0), 9)
    assert dt.decode_mask(image).tolist() == [[0, 9]]
    with pytest.raises(ValueError, match="max_pixels"):
        dt.decode_image(image, max_pixels=1)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_joined_archives_are_refused(tmp_path, kind):
    first = pack(tmp_path, kind, {"a": b"1"}).read_bytes()
    root = pack(tmp_path, kind, {"b": b"2"})
    root.write_bytes(first + root.read_bytes())
    with pytest.raises(ValueError, match="several (tar|zip)s in one"):
        dt.list_files(root)


def test_a_zip_whose_index_swallows_an_entry_is_refused(tmp_path):
    root = pack(tmp_path, "zip", {"a": b"1", "b": b"2"})
    content = bytearray(root.read_bytes())
    content[content.index(b"PK\1\2") + 32] = 47  # the first entry's comment covers the second
    root.write_bytes(content)
    with pytest.raises(ValueError, match="leaves out"):
        dt.list_files(root)


def test_a_tar_lists_both_names_of_a_file(tmp_path):
    root = pack(tmp_path, "dir", {"a": b"1"})
    (root / "b").hardlink_to(root / "a")
    with tarfile.open(tmp_path / "t.tar", "w") as tar:
        tar.add(root, ".")
    assert [file.read_bytes() for file in dt.list_files(tmp_path / "t.tar")] == [b"1", b"1"]


@pytest.mark.parametrize(("name", "encoding"), [("é/猫.txt", "utf-8"), ("é/ü.txt", "cp437")])
def test_zip_names_without_the_utf8_flag(tmp_path, name, encoding):
    written = name.encode(encoding)
    with zipfile.ZipFile(path := tmp_path / "z.zip", "w") as archive:
        archive.writestr("x" * len(written), b"1")
    path.write_bytes(path.read_bytes().replace(b"x" * len(written), written))
    assert [(str(file.path), file.read_bytes()) for file in dt.list_files(path)] == [(name, b"1")]


def test_splits_are_not_taken_for_classes(tmp_path):
    names = [f"{split}/{pet}/0.png" for split in ("train", "Val") for pet in ("cat", "dog")]
    root = pack(tmp_path, "dir", dict.fromkeys(names, png(np.zeros((2, 2), np.uint8))))
    with pytest.raises(ValueError, match="look like splits"):
        dt.image_folder(root)
    assert [label for _, label in dt.image_folder(root / "train")] == [0, 1]


@pytest.mark.parametrize("mode", "PL")
@pytest.mark.parametrize("suffix", ["png", "bmp", "tiff"])
def test_a_palette_put_on_an_open_image(tmp_path, mode, suffix):
    Image.new("RGB", (3, 2), "red").convert(mode).save(path := tmp_path / f"p.{suffix}")
    with Image.open(path) as image:
        image.putpalette([9, 20, 30] * 256)
        found = dt.decode_image(image)
        assert torch.equal(found, dt.decode_image(image.convert("RGB")))
