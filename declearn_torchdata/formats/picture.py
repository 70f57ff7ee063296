"""From a path to a picture of 8 bits, whether the file is an ordinary image or a DICOM slice."""

from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import DataError, show
from .image_options import MAX_PIXELS
from .images import Size, ValueRange, upright_image
from .volumes.volume import read_scan

_WINDOW = "window = {} in the schema"


def read_picture(
    path: Path, mode: str, size: Size | None, window: ValueRange | None
) -> Image.Image:
    """An 8-bit picture cannot be in the units of a window beyond 0 to 255, and stays as it is."""
    with path.open("rb") as file:
        is_dicom = file.read(132)[128:] == b"DICM"
    source = _slice(path, window) if is_dicom else path
    narrow = None if is_dicom else _within_8_bits(window)
    return upright_image(source, mode, size, window, MAX_PIXELS, _WINDOW.format, narrow)


def _within_8_bits(window: ValueRange | None) -> ValueRange | None:
    return window if window and window[0] >= 0 and window[1] <= 255 else None


def _slice(path: Path, window: ValueRange | None) -> Image.Image:
    """Rows and columns stay as they are stored, which is how a viewer shows them."""
    scan, title = read_scan(path, 4 * MAX_PIXELS), show(str(path))
    if (frames := scan.voxels.shape[1]) > 1:
        raise DataError(f"{title} has {frames} frames. Read it with volume = true.")
    if scan.is_8_bit:
        window = _within_8_bits(window) or (0, 255)
    elif window is None:
        raise DataError(
            f"{title} has scaled or wide pixels, which 8 bits cannot hold. Say which values become "
            f"black and white: {_WINDOW.format('[low, high]')}."
        )
    black, white = window[::-1] if scan.white_is_low else window
    levels = (np.moveaxis(scan.voxels[:, 0], 0, -1) - black) * (255 / (white - black))
    if np.isnan(levels).any():
        raise DataError(f"{title} has pixels that are NaN. Fill them.")
    pixels = levels.clip(0, 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
