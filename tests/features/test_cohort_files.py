import pickle
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import slidebench
from made_up import feature_cohort, write_table, write_task
from slidebench import UserError
from slidebench.features.imported import open_features
from slidebench.specs.task import Features

IDS = ["007", "s1", "s2", "s3"]
PATIENTS = ["p0", "p0", "p1", "p2"]
LABELS = [0, 0, 1, 0]
VECTORS = np.random.default_rng(0).normal(size=(4, 10)).astype("float32")
LAYERS = np.stack([-VECTORS, VECTORS], axis=1)


def read(path, slides=IDS, patients=PATIENTS, **keys):
    source = open_features("f", Path(path), None, Features(path=path, **keys), ["grade"])
    source.join(dict(zip(slides, patients, strict=True)))
    return np.array([source.load(slide).features for slide in slides]).squeeze().tolist()


def frame(prefix="f", **columns):
    """Its rows are in reverse, so that only their IDs can put them right."""
    return pd.DataFrame(VECTORS).add_prefix(prefix).assign(**columns or {"name": IDS})[::-1]


def save(name, content):
    match Path(name).suffix:
        case ".npz":
            np.savez(name, **content)
        case ".pkl":
            Path(name).write_bytes(pickle.dumps(content))
        case ".pt":
            torch.save(content, name)
        case ".h5":
            with h5py.File(name, "w") as file:
                file.update(content)
    return name


@pytest.mark.parametrize(
    ("name", "prefix", "options"),
    [
        ("a.csv", "Feature_", {}),
        ("a.tsv", "", {"sep": "\t", "index": False}),
        ("a.csv", "V", {"sep": ";", "decimal": ",", "encoding": "utf-16"}),
        ("a.csv.gz", "f", {}),
    ],
)
def test_only_the_numbered_columns_of_a_table_are_features(name, prefix, options):
    others = {"case": PATIENTS, "name": IDS, "grade": LABELS, "age": [50.5, 50.5, 61, 70]}
    others |= {f"fold_{i}": LABELS for i in range(8)}
    frame(prefix, **others).to_csv(name, **options)
    assert read(name) == VECTORS.tolist()


