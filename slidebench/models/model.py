"""A model is a spec together with the checkpoint that it will run with."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from slidebench.cache.keys import key_of, spec_key
from slidebench.models.weights import Checkpoint
from slidebench.plugin.in_python import is_live
from slidebench.plugin.specs import ModelSpec

if TYPE_CHECKING:
    from torch import nn

SpecT = TypeVar("SpecT", bound=ModelSpec, covariant=True)


@dataclass(frozen=True)
class Model(Generic[SpecT]):
    spec: SpecT
    checkpoint: Checkpoint | None = None

    @property
    def _is_random(self) -> bool:
        return self.checkpoint is None and getattr(self.spec, "from_scratch", False)

    def weights_digest(self) -> str | None:
        return self.checkpoint.digest() if self.checkpoint else None

    def key(self, *arguments: Any) -> str:
        """Return the cache key of the model's output. Unseen weights give a key with no entries."""
        spec: Any = self.spec
        if self.checkpoint is None and (spec.version is None or is_live(spec.build)):
            # Its code may load weights from a file that the spec does not name.
            from slidebench.models.build import loaded_digest, state_digest

            if not self._is_random:
                return key_of(spec_key(spec), state_digest(self.build(*arguments)))
            if spec.has_head or is_live(spec.build):  # Then `from_scratch` is only presumed.
                outputs = 2 if {"classes", "biomarkers"} & {*spec.fits} else 1
                loaded = loaded_digest(spec, spec.arguments(arguments[0], outputs))
                return key_of(spec_key(spec), loaded)
        return key_of(spec_key(spec), self.weights_digest())

    def build(self, *arguments: Any) -> "nn.Module":
        from slidebench.models.build import build_model

        file = self.checkpoint.fetch() if self.checkpoint else None
        return build_model(self.spec, file, *arguments)

    def start(self, *arguments: Any, seed: int) -> "nn.Module":
        """Build the model that training starts from, whose weights may be random."""
        from slidebench.models.build import construct

        if self._is_random:
            return construct(self.spec, arguments, seed)
        return self.build(*arguments).requires_grad_(True)


def unseen_checkpoints(models: Iterable[Model[Any]]) -> list[Checkpoint]:
    """Weights that this cache has seen need not be here: what they computed may be."""
    checkpoints = (model.checkpoint for model in models if model.checkpoint)
    return list({c.weights: c for c in checkpoints if c.digest() is None}.values())
