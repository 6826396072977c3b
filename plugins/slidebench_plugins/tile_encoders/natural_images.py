"""Open baselines that were trained on photographs."""

from slidebench import TileEncoderSpec, Weights
from slidebench_plugins.tile_encoders.builders import TIMM, TRANSFORMERS

SPECS = [
    TileEncoderSpec(
        name="resnet18",
        description="ResNet-18",
        build=TIMM,
        options={"architecture": "resnet18"},
        version="1",
        weights=Weights(
            repo="timm/resnet18.a1_in1k",
            file="model.safetensors",
            revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
            sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
            ignore=("fc.*",),
        ),
        width=512,
        parameters=11_176_512,
        licence="Apache-2.0",
        trained_on=("ImageNet",),
        checked="real weights",
    ),
    TileEncoderSpec(
        name="resnet50",
        description="ResNet-50 cut after its third stage, as in CLAM",
        build=TIMM,
        options={"architecture": "resnet50", "stage": 3},
        version="1",
        weights=Weights(
            repo="timm/resnet50.tv_in1k",
            file="model.safetensors",
            revision="78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
            sha256="5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
            ignore=("layer4.*", "fc.*"),
        ),
        width=1024,
        parameters=8_543_296,
        licence="BSD-3-Clause",
        trained_on=("ImageNet",),
        checked="real weights",
    ),
    TileEncoderSpec(
        name="dinov2-small",
        description="DINOv2 ViT-S/14",
        build=TRANSFORMERS,
        options={
            "config": {
                "model_type": "dinov2",
                "hidden_size": 384,
                "num_attention_heads": 6,
                "image_size": 518,
                "patch_size": 14,
            }
        },
        version="1",
        weights=Weights(
            repo="facebook/dinov2-small",
            file="model.safetensors",
            revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
            sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        ),
        interpolation="bicubic",
        width=384,
        parameters=22_056_576,
        licence="Apache-2.0",
        trained_on=("LVD-142M",),
        checked="real weights",
    ),
]

# A quarter of the arithmetic, so that the simulated cohorts are quick to try without a GPU.
SPECS += [
    spec.model_copy(
        update={
            "name": f"{spec.name}-112",
            "description": f"{spec.name} on tiles shrunk to 112 pixels, for quick trials",
            "input_px": 112,
        }
    )
    for spec in SPECS
    if spec.name.startswith("resnet")
]