def test_a_streamed_table_is_read_alike(monkeypatch):
    monkeypatch.setattr("slidebench.cohort.table._STREAMED_FROM_BYTES", 0)
    frame().set_index("name").to_csv("a.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    assert read("a.csv", ids="name") == VECTORS.tolist()


@pytest.mark.parametrize(
    ("table", "line", "keys"),
    [
        (
            frame(name=IDS, **{f"g{i}": -1.5 for i in range(8)}),
            "values: .?f0..f9",
            {"values": "f0..f9"},
        ),
        (frame(name=IDS, f10=LABELS), "'f10' holds only whole.*f0..f9", {"values": "f0..f9"}),
        (frame(name=IDS, **dict.fromkeys("abcdeghijkl", 0.5)), "most of its", {"values": "f0..f9"}),
        (frame("label_"), "not named like features", {"values": "label_0..label_9"}),
        (frame(name=IDS, old=IDS[::-1]), "disagree.*ids: name", {"ids": "name"}),
    ],
)
def test_an_unclear_table_names_the_line_that_settles_it(table, line, keys):
    table.to_csv("a.csv")
    with pytest.raises(UserError, match=line):
        read("a.csv")
    assert read("a.csv", **keys) == VECTORS.tolist()


def test_faults_in_a_table_are_named():
    frame(grade=LABELS, name=IDS).to_csv("a.csv")
    with pytest.raises(UserError, match="'grade' holds IDs or the task's labels"):
        read("a.csv", values="f0..grade")
    with pytest.raises(UserError, match="Did you mean 'name'"):
        read("a.csv", ids="nme")
    frame(name=IDS, f3=[1.5, "oops", 2.5, 3.5]).to_csv("a.csv")
    with pytest.raises(UserError, match="line 4: 'oops' in 'f3'"):
        read("a.csv")
    frame(name=["s1", "s1", "s2", "s3"]).to_csv("a.csv")
    with pytest.raises(UserError, match="more than once in 'name': s1"):
        read("a.csv")
    frame().to_csv("a.csv", header=False)
    with pytest.raises(UserError, match="no run of 8 or more numbered columns"):
        read("a.csv")


def test_numbers_are_ids_only_where_that_is_sure():
    numbers = ["0", "1", "2", "3"]
    pd.DataFrame(VECTORS).to_csv("a.csv")
    with pytest.raises(UserError, match="numbers of its rows"):
        read("a.csv", numbers)
    assert read("a.csv", numbers, ids="Unnamed: 0") == VECTORS.tolist()
    save("a.npz", {"ids": np.arange(4.0), "x": VECTORS})
    with pytest.raises(UserError, match="fits both the slides' IDs and the patients'"):
        read("a.npz", numbers, numbers[::-1])
    assert read("a.npz", numbers, numbers[::-1], per="patient") == VECTORS[::-1].tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npz", {"X": VECTORS, "y": LABELS, "names": np.array(IDS, object)}),
        ("a.npz", {"slide_id": IDS, "embedding": VECTORS, "other": -VECTORS}),
        ("a.npz", dict(zip(IDS, VECTORS, strict=True))),
        ("a.h5", {"ids": IDS, "group/feats": VECTORS, "labels": np.eye(4)}),
        ("a.h5", dict(zip(IDS, VECTORS, strict=True))),
        ("a.pkl", {"filenames": [f"{name}.h5" for name in IDS], "embeddings": VECTORS}),
        ("a.pkl", {"filenames": list(np.array(IDS)), "embeddings": list(VECTORS)}),
        ("a.pkl", {"filenames": np.array(IDS), "embeddings": VECTORS.tolist()}),
        ("a.pkl", dict(zip(IDS, VECTORS.tolist(), strict=True))),
        ("a.pt", {"ids": IDS, "embeddings": torch.tensor(VECTORS)}),
    ],
)
def test_named_arrays(name, content):
    assert read(save(name, content)) == VECTORS.tolist()


def test_unclear_arrays_name_the_line_that_settles_them():
    save("a.npz", {"ids": IDS, "cls": LAYERS, "mean": -VECTORS})
    with pytest.raises(UserError, match=r"`f: {path: a.npz, values: cls}`"):
        read("a.npz")
    assert read("a.npz", values="cls") == LAYERS.tolist()
    assert read("a.npz", values="cls", layer=-1) == VECTORS.tolist()
    with pytest.raises(UserError, match="no `layer: 2`"):
        read("a.npz", values="cls", layer=2)
    with pytest.raises(UserError, match="name their folder"):
        read(save("a.h5", {"features": VECTORS, "coords": np.ones((4, 2))}))


def test_parquet():
    pytest.importorskip("pyarrow")
    others = {"filename": IDS, "_PATIENT": PATIENTS, "OS.time": [1.5, None, 3, 4]}
    frame(**others).set_index("filename").to_parquet("wide.parquet")
    pd.DataFrame(others | {"embedding": list(VECTORS)}).to_parquet("lists.parquet")
    pd.DataFrame(others | {"embedding": LAYERS.tolist()}).to_parquet("layers.parquet")
    assert read("wide.parquet") == read("lists.parquet") == VECTORS.tolist()
    with pytest.raises(UserError, match=r"a row has 2 vectors.*layer: 1"):
        read("layers.parquet")
    assert read("layers.parquet", layer="1") == VECTORS.tolist()
    assert read("layers.parquet", layer="all") == LAYERS.tolist()


