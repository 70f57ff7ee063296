"""DICOM files, through pydicom: their frames, with each one's place and true values."""

import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom import pixels
from pydicom.filereader import read_dataset

from ...errors import DataError
from .scan import VolumeFile

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


@dataclasses.dataclass(frozen=True)
class Frame:
    """One slice. A field is None where the header does not give it."""

    file: VolumeFile
    position: np.ndarray | None
    orientation: np.ndarray | None  # the ways that a row runs, and that a column runs
    spacing: np.ndarray | None
    slope: float
    intercept: float


class DicomImage:
    """A file's header. Its pixels are decoded only once the whole series has been checked."""

    def __init__(self, file: VolumeFile, dataset: pydicom.Dataset, max_bytes: int) -> None:
        self.file, self._dataset = file, dataset
        _refuse_other_layouts(dataset, file)
        self.series = dataset.get("SeriesInstanceUID")
        self.colours = dataset.PhotometricInterpretation
        channels = 3 if self.colours == "PALETTE COLOR" else int(dataset.SamplesPerPixel)
        self.shape = channels, int(dataset.Rows), int(dataset.Columns)
        count = int(dataset.get("NumberOfFrames") or 1)
        if min(count, *self.shape) < 1:
            raise DataError(f"{file.title} has no pixels. Replace it.")
        self.n_bytes = 4 * count * channels * self.shape[1] * self.shape[2]
        file.check_size(max(self.n_bytes, 1024 * count), max_bytes)  # a Frame takes memory too
        self.frames = [self._frame(index) for index in range(count)]

    def _frame(self, index: int) -> Frame:
        dataset = self._dataset
        # An enhanced file describes its frames one by one, or all at once.
        groups = [
            dataset[name][at]
            for name, at in [
                ("PerFrameFunctionalGroupsSequence", index),
                ("SharedFunctionalGroupsSequence", 0),
            ]
            if dataset.get(name)
        ]

        def numbers(sequence: str, name: str, count: int) -> Any:
            holder = next((group[sequence][0] for group in groups if group.get(sequence)), dataset)
            if (value := holder.get(name)) in (None, ""):
                return None
            found = np.array(list(value) if count > 1 else value, float)
            if found.size != count or not np.isfinite(found).all():
                raise DataError(f"{self.file.title} has a damaged {name}. Export it again.")
            return found

        position = numbers("PlanePositionSequence", "ImagePositionPatient", 3)
        orientation = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
        if offsets := dataset.get("NumberOfFrames") and dataset.get("GridFrameOffsetVector"):
            offsets = np.array(offsets, float, ndmin=1)  # a dose's frames, from the first
            normal = np.cross(orientation[:3], orientation[3:])
            position = position + (offsets[index] - offsets[0]) * normal
        slope = numbers("PixelValueTransformationSequence", "RescaleSlope", 1)
        intercept = numbers("PixelValueTransformationSequence", "RescaleIntercept", 1)
        if slope == 0:
            raise DataError(f"{self.file.title} has a damaged RescaleSlope. Export it again.")
        return Frame(
            self.file,
            position,
            orientation,
            numbers("PixelMeasuresSequence", "PixelSpacing", 2),
            float(slope or dataset.get("DoseGridScaling") or 1),
            float(intercept or 0),
        )

    def decode(self, outputs: Iterator[np.ndarray]) -> None:
        """Write each frame's true values into the next `(C, H, W)` array of `outputs`."""
        stored = pixels.pixel_array(self._dataset)
        if self.colours == "PALETTE COLOR":
            stored = pixels.apply_color_lut(stored, self._dataset)[..., :3]
        elif self._dataset.get("ModalityLUTSequence"):
            stored = pixels.apply_modality_lut(stored, self._dataset)
        planes = stored.reshape(len(self.frames), *self.shape[1:], self.shape[0])
        for frame, plane, out in zip(self.frames, planes, outputs, strict=False):
            out[...] = plane.transpose(2, 0, 1)
            if frame.slope != 1:
                out *= frame.slope
            if frame.intercept:
                out += frame.intercept
        self._dataset.clear()  # frees the stored pixels as the volume fills


def read_image(file: VolumeFile, stream: BinaryIO, max_bytes: int) -> DicomImage | None:
    """Return None for what is no image, such as a report. `stream` is just past 'DICM'."""
    meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    if meta.get("TransferSyntaxUID") == pydicom.uid.DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0  # pydicom's has no limit
        while not inflater.eof and (block := stream.read(2**12)):
            file.check_size(size := size + len(inflater.decompress(block)), max_bytes)
    stream.seek(0)
    dataset = pydicom.dcmread(stream)
    if any(name in dataset for name in _PIXELS):
        return DicomImage(file, dataset, max_bytes)
    kind = meta.get("MediaStorageSOPClassUID")
    if "Rows" in dataset or not kind or "Image Storage" in kind.name or not len(dataset):
        raise DataError(f"{file.title} has no pixels, and may be cut short. Replace it.")
    return None


def _refuse_other_layouts(dataset: pydicom.Dataset, file: VolumeFile) -> None:
    if "SegmentSequence" in dataset:
        kind = "a DICOM segmentation, which may stack its labels and omit empty slices"
    elif "MOSAIC" in (dataset.get("ImageType") or ()):
        kind = "a mosaic, which tiles its slices in one picture"
    elif "SliceVector" in dataset:
        kind = "a nuclear medicine volume, whose slices have no positions of their own"
    else:
        return
    raise DataError(f"{file.title} is {kind}. Convert it to NIfTI.")
