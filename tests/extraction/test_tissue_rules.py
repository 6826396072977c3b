"""Features that were cached under another choice of tiles.

The first release made the stored sample from drawn slides. Each has two tiles of H&E and one of red
ink, which it kept. The first four also have a tile of marker-negative tissue, which it dropped.
"""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import slidebench
from made_up import read_h5, tissue, write_svs, write_task
from slidebench.cache.store import Cache
from slidebench.cluster.executor import Executor
from slidebench.evaluation.stored import StoredResult
from slidebench.extraction.tile_model import TileModel
from tile_plugins import plugin

STORED = Path(__file__).parents[1] / "stored"


def run(**options):
    return slidebench.run("mean:tiny.py", "task.yaml", options={"c": 1.0}, exact=True, **options)


@pytest.fixture
def earlier():
    """The entries of the first rule."""
    shutil.copytree(STORED / "first-tissue-rule", ".", dirs_exist_ok=True)
    for name in ("task.yaml", "tiny.py", "tiny.safetensors"):
        shutil.copy(STORED / "v1" / name, ".")
    return {path: path.read_bytes() for path in Path("cache").rglob("*.h5")}


def test_only_the_missing_tiles_are_encoded_and_nothing_is_lost(earlier, reads, monkeypatch):
    with Cache() as cache:  # The first release had seen the slides at these paths.
        for slide in Path("slides").iterdir():
            cache.metadata.digest([slide])
    monkeypatch.setattr("slidebench.extraction.estimate.seconds_a_tile", lambda *_: 1.0)
    (work,) = slidebench.dry_run("mean:tiny.py", "task.yaml", exact=True).tasks[0].extraction
    assert (work.missing_slides, work.missing_tiles, work.seconds) == (8, 4, 4)
    (record,) = run().records
    assert len(reads) == 4 and record.counts["tiles"] == 4 * 3 + 4 * 2
    assert record.timings["extraction"]["tiles_reused"] == 8 * 2
    assert all(path.read_bytes() == content for path, content in earlier.items())
    assert Path("results/task/contact-sheet.html").read_text().count("<img") == 8
    Path("other.json").write_text(Path("result/result.json").read_text().replace("mean:", "max:"))
    with pytest.raises(slidebench.UserError, match="different tissue rules"):
        slidebench.leaderboard(["other.json", "results"])

    # The earlier result still finds the features that it was scored on.
    stored = StoredResult.read(Path("result"))
    stored.reopen(plan := stored.plan(Cache()), Executor("cpu"))
    assert plan.extracted[0].load("s00").coords[:, 0].tolist() == [256, 512, 1280]

    slidebench.extract("slides", "tiny.py", "patched", exact=True)
    assert len(reads) == 4
    monkeypatch.setenv("SLIDEBENCH_CACHE", "empty")
    for status in slidebench.extract("slides", "tiny.py", "fresh", exact=True):
        fresh, patched = read_h5(status.file), read_h5(f"patched/tiny/{status.slide}.h5")
        assert patched["coords"].tolist() == fresh["coords"].tolist()
        assert patched["features"] == pytest.approx(fresh["features"], abs=1e-6)

    write_task("imported.yaml", features={"f": "patched/tiny"}, split={"folds": 2})
    with h5py.File("patched/tiny/s03.h5", "r+") as file:
        del file.attrs["slidebench_tissue_rule"]
    with pytest.raises(slidebench.UserError, match=r"earlier tissue rule .*\(s03\)"):
        slidebench.run("mean:f", "imported.yaml")


def test_without_the_slides_one_rule_serves_for_all(earlier):
    slidebench.extract(["slides/s00.tif", "slides/s01.tif"], "tiny.py", "out", exact=True)
    shutil.rmtree("slides")
    (record,) = run().records
    stored = json.loads(Path("result/result.json").read_text())
    assert record.digests == stored["digests"] and record.counts["tiles"] == 24
    assert any("first tissue rule" in note for note in record.notes)


def write_mask(slide, *columns, width=7, height=3, row=1):
    """One pixel a tile."""
    mask = np.zeros((height, width), "uint8")
    mask[row, list(columns)] = 255
    Path("masks").mkdir(exist_ok=True)
    Image.fromarray(mask.repeat(8, 0).repeat(8, 1)).save(f"masks/{slide}_mask.png")


