"""What the readers of volumes share: a file's checks, and voxels placed in a patient."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
import torch

from ...errors import OWN_ERRORS, DataError, printable
from ..stored_file import StoredFile

# A slight turn, so that rounding does not decide the axes of a scan at exactly 45 degrees.
_NUDGE = np.eye(3) + np.array([[0, 1, 2], [-1, 0, 4], [-2, -4, 0]]) / 3000


class VolumeFile(StoredFile):
    def check_size(self, size: int, max_bytes: int) -> None:
        if size > max_bytes:
            raise DataError(
                f"The volume of {self.title} takes more than {max_bytes} bytes. If that is "
                "expected, raise decode_volume's max_bytes."
            )

    @contextlib.contextmanager
    def naming_damage(self) -> Iterator[None]:
        """The libraries raise errors of any type, which may quote a patient's header."""
        try:
            yield
        except (*OWN_ERRORS, MemoryError):
            raise
        except Exception as error:
            cause = printable(" ".join(str(error).split()))[:400].rstrip(".")
            raise DataError(f"{self.title} cannot be decoded: {cause}.") from None


@dataclasses.dataclass(frozen=True)
class Scan:
    """Voxels as they are stored: channels, then three axes of space."""

    voxels: np.ndarray
    axes: np.ndarray | None  # row i is the way that axis i runs, as (left, back, head)
    white_is_low: bool = False
    step: float = 0  # between the values that scaled integers can store
    is_8_bit: bool = False  # whether 0 and 255 are black and white

    def oriented(self) -> torch.Tensor:
        """Return floats whose axes run as nearly as they can to the head, the back and the left."""
        voxels = self.voxels
        if self.axes is not None:
            order, backwards = _nearest_axes(self.axes)
            voxels = voxels.transpose(0, *order)
            if backwards:  # torch flips several times faster than NumPy, but knows fewer dtypes
                bits = torch.from_numpy(voxels.view(f"i{voxels.itemsize}"))
                voxels = bits.flip(backwards).numpy().view(voxels.dtype)
        mapped = isinstance(voxels, np.memmap)  # and so would change with its file
        return torch.from_numpy(np.array(voxels, np.float32, order="C", copy=mapped or None))


def _nearest_axes(axes: np.ndarray) -> tuple[list[int], list[int]]:
    """Return the stored axes that become D, H and W, and which of those three run backwards."""
    cosines = (axes / np.linalg.norm(axes, axis=1, keepdims=True))[:, ::-1] @ _NUDGE
    order = max(itertools.permutations(range(3)), key=lambda at: abs(cosines[at, range(3)]).sum())
    return [1 + axis for axis in order], [1 + i for i in range(3) if cosines[order[i], i] < 0]
