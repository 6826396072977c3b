"""What a cohort's folder offers to a task that the user did not write."""

import re
from collections.abc import Mapping
from pathlib import Path

from slidebench.specs.task import FEATURES_NAME, Features


def features_in(folder: Path) -> dict[str, Features]:
    """`features/NAME/` and `features/NAME.npz`, each by its NAME."""
    found = {}
    for path in sorted((folder / "features").glob("*")):
        name = path.name if path.is_dir() else path.name.removesuffix(".npz")
        is_features = path.is_dir() or name != path.name
        if is_features and re.fullmatch(FEATURES_NAME, name):
            found[name] = Features(path=str(path.absolute()))
    return found


def with_features_in(folder: Path, declared: Mapping[str, Features]) -> dict[str, Features]:
    """Declared features that are not at their own path may lie in `features/` too."""
    found = features_in(folder)
    for name, own in declared.items():
        is_elsewhere = name in found and not (folder / own.path).exists()
        found[name] = own.model_copy(update={"path": found[name].path}) if is_elsewhere else own
    return found
