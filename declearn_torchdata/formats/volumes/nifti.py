"""A NIfTI-1 or NIfTI-2 file, plain or gzipped, through nibabel."""

import gzip
import math
from typing import Any

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from ...errors import DataError, warn
from .scan import Scan, VolumeFile

_RAS_TO_LPS = np.array([-1, -1, 1])


def read_nifti(file: VolumeFile, max_bytes: int) -> Scan:
    with file.naming_damage(), file.stream() as raw:
        packed = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        stream = gzip.open(raw) if packed else raw  # noqa: SIM115
        header = _header(stream.read(nibabel.Nifti2Header.sizeof_hdr), file)
        shape, dtype = header.get_data_shape(), header.get_data_dtype()
        if dtype.kind == "c" or dtype.itemsize > 8 or len(shape) > 5 or min(shape) < 1:
            raise DataError(f"{file.title} is not a grid of real numbers. Save it as one.")
        voxel_bytes = max(dtype.itemsize, 4 * len(dtype.names or "1"))
        file.check_size(max(math.prod(shape) * voxel_bytes, header.get_data_offset()), max_bytes)
        voxels = header.raw_data_from_fileobj(stream)
        stream.read(1)  # gzip tests its checksum at the end
        slope, intercept = header.get_slope_inter()
        axes = header.get_best_affine()[:3, :3].T * _RAS_TO_LPS
    if not np.isfinite(axes).all() or not np.linalg.det(axes):
        raise DataError(f"{file.title} has an affine that places no volume. Repair its header.")
    if not header["sform_code"] and not header["qform_code"]:
        warn(f"{file.title} does not say how it is oriented, so it may not line up with others.")
    if dtype.names:  # colours, which are never scaled
        voxels = structured_to_unstructured(voxels.reshape((*shape, 1, 1)[: max(3, len(shape))]))
    elif slope is not None and (slope, intercept) != (1, 0):
        voxels = np.array(voxels, np.result_type(dtype, np.float32))
        voxels *= slope
        voxels += intercept
    width, height, depth = (*shape, 1, 1)[:3]
    step = abs(slope or 0) if dtype.kind in "iu" else 0
    return Scan(voxels.T.reshape(-1, depth, height, width), axes[::-1], step=step)


def _header(start: bytes, file: VolumeFile) -> Any:
    """Read the fixed part alone: extensions hold no voxels, and may be of any size."""
    for kind in (nibabel.Nifti2Header, nibabel.Nifti1Header):
        if kind.may_contain_header(start):
            header = kind(start[: kind.sizeof_hdr])
            if header["magic"] == kind.single_magic and header.get_data_offset():
                return header
    raise DataError(
        f"{file.title} is neither a DICOM file, which has 'DICM' at byte 128, nor a whole NIfTI "
        "file (.nii or .nii.gz). For a series in an archive, pass list_files(archive)."
    )
