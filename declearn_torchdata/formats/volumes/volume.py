"""Decode a DICOM series or a NIfTI file into a tensor."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from ...errors import (
    DataError,
    DataTypeError,
    MissingFileError,
    OptionError,
    show,
    show_some,
    warn,
    whole_number,
)
from ...sources.files import File
from ..archives.base import MAX_FILES, Limits
from ..archives.listing import find_files
from ..image_options import check_range, check_size
from .scan import Scan, VolumeFile

MAX_VOLUME_BYTES = 4 * 2**30
_CLUTTER = ("dicomdir", "thumbs.db", "desktop.ini", "lockfile")


def decode_volume(
    file_or_folder: Any,
    size: tuple[int, int, int] | None = None,
    *,
    window: tuple[float, float] | None = None,
    mask: bool = False,
    max_bytes: int = MAX_VOLUME_BYTES,
) -> torch.Tensor:
    """Decode a DICOM series or a NIfTI file into a float32 tensor of shape `(C, D, H, W)`.

    The file's own scaling is applied, so a CT scan comes in Hounsfield units. In both formats, `D`
    runs from the feet to the head, `H` from the front to the back, and `W` from the patient's right
    to their left. Mixed series and missing slices are errors. This function needs the `volumes`
    extra, and docs/reference/formats.md says more.

    Parameters
    ----------
    file_or_folder:
        A path, or an item of `list_files`. The files of one series may be given as a folder, a list
        or a Pipe of `list_files`.
    size:
        The `(depth, height, width)` to which the volume is resized, linearly.
    window:
        The `(low, high)` values that become 0 and 1. Values outside it are clipped.
    mask:
        If true, the values are labels. They are resized by nearest neighbour, so that no new one
        appears.
    max_bytes:
        A volume that takes more bytes, in its files or decoded, is refused before it is decoded.

    Examples
    --------
    >>> import nibabel, numpy
    >>> voxels = numpy.full((32, 24, 8), 50, numpy.int16)
    >>> nibabel.save(nibabel.Nifti1Image(voxels, numpy.eye(4)), "scan.nii.gz")
    >>> volume = dt.decode_volume("scan.nii.gz", window=(-100, 100))
    >>> volume.shape, volume.max().item()
    (torch.Size([1, 8, 24, 32]), 0.75)
    """
    check_size(size, ("depth", "height", "width"))
    check_range("window", window)
    if mask and window is not None:
        raise OptionError("A window would change a mask's labels. Leave out window or mask.")
    scan = read_scan(file_or_folder, whole_number("max_bytes", max_bytes))
    volume = scan.oriented()
    if mask:
        volume = _labels(volume, scan.step)
    if window is not None:
        black, white = map(float, window[::-1] if scan.white_is_low else window)
        volume.sub_(black).div_(white - black).clamp_(0, 1)
    return volume if size is None else _resize(volume, tuple(size), mask)


def _labels(volume: torch.Tensor, step: float) -> torch.Tensor:
    """Labels that were stored as scaled integers come back up to half a step from whole."""
    if max(volume.max(), -volume.min()) >= 2**24:
        raise DataError("The mask has labels of 2**24 or more, which float32 merges. Renumber it.")
    labels = volume.round()
    error, coarse = volume.sub_(labels).abs_().max(), step >= 0.5
    if (coarse and step % 1) or not error <= 1e-3 + (0 if coarse else step / 2):
        raise DataError("The mask holds fractions or NaN, not labels. Save it with integers.")
    return labels


def _files(given: Any) -> list[VolumeFile]:
    if isinstance(given, str | os.PathLike) and Path(given).expanduser().is_dir():
        listed = find_files(given, "*", Limits(MAX_FILES, MAX_VOLUME_BYTES))
        root = Path(given).expanduser()
        return [VolumeFile(root / name) for name in listed.names.rows(np.arange(len(listed)))]
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    files = [_file(item) for item in (given if several else [given])]
    if not files:
        raise DataError("decode_volume got an empty list. Give it the files of one series.")
    return files


def _file(item: object) -> VolumeFile:
    if isinstance(item, File):
        return VolumeFile(item)
    if not isinstance(item, str | os.PathLike):
        raise DataTypeError(
            f"decode_volume takes paths and items of list_files, not {type(item).__name__}."
        )
    if not (path := Path(item).expanduser()).is_file():
        raise MissingFileError(f"There is no file at {show(str(path))}.")
    return VolumeFile(path)


def read_scan(file_or_folder: Any, max_bytes: int) -> Scan:
    files = _files(file_or_folder)
    try:
        from . import dicom, nifti, series
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'decode_volume needs {error.name}. Run pip install ".[volumes]" in the checkout.'
        ) from None
    images, others, stored, decoded = [], [], 0, 0
    for file in files:
        with file.naming_damage():
            file.check_size(stored := stored + file.size, max_bytes)
            with file.stream() as stream:
                is_dicom = stream.read(132)[128:] == b"DICM"
                image = dicom.read_image(file, stream, max_bytes) if is_dicom else None
        if image is not None:
            file.check_size(decoded := decoded + image.n_bytes, max_bytes)
            images.append(image)
        elif not is_dicom and len(files) == 1:
            return nifti.read_nifti(file, max_bytes)
        elif not is_dicom and file.path.suffix.lower() in (".dcm", ".ima"):
            raise DataError(f"{file.title} has no 'DICM' at byte 128. Replace or remove it.")
        elif file.path.name.lower() not in _CLUTTER:
            # A slice is often named by a number or a UID, whose end is no suffix.
            if not file.size and not any(map(str.isalpha, file.path.suffix)):
                raise DataError(f"{file.title} is empty, and may be a slice. Replace or remove it.")
            others.append(str(file.path))
    if not images:
        raise DataError(
            f"There is no DICOM image among {show_some((str(file.path) for file in files), 3)}. "
            "A NIfTI file is decoded on its own."
        )
    if others:
        warn(f"{len(others)} file(s) beside a series are not DICOM images: {show_some(others, 3)}.")
    return series.stack_series(images)


def _resize(volume: torch.Tensor, size: tuple[int, ...], mask: bool) -> torch.Tensor:
    """Both ways sample at the centres of voxels, so a scan and its mask stay aligned."""
    if mask:
        return interpolate(volume[None], size, mode="nearest-exact")[0]
    # One axis at a time: torch cannot average in three dimensions, and errs in two at width 1.
    for side in reversed(size):
        rows = volume.reshape(1, 1, -1, volume.shape[-1])
        rows = interpolate(rows, (rows.shape[2], side), mode="bilinear", antialias=True)
        volume = rows.reshape(*volume.shape[:-1], side).movedim(-1, 1)
    return volume.contiguous()
