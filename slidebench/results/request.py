"""`request.json`: what was asked for, with its local paths. It is private."""

import json
import re
from pathlib import PurePath
from typing import Any

from pydantic import Field

from slidebench.plugin.local import is_plugin_file
from slidebench.results.record import publishable
from slidebench.specs.base import Spec


class Request(Spec):
    """The arguments of `run` that bear on one result."""

    folder: str
    """Where relative paths start."""
    encoder: str
    task: str
    data: str | None
    protocol: str
    seed: int
    weights: dict[str, str]
    options: dict[str, Any]
    plugins: list[str]
    exact: bool
    fast: bool = False
    arithmetic: dict[str, dict[str, list[str]]] = Field(default_factory=dict)
    """For each input, the slides that had each precision and decoding."""
    designs: list[str] = Field(default_factory=list)
    """The digests of its units, labels and splits. Those in `result.json` may need a key."""

    def command(self) -> list[str]:
        """With files by their names alone."""
        parts = re.split(r"([:+@])", self.encoder)
        encoder = "".join(PurePath(part).name if is_plugin_file(part) else part for part in parts)
        words = ["run", "--encoder", encoder, "--task", PurePath(self.task).name]
        words += ["--data", "DATA"] * bool(self.data) + ["--protocol", self.protocol]
        for name, file in self.weights.items():
            words += ["--weights", f"{name}={PurePath(file).name}"]
        for key, value in publishable(self.options).items():
            words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
        for file in self.plugins:
            words += ["--plugin", PurePath(file).name]
        mode = ["--exact"] if self.exact else ["--fast"] if self.fast else []
        return [*words, "--seed", str(self.seed), *mode]
