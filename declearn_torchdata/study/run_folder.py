"""A run folder: the study with its fitted schema, the weights, the history and the report."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from .. import storage
from ..errors import DataError, MissingFileError, OptionError, show, show_some
from .definition import STUDY as STUDY
from .definition import WEIGHTS as WEIGHTS
from .definition import Study
from .file import read_study
from .models import build_model, trainable_weights
from .weights import arrays_of, load_arrays

HISTORY, REPORT = "history.json", "report.html"
RESULTS, FIGURES, _FACTORY = "results", "figures", "study_model.py"
FILES = (STUDY, WEIGHTS, HISTORY, REPORT, RESULTS, FIGURES, _FACTORY)


def check_free(folder: Path, run: str | None) -> None:
    """Refuse a folder in which writing the results of `run` would replace anything else."""
    taken = [n for n in FILES if (folder / n).exists()]
    if taken and not (HISTORY in taken and read_history(folder).get("run") == run):
        raise OptionError(
            f"{show(str(folder))} has {show_some(taken)} already. Choose another folder with --out."
        )
    with storage.naming(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def save_model(folder: Path, study: Study, module: nn.Module | None) -> None:
    """A factory's file is copied in, since the weights are of no use without it."""
    folder.mkdir(parents=True, exist_ok=True)
    if file := study.factory_file:
        write(folder / _FACTORY, file.read_bytes())
        function = str(study.factory).rpartition(":")[2]
        study = dataclasses.replace(study, factory=f"{_FACTORY}:{function}")
    write(folder / STUDY, study.to_toml().encode())
    storage.write_arrays(folder / WEIGHTS, {} if module is None else arrays_of(module))


def write(path: Path, content: bytes) -> None:
    with storage.replacing(path) as file:
        file.write(content)


def read_history(folder: Path) -> dict[str, Any]:
    history = storage.read_json(folder / HISTORY)
    storage.check_header(history, "run", show(str(folder / HISTORY)))
    return history


def load_model(folder: str | os.PathLike[str]) -> tuple[Study, nn.Module | None]:
    path = Path(folder).expanduser()
    if not (path / WEIGHTS).is_file():
        raise MissingFileError(
            f"{show(str(path))} holds no finished run: it has no {WEIGHTS}. Name the folder that "
            "serve, join or simulate wrote, once it has ended."
        )
    if (path / HISTORY).exists():
        read_history(path)
    study = read_study(path / STUDY, is_finished=True)
    if not study.prediction:
        return study, None
    module, weights = build_model(study)[0], storage.read_arrays(path / WEIGHTS)
    if not study.factory:
        weights.pop("curvature", None)  # which format 1 kept for training
    try:
        load_arrays(module, weights)
        # An own model's buffer may hold infinity, as an attention mask does.
        learnt = [trainable_weights(module)] if study.factory else weights.values()
        if not all(np.isfinite(values).all() for values in learnt):
            raise ValueError
    except (RuntimeError, TypeError, ValueError):
        raise DataError(
            f"The weights in {show(str(path))} do not fit its {STUDY}. Restore both as the run "
            "wrote them."
        ) from None
    return study, module.eval()
