"""This module says which checkpoint a model uses, and fetches it if it can be had."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from slidebench.cache.store import Cache
from slidebench.errors import UserError, attempt_all
from slidebench.models import hub
from slidebench.models.provenance import history_of
from slidebench.plugin.specs import ModelSpec, Weights
from slidebench.terminal import log, size_text


@dataclass(frozen=True, eq=False)
class Checkpoint:
    model: str
    weights: Weights
    cache: Cache
    given: Path | None = None
    """The user's own file takes the place of the published one."""

    @classmethod
    def of(cls, spec: ModelSpec, cache: Cache, given: Path | None = None) -> "Checkpoint | None":
        weights = spec.weights or (Weights(file=given.name) if given else None)
        return cls(spec.name, weights, cache, given) if weights else None

    @cached_property
    def is_published(self) -> bool:
        if self.given is None or self.weights.sha256 is None:
            return self.given is None
        with self.given.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.weights.sha256

    @cached_property
    def history(self) -> dict[str, Any]:
        return history_of(self.given) if self.given else {}

    def local(self) -> Path | None:
        if self.given is None and self.weights.repo:
            return hub.downloaded(self.weights)
        path = self.given or self._expected_path
        return path if path.is_file() else None

    def digest(self) -> str | None:
        """Return the file's digest, which is stored so that cached features serve without it."""
        origin = [self.weights.repo or self.weights.url, self.weights.file, self.weights.revision]
        if (path := self.local()) is None:
            remembered: str | None = self.cache.metadata.get("weights", origin)
            return remembered
        digest = self.cache.metadata.digest([path])
        if self.given is None:
            self.cache.metadata.put("weights", origin, digest)
        return digest

    def check(self) -> int:
        """Return the bytes still to download, or raise an error that says how to get the file."""
        if self.local():
            return 0
        option = f"--weights {self.model}=FILE"
        if self.weights.repo:
            try:
                return hub.locate(self.weights)[1]
            except UserError as error:
                raise UserError(f"{self.model}: {error} Or pass {option}.") from error
        if self.weights.url:
            raise UserError(
                f"{self.model}: fetch {self.weights.file} by hand from {self.weights.url} and "
                f"save it as {self._expected_path}, or pass {option}."
            )
        raise UserError(f"{self.model}: its weights file {self._expected_path} does not exist.")

    def fetch(self) -> Path:
        self.check()
        return self.local() or hub.hub_file(self.weights)

    @property
    def _expected_path(self) -> Path:
        if self.weights.url:
            return self.cache.root / "weights" / self.weights.file
        return Path(self.weights.file)


def fetch_all(checkpoints: Sequence[Checkpoint]) -> None:
    """Downloads the weights that are not here, but none until all are known to be had."""
    sizes = attempt_all(Checkpoint.check, checkpoints)
    for checkpoint, size in zip(checkpoints, sizes, strict=True):
        if checkpoint.local() is None:
            log.info("Downloading %s (%s).", checkpoint.model, size_text(size))
            checkpoint.fetch()
