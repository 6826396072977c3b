"""Slides, features and tasks for tests."""

from pathlib import Path

import cv2
import h5py
import numpy as np
import tifffile
import yaml

import slidebench

GLASS = 243
PANELS = {"OLD": ["A1", "A2"], "MID": ["A1", "A2", "B1"], "NEW": ["A1", "A2", "B1", "C1", "C2"]}
SPLIT = {"kind": "panel_shift", "pretrain": ["OLD", "MID"], "new": "NEW"}
SPLIT |= {"val": 0.3, "test": 0.3, "k": [3, 40], "draws": 2}
COLUMNS = {"slide": "slide", "patient": "patient", "sample": "sample"}
FIXED = {"kind": "fixed", "column": "split"}


def tissue(height, width, seed=0, strength=1.0):
    random = np.random.default_rng(seed)
    amounts = random.random((height // 12 + 2, width // 12 + 2, 2)) * [0.8, 0.6] + [0, 0.3]
    amounts = cv2.resize(amounts.astype("float32"), (width, height), interpolation=cv2.INTER_CUBIC)
    density = amounts.clip(0) @ np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]], "float32")
    return (GLASS * np.exp(-strength * density)).astype("uint8")


def glass(height, width):
    return np.full((height, width, 3), GLASS, "uint8")


def write_svs(path, image, mpp=0.5, levels=(1, 4), tile=240, **options):
    height, width = image.shape[:2]
    stated = f"|MPP = {mpp}" if mpp else ""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as writer:
        for factor in levels:
            writer.write(
                cv2.resize(
                    image, (width // factor, height // factor), interpolation=cv2.INTER_AREA
                ),
                tile=(tile, tile),
                photometric="rgb",
                metadata=None,
                description=f"Aperio Image Library\n{width}x{height}|AppMag = 20{stated}",
                **{"compression": "jpeg"} | options,
            )
    return Path(path)


def damage(path, level, blocks):
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[level]
        spans = list(zip(page.dataoffsets, page.databytecounts, strict=True))
    with Path(path).open("r+b") as file:
        for offset, length in spans if blocks is None else [spans[i] for i in blocks]:
            file.seek(offset)
            file.write(bytes(length))


def write_task(name="task.yaml", **keys):
    task = {
        "table": "labels.csv",
        "columns": {"slide": "slide", "patient": "patient"},
        "targets": [{"column": "label", "kind": "binary"}],
    } | keys
    Path(name).write_text(yaml.safe_dump({k: v for k, v in task.items() if v is not None}))
    return name


def write_table(rows, name="labels.csv"):
    lines = [list(rows[0]), *(row.values() for row in rows)]
    Path(name).write_text("".join(",".join(map(str, line)) + "\n" for line in lines))


def feature_cohort(patients=60, width=8, signal=1.5, **keys):
    """Two slides a patient, in feats.npz. Returns the table's rows."""
    random = np.random.default_rng(0)
    rows = [
        {
            "slide": f"slide-{i:03}{block}",
            "patient": f"patient-{i:03}",
            "label": i % 2,
            "site": f"site{i // 2 % 10}",
            "split": ["train", "train", "train", "val", "test"][i % 5],
        }
        for i in range(patients)
        for block in "ab"
    ]
    embedding = random.normal(size=(len(rows), width)).astype("float32")
    embedding[:, 0] += [signal * row["label"] for row in rows]
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=embedding)
    write_table(rows)
    write_task(**{"features": {"f": "feats.npz"}} | keys)
    return rows


def slide_cohort(count=12, **keys):
    rows = [{"slide": f"s{i:02}", "patient": f"p{i:02}", "label": i % 2} for i in range(count)]
    for i, row in enumerate(rows):
        write_svs(f"slides/{row['slide']}.svs", tissue(256, 512, i, 0.7 + 0.6 * row["label"]))
    write_table(rows)
    write_task(**{"slides": "slides", "split": {"folds": 2}} | keys)
    return rows


