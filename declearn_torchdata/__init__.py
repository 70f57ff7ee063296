"""Serve tensors, tables, signals and files to federated and private training.

Only the names in `__all__` are public. Each is imported on first use, because torch, declearn
and Opacus take seconds to load.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batching.padding import Pad, collate_with_padding
    from .dataset import TorchDataset
    from .display.preview import preview
    from .federation.server import InspectingServer
    from .federation.simulation import simulate
    from .formats.images import decode_image, decode_mask
    from .pipes.pipe import Pipe
    from .pipes.readers import image_folder, list_files, read_table
    from .privacy.client import PrivateClient
    from .privacy.opacus_bridge import make_private
    from .sampling.poisson import PoissonSampler
    from .specs.compare import compare_specs

__all__ = [
    "InspectingServer",
    "Pad",
    "Pipe",
    "PoissonSampler",
    "PrivateClient",
    "TorchDataset",
    "collate_with_padding",
    "compare_specs",
    "decode_image",
    "decode_mask",
    "image_folder",
    "list_files",
    "make_private",
    "preview",
    "read_table",
    "simulate",
]

_MODULES = {
    "InspectingServer": "federation.server",
    "Pad": "batching.padding",
    "Pipe": "pipes.pipe",
    "PoissonSampler": "sampling.poisson",
    "PrivateClient": "privacy.client",
    "TorchDataset": "dataset",
    "collate_with_padding": "batching.padding",
    "compare_specs": "specs.compare",
    "decode_image": "formats.images",
    "decode_mask": "formats.images",
    "image_folder": "pipes.readers",
    "list_files": "pipes.readers",
    "make_private": "privacy.opacus_bridge",
    "preview": "display.preview",
    "read_table": "pipes.readers",
    "simulate": "federation.simulation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
