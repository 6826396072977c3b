"""Keeping cache keys independent of the modules in which built-in code lives."""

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


def keyed_reference(reference: str) -> str:
    """A built-in builder is known by its own name alone, so no two may share one."""
    module, _, name = reference.partition(":")
    if module.partition(".")[0] != _PACKAGE:
        return reference
    if name in _FIRST_REFERENCES:
        return f"{_PACKAGE}.{_FIRST_REFERENCES[name]}"
    return f"{_PACKAGE}:{name}"
