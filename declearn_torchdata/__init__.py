"""Serve tensors, tables, signals and files to federated and private training.

Only the names in `__all__` are public. Each is imported on first use, because torch, declearn
and Opacus take seconds to load.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import moved as moved

if TYPE_CHECKING:
    from .batching.padding import Pad as Pad
    from .batching.padding import collate_with_padding as collate_with_padding
    from .dataset import TorchDataset as TorchDataset
    from .display.preview import preview as preview
    from .formats.images import decode_image as decode_image
    from .formats.images import decode_mask as decode_mask
    from .formats.volumes.volume import decode_volume as decode_volume
    from .integrations.declearn.fairness import FairnessDataset as FairnessDataset
    from .integrations.declearn.private_client import PrivateClient as PrivateClient
    from .integrations.declearn.server import InspectingServer as InspectingServer
    from .integrations.declearn.simulation import simulate as simulate
    from .integrations.opacus.bridge import make_private as make_private
    from .pipes.pipe import Pipe as Pipe
    from .pipes.readers import image_folder as image_folder
    from .pipes.readers import list_files as list_files
    from .pipes.readers import read_table as read_table
    from .privacy.core.ledger import Ledger as Ledger
    from .privacy.sgd.keyword_module import KeywordModule as KeywordModule
    from .privacy.sgd.trainer import PrivateTrainer as PrivateTrainer
    from .sampling.poisson import PoissonSampler as PoissonSampler
    from .schema.schema import Schema as Schema
    from .specs.compare import compare_specs as compare_specs
    from .study.parties import run_study as run_study
    from .study.run import load_run as load_run
    from .study.scoring import predict as predict

_MODULES = {
    "FairnessDataset": "integrations.declearn.fairness",
    "InspectingServer": "integrations.declearn.server",
    "KeywordModule": "privacy.sgd.keyword_module",
    "Ledger": "privacy.core.ledger",
    "Pad": "batching.padding",
    "Pipe": "pipes.pipe",
    "PoissonSampler": "sampling.poisson",
    "PrivateClient": "integrations.declearn.private_client",
    "PrivateTrainer": "privacy.sgd.trainer",
    "Schema": "schema.schema",
    "TorchDataset": "dataset",
    "collate_with_padding": "batching.padding",
    "compare_specs": "specs.compare",
    "decode_image": "formats.images",
    "decode_mask": "formats.images",
    "decode_volume": "formats.volumes.volume",
    "image_folder": "pipes.readers",
    "list_files": "pipes.readers",
    "load_run": "study.run",
    "make_private": "integrations.opacus.bridge",
    "predict": "study.scoring",
    "preview": "display.preview",
    "read_table": "pipes.readers",
    "run_study": "study.parties",
    "simulate": "integrations.declearn.simulation",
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
