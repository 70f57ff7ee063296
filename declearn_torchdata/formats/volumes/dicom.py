"""DICOM files, through pydicom: their frames, with each one's place and true values."""

import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom import pixels
from pydicom.filereader import read_dataset

from ...errors import DataError, warn
from .look_up import modality_values, palette_colours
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
    table: pydicom.Dataset | None  # which looks values up, in place of a slope


class DicomImage:
    """A file's header. Its pixels are decoded only once the whole series has been checked."""

    def __init__(self, file: VolumeFile, dataset: pydicom.Dataset, max_bytes: int) -> None:
        self.file, self._dataset = file, dataset
        _refuse_other_layouts(dataset, file)
        self.series = dataset.get("SeriesInstanceUID")
        self.colours = dataset.PhotometricInterpretation
        channels = 3 if self.colours == "PALETTE COLOR" else int(dataset.SamplesPerPixel)
        self.shape = channels, int(dataset.Rows), int(dataset.Columns)
        inverse = dataset.get("PresentationLUTShape") == "INVERSE"
        self.white_is_low = self.colours == "MONOCHROME1" or inverse
        count = int(dataset.get("NumberOfFrames") or 1)
        if min(count, *self.shape) < 1:
            raise DataError(f"{file.title} has no pixels. Replace it.")
        self.n_bytes = 4 * count * channels * self.shape[1] * self.shape[2]
        file.check_size(max(self.n_bytes, 1024 * count), max_bytes)  # a Frame takes memory too
        self.frames = [self._frame(index) for index in range(count)]
        first = self.frames[0]
        is_plain = (first.slope, first.intercept, first.table) == (1, 0, None)
        is_byte = dataset.get("BitsStored") == 8 and not dataset.get("PixelRepresentation")
        self.is_8_bit = self.colours == "PALETTE COLOR" or (is_plain and is_byte)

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

        def holder(sequence: str) -> Any:
            return next((group[sequence][0] for group in groups if group.get(sequence)), dataset)

        def numbers(sequence: str, name: str, count: int) -> Any:
            if (value := holder(sequence).get(name)) in (None, ""):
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
        slope, intercept, dose = (
            numbers("PixelValueTransformationSequence", "RescaleSlope", 1),
            numbers("PixelValueTransformationSequence", "RescaleIntercept", 1),
            numbers("", "DoseGridScaling", 1),
        )
        if slope == 0 or dose == 0:
            name = "RescaleSlope" if slope == 0 else "DoseGridScaling"
            raise DataError(f"{self.file.title} has a damaged {name}. Export it again.")
        lines = {(float(slope or 1), float(intercept or 0)), (float(dose or 1), 0.0)} - {(1, 0)}
        if self.shape[0] > 1:  # colours are never scaled
            lines.clear()
        own = holder("PixelValueTransformationSequence")
        table = own if own.get("ModalityLUTSequence") else dataset
        tables = table.get("ModalityLUTSequence") or () if self.shape[0] == 1 else ()
        if len(lines) + len(tables) > 1:
            raise DataError(
                f"{self.file.title} scales its values in several ways, of RescaleSlope, "
                "DoseGridScaling and ModalityLUTSequence, and DICOM does not say which holds. "
                "Export it again with one, or convert it to NIfTI."
            )
        spacing = numbers("PixelMeasuresSequence", "PixelSpacing", 2)
        line: tuple[float, float] = lines.pop() if lines else (1, 0)
        mapped = {
            (units.get("RealWorldValueSlope"), units.get("RealWorldValueIntercept"))
            for place in (*groups, dataset)
            for units in place.get("RealWorldValueMappingSequence") or ()
        }
        if mapped and not any(None not in other and np.allclose(other, line) for other in mapped):
            warn("A DICOM file's RealWorldValueMappingSequence gives other units, and is not used.")
        return Frame(self.file, position, orientation, spacing, *line, next(iter(tables), None))

    def decode(self, outputs: Iterator[np.ndarray]) -> None:
        """Write each frame's true values into the next `(C, H, W)` array of `outputs`."""
        stored = pixels.pixel_array(self._dataset)
        if self.colours == "PALETTE COLOR":
            stored = palette_colours(stored, self._dataset)
        planes = stored.reshape(len(self.frames), *self.shape[1:], self.shape[0])
        for frame, plane, out in zip(self.frames, planes, outputs, strict=False):
            if frame.table is not None:
                plane = modality_values(plane, frame.table, self._dataset)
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
