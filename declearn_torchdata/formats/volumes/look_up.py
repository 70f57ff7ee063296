"""DICOM's look-up tables. pydicom's own indexing overflows in the pixels' or the table's dtype."""

from collections.abc import Sequence

import numpy as np
from pydicom import Dataset, pixels


def modality_values(stored: np.ndarray, table: Dataset, image: Dataset) -> np.ndarray:
    entries, (count, _, bits) = table.LUTData, table.LUTDescriptor
    if isinstance(entries, bytes):
        packed = bits == 8 and len(entries) < 2 * (count or 2**16)
        entries = np.frombuffer(entries, "u1" if packed else "<u2")
    return _look_up(stored, _in_order(np.array(entries, ndmin=1), image), table.LUTDescriptor)


def palette_colours(stored: np.ndarray, image: Dataset) -> np.ndarray:
    """Return colours from 0 to 255, as the same picture has in RGB."""
    descriptor = image.RedPaletteColorLookupTableDescriptor
    count, first = descriptor[0] or 2**16, descriptor[1]
    entries = pixels.apply_color_lut(np.arange(first, first + count), image)[:, :3]
    if entries.itemsize == 1 and count > 256:
        raise ValueError("pydicom misreads a palette of over 256 colours of 8 bits. Save it as RGB")
    if "RedPaletteColorLookupTableData" in image:  # pydicom orders only a segmented table's bytes
        entries = _in_order(entries, image)
    # Some machines put 8-bit colours in 16-bit entries, whatever their descriptor says.
    return _look_up(stored, entries >> 8 if entries.max() > 255 else entries, descriptor)


def _in_order(entries: np.ndarray, image: Dataset) -> np.ndarray:
    swapped = entries.dtype == np.uint16 and not image.file_meta.TransferSyntaxUID.is_little_endian
    return entries.byteswap() if swapped else entries


def _look_up(stored: np.ndarray, entries: np.ndarray, descriptor: Sequence[int]) -> np.ndarray:
    count, first = descriptor[0] or 2**16, descriptor[1]
    if len(entries) < count:
        raise ValueError("its look-up table is cut short")
    if stored.dtype.kind == "i" and first >= 2**15:  # signed as the pixels are, however written
        first -= 2**16
    return entries[(stored.astype(np.int64) - first).clip(0, count - 1)]
