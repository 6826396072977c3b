"""Reading a model's repository on the hub."""

import json
from typing import Any

from slidebench import UserError, Weights
from slidebench.models.hub import MissingHubFile, hub_file, hub_has, is_cached


class Undescribed(UserError):
    """The repository does not say enough to compute the right features."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason}. Describe the model in a YAML or .py spec instead (docs/tile-encoders.md)."
        )


def read_json(repo: str, file: str) -> dict[str, Any]:
    try:
        content = json.loads(hub_file(Weights(repo=repo, file=file)).read_bytes())
    except MissingHubFile as error:
        raise Undescribed(str(error).rstrip(".")) from error
    except ValueError as error:
        raise Undescribed(f"its {file} is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise Undescribed(f"its {file} is not a JSON object")
    return content


def find_weights(repo: str, ignore: tuple[str, ...]) -> Weights:
    files = ("model.safetensors", "pytorch_model.bin")
    choices = [Weights(repo=repo, file=file, ignore=ignore) for file in files]
    # Either file on this machine settles it, so that a rerun asks the hub nothing.
    for available in (is_cached, hub_has):
        for weights in choices:
            if available(weights):
                return weights
    raise UserError(
        f"found neither {' nor '.join(files)}. Weights in shards must be saved as one file. "
        "For a node with no network, run `slidebench download` on one that has it."
    )


def square_side(size: Any) -> int:
    """The side of an input that is given as a number or as height and width."""
    sides = set(size) if isinstance(size, list) else {size}
    side = sides.pop()
    if sides or not isinstance(side, int):
        raise Undescribed(f"it states no square input size ({size})")
    return side
