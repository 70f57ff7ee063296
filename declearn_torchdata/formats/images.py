"""Decode images and segmentation masks into tensors."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ..errors import OWN_ERRORS, DataError, OptionError, option, show, whole_number

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".pbm",
)
# Pillow hands some other formats, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# Stored layouts whose values Pillow changes as it reads them.
_RESCALED = re.compile(r"(?:RGB[AX]?|LA|CMYK);(16)|\bL;([24])")
_BITS = "stored_bits"
_MODES = ("RGB", "L", "RGBA", "LA", "CMYK")

Size = tuple[int, int]
ValueRange = tuple[float, float]


def decode_image(
    file: Any,
    mode: str = "RGB",
    size: Size | None = None,
    *,
    value_range: tuple[float, float] | None = None,
    max_pixels: int = MAX_PIXELS,
) -> torch.Tensor:
    """Decode an image into a `(C, H, W)` uint8 tensor, upright.

    Parameters
    ----------
    file:
        An item of `list_files`, a path, bytes, a binary file or a Pillow image.
    mode:
        `"RGB"`, `"L"`, `"RGBA"`, `"LA"` or `"CMYK"`, whatever the file's own mode.
    size:
        `(height, width)` to resize to, bilinearly.
    value_range:
        The `(low, high)` values of a 16-bit or float image that become 0 and 255. Values outside
        it are clipped. Without it such an image is refused.
    max_pixels:
        Larger images are refused before they are decoded.
    """
    check_image_options(mode, size, value_range)
    return torch.from_numpy(planes_of(upright_image(file, mode, size, value_range, max_pixels)))


def upright_image(
    file: Any, mode: str, size: Size | None, value_range: ValueRange | None, max_pixels: int
) -> Image.Image:
    image = _load(file, max_pixels)
    if image.info.get(_BITS) == 16 and tuple(value_range or ()) != (0, 65535):
        raise DataError(
            f"{_name(file)} is a 16-bit colour image, of which Pillow reads the top 8 bits only. "
            f"Pass {option('value_range', [0, 65535])} to accept that."
        )
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image, value_range, file)
    if image.mode != mode:
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        image = image.convert(mode)
    if size is not None:
        image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return image


def planes_of(image: Image.Image, out: np.ndarray | None = None) -> np.ndarray:
    """Return `(C, H, W)` pixels. Pillow splits channels faster than a transposed copy does."""
    if out is None:
        out = np.empty((len(image.mode), image.height, image.width), np.uint8)
    for plane, band in zip(out, image.mode, strict=True):
        grey_with_alpha = image.mode == "LA"  # which Pillow cannot pack band by band
        content = (
            image.getchannel(band).tobytes() if grey_with_alpha else image.tobytes("raw", band)
        )
        plane.data.cast("B")[:] = content
    return out


def decode_mask(
    file: Any, size: Size | None = None, *, max_pixels: int = MAX_PIXELS
) -> torch.Tensor:
    """Decode a segmentation mask into an `(H, W)` int64 tensor of class ids, upright.

    Ids are a palette image's indices, or a grey image's values. `size` is `(height, width)`,
    reached by nearest neighbour so that no new id appears.
    """
    check_image_options("L", size, None)
    image = _load(file, max_pixels)
    if size is not None:
        image = image.resize((size[1], size[0]), Image.Resampling.NEAREST)
    ids, bits = np.asarray(image), image.info.get(_BITS, 8)
    if bits < 8:  # Pillow stretched these greys to 255
        ids = ids // (255 // (2**bits - 1))
    if ids.ndim == 3:
        colours = ids[..., : 1 if image.mode in ("LA", "PA") else 3]
        if bits == 16 or (colours != colours[..., :1]).any():
            raise DataError(
                f"{_name(file)} is a colour ({image.mode}) image, not a mask of class ids. Save it "
                "with a palette or in grey, or map the colours of decode_image to ids yourself."
            )
        ids = colours[..., 0]
    if ids.dtype.kind == "f" and (ids != ids.round()).any():
        raise DataError(f"{_name(file)} holds fractions, not class ids. Save it with integers.")
    return torch.from_numpy(ids.astype(np.int64))


def check_image_options(mode: str, size: Size | None, value_range: ValueRange | None) -> None:
    if mode not in _MODES:
        raise OptionError(f"mode must be one of {_MODES}, not {show(mode)}.")
    if size is not None:
        if not isinstance(size, tuple | list) or len(size) != 2:
            raise OptionError(f"size must be (height, width), not {show(size)}.")
        for side in size:
            whole_number("Each side of size", side)
    if value_range is not None and (
        np.shape(value_range) != (2,) or value_range[0] >= value_range[1]
    ):
        raise OptionError(f"value_range must be (low, high), not {show(value_range)}.")


def _name(file: object) -> str:
    path = file if isinstance(file, str | os.PathLike) else getattr(file, "path", None)
    return "The image" if path is None else show(os.fspath(path))


def _load(file: Any, max_pixels: int) -> Image.Image:
    if isinstance(file, Image.Image):
        return ImageOps.exif_transpose(file)
    try:
        content = file.read_bytes() if hasattr(file, "read_bytes") else file
        content = io.BytesIO(content) if isinstance(content, bytes | bytearray) else content
        with _pillow_limit_lifted() if max_pixels > MAX_PIXELS else contextlib.nullcontext():
            return _read(content, file, max_pixels)
    except OWN_ERRORS:
        raise
    except Image.DecompressionBombError:
        raise _too_large(file, max_pixels) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        known = not isinstance(error, Image.UnidentifiedImageError)
        cause = error if known else f"it is none of {', '.join(_FORMATS)}"
        raise DataError(
            f"{_name(file)} cannot be decoded: {cause}. Replace or remove it."
        ) from None


def _read(content: Any, file: object, max_pixels: int) -> Image.Image:
    with Image.open(content, formats=_FORMATS) as image:
        if image.width * image.height > max_pixels:
            raise _too_large(file, max_pixels)
        # The later frames of a camera's MPO are thumbnails.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise DataError(f"{_name(file)} has several frames. Save each as a file of its own.")
        rescaled = (
            image.format != "JPEG" and image.tile and _RESCALED.search(str(image.tile[0].args))
        )
        image.load()
        if rescaled:
            image.info[_BITS] = int(rescaled[1] or rescaled[2])
        if "exif" in image.info or "xmp" in image.info:
            ImageOps.exif_transpose(image, in_place=True)
        return image


def _too_large(file: object, max_pixels: int) -> DataError:
    return DataError(
        f"{_name(file)} has more than {max_pixels} pixels. If that is expected, raise max_pixels."
    )


@contextlib.contextmanager
def _pillow_limit_lifted() -> Iterator[None]:
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def _to_8_bits(image: Image.Image, value_range: ValueRange | None, file: object) -> Image.Image:
    if value_range is None:
        raise DataError(
            f"{_name(file)} has 16-bit or wider pixels (mode {image.mode}), which uint8 cannot "
            f"hold. Say which values become 0 and 255: {option('value_range', [0, 65535])}."
        )
    low, high = value_range
    scaled = (np.asarray(image, dtype=np.float64) - low) * (255 / (high - low))
    if np.isnan(scaled).any():
        raise DataError(f"{_name(file)} has pixels that are NaN. Fill them.")
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
