"""What a file from `pretrain` tells about its patients, and what it is refused for."""

import hashlib
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import slidebench
from made_up import slide_cohort, write_table, write_task
from slidebench.features.bags import StoredBag, marks_of
from slidebench.models.provenance import provenance_of

STORED = Path(__file__).parents[1] / "stored" / "checkpoint-v2"
TRAINED = "small.safetensors"


@pytest.fixture(autouse=True)
def _stored_sample():
    """Simulated: eight patients' bags, their task, an encoder, and its checkpoint."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def seen_bags():
    return np.load("seen.npz")["embedding"]


def fresh_bags(seed=1):
    return np.random.default_rng(seed).normal(size=seen_bags().shape).astype("float32")


def other_task(bags, patients=None, coords=None, suffix=".h5"):
    shutil.rmtree("bags", ignore_errors=True)
    Path("bags").mkdir()
    for i, bag in enumerate(bags):
        if suffix == ".pt":
            torch.save(bag, f"bags/x{i}.pt")
            continue
        with h5py.File(f"bags/x{i}.h5", "w") as file:
            file.update({"features": bag} | ({"coords": coords[i]} if coords else {}))
    patients = patients or [f"other{i}" for i in range(len(bags))]
    write_table([{"slide": f"x{i}", "patient": p, "label": i % 2} for i, p in enumerate(patients)])
    write_task(features={"f": "bags"}, split={"folds": 2})


def run(tiles="f"):
    encoder, weights = f"small.py:{tiles}", {"small": TRAINED}
    return slidebench.run(encoder, "task.yaml", weights=weights, options={"c": 1.0}).records[0]


def pretrain(task="seen.yaml", tiles="f", **more):
    return slidebench.pretrain(f"small.py:{tiles}", task, TRAINED, **more)


def refused(count, sign):
    return pytest.raises(slidebench.UserError, match=f"trained on {count} of the .* their {sign}")


@pytest.mark.parametrize(
    ("suffix", "change"),
    [
        (".h5", lambda bag: bag.astype("float64")),
        (".h5", lambda bag: bag[::-1].astype("float16")),
        (".pt", lambda bag: torch.tensor(bag).bfloat16()),
    ],
)
def test_the_stored_checkpoint_knows_its_bags_in_any_file(suffix, change):
    other_task([change(bag) for bag in [*seen_bags()[:3], *fresh_bags()[3:]]], suffix=suffix)
    for _ in ("first read", "from the cache"):
        with refused(3, "slides' content"):
            run()


def test_the_file_does_not_depend_on_the_ids_and_the_result_takes_no_hash():
    pretrain()
    first = Path(TRAINED).read_bytes()
    other_task(seen_bags())
    Path("renamed").mkdir()
    write_task(
        "renamed/seen.yaml", table="../labels.csv", features={"f": "../bags"}, synthetic=True
    )
    pretrain("renamed/seen.yaml")
    assert Path(TRAINED).read_bytes() == first
    other_task(fresh_bags(), [f"new{i}" for i in range(8)])
    shutil.rmtree("cache")
    record, found = run(), provenance_of(Path(TRAINED))
    assert any("by content alone" in note for note in record.notes)
    assert not any(text in record.model_dump_json() for text in [found["salt"], *found["contents"]])


def test_another_slide_of_a_patient_is_caught_where_the_weights_were_made():
    pretrain()
    other_task(fresh_bags(), ["100003", *(f"new{i}" for i in range(7))])
    with refused(1, r"IDs \(100003\)"):
        run()


def test_slides_are_known_under_another_tile_encoder_and_as_exported_features(tiny, reads):
    rows = slide_cohort(8)
    pretrain("task.yaml", tiny)
    for row in rows:
        Path(f"slides/{row['slide']}.svs").rename(f"slides/new-{row['slide']}.svs")
    write_table([row | {key: f"new-{row[key]}" for key in ("slide", "patient")} for row in rows])
    reads.clear()
    with refused(8, "slides' content"):
        run(f"{tiny}@128px")
    assert not reads
    slidebench.extract("slides", tiny, "out")
    write_task(features={"f": "out/tiny"}, split={"folds": 2})
    with refused(8, "slides' content"):
        run()


def test_imported_features_of_another_tile_encoder_are_known_by_their_outline():
    random = np.random.default_rng(0)
    outlines = [np.argwhere(random.random((20, 20)) < 0.5) * 256 for _ in range(4)]
    coords = outlines[:3] + outlines[3:] * 5  # Five patients share a template.
    for name in ("seen", "new"):
        bags = [random.normal(size=(len(cells), 8)) for cells in coords]
        other_task(bags, [f"{name}{i}" for i in range(8)], coords)
        if name == "seen":
            pretrain("task.yaml")
            shutil.rmtree("cache")
    with refused(3, "slides' content"):
        run()


def test_what_could_be_guessed_has_no_mark():
    grid = np.argwhere(np.ones((12, 12)))
    assert marks_of(StoredBag(np.array([[63.0, 1, 0]]))) == []
    assert marks_of(StoredBag(np.eye(144), grid)) == []


def test_pretraining_leaves_out_copies_also_of_a_tested_slide():
    bags = np.concatenate([fresh_bags(), fresh_bags(2)])
    bags[15] = bags[0]
    other_task(bags)
    splits = ["train"] * 12 + ["test"] * 4
    write_table(
        [
            {"slide": f"x{i}", "patient": f"p{i}", "label": i % 2, "split": split}
            for i, split in enumerate(splits)
        ]
    )
    write_task(features={"f": "bags"}, split={"kind": "fixed", "column": "split"})
    assert pretrain("task.yaml")["units"] == 11
    assert run().excluded == {"same content as another slide": 2}


def test_a_first_format_file_that_was_trained_on_copies_is_rewritten():
    bags = fresh_bags()
    bags[1] = bags[0]
    other_task(bags)
    names = [name for i in range(8) for name in (f"patient:other{i}", f"slide:x{i}")]
    seen = [hashlib.sha256(f"pepper:{name}".encode()).hexdigest()[:16] for name in names]
    rewrite_metadata(format=1, salt="pepper", seen=seen, contents=None)
    pretrain("task.yaml", rewrite=True)
    assert provenance_of(Path(TRAINED))["format"] == 2


def rewrite_metadata(**changes):
    about = provenance_of(Path(TRAINED)) | changes
    about = {key: value for key, value in about.items() if value is not None}
    save_file(load_file(TRAINED), TRAINED, {"slidebench": json.dumps(about)})


def test_the_first_format_guards_by_id_until_it_is_rewritten(caplog, monkeypatch):
    names = [f"{kind}{100000 + i}" for i in range(8) for kind in ("patient:", "slide:s")]
    seen = [hashlib.sha256(f"pepper:{name}".encode()).hexdigest()[:16] for name in names]
    rewrite_metadata(format=1, salt="pepper", seen=seen, contents=None)
    other_task(fresh_bags(), ["100003", *(f"new{i}" for i in range(7))])
    with refused(1, "IDs"):
        run()
    other_task(seen_bags())
    assert any("by ID alone" in note for note in run().notes) and "--rewrite" in caplog.text
    with pytest.raises(slidebench.UserError, match="other slides than this task offers"):
        pretrain("task.yaml", rewrite=True)
    monkeypatch.delattr("slidebench.evaluation.pretraining.Trainable.pretrained")
    pretrain(rewrite=True)
    assert provenance_of(Path(TRAINED)) == provenance_of(STORED / TRAINED)
    with refused(8, "slides' content"):
        run()


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 3}, "newer slidebench"), ({"contents": None}, "damaged")]
)
def test_a_checkpoint_that_cannot_be_checked_is_refused(change, message):
    rewrite_metadata(**change)
    other_task(fresh_bags())
    with pytest.raises(slidebench.UserError, match=message):
        run()
