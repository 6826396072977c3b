"""Result records without a run: scores are a chosen level plus seeded noise."""

import zlib
from pathlib import Path

import numpy as np

from slidebench.results.evidence import interval_of
from slidebench.results.record import (
    RESULT_FILE,
    BiomarkerEvidence,
    BiomarkerScores,
    Cost,
    EvidencedScore,
    Provenance,
    ResultRecord,
    Robustness,
    SiteEffect,
    TargetDesign,
)
from slidebench.targets.metrics import BUILT_IN

CROMA = {"median": 0.25, "worst_tenth": -0.125, "share": 0.6}
GROUPS = {"in-distribution": range(30), "out-of-distribution": range(30, 40), "overall": range(40)}


def _noise(size, *names):
    return np.random.default_rng(zlib.crc32(repr(names).encode())).normal(size=size)


def _score(about, level, split, noise, design, resamples, **tags):
    def around(size, what):
        shared = _noise(size, what, about["task"], design, tags)
        return noise * (shared + _noise(size, what, about, design, tags)) / np.sqrt(2)

    folds = None if split == "fixed" else (level + around(5, "folds")).tolist()
    value = float(level + around(1, "value")[0] if folds is None else np.mean(folds))
    changes = around(400, "replicates") / 2 if split == "kfold" else around(1000, "replicates")
    ratio = 0.25 if split == "kfold" else None
    score = EvidencedScore(
        **about,
        **tags,
        value=value,
        ci_low=value,
        ci_high=value,
        n=200,
        design=design,
        resamples=resamples,
        interval="corrected patient bootstrap" if ratio else "patient bootstrap",
        folds=folds,
        test_to_train=ratio,
        replicates=np.round(value + changes, 5).tolist(),
        patients=resamples,
        training_share=0.5 if ratio else None,
        half_samples=None if ratio else (value + around(8, "halves") / 3).tolist(),
    )
    low, high = interval_of(score, BUILT_IN[score.metric])
    return score.model_copy(update={"ci_low": low, "ci_high": high})


def made_up_record(
    task="lung",
    encoder="mean:uni",
    level=0.8,
    *,
    split="kfold",
    protocol="linear",
    targets=("subtype",),
    metrics=("auroc", "balanced_accuracy"),
    cohorts=(None,),
    k=(100, 1000),
    noise=0.015,
    seed=0,
    labels="",
    patients=None,
    synthetic=True,
    suites=(),
    source=(),
    cohort_sources=None,
    trained_on=None,
    sites=False,
):
    """`split` is kfold, fixed, few_shot or panel_shift. Other `labels` give another design, and
    tasks with the same `patients` share their resamples."""
    about = {"task": task, "encoder": encoder, "protocol": protocol, "synthetic": synthetic}
    is_shift, sizes = split == "panel_shift", k if split in ("few_shot", "panel_shift") else [None]
    targets = ["biomarkers"] if is_shift else targets
    design = f"{zlib.crc32(repr((task, labels, seed, split)).encode()):08x}"
    scores = [
        _score(
            about,
            level - 0.03 * (len(sizes) - 1 - step) - 0.05 * place,
            split,
            noise,
            design,
            f"{patients or task}:{cohort}",
            target=target,
            metric=metric,
            k=size,
            group=group,
            cohort=cohort,
            ranked=place == 0,
        )
        for target in targets
        for step, size in enumerate(sizes)
        for cohort in cohorts
        for place, metric in enumerate(metrics)
        for group in (GROUPS if is_shift else [None])
    ]
    tables = [
        BiomarkerScores(
            metric=metric,
            k=size,
            values=np.round(level + 3 * noise * _noise((5, 40), about, size, metric), 4).tolist(),
            evidence=[
                BiomarkerEvidence(
                    position=position,
                    replicates=(level + noise * _noise(40, about, position)).tolist(),
                    least_margin=0.01,
                )
                for position in range(40)
            ],
        )
        for size in sizes
        for metric in metrics
        if is_shift
    ]
    effects = {"sites mixed": level, "sites held out": level - 0.1, "label from site": 0.7}
    site_effects = [
        SiteEffect(
            column="site",
            sites=12,
            question=question,
            target=None if question == "site from embedding" else targets[0],
            metric=metrics[0],
            value=value,
            ci_low=value - 0.04,
            ci_high=value + 0.04,
        )
        for question, value in (effects | {"site from embedding": 0.95}).items()
        if sites
    ]
    designs = [
        TargetDesign(
            name=target,
            kind="biomarkers" if is_shift else "binary",
            outputs=[f"GENE{i} mutation" for i in range(40)] if is_shift else ["no", "yes"],
            groups={name: list(members) for name, members in GROUPS.items() if is_shift},
            train_sizes=[160] * 5,
            validation_sizes=[0] * 5,
            test_sizes=[40] * 5,
            cohort_sizes={},
            digest=design,
        )
        for target in targets
    ]
    size = 1 + zlib.crc32(encoder.encode()) % 60
    return ResultRecord(
        **about,
        seed=seed,
        exact=False,
        caveat="",
        suites=list(suites),
        command=["run", "--encoder", encoder, "--task", f"{task}.yaml", "--seed", str(seed)],
        created="2027-01-01T00:00:00+00:00",
        scores=scores,
        biomarker_scores=tables,
        analyses=[],
        site_effects=site_effects,
        robustness=[Robustness(column="site", target=targets[0], **CROMA)] if sites else [],
        cost=Cost(parameters=size * 10**7, width=768, tiles_per_second=600 / size, device="cpu"),
        provenance=Provenance(
            source=list(source),
            cohort_sources=cohort_sources or {},
            trained_on={encoder: None if trained_on is None else list(trained_on)},
        ),
        targets=designs,
        skipped_targets={},
        counts={"units": 200, "patients": 200, "slides": 200},
        excluded={},
        notes=[],
        specs={"task": {"name": task, "description": f"A made-up task called {task}."}},
        digests={"design": design, "encoder": encoder},
        versions={},
        hardware={},
        timings={},
    )


def made_up_records(encoders=4, tasks=3, **options):
    """Every encoder on every task, the first encoder best. Tasks alternate between two splits."""
    return [
        made_up_record(
            f"task{t}",
            f"encoder{e}",
            0.88 - 0.15 * e / encoders - 0.02 * (t % 5),
            **{
                "split": ("kfold", "fixed")[t % 2],
                "source": ["TCGA"] if t == 0 else [f"hospital{t}"],
                "trained_on": (["TCGA"], ["ImageNet"], None)[e % 3],
                "sites": t == 0,
            }
            | options,
        )
        for t in range(tasks)
        for e in range(encoders)
    ]


def write_records(records, folder):
    for index, record in enumerate(records):
        path = Path(folder, str(index), RESULT_FILE)
        path.parent.mkdir(parents=True)
        path.write_text(record.model_dump_json())
    return Path(folder)
