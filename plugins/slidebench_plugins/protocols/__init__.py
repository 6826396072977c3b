"""Protocols. This module never loads their numerical code."""

from slidebench import ProtocolSpec
from slidebench.plugin.interface import LabelKind

_EVERY_KIND: tuple[LabelKind, ...] = ("classes", "biomarkers", "regression", "survival")

SPECS = [
    ProtocolSpec(
        name="linear",
        description="Logistic, ridge or Cox regression on frozen embeddings, tuned in training",
        build="slidebench_plugins.protocols.linear:fit_probe",
        check="slidebench_plugins.protocols.options:Linear",
        options={"c": None, "balanced": True},
        fits=_EVERY_KIND,
        probes_site=True,
        thread_safe=True,
        version="2",
    ),
    ProtocolSpec(
        name="cox",
        description="A ridge-penalised Cox model on frozen embeddings, tuned in training",
        build="slidebench_plugins.protocols.cox:fit_cox",
        check="slidebench_plugins.protocols.options:Penalised",
        options={"c": None},
        fits=("survival",),
        thread_safe=True,
        version="1",
    ),
    ProtocolSpec(
        name="xgboost",
        description="Gradient-boosted trees on frozen embeddings, with the ELF paper's settings",
        build="slidebench_plugins.protocols.boosting:fit_boosting",
        check="slidebench_plugins.protocols.options:Boosting",
        options={
            "trees": 1000,
            "depth": 10,
            "learning_rates": [0.03, 0.05],
            "row_share": 0.8,
            "column_share": 0.8,
        },
        fits=("classes", "regression"),
        version="1",
    ),
    ProtocolSpec(
        name="elf-authors",
        description="One of the ELF authors' evaluation scripts, named with --set script=NAME",
        build="slidebench_plugins.protocols.elf_authors:fit_as_elf_authors",
        check="slidebench_plugins.protocols.options:ElfAuthors",
        options={"script": None},
        fits=("classes", "regression"),
        version="1",
    ),
    ProtocolSpec(
        name="finetune",
        description="The encoder and a head, trained together and stopped early",
        build="slidebench_plugins.protocols.finetune:finetune_encoder",
        options={
            "epochs": 20,
            "batch_size": 64,
            "min_batches": 32,
            "learning_rate": 1e-4,
            "weight_decay": 0.05,
            "patience": 5,
            "max_tiles": None,
        },
        fits=_EVERY_KIND,
        trains_encoder=True,
        takes_heads=True,
        version="1",
    ),
]
