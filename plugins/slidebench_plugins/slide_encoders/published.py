"""The specs of the published slide encoders. docs/slide-encoders.md gives their sources."""

from slidebench import SlideEncoderSpec, Tiling, Weights

_PACKAGE = "slidebench_plugins.slide_encoders"
_NON_COMMERCIAL = "CC-BY-NC-ND-4.0"

ELF = SlideEncoderSpec(
    name="elf",
    description="One attention pooler over the features of five tile encoders",
    build=f"{_PACKAGE}.elf:Elf",
    version="1",
    inputs=("virchow2", "conch-v1.5", "h-optimus-0", "gigapath", "uni"),
    tiling=Tiling(px=256, mpp=1.0),
    stand_in="elf-scratch:resnet18-112+resnet50-112",
    weights=Weights(
        repo="luoxd96/ELF",
        file="elf_slide_encoder.pth",
        unwrap=("state_dict", "module.", "momentum_enc."),
        ignore=("encoder.*", "embed.*", "proj.*"),
    ),
    parameters=151_304,
    licence="GPL-3.0, non-commercial",
    trained_on=(
        "ACROBAT",
        "BCNB",
        "COBRA",
        "DHMC",
        "GTEx",
        "IMP-CRS",
        "IPD-Brain",
        "NMI-Bladder",
        "PAIP",
        "PANDA",
        "TCGA-CESC",
        "TCGA-ESCA",
        "TCGA-THCA",
        "TCGA-UCEC",
    ),
    checked="oracle",
)

ELF_ZSCORED = ELF.model_copy(
    update={
        "name": "elf-zscored",
        "description": "ELF with each member's vector z-scored, as its authors mostly evaluate it",
        "build": f"{_PACKAGE}.elf:ZScoredElf",
        "stand_in": None,
    }
)

TITAN = SlideEncoderSpec(
    name="titan",
    description="A transformer over the tile grid, aligned with pathology reports",
    build=f"{_PACKAGE}.titan:Titan",
    version="1",
    inputs=("conch-v1.5",),
    input_width=768,
    max_inputs=1,
    needs_coords=True,
    weights=Weights(
        repo="MahmoodLab/TITAN",
        file="model.safetensors",
        revision="dac6773d9961cfc75503440676ff157a2c6e8d2e",
        gated=True,
        unwrap=("vision_encoder.",),
        ignore=("proj", "attn_pool.*", "head.*", "mask*", "text_encoder.*", "logit_*"),
    ),
    parameters=45_486_336,
    licence=_NON_COMMERCIAL,
    trained_on=("MGB", "GTEx"),
    checked="oracle",
)

CHIEF = SlideEncoderSpec(
    name="chief",
    description="Attention pooling, trained with slide labels from 19 organs",
    build=f"{_PACKAGE}.chief:Chief",
    version="1",
    inputs=("ctranspath",),
    input_width=768,
    max_inputs=1,
    weights=Weights(
        file="CHIEF_pretraining.pth",
        url="https://drive.google.com/drive/folders/1uRv9A1HuTW5m_pJoyMzdN31bE1i-tDaV",
        sha256="6a46d200b32a65e5ce4774611b889b5f1bbf7a39f9111321a2a1b5dbdb9996b8",
        ignore=("organ_embedding", "*classifiers.*", "att_head.*", "text_to_vision.*"),
    ),
    parameters=656_641,
    licence="GPL-3.0 or AGPL-3.0, non-commercial",
    checked="oracle",
)

GIGAPATH = SlideEncoderSpec(
    name="gigapath",
    description="Prov-GigaPath's LongNet, a transformer with dilated attention",
    build=f"{_PACKAGE}.gigapath:GigaPath",
    options={"readout": "mean_final"},
    version="1",
    inputs=("gigapath",),
    input_width=1536,
    max_inputs=1,
    needs_coords=True,
    weights=Weights(
        repo="prov-gigapath/prov-gigapath",
        file="slide_encoder.pth",
        gated=True,
        unwrap=("model",),
        # The position table is recomputed; the rest would serve only pretraining or a task.
        ignore=("pos_embed", "mask_token", "decoder*", "head.*", "classifier.*"),
    ),
    parameters=86_330_880,
    licence="Apache-2.0, research only",
    trained_on=("Providence",),
    checked="oracle",
)

PRISM = SlideEncoderSpec(
    name="prism",
    description="A Perceiver, trained with clinical reports",
    build=f"{_PACKAGE}.prism:Prism",
    version="1",
    inputs=("virchow",),
    input_width=2560,
    max_inputs=1,
    weights=Weights(
        repo="paige-ai/Prism",
        file="model.safetensors",
        gated=True,
        unwrap=("image_resampler.",),
        ignore=("img_norm.*", "text_*"),
    ),
    parameters=99_034_880,
    licence=_NON_COMMERCIAL,
    trained_on=("MSKCC",),
    checked="oracle",
)

FEATHER = SlideEncoderSpec(
    name="feather",
    description="Attention pooling, trained on 108 diagnoses",
    build=f"{_PACKAGE}.feather:Feather",
    version="1",
    inputs=("conch-v1.5",),
    input_width=768,
    max_inputs=1,
    weights=Weights(
        repo="MahmoodLab/abmil.base.conch_v15.pc108-24k",
        file="model.safetensors",
        gated=True,
        unwrap=("model.",),
        ignore=("classifier.*",),
    ),
    parameters=788_097,
    licence=_NON_COMMERCIAL,
    trained_on=("MGB",),
    checked="oracle",
)

SPECS = [ELF, ELF_ZSCORED, TITAN, CHIEF, GIGAPATH, PRISM, FEATHER]
