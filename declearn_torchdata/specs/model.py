"""Our `DataSpecs`: a description in the form that declearn takes."""

import dataclasses
from pathlib import Path
from typing import Any

from declearn.dataset import DataSpecs

from .. import storage
from ..errors import DataError, show
from .description import Description, description_of
from .description import to_json as to_json

MAX_FILE_BYTES = 64 * 2**20
BASIC_FIELDS = [field.name for field in dataclasses.fields(DataSpecs)]


@dataclasses.dataclass
class Specs(Description, DataSpecs):
    __doc__ = Description.__doc__


def checked(specs: Any) -> Specs:
    return Specs(**vars(description_of(specs)))


def read_specs(path: Path) -> Specs:
    name = show(str(path))
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{name} is over {MAX_FILE_BYTES} bytes, too large for a specs file.")
    content = storage.read_json(path)
    storage.check_header(content, "specs", name)
    try:
        return checked({key: content[key] for key in content.keys() - {"format", "version"}})
    except DataError as error:
        raise DataError(f"{name}: {error}") from None
