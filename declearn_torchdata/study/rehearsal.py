"""Take a study's own model through training, saving and predicting, before anything is spent."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from .. import storage
from ..errors import OptionError, show, warn
from ..privacy.sgd.model_checks import vet_model
from ..privacy.sgd.sample_loss import Rows
from ..sampling.global_rng import seeded_globals
from .definition import Study
from .factory import example_inputs
from .models import build_model, load_weights, trainable_weights
from .run_folder import WEIGHTS, load_model, save_model
from .scoring import outputs_of
from .weights import frozen_digest, load_arrays


def rehearsed(study: Study) -> Study:
    """Return the study with the hash of its model's frozen weights, which the parties compare."""
    if not study.factory:
        return study
    module, loss = build_model(study)
    with _refusing(study, "be saved"):
        study = dataclasses.replace(study, frozen=frozen_digest(module))
    inputs, twin = example_inputs(module, study), build_model(study)[0].eval()
    label = torch.zeros(1, dtype=torch.float32 if study.target[1].is_quantity else torch.int64)
    vet_model(module, loss, Rows([part[:1] for part in inputs], label, torch.ones(1)))
    with _refusing(study, "be trained"), seeded_globals(0), torch.enable_grad():
        module.train()(*(part.clone() for part in inputs)).sum().backward()
    load_weights(module.eval(), trainable_weights(module) + 0.125)
    with tempfile.TemporaryDirectory() as name:
        with _refusing(study, "be saved and loaded"):
            save_model(folder := Path(name), study, module)
            load_arrays(twin, storage.read_arrays(folder / WEIGHTS))
        with _refusing(study, "predict for one row, or for three"):
            trained, loaded = (_outputs(one, inputs) for one in (module, twin))
        if not torch.allclose(trained, loaded, atol=1e-6, equal_nan=True):
            raise OptionError(
                f"The model of {show(study.factory)} gives other outputs once it is saved and "
                "loaded. Keep all that it depends on in its parameters and buffers."
            )
        try:
            load_model(folder)
        except OptionError as error:
            warn(
                f"A run folder gets the file of {show(study.factory)}, and none beside it. Copy "
                f"those that it needs there before you predict. Alone, it says: {error.__cause__}"
            )
    return study


def _outputs(module: nn.Module, inputs: list[torch.Tensor]) -> torch.Tensor:
    with seeded_globals(0):
        return torch.cat([outputs_of(module, [x[[0] * rows] for x in inputs]) for rows in (1, 3)])


@contextlib.contextmanager
def _refusing(study: Study, task: str) -> Iterator[None]:
    try:
        yield
    except OSError:  # which is the disk's fault
        raise
    except Exception as error:
        raise OptionError(
            f"The model of {show(study.factory)} cannot {task}: {type(error).__name__}: {error}"
        ) from error
