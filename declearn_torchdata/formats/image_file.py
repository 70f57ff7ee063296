"""Open a picture with Pillow, upright. This is the one place that refuses what Pillow misreads."""

import contextlib
import dataclasses
import io
import os
import re
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from ..errors import OWN_ERRORS, DataError, show
from .image_options import MAX_PIXELS

# Pillow hands some other formats, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ALTERED = ("PNG", "BMP", "TIFF", "PPM")  # the formats whose values Pillow may change
_TAG = ExifTags.Base
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclasses.dataclass(frozen=True)
class Storage:
    """How the values in a file relate to Pillow's."""

    top: int | None = None  # the file's largest value, if Pillow scales that to its own largest
    white_is_zero: bool = False  # Pillow inverts such values, but only up to 8 bits
    sign_is_lost: bool = False  # Pillow is right only while no value has its highest bit set


def name_of(file: object) -> str:
    path = file if isinstance(file, str | os.PathLike) else getattr(file, "path", None)
    path = path or getattr(file, "filename", None)
    return show(os.fspath(path)) if path else "The image"


def load_upright(file: Any, max_pixels: int) -> tuple[Image.Image, Storage]:
    try:
        with _pillow_limit_lifted() if max_pixels > MAX_PIXELS else contextlib.nullcontext():
            if not isinstance(file, Image.Image):
                return _from_file(file, file, max_pixels)
            if file.format in _ALTERED and getattr(file, "tile", None):
                # Not yet loaded, and left so: loading makes it forget how it was stored.
                return _from_file(file.fp, file, max_pixels)  # type: ignore[attr-defined]
            _check_extent(file, file, max_pixels)
            return _upright(file, _storage_of_loaded(file), file)
    except OWN_ERRORS:
        raise
    except Image.DecompressionBombError:
        raise _too_large(file, max_pixels) from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        known = not isinstance(error, Image.UnidentifiedImageError)
        cause = error if known else f"it is none of {', '.join(_FORMATS)}"
        raise DataError(
            f"{name_of(file)} cannot be decoded: {cause}. Replace or remove it."
        ) from None


def _from_file(content: Any, file: object, max_pixels: int) -> tuple[Image.Image, Storage]:
    with _stream(content) as stream, Image.open(stream, formats=_FORMATS) as image:
        _check_extent(image, file, max_pixels)
        storage = _storage(image, file)
        if isinstance(file, Image.Image):  # its header can be edited without loading it
            image.info = dict(file.info)
            if (palette := file.palette) and _colours(file) != _colours(image):
                image.putpalette(palette.palette, palette.rawmode or palette.mode)
                storage = Storage()
        return _upright(image, storage, file)


def _colours(image: Image.Image) -> object:
    return image.palette and (image.palette.mode, image.palette.rawmode, image.palette.palette)


def _stream(content: Any) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Pillow never gets a path: it would map the file, and scramble a turned TIFF."""
    if content is None:
        raise ValueError("it is closed")
    if isinstance(content, str | os.PathLike):
        return open(content, "rb")
    content = content.read_bytes() if hasattr(content, "read_bytes") else content
    is_bytes = isinstance(content, bytes | bytearray)
    return io.BytesIO(content) if is_bytes else contextlib.nullcontext(content)


def _storage_of_loaded(image: Any) -> Storage:
    """Read the header again. Once the file is gone, the pixels are all that is known."""
    if image.format in _ALTERED:
        origin = image.filename or getattr(image, "_fp", None)
        is_open = isinstance(origin, io.IOBase) and not origin.closed
        if is_open or (image.filename and os.path.isfile(image.filename)):
            with _stream(origin) as stream, Image.open(stream, formats=_FORMATS) as header:
                turned = header.format == "TIFF" and header.getexif().get(_TAG.Orientation, 1) > 4
                if turned and image.size == header.size[::-1] != header.size:
                    raise DataError(
                        f"{name_of(image)} is a turned TIFF, which Pillow scrambled as it loaded "
                        "it. Pass its path instead."
                    )
                return _storage(header, image)
    return Storage()


def _check_extent(image: Image.Image, file: object, max_pixels: int) -> None:
    if image.width * image.height > max_pixels:
        raise _too_large(file, max_pixels)
    # The later frames of a camera's MPO are thumbnails.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise DataError(
            f"{name_of(file)} has several frames. Save each as a file of its own, or pass the "
            "copy() of a Pillow image at one frame."
        )


def _storage(image: Any, file: object) -> Storage:
    """Describe a file that is open and not yet loaded, or refuse it."""
    if image.format not in _ALTERED or not image.tile:
        return Storage()
    codec, _, _, arguments = image.tile[0]
    if image.format == "TIFF":
        return _tiff_storage(image, codec, file)
    if image.format == "PNG" and (bits := re.match(r"(?:L|LA|RGBA?);(\d+)", arguments)):
        return Storage(top=2 ** int(bits[1]) - 1)
    if image.format == "PPM" and codec != "raw" and image.mode != "1":
        return Storage(top=arguments[-1])
    if image.format == "BMP" and image.mode in ("1", "L"):
        image.fp.seek(14)
        header = image.fp.read(16)
        depth = header[10 if header[0] == 12 else 14]
        if depth != (1 if image.mode == "1" else 8) and (codec == "raw" or image.mode == "1"):
            raise _misread(file, f"a BMP of {depth} bits with a short grey palette")
    return Storage()


def _tiff_storage(image: Any, codec: str, file: object) -> Storage:
    tags = image.tag_v2
    bits, signed = tags.get(_TAG.BitsPerSample, (1,))[0], tags.get(_TAG.SampleFormat, (1,))[0] == 2
    wide, big_endian = image.mode.startswith(("I", "F")), tags.prefix == b"MM"
    white_is_zero = tags.get(_TAG.PhotometricInterpretation, 1 if wide else 0) == 0
    if codec == "libtiff":
        if re.search(r";\d+B[SF]", image.tile[0][3][0]):
            raise _misread(file, "a compressed big-endian TIFF of signed or float values")
    elif tags.get(_TAG.PlanarConfiguration) == 2:
        if not ((bits in (1, 8) and not white_is_zero) or (bits == 32 and not big_endian)):
            raise _misread(file, f"a TIFF of {bits} bits in separate planes")
    scaled = bits not in (1, 8) and not wide and image.mode != "P"
    return Storage(
        top=2**bits - 1 if scaled else None,
        white_is_zero=white_is_zero,
        sign_is_lost=image.mode in ("L", "I") and (bits, signed) in ((8, True), (32, False)),
    )


def _upright(image: Image.Image, storage: Storage, file: object) -> tuple[Image.Image, Storage]:
    image.load()
    if storage.sign_is_lost:
        values = np.asarray(image)
        if values.view(f"i{values.itemsize}").min() < 0:
            raise _misread(file, "a TIFF of signed 8-bit or unsigned 32-bit values")
    # Pillow turns a TIFF as it loads. Its exif_transpose fails on any tag that it cannot write.
    turn = None if image.format == "TIFF" else _TURNS.get(image.getexif().get(_TAG.Orientation, 1))
    return image if turn is None else image.transpose(turn), storage


def _misread(file: object, kind: str) -> DataError:
    return DataError(
        f"{name_of(file)} is {kind}, which Pillow misreads. Convert it with another program, to "
        "PNG or to an uncompressed TIFF of floats."
    )


def _too_large(file: object, max_pixels: int) -> DataError:
    return DataError(
        f"{name_of(file)} has more than {max_pixels} pixels. If that is expected, raise max_pixels."
    )


@contextlib.contextmanager
def _pillow_limit_lifted() -> Iterator[None]:
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before
