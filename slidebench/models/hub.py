"""This module fetches files from the Hugging Face hub. One that is already here costs no request.

Weights go by two usual file names. `downloaded`, `locate` and `hub_file` take the other name
if the repository lacks the declared one.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from slidebench.errors import UserError
from slidebench.plugin.specs import Weights

_TIMEOUT_S = 20
_OTHER_NAME = {"model.safetensors": "pytorch_model.bin", "pytorch_model.bin": "model.safetensors"}


class MissingHubFile(UserError):
    """The repository answers, but has no such file."""


def page_of(weights: Weights) -> str:
    section = "datasets/" if weights.repo_type == "dataset" else ""
    return f"https://huggingface.co/{section}{weights.repo}"


def downloaded(weights: Weights) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(**_address(weights))
    # The other file serves only once the hub has said that this one is absent, which leaves a mark.
    if found is not None and not isinstance(found, str) and (other := _under_other_name(weights)):
        found = try_to_load_from_cache(**_address(other))
    return Path(found) if isinstance(found, str) else None


def file_size(weights: Weights) -> int:
    """Ask the hub for the size of the file with exactly this name."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        return get_hf_file_metadata(hf_hub_url(**_address(weights)), timeout=_TIMEOUT_S).size or 0
    except Exception as error:
        raise _explain(error, weights) from error


def hub_file(weights: Weights) -> Path:
    if path := downloaded(weights):
        return path
    from huggingface_hub import hf_hub_download

    found, _ = locate(weights)
    try:
        path = Path(hf_hub_download(**_address(found)))
    except Exception as error:
        raise _explain(error, found) from error
    if found != weights:
        _mark_absent(weights.file, path.parent)
    return path


def _address(weights: Weights) -> dict[str, Any]:
    place = weights.model_dump(include={"revision", "repo_type"})
    return {"repo_id": weights.repo, "filename": weights.file, **place}


def _under_other_name(weights: Weights) -> Weights | None:
    name = _OTHER_NAME.get(weights.file)
    return weights.model_copy(update={"file": name}) if name else None


def locate(weights: Weights) -> tuple[Weights, int]:
    """Return the weights under the name that the repository has, and their size, unfetched."""
    try:
        return weights, file_size(weights)
    except MissingHubFile:
        if other := _under_other_name(weights):
            with suppress(MissingHubFile):
                return other, file_size(other)
        raise


def _mark_absent(name: str, snapshot: Path) -> None:
    """Record in the hub's cache that a file does not exist. The library does so only if a 404 names
    its commit, which a mirror's may not."""
    mark = snapshot.parent.parent / ".no_exist" / snapshot.name / name
    mark.parent.mkdir(parents=True, exist_ok=True)
    mark.touch()


def _explain(error: Exception, weights: Weights) -> UserError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    page = page_of(weights)
    if status == 401:
        otherwise = "is gated" if weights.gated else "is gated, private or misspelt"
        return UserError(f"log in with `hf auth login` or set HF_TOKEN ({page} {otherwise}).")
    if status == 403:
        return UserError(f"request access at {page} (the hub refused this account).")
    if status == 404:
        return MissingHubFile(f"the hub has no file {weights.file} at {page}.")
    return UserError(
        f"could not fetch {weights.file} from {page} ({str(error).partition(chr(10))[0]}). "
        "For a node with no network, run `slidebench download` on one that has it."
    )