def test_parquet_without_pyarrow(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    Path("a.parquet").touch()
    with pytest.raises(UserError, match="pip install pyarrow"):
        read("a.parquet")


def test_a_patients_vector_may_stand_in_several_rows_only_if_they_agree():
    save("a.npz", {"case_id": PATIENTS, "x": VECTORS[[0, 0, 2, 3]]})
    assert read("a.npz") == VECTORS[[0, 0, 2, 3]].tolist()
    with pytest.raises(UserError, match="some patients more than once"):
        read(save("a.npz", {"case_id": PATIENTS, "x": VECTORS}))


def test_other_slides_of_the_same_patients_are_not_taken_unasked():
    save("a.npz", {"slide": list("abc"), "case": PATIENTS[1:], "x": VECTORS[1:]})
    with pytest.raises(UserError, match="its slides in 'slide' are not"):
        read("a.npz")
    assert read("a.npz", per="patient") == VECTORS[[1, 1, 2, 3]].tolist()


def test_embeddings_by_patient_give_the_result_of_their_slides():
    feature_cohort(20, synthetic=True)
    slidebench.embed("mean:f", "task.yaml", "e.h5")
    expected = slidebench.run("mean:f", "task.yaml", options={"c": 1.0}).predictions
    write_task(features={"mine": {"path": "e.h5", "trained_on": "TCGA"}})
    found = slidebench.run("mine", "task.yaml", options={"c": 1.0})
    (record,) = found.records
    assert (record.encoder, record.synthetic, record.excluded) == ("mine", True, {})
    assert record.counts["slides"] == 40 and record.provenance.trained_on["mine"] == ["TCGA"]
    assert found.predictions.fold.tolist() == expected.fold.tolist()
    assert found.predictions.score.tolist() == pytest.approx(expected.score.tolist(), abs=1e-6)


def test_two_patients_with_one_vector_are_both_left_out():
    rows = feature_cohort(12, features={"f": "a.npz"}, unit="slide")
    vectors = np.random.default_rng(0).normal(size=(12, 8))[[1, *range(1, 12)]]
    save("a.npz", {"patient": [row["patient"] for row in rows[::2]], "x": vectors})
    assert slidebench.embed("f", "task.yaml").ids == [row["slide"] for row in rows[4:]]


def test_precomputed_embeddings_do_not_pass_for_a_registered_model():
    rows = feature_cohort(4, features={"titan": "feats.npz", "UNI": "feats.npz", "tiles": "a.npz"})
    for name in ("titan", "UNI"):
        slidebench.embed(name, "task.yaml", "e.h5")
        with h5py.File("e.h5") as file:
            assert file.attrs["encoder"] == f"{name}[precomputed]"
    bags = np.random.default_rng(0).normal(size=(8, 3, 8))
    save("a.npz", {"ids": [row["slide"] for row in rows], "x": bags})
    with pytest.raises(UserError, match="as in mean:tiles"):
        slidebench.embed("tiles", "task.yaml")


def test_init_finds_the_slides_of_embeddings_by_patient(cli):
    rows = feature_cohort(12)
    write_table([{key: row[key] for key in ("patient", "slide", "label")} for row in rows])
    vectors = np.random.default_rng(0).normal(size=(12, 8))
    save("a.npz", {"ids": [row["patient"] for row in rows[::2]], "cls": vectors, "max": -vectors})
    line = "init labels.csv --features f=a.npz --out t.yaml"
    assert "--features f.values=" in " ".join(cli(line).err.split())
    said = cli(line + " --features f.values=max").out
    assert "12 patients, 24 slides" in said and "--encoder f --task" in said
    assert slidebench.embed("f", "t.yaml").embeddings == pytest.approx(-vectors)


def test_the_real_table_equals_its_archive(shared):
    folder = shared / "features/tcga_ctranspath_hipt"
    labels = pd.read_csv(folder / "labels.csv").query("cancer == 'ESCA'")
    who = labels.slide_id.tolist(), labels.patient_id.tolist()
    table = read(str(folder / "esca_features_slide.csv"), *who)
    assert np.allclose(table, read(str(folder / "ctranspath.npz"), *who), atol=1e-6)
