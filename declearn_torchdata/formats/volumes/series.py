"""Check that DICOM images make one whole series, and stack their slices by position."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import DataError
from .dicom import DicomImage, Frame
from .scan import Scan

# How far a slice may be from an even grid, in steps. Headers round their positions, and a
# missing slice moves some other by a third of a step at least.
_OFF_GRID = 0.2


def stack_series(images: Sequence[DicomImage]) -> Scan:
    _check_alike(images)
    frames = [frame for image in images for frame in image.frames]
    order, axes = _arrange(frames, one_file=len(images) == 1)
    channels, height, width = images[0].shape
    voxels = np.empty((channels, len(frames), height, width), np.float32)
    outputs = (voxels[:, depth] for depth in np.argsort(order))
    for image in images:
        with image.file.naming_damage():
            image.decode(outputs)
    step = max(abs(frame.slope) for frame in frames)
    return Scan(voxels, axes, images[0].white_is_low, step, images[0].is_8_bit)


def _check_alike(images: Sequence[DicomImage]) -> None:
    first, model = images[0], images[0].frames[0]
    for image in images:
        alike = {
            "SeriesInstanceUID": image.series == first.series,
            "size": image.shape == first.shape,
            "PhotometricInterpretation": image.colours == first.colours,
            "PresentationLUTShape": image.white_is_low == first.white_is_low,
            "orientation": all(_close(f.orientation, model.orientation) for f in image.frames),
            "PixelSpacing": all(_close(f.spacing, model.spacing) for f in image.frames),
        }
        for name in (name for name, same in alike.items() if not same):
            raise DataError(
                f"Slices in {first.file.title} and {image.file.title} differ in their {name}, so "
                "they are not one series. Give the files of one series, without its localizer."
            )


def _close(a: Any, b: Any) -> bool:
    return a is b if a is None or b is None else abs(a - b).max() < 1e-3


def _arrange(frames: list[Frame], one_file: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the order of the frames, and the ways that the three axes then run."""
    unplaced = [frame for frame in frames if frame.position is None or frame.orientation is None]
    if unplaced:
        if one_file and len(unplaced) == len(frames):  # an X-ray, or a loop of ultrasound
            return np.arange(len(frames)), None
        raise DataError(
            f"{unplaced[0].file.title} has no position or no orientation, so the slices cannot be "
            "ordered. Export the series with both, or decode each file on its own."
        )
    across, down = np.reshape(np.asarray(frames[0].orientation), (2, 3))
    normal = np.cross(across, down)
    if abs(np.linalg.norm(normal) - 1) > 0.1:
        raise DataError(f"{frames[0].file.title} has a damaged orientation. Export it again.")
    positions = np.array([frame.position for frame in frames])
    order = np.argsort(positions @ normal)
    if len(frames) > 1:
        _check_even([frames[i] for i in order], positions[order], normal)
        normal = positions[order[-1]] - positions[order[0]]  # which a tilted gantry leans
    return order, np.array([normal, down, across])


def _check_even(frames: list[Frame], positions: np.ndarray, normal: np.ndarray) -> None:
    def pair(index: Any) -> str:
        return f"{frames[index].file.title} and {frames[index + 1].file.title}"

    gaps = np.diff(positions @ normal)
    if gaps.min() < 1e-4:
        raise DataError(
            f"Slices in {pair(gaps.argmin())} are at one position, as copies, echoes or phases "
            "are. Give one slice for each position."
        )
    grid = np.linspace(positions[0], positions[-1], len(frames))
    if np.linalg.norm(positions - grid, axis=1).max() > _OFF_GRID * gaps.mean():
        raise DataError(
            f"Slices are missing or unevenly spaced: the widest gap, between {pair(gaps.argmax())}"
            f", is {gaps.max() / gaps.min():.2g} times the narrowest. Export the whole series "
            "again, or resample it to NIfTI."
        )
