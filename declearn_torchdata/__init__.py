"""Serve tensors, tables, signals and files to federated and private training.

Only the names in `__all__` are public. Each is imported on first use, because torch, declearn
and Opacus take seconds to load.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batching.padding import Pad as Pad
    from .batching.padding import collate_with_padding as collate_with_padding
    from .dataset import TorchDataset as TorchDataset
    from .display.preview import preview as preview
    from .federation.fairness import FairnessDataset as FairnessDataset
    from .federation.private_client import PrivateClient as PrivateClient
    from .federation.server import InspectingServer as InspectingServer
    from .federation.simulation import simulate as simulate
    from .formats.images import decode_image as decode_image
    from .formats.images import decode_mask as decode_mask
    from .formats.volumes.volume import decode_volume as decode_volume
    from .pipes.pipe import Pipe as Pipe
    from .pipes.readers import image_folder as image_folder
    from .pipes.readers import list_files as list_files
    from .pipes.readers import read_table as read_table
    from .privacy.keyword_module import KeywordModule as KeywordModule
    from .privacy.ledger import Ledger as Ledger
    from .privacy.opacus_bridge import make_private as make_private
    from .privacy.trainer import PrivateTrainer as PrivateTrainer
    from .sampling.poisson import PoissonSampler as PoissonSampler
    from .schema.schema import Schema as Schema
    from .specs.compare import compare_specs as compare_specs
    from .study.prediction import predict as predict

_MODULES = {
    "FairnessDataset": "federation.fairness",
    "InspectingServer": "federation.server",
    "KeywordModule": "privacy.keyword_module",
    "Ledger": "privacy.ledger",
    "Pad": "batching.padding",
    "Pipe": "pipes.pipe",
    "PoissonSampler": "sampling.poisson",
    "PrivateClient": "federation.private_client",
    "PrivateTrainer": "privacy.trainer",
    "Schema": "schema.schema",
    "TorchDataset": "dataset",
    "collate_with_padding": "batching.padding",
    "compare_specs": "specs.compare",
    "decode_image": "formats.images",
    "decode_mask": "formats.images",
    "decode_volume": "formats.volumes.volume",
    "image_folder": "pipes.readers",
    "list_files": "pipes.readers",
    "make_private": "privacy.opacus_bridge",
    "predict": "study.prediction",
    "preview": "display.preview",
    "read_table": "pipes.readers",
    "simulate": "federation.simulation",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
