"""Run an encoder on one input at a time, so that no row can change the rounding of another."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import storage
from ..errors import OptionError, show
from ..sampling.global_rng import seeded_globals
from ..schema.rules import Rule
from .folder import LENGTH, POOLING, identity_of


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Encoder:
    """It is loaded from a copy of the hashed files, beside which nothing else can be found."""

    def __init__(self, rule: Rule, files: dict[str, Path]) -> None:
        self._rule, self._device = rule, device()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            copies = {name: Path(folder, name) for name in files}
            for name, copy in copies.items():
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(files[name], copy)
            identity_of(rule, copies)
            settings = {n: storage.read_json(copies[n]) for n in (LENGTH, POOLING) if n in copies}
            try:
                self._load(folder, settings)
            except Exception as error:  # a damaged file fails in many ways
                raise OptionError(
                    f"The encoder {show(rule.encoder)} cannot be used: {error}. Check its files, "
                    "and the field's size."
                ) from error

    def _load(self, folder: str, settings: dict[str, Any]) -> None:
        import transformers  # late, since it is an extra, and slow to import
        from PIL import Image

        safe: Any = {"trust_remote_code": False, "local_files_only": True}
        with seeded_globals(0), _quiet(transformers.logging):
            model, found = transformers.AutoModel.from_pretrained(
                folder, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **safe
            )
        if lacking := sorted(key for key in found["missing_keys"] if "pooler." not in key):
            raise ValueError(f"it has no weights for {show(lacking[0])}")
        self._model = model.eval().to(self._device)
        if self._rule.text:
            self._prepare = transformers.AutoTokenizer.from_pretrained(folder, **safe)
            positions = model.config.max_position_embeddings - 2  # RoBERTa keeps two for itself
            stated = settings.get(LENGTH, {}).get("max_seq_length") or positions
            self._length = min(stated, positions, self._prepare.model_max_length)
            self._takes_first = settings.get(POOLING, {}).get("pooling_mode_cls_token", False)
            self.vector(self.inputs("a"))
        else:
            self._prepare = transformers.AutoImageProcessor.from_pretrained(
                folder, backend="pil", **safe
            )
            height, width = self._rule.size or (224, 224)
            self.vector(self.inputs(Image.new("RGB", (width, height))))

    def inputs(self, item: Any) -> list[torch.Tensor]:
        """Return a picture's pixels, or the tokens of each piece of a text. Nothing is padded."""
        if self._rule.text:
            options = {"truncation": True, "return_overflowing_tokens": True, "padding": False}
            pieces = self._prepare(item, max_length=self._length, **options)["input_ids"]
            return [torch.tensor([piece]) for piece in pieces]
        as_it_is = {"do_resize": False, "do_center_crop": False} if self._rule.size else {}
        pixels = self._prepare(item.convert("RGB"), **as_it_is)["pixel_values"][0]
        return [torch.tensor(np.ascontiguousarray(pixels[None]))]

    @torch.inference_mode()
    def vector(self, inputs: list[torch.Tensor]) -> np.ndarray:
        """The pieces of a long text count by their length."""
        total = sum(piece.numel() for piece in inputs)
        parts = [self._pooled(piece.to(self._device)) * (piece.numel() / total) for piece in inputs]
        return torch.stack(parts).sum(0).numpy(force=True)

    def _pooled(self, piece: torch.Tensor) -> torch.Tensor:
        output = self._model(piece, return_dict=True)
        if (states := output.last_hidden_state[0]).ndim == 3:  # the maps of a convolution
            return output.pooler_output.flatten()
        return states[0] if self._rule.image or self._takes_first else states.mean(0)


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Keep back the list of a checkpoint's unused heads, and a second progress bar."""
    before, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(before)
        if had_bar:
            logging.enable_progress_bar()
