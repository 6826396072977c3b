"""Finding a Hugging Face model's files, on this machine first, and loading them strictly."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slidebench import UserError, Weights
from slidebench.toolkit import MissingHubFile, abbreviate, file_size, log

_CONFIG, _WEIGHTS, _SHARD_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model")
_HUB_NAME = re.compile(r"\w[\w.:-]*(/\w[\w.:-]*)?")


def public_name(model: str) -> str:
    """For a published result, which holds no local path."""
    return model if _HUB_NAME.fullmatch(model) and not Path(model).is_dir() else "a local model"


def check_model(model: str, option: str) -> None:
    if _on_this_machine(model, option):
        return
    try:
        try:
            file_size(Weights(repo=model, file=_WEIGHTS))
        except MissingHubFile:
            file_size(Weights(repo=model, file=_SHARD_INDEX))
    except MissingHubFile as error:
        raise UserError(f"{option}: the hub has no safetensors weights for {model}.") from error
    except UserError as error:
        raise UserError(f"{option}: {error}") from error


def model_folder(model: str, option: str) -> Path:
    from huggingface_hub import snapshot_download

    if folder := _on_this_machine(model, option):
        return folder
    check_model(model, option)
    log.info("Downloading %s", model)
    try:
        # Weights come last, so that an interrupted download never looks complete.
        for patterns in (["*.json", "*.txt", "*.jinja", "*.model"], ["model*.safetensors"]):
            path = snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"])
    except Exception as error:
        raise UserError(f"{option}: could not download {model} ({_first_line(error)}).") from error
    return _complete(Path(str(path)), option)


def model_files(folder: Path) -> list[Path]:
    """The files that decide what the model computes."""
    names = [_WEIGHTS]
    if not (folder / _WEIGHTS).is_file() and (folder / _SHARD_INDEX).is_file():
        names = sorted(set(_read_json(folder / _SHARD_INDEX)["weight_map"].values()))
    vocabulary = next((n for n in _VOCABULARIES if (folder / n).is_file()), _VOCABULARIES[0])
    return [folder / name for name in (*names, _CONFIG, vocabulary)]


def width_of(folder: Path) -> int:
    config = _read_json(folder / _CONFIG)
    if not (width := config.get("hidden_size") or config.get("dim")):
        raise UserError(f"{folder / _CONFIG} states no hidden_size. Use a BERT- or ESM-like model.")
    return int(width)


def load(folder: Path, auto_class: str, dtype: Any) -> tuple[Any, Any]:
    """The tokenizer and the model."""
    import transformers
    from safetensors import SafetensorError

    safely = {"local_files_only": True, "trust_remote_code": False}
    try:
        with _quiet():
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **safely)
            model, report = getattr(transformers, auto_class).from_pretrained(
                folder, use_safetensors=True, output_loading_info=True, dtype=dtype, **safely
            )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot load the model in {folder}: {_first_line(error)}") from error
    # ESM-2 is published without a pooler, and no vector here passes through one.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise UserError(f"The weights in {folder} lack {abbreviate(missing)}.")
    return tokenizer, model.eval()


def _on_this_machine(model: str, option: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if (folder := Path(model).expanduser()).is_dir():
        return _complete(folder, option)
    try:
        config = try_to_load_from_cache(model, _CONFIG)
    except ValueError as error:
        raise UserError(f"{option}: {model} is neither a folder nor a hub model.") from error
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if all(file.is_file() for file in model_files(folder)) else None


def _complete(folder: Path, option: str) -> Path:
    if absent := [path.name for path in model_files(folder) if not path.is_file()]:
        raise UserError(f"{option}: the folder {folder} lacks {abbreviate(absent)}.")
    return folder


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def _quiet() -> Iterator[None]:
    """The library reports unused heads as a table of warnings."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