def tsv(name, rows):
    Path("study", name).write_text("".join("\t".join(row) + "\n" for row in rows))


def panel_cohort(patients=300, mutated=None, matrix=True, **keys):
    """Feature i shows gene i. The files hold calls that are off a sample's panel too."""
    random = np.random.default_rng(0)
    truth = random.random((patients, 5)) < 0.25
    embedding = random.normal(size=(patients, 3, 8)) + 2 * np.pad(truth, ((0, 0), (0, 3)))[:, None]
    panels = [["OLD", "MID", "NEW", "NEW"][i % 4] for i in range(patients)]
    Path("study").mkdir(exist_ok=True)
    for name, genes in PANELS.items():
        text = f"stable_id: {name}\ngene_list: " + "\t".join(genes) + "\n"
        Path(f"study/data_gene_panel_{name.lower()}.txt").write_text(text)
    ids = [f"{i:03}" for i in range(patients)]
    tsv(
        "data_clinical_sample.txt",
        [("PATIENT_ID", "SAMPLE_ID"), *((f"p{i}", f"s{i}") for i in ids)],
    )
    if matrix:
        listed = ((f"s{i}", panel) for i, panel in zip(ids, panels, strict=True))
        tsv("data_gene_panel_matrix.txt", [("SAMPLE_ID", "mutations"), *listed])
    header = ("Hugo_Symbol", "Tumor_Sample_Barcode", "Variant_Classification", "HGVSp_Short")
    calls = np.argwhere(truth if mutated is None else mutated(truth.copy()))
    rows = ((PANELS["NEW"][g], f"s{ids[i]}", "Missense_Mutation", "p.A1V") for i, g in calls)
    tsv("data_mutations.txt", [header, *rows])
    np.savez("feats.npz", slide_id=[f"slide{i}" for i in ids], embedding=embedding)
    write_table(
        [
            {"slide": f"slide{i}", "patient": f"p{i}", "sample": f"s{i}", "type": int(truth[n, 0])}
            for n, i in enumerate(ids)
        ]
    )
    task = {"features": {"f": "feats.npz"}, "columns": COLUMNS, "genomics": "study", "split": SPLIT}
    write_task(targets=None, **task | keys)
    return truth


def read_h5(path):
    with h5py.File(path) as file:
        return {name: file[name][()] for name in file}


def cosine(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def outcome_cohort(patients=60, **keys):
    random = np.random.default_rng(0)
    features = random.normal(size=(patients, 8)).astype("float32")
    features[:, 1] = np.arange(patients)
    features[:, 0] += 1.5 * (np.arange(patients) % 2)
    rows = [
        {
            "slide": f"s{i:03}",
            "patient": f"p{i:03}",
            "label": i % 2,
            "value": round(float(2 * features[i, 2] + random.normal()), 2),
            "months": round(float(random.exponential(10 * np.exp(-features[i, 3]))), 2),
            "dead": int(i % 3 > 0),
            "organ": ["lung", "colon", "skin"][i % 3],
            "site": f"site{i // 2 % 5}",
            "split": ["train", "train", "train", "val", "test"][i % 5],
        }
        for i in range(patients)
    ]
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=features)
    write_table(rows)
    write_task(**{"features": {"f": "feats.npz"}} | keys)
    return rows


def external_cohort(**keys):
    rows = outcome_cohort(
        80, table={"train": "dev.csv", "test": "test.csv", "far": "far.csv"}, **keys
    )
    rows[40]["patient"] = rows[0]["patient"]
    for name, part in {"dev": rows[:40], "test": rows[40:60], "far": rows[60:]}.items():
        write_table(part, f"{name}.csv")
    return rows


def run(encoders="mean:f", **options):
    return slidebench.run(encoders, "task.yaml", **options)


def difference(a, b):
    return np.abs(a.astype(float) - b).mean()


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)
