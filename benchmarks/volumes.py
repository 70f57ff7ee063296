"""DICOM series and NIfTI files, from the files to the first batch."""

import nibabel
import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, generate_uid

import declearn_torchdata as dt

from .harness import Result, seconds

SCANS = 4


def hounsfield(side):
    return np.random.default_rng(0).normal(0, 30, (48, side, side)).astype(np.int16)


def compare(work, paths, own_read):
    def ours():
        next(dt.TorchDataset(dt.Pipe(paths).map(dt.decode_volume)).generate_batches(len(paths)))

    jobs = {
        "ours": ours,
        "own": lambda: np.stack([own_read(path) for path in paths]),
        "one of ours": lambda: dt.decode_volume(paths[0]),
        "one of its own": lambda: own_read(paths[0]),
    }
    best, measure = seconds(jobs, 7), "time ÷ the library's own read"
    yield Result(
        f"{work}: a first batch of {SCANS}", measure, best["ours"] / best["own"], None, 1.3
    )
    yield Result(f"{work}: one scan", measure, best["one of ours"] / best["one of its own"])


def read_series(folder):
    """A bare loop with no checks: read, sort by position, stack and rescale."""
    images = sorted(map(pydicom.dcmread, folder.iterdir()), key=lambda i: i.ImagePositionPatient[2])
    volume = np.stack([image.pixel_array for image in images], dtype=np.float32)
    for plane, image in zip(volume, images, strict=True):
        plane *= float(image.RescaleSlope)
        plane += float(image.RescaleIntercept)
    return volume


def dicom(folder):
    paths, planes = [folder / str(scan) for scan in range(SCANS)], hounsfield(512)
    for path in paths:
        path.mkdir()
        image = pydicom.Dataset()
        image.SOPClassUID, image.SeriesInstanceUID = CTImageStorage, generate_uid()
        image.ImageOrientationPatient, image.PixelSpacing = [1, 0, 0, 0, 1, 0], [0.7, 0.7]
        image.RescaleSlope, image.RescaleIntercept = 1, -1024
        for depth, plane in enumerate(planes):
            image.ImagePositionPatient = [0, 0, 2.5 * depth]
            image.set_pixel_data((plane + 1024).astype(np.uint16), "MONOCHROME2", 12)
            image.save_as(path / f"{image.SOPInstanceUID}.dcm", enforce_file_format=True)
    yield from compare("DICOM series of 48 × 512 × 512", paths, read_series)


def nifti(folder):
    image = nibabel.Nifti1Image(hounsfield(256).T, np.eye(4))
    for suffix in (".nii", ".nii.gz"):
        paths = [folder / f"{scan}{suffix}" for scan in range(SCANS)]
        for path in paths:
            nibabel.save(image, path)
        yield from compare(
            f"NIfTI ({suffix}) of 48 × 256 × 256",
            paths,
            lambda path: nibabel.load(path).get_fdata(dtype=np.float32),
        )


BENCHMARKS = [dicom, nifti]
