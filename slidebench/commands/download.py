"""`download` fetches weights ahead of time, for nodes without a network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slidebench.cache.store import Cache
from slidebench.errors import attempt_all
from slidebench.evaluation.encoders import Resolver
from slidebench.evaluation.plan import as_list
from slidebench.models.model import Model
from slidebench.models.weights import fetch_all
from slidebench.plugin.code import load_code
from slidebench.plugin.specs import SlideEncoderSpec
from slidebench.specs.option_text import parse_encoder


def download(
    encoders: Sequence[str] | str = (),
    tile_encoders: Sequence[str] = (),
    *,
    options: Mapping[str, Any] | None = None,
    plugins: Sequence[Path | str] = (),
) -> dict[str, Path]:
    """Fetch weights and public annotation files. A slide encoder brings its tile encoders, and
    a tile encoder's name may stand among `encoders` too."""
    with Cache() as cache:
        resolver = Resolver(cache, plugins, options=options)

        def models_of(text: str) -> Sequence[Model[Any] | None]:
            first, tiles = parse_encoder(text)
            if not tiles and not resolver.registry.find(SlideEncoderSpec, first.name):
                return [resolver.tile(text).model]
            return resolver.encoders([text])[0].models

        texts = [] if tile_encoders and not encoders else as_list(encoders, "encoder")
        texts = [text for given in texts for text in resolver.texts_of(given)]
        models = [model for group in attempt_all(models_of, texts) for model in group]
        models += [tile.model for tile in attempt_all(resolver.tile, tile_encoders)]
        resolver.refuse_unused()
        wanted = {
            f"{model.spec.name} ({model.spec.kind})": model.checkpoint
            for model in models
            if model and model.checkpoint
        }
        fetch_all(list(wanted.values()))
        files = {name: checkpoint.fetch() for name, checkpoint in wanted.items()}
        for model in filter(None, models):
            if (pretrain := getattr(model.spec, "pretrain", None)) and pretrain.download:
                files |= load_code(pretrain.download)(**pretrain.options)
        return files
