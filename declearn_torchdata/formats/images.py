"""Decode images and segmentation masks into tensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..errors import DataError, OptionError, option, show
from .image_file import Storage, load_upright, name_of
from .image_options import MAX_PIXELS, check_range, check_size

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
_MODES = ("RGB", "L", "RGBA", "LA", "CMYK")

Size = tuple[int, int]
ValueRange = tuple[float, float]
SpellRange = Callable[[list[int]], str]
_spell_range = functools.partial(option, "value_range")


def decode_image(
    file: Any,
    mode: str = "RGB",
    size: Size | None = None,
    *,
    value_range: tuple[float, float] | None = None,
    max_pixels: int = MAX_PIXELS,
) -> torch.Tensor:
    """Decode an image into a uint8 tensor of shape `(C, H, W)`, upright by its EXIF tag.

    Parameters
    ----------
    file:
        An item of `list_files`, a path, bytes, a binary file or a Pillow image.
    mode:
        The channels of the result, whatever the file's own are. It is `"RGB"`, `"L"`, `"RGBA"`,
        `"LA"` or `"CMYK"`.
    size:
        The `(height, width)` to which the image is resized, bilinearly.
    value_range:
        The `(low, high)` values, as the file stores them, that become 0 and 255 in an image of more
        than 8 bits. Values outside it are clipped. Without it, such an image is refused.
    max_pixels:
        An image with more pixels is refused before it is decoded.

    Examples
    --------
    >>> from PIL import Image
    >>> Image.new("RGB", (64, 48), "orange").save("photo.png")
    >>> image = dt.decode_image("photo.png")
    >>> image.shape, image[:, 0, 0].tolist()
    (torch.Size([3, 48, 64]), [255, 165, 0])
    """
    check_image_options(mode, size, value_range)
    return torch.from_numpy(planes_of(upright_image(file, mode, size, value_range, max_pixels)))


def upright_image(
    file: Any,
    mode: str,
    size: Size | None,
    value_range: ValueRange | None,
    max_pixels: int,
    spell_range: SpellRange = _spell_range,
    narrow_range: ValueRange | None = None,
) -> Image.Image:
    """`value_range` is for images of more than 8 bits, and `narrow_range` for the others."""
    image, storage = load_upright(file, max_pixels)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image, storage, value_range, file, spell_range)
        narrow_range = None
    elif (top := storage.top or 0) > 255 and (value_range is None or [*value_range] != [0, top]):
        raise DataError(
            f"{name_of(file)} is a {top.bit_length()}-bit colour image, of which Pillow reads the "
            f"top 8 bits only. Pass {spell_range([0, top])} to accept that."
        )
    if image.mode != mode:
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        image = image.convert(mode)
    if narrow_range:
        levels = np.interp(range(256), narrow_range, (0, 255)).round().astype(int).tolist()
        image = image.point([v for band in mode for v in (range(256) if band == "A" else levels)])
    if size is None:
        return image
    if "A" in mode:  # Pillow would weigh the colours by alpha, which may be a channel of data
        bands = [
            band.resize((size[1], size[0]), Image.Resampling.BILINEAR) for band in image.split()
        ]
        return Image.merge(mode, bands)
    return image.resize((size[1], size[0]), Image.Resampling.BILINEAR)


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
    """Decode a segmentation mask into an int64 tensor of class ids, of shape `(H, W)`.

    The ids are a palette image's indices, or a grey image's values, and a colour image is refused.
    The mask is turned upright as `decode_image` turns an image.

    Parameters
    ----------
    file, max_pixels:
        These are as in `decode_image`.
    size:
        The `(height, width)` to which the mask is resized. Each pixel takes its nearest neighbour's
        id, so no new id appears.

    Examples
    --------
    >>> from PIL import Image
    >>> Image.frombytes("L", (2, 1), bytes([0, 7])).save("mask.png")
    >>> dt.decode_mask("mask.png", size=(2, 4)).tolist()
    [[0, 0, 7, 7], [0, 0, 7, 7]]
    """
    check_image_options("L", size, None)
    image, storage = load_upright(file, max_pixels)
    if size is not None:
        image = image.resize((size[1], size[0]), Image.Resampling.NEAREST)
    ids = _stored_values(image, storage)
    if ids.ndim == 3:
        colours = ids[..., : 1 if image.mode in ("LA", "PA") else 3]
        if (storage.top or 0) > 255 or (colours != colours[..., :1]).any():
            raise DataError(
                f"{name_of(file)} is a colour ({image.mode}) image, not a mask of class ids. "
                "Save it with a palette or in grey, or map the colours of decode_image to ids."
            )
        ids = colours[..., 0]
    if ids.dtype.kind == "f" and not (np.isfinite(ids) & (ids == ids.round())).all():
        raise DataError(f"{name_of(file)} holds fractions, not class ids. Save it with integers.")
    return torch.from_numpy(ids.astype(np.int64))


def check_image_options(mode: str, size: Size | None, value_range: ValueRange | None) -> None:
    if mode not in _MODES:
        raise OptionError(f"mode must be one of {_MODES}, not {show(mode)}.")
    check_size(size, ("height", "width"))
    check_range("value_range", value_range)


def _stored_values(image: Image.Image, storage: Storage) -> np.ndarray:
    """Undo the inverting and the stretching that Pillow does for display."""
    values = np.asarray(image)
    if storage.white_is_zero and image.mode in ("1", "L"):
        values = ~values
    if storage.top:
        white = 255 if values.dtype == np.uint8 else 65535
        values = np.rint(values * (storage.top / white))
    return values


def _to_8_bits(
    image: Image.Image,
    storage: Storage,
    value_range: ValueRange | None,
    file: object,
    spell_range: SpellRange,
) -> Image.Image:
    if value_range is None:
        whole = spell_range([0, storage.top or 65535])
        raise DataError(
            f"{name_of(file)} has 16-bit or wider pixels (mode {image.mode}), which uint8 cannot "
            f"hold. Say which values become 0 and 255: {whole}."
        )
    black, white = map(float, value_range[::-1] if storage.white_is_zero else value_range)
    scaled = (_stored_values(image, storage).astype(np.float64) - black) * (255 / (white - black))
    if np.isnan(scaled).any():
        raise DataError(f"{name_of(file)} has pixels that are NaN. Fill them.")
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