def test_a_tasks_masks_choose_the_tiles_with_or_without_the_slides(earlier, reads):
    for number in range(7):
        write_mask(f"s{number:02}", 2, 5)
    write_task(slides="slides", split={"folds": 2}, masks="masks")
    (record,) = run().records
    assert not reads and record.counts["tiles"] == 14 and record.excluded == {"no mask": 1}
    assert "path" not in record.specs["task"]["masks"]

    masks = {"path": "masks", "tissue_only": True, "others": "detect"}
    write_task(slides="slides", split={"folds": 2}, masks=masks)
    (narrower,) = run().records
    assert narrower.counts["tiles"] == 7 + 2 and not narrower.excluded
    assert "The task's masks chose the tiles of 7 of 8 slides." in narrower.notes
    assert narrower.digests["tissue"] != record.digests["tissue"]

    shutil.rmtree("slides")
    write_mask("s00", 1)
    assert run().records[0].excluded == {"neither slide nor features are here": 1}
    shutil.rmtree("masks")
    assert run().records[0].digests == narrower.digests


def test_masks_are_not_silently_ignored_for_precomputed_features(earlier):
    Path("f").mkdir()
    write_task(slides="slides", features={"f": "f"}, masks="masks")
    with pytest.raises(
        slidebench.UserError, match=r"cannot choose the tiles of the precomputed 'f'"
    ):
        slidebench.run("mean:f", "task.yaml")


def test_a_few_slides_are_corrected_in_their_own_folder(earlier, caplog):
    def extract(slides, **options):
        return slidebench.extract(slides, "tiny.py", "slides/out", exact=True, **options)

    extract("slides")
    sheet = Path("slides/out/contact-sheet.html").read_bytes()
    write_mask("s00", 2)
    Path("masks/s00_mask.png").rename("slides/s00_mask.png")
    done = extract(sorted(Path("slides").glob("s0[01]*")), masks="slides", mask_classes=[255])
    assert [(status.slide, status.tiles) for status in done] == [("s00", 1), ("s01", 0)]
    assert "without --masks" in done[1].reason
    assert "no features this time: slides/out/tiny/s01.h5." in caplog.text
    assert Path("slides/out/contact-sheet.html").read_bytes() == sheet
    assert "2 slides" in Path("slides/out/contact-sheets/s00/contact-sheet.html").read_text()
    with pytest.raises(slidebench.UserError, match="needs a name"):
        extract("slides", masks="slides", mask_classes=[""])


@pytest.mark.parametrize(("precision", "encoded"), [(None, 2 + 6), ("int8", 6 + 6)])
def test_each_model_gets_the_tiles_that_it_lacks(precision, encoded, monkeypatch):
    """A mask adds a column of glass. A cached precision that no model gives cannot serve."""
    image = np.full((512, 1024, 3), 243, "uint8")
    image[:, :512] = tissue(512, 512)
    write_svs("a.svs", image)
    first, second = plugin("first", "x.mean((2, 3))"), plugin("second", "x.mean((2, 3)) + 0")
    slidebench.extract("a.svs", first, "out", fast=True)
    if precision:
        (entry,) = Path("cache").rglob("*.h5")
        with h5py.File(entry, "r+") as file:
            metadata = json.loads(file.attrs["facts"]) | {"precision": precision}
            file.attrs["facts"] = json.dumps(metadata)
    sizes, encode = [], TileModel.encode
    monkeypatch.setattr(
        TileModel, "encode", lambda m, tiles: sizes.append(sum(map(len, tiles))) or encode(m, tiles)
    )
    write_mask("a", 0, 1, 2, width=4, height=2, row=slice(None))
    slidebench.extract("a.svs", [first, second], "out", fast=True, masks="masks")
    one, other = (read_h5(f"out/{name}-fast/a.h5") for name in ("first", "second"))
    assert one["coords"].tolist() == [[x, y] for y in (0, 256) for x in (0, 256, 512)]
    assert one["features"] == pytest.approx(other["features"], abs=1e-2)
    assert sum(sizes) == encoded
