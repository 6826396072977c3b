"""This module makes the cache keys. Changing what goes into one discards users' cached work."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

import xxhash

from slidebench.errors import UserError
from slidebench.parallel import stop_if_unwanted
from slidebench.plugin.code import source_of
from slidebench.plugin.local import LOCAL_PLUGINS, further_helpers, keyed_code
from slidebench.plugin.specs import CodeSpec
from slidebench.plugin.tracking import refuse_untracked

_PACKAGE = "slidebench_plugins"
# The first release keyed these builders by their references, and users' caches hold those keys.
# The values name no live code, so they stay as they are when a module moves.
_FIRST_REFERENCES = {
    "TimmEncoder": "tile_encoders.timm_model:TimmEncoder",
    "TransformersEncoder": "tile_encoders.transformers_model:TransformersEncoder",
    "Conch": "tile_encoders.conch_model:Conch",
    "CTransPath": "tile_encoders.ctranspath_model:CTransPath",
    "Pooling": "slide_encoders.pooling:Pooling",
    "Elf": "slide_encoders.elf:Elf",
    "ZScoredElf": "slide_encoders.elf:ZScoredElf",
    "Titan": "slide_encoders.titan:Titan",
    "Chief": "slide_encoders.chief:Chief",
    "GigaPath": "slide_encoders.gigapath:GigaPath",
    "Prism": "slide_encoders.prism:Prism",
    "Feather": "slide_encoders.feather:Feather",
    "Abmil": "slide_encoders.abmil:Abmil",
    "Agata": "slide_encoders.agata:Agata",
    "TitanLike": "slide_encoders.titan_like:TitanLike",
    "ElfPretraining": "slide_encoders.elf_pretraining:ElfPretraining",
    "Marble": "slide_encoders.marble:Marble",
    "MarbleMultiHot": "slide_encoders.marble:MarbleMultiHot",
    "MarbleSummary": "slide_encoders.marble:MarbleSummary",
    "fit_probe": "protocols.probe:fit",
    "fit_cox": "protocols.cox:fit",
    "fit_boosting": "protocols.boosting:fit",
    "fit_as_elf_authors": "protocols.elf_authors:fit",
    "finetune_encoder": "protocols.finetune:fit",
}
_CHUNK = 1 << 22
_SOURCES: dict[str, str] = {}


def key_of(*parts: Any) -> str:
    return digest_of(json.dumps(parts, sort_keys=True).encode())


def digest_of(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def files_digest(paths: Sequence[Path]) -> str:
    """Digests the content of the files, in order. Their names and places do not count."""
    state = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                stop_if_unwanted()
                state.update(chunk)
    return state.hexdigest()


def spec_key(spec: CodeSpec) -> str:
    """Fields at their defaults stay out, so that a field added later changes no key."""
    skipped = {*spec.descriptive, "weights"}
    fields = spec.model_dump(mode="json", exclude=skipped, exclude_defaults=True)
    fields["build"] = _keyed_reference(spec.build)
    for option in getattr(spec, "places", ()):
        fields.get("options", {}).pop(option, None)
    if (weights := getattr(spec, "weights", None)) and weights.unwrap:
        fields["unwrap"] = weights.unwrap
    if spec.version is None:
        fields["source"] = _source_digest(source_of(spec.build), spec.build.partition(":")[0])
    if (code := keyed_code(spec)) and (helpers := helper_digests(code, spec.options)):
        fields["helpers"] = helpers
    refuse_untracked(spec)
    return key_of(fields)


def helper_digests(references: Sequence[str], options: Mapping[str, Any]) -> list[tuple[str, str]]:
    files = {module.file for module in further_helpers(references, options) if module.file}
    return sorted((file.name, _source_digest(file)) for file in files)


def _source_digest(file: Path, module: str | None = None) -> str:
    """A module that is already imported would run old code under the new file's key."""
    digest, name = files_digest([file]), module or str(file)
    is_edited = _SOURCES.get(name, digest) != digest
    if is_edited or (name not in _SOURCES and _is_newer_than_its_bytecode(file)):
        is_imported = module in sys.modules if module else _is_imported(file)
        if is_imported and (is_edited or module not in LOCAL_PLUGINS):
            raise UserError(f"{file} has changed since it was imported. Restart Python to use it.")
    _SOURCES[name] = digest
    return digest


def _is_imported(file: Path) -> bool:
    specs = (getattr(module, "__spec__", None) for module in list(sys.modules.values()))
    origins = (spec.origin for spec in specs if spec and spec.origin)
    return any(origin.endswith(file.name) and Path(origin).resolve() == file for origin in origins)


def _is_newer_than_its_bytecode(file: Path) -> bool:
    """Detects an edit between an import and the first run, as in a notebook."""
    import psutil

    with suppress(OSError):
        started, edited = psutil.Process().create_time(), file.stat().st_mtime
        compiled = Path(cache_from_source(str(file))).stat().st_mtime
        return bool(max(started, compiled) < edited) and not sys.dont_write_bytecode
    return False


def _keyed_reference(reference: str) -> str:
    """A built-in builder is known by its own name alone, so no two may share one."""
    module, _, name = reference.partition(":")
    if module.partition(".")[0] != _PACKAGE:
        return reference
    if name in _FIRST_REFERENCES:
        return f"{_PACKAGE}.{_FIRST_REFERENCES[name]}"
    return f"{_PACKAGE}:{name}"
