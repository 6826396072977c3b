"""The specs of the multiple-instance learning (MIL) baselines. Listing them imports no model."""

from typing import Any

from slidebench import SlideEncoderSpec
from slidebench.plugin.interface import LabelKind

_EVERY_KIND: tuple[LabelKind, ...] = ("classes", "biomarkers", "regression", "survival")
_CLAM_OPTIONS = {
    "width": 512,
    "gate_width": 256,
    "dropout": 0.25,
    "bag_weight": 0.7,
    "instance_tiles": 8,
    "instance_loss": "svm",
    "subtyping": None,
}


def _baseline(
    name: str,
    description: str,
    build: str,
    options: dict[str, Any],
    learning_rate: float,
    weight_decay: float,
    batch_size: int = 1,
    fits: tuple[LabelKind, ...] = _EVERY_KIND,
) -> SlideEncoderSpec:
    """Declare a baseline, with its authors' settings for the model and for `finetune`."""
    return SlideEncoderSpec(
        name=name,
        description=description,
        build=f"slidebench_plugins.mil.{build}",
        options=options,
        version="1",
        from_scratch=True,
        protocol="finetune",
        # Each is written here from its definition and has no weights, so no other terms apply.
        licence="Apache-2.0",
        trained_on=(),
        checked="oracle",
        has_head=True,
        fits=fits,
        protocol_options={
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "weight_decay": weight_decay,
        },
    )


SPECS = [
    _baseline(
        name="clam-sb",
        description="CLAM: gated attention, with a loss on the most and least attended tiles",
        build="clam:Clam",
        options=_CLAM_OPTIONS,
        learning_rate=2e-4,
        weight_decay=1e-5,
    ),
    _baseline(
        name="clam-mb",
        description="CLAM with a branch of attention for each class",
        build="clam:MultiBranchClam",
        options=_CLAM_OPTIONS,
        learning_rate=2e-4,
        weight_decay=1e-5,
        # With one output it would be clam-sb.
        fits=("classes", "biomarkers"),
    ),
    _baseline(
        name="transmil",
        description="TransMIL: a two-layer transformer with Nyström attention",
        build="transmil:TransMil",
        options={"width": 512, "landmarks": 256, "dropout": 0.1},
        learning_rate=2e-4,
        weight_decay=1e-5,
        batch_size=2,
    ),
    _baseline(
        name="dsmil",
        description="DSMIL: attention by likeness to each class's top tile",
        build="dsmil:Dsmil",
        options={"query_width": 128, "mix_outputs": True},
        learning_rate=1e-4,
        weight_decay=1e-3,
    ),
    _baseline(
        name="dtfd",
        description="DTFD-MIL: gated attention within pseudo-bags, then across them",
        build="dtfd:Dtfd",
        options={"width": 512, "gate_width": 128, "pseudo_bags": 4, "distil": "afs"},
        learning_rate=1e-4,
        weight_decay=1e-4,
    ),
    _baseline(
        name="ilra",
        description="ILRA: low-rank attention through learned latents",
        build="ilra:Ilra",
        options={"width": 256, "latents": 1, "layer_norm": True},
        learning_rate=1e-4,
        weight_decay=0.0,
    ),
    _baseline(
        name="rrt",
        description="RRT-MIL: attention within and across regions, then attention pooling",
        build="rrt:Rrt",
        options={
            "width": 512,
            "dropout": 0.25,
            "taps": 15,
            "summaries": 3,
            "shortcut": False,
            "pool_activation": "relu",
        },
        learning_rate=2e-4,
        weight_decay=1e-5,
    ),
    _baseline(
        name="wikg",
        description="WiKG: a learned graph of tiles, then their mean",
        build="wikg:Wikg",
        options={"width": 512, "neighbours": 6, "dropout": 0.3},
        learning_rate=1e-4,
        weight_decay=1e-5,
    ),
]
