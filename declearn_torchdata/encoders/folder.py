"""Find an encoder's files, refuse any that could run code, and hash all that decides a vector."""

import contextlib
import copy
import hashlib
import importlib.util
import re
from pathlib import Path
from typing import Any

from .. import storage
from ..errors import MissingFileError, OptionError, show
from ..schema.rules import Rule

# These keep nothing from one input to the next. Some do: BigBird changes after a short text.
IMAGE_MODELS = (
    "convnext",
    "convnextv2",
    "deit",
    "dinov2",
    "dinov2_with_registers",
    "resnet",
    "vit",
)
TEXT_MODELS = ("bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta")
CONFIG, WEIGHTS = "config.json", "model.safetensors"
LENGTH, POOLING = "sentence_bert_config.json", "1_Pooling/config.json"
_OF_IMAGES = ("preprocessor_config.json",)
_OF_TEXTS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", LENGTH, POOLING),
)
_LOADS_MORE = re.compile("auto_map|transformers_weights|quantization_config|.*_implementation")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?")


def require(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise OptionError(
            f"An encoder needs {library}. Run: pip install 'declearn-torchdata[encoders]'"
        )


def files_of(rule: Rule) -> dict[str, Path]:
    """Return the only files that are ever read, by name."""
    names, title = (CONFIG, WEIGHTS, *(_OF_TEXTS if rule.text else _OF_IMAGES)), show(rule.encoder)
    folder = _folder(str(rule.encoder), names)
    files = {name: folder / name for name in names if (folder / name).is_file()}
    words = next((name for name in ("vocab.txt", "vocab.json") if name in files), _OF_TEXTS[0])
    for name in (CONFIG, WEIGHTS, words if rule.text else _OF_IMAGES[0]):
        if name not in files:
            why = " Weights in other formats can run code, and are not read." * (name == WEIGHTS)
            raise MissingFileError(
                f"The encoder {title} has no {name}.{why} Name an encoder of "
                f"{'texts' if rule.text else 'images'} that has one."
            )
    for name in (name for name in files if name.endswith("config.json")):
        if not isinstance(content := storage.read_json(files[name]), dict):
            raise OptionError(f"The {name} of the encoder {title} is damaged. Restore it.")
        if more := [key for key in content if _LOADS_MORE.fullmatch(key) and content[key]]:
            raise OptionError(
                f"The {name} of the encoder {title} has {show(more[0])}, which could load other "
                "code or weights. Name another encoder."
            )
    known = TEXT_MODELS if rule.text else IMAGE_MODELS
    if (kind := storage.read_json(files[CONFIG]).get("model_type")) not in known:
        raise OptionError(
            f"The encoder {title} is of the type {show(kind)}. Name one of: {', '.join(known)}."
        )
    return files


def _folder(encoder: str, names: tuple[str, ...]) -> Path:
    if (folder := Path(encoder).expanduser()).is_dir():
        return folder
    if not (found := _HUB_NAME.fullmatch(encoder)):
        raise MissingFileError(
            f"The encoder {show(encoder)} is no folder, and no name such as facebook/dinov2-small. "
            "Correct encoder in the schema."
        )
    require("huggingface_hub")
    try:
        return _download(found[1], found[2], names)
    except (OSError, ValueError) as error:
        raise MissingFileError(
            f"The encoder {show(encoder)} is no folder, and could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check its name and the network, or name its folder."
        ) from error


def _download(model: str, revision: str | None, names: tuple[str, ...]) -> Path:
    """Fetch those of the files that one commit has, by name, since a mirror may list none."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import tqdm

    class OnTerminals(tqdm):
        def __init__(self, *given: Any, **options: Any) -> None:
            super().__init__(*given, **options | {"disable": None, "delay": 1})

    folder = Path(hf_hub_download(model, CONFIG, revision=revision, tqdm_class=OnTerminals)).parent
    for name in names:
        # The cache also knows which files the hub has marked as absent from a commit.
        if try_to_load_from_cache(model, name, revision=folder.name) is None:
            # Most are optional. One that was lost on the way changes the hash, which is compared.
            with contextlib.suppress(errors.EntryNotFoundError):
                hf_hub_download(model, name, revision=folder.name, tqdm_class=OnTerminals)
    return folder


def identity_of(rule: Rule, files: dict[str, Path]) -> dict[str, Any]:
    """Return the keys `shape` and `sha256`, and refuse files that differ from what is stated."""
    digest, config = hashlib.sha256(), storage.read_json(files[CONFIG])
    for name, path in sorted(files.items()):
        with path.open("rb") as file:
            digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    width = config.get("hidden_sizes", [config.get("dim", config.get("hidden_size"))])[-1]
    found = {"sha256": digest.hexdigest(), "shape": [width]}
    for key, value in found.items():
        if getattr(rule, key) not in (None, value):
            raise OptionError(
                f"The encoder {show(rule.encoder)} is not the one that the schema or the run "
                f"states: its {key} is {value}. Name a folder with the same files, or the "
                "revision that was used, as in name@revision."
            )
    return found


def pinned(table: dict[str, Any], start: Path = Path()) -> dict[str, Any]:
    """Return a schema's table with each encoder's width and hash. A folder starts at `start`."""
    table = copy.deepcopy(table)
    for entry in (entry for entry in table["x"].values() if "encoder" in entry):
        if is_local := (folder := start / Path(entry["encoder"]).expanduser()).is_dir():
            entry["encoder"] = str(folder.absolute())
        if not entry.keys() >= {"shape", "sha256"}:  # else only whoever embeds needs the files
            entry |= identity_of(rule := Rule(**entry), files := files_of(rule))
            if not is_local and (found := _HUB_NAME.fullmatch(entry["encoder"])):
                # A run keeps to this commit, which needs no network, when the model is updated.
                entry["encoder"] = f"{found[1]}@{files[CONFIG].parent.name}"
    return table
