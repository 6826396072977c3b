"""One arithmetic: a tile's features depend on nothing but the tile, the model and the mode."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import slidebench
from devices import DEVICES
from made_up import (
    cosine,
    feature_cohort,
    read_h5,
    slide_cohort,
    tissue,
    write_svs,
    write_table,
    write_task,
)
from slidebench.extraction import tile_model
from slidebench.extraction.slide_job import spread
from slidebench.features import slide_model
from slidebench.models.device import agrees
from slidebench.slides.tiles import Decoding
from tile_plugins import NETWORK, STEADY, features, plugin


@pytest.fixture
def net():
    """A tile encoder with layers that half precision and int8 would round."""
    torch.manual_seed(0)
    layers = {"patches": torch.nn.Conv2d(3, 64, 4, 4), "mix": torch.nn.Linear(64, 64)}
    save_file(torch.nn.ModuleDict(layers).state_dict(), "net.safetensors")
    Path("net.py").write_text(NETWORK.format(output=STEADY))
    return "net.py"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fast", [False, True])
def test_a_tile_has_the_same_features_in_any_slide_and_beside_any_encoder(
    fast, device, net, monkeypatch
):
    corner = tissue(256, 384)
    tiling = "@64px"  # A tile is 128 stored pixels, so it could be decoded at half size.
    for name, repeats in {"small": (1, 1, 1), "large": (8, 6, 1)}.items():
        write_svs(f"{name}.svs", np.tile(corner, repeats), 0.25, levels=(1,), tile=128)
    touchy = plugin("touchy", "x.diff().diff().flatten(1)[:, :999]")

    def corner_features(cache, slides, encoders):
        monkeypatch.setenv("SLIDEBENCH_CACHE", cache)
        encoders = [encoder + tiling for encoder in encoders]
        done = slidebench.extract(slides, encoders, cache, fast=fast, device=device)
        for bag in (read_h5(s.file) for s in done if s.tile_encoder.startswith("net")):
            assert len(bag["coords"]) in (6, 288)
            yield bag["features"][(bag["coords"] < (384, 256)).all(1)]

    expected, *others = (
        *corner_features("first", "small.svs", [net]),
        *corner_features("second", "large.svs", [net]),
        *corner_features("third", ["large.svs", "small.svs"], [touchy, net]),
    )
    assert len(np.unique(expected, axis=0)) == 6 and len(others) == 3
    assert all(np.array_equal(found, expected) for found in others)


def test_only_fast_decodes_at_a_reduced_size_and_it_has_its_own_cache_and_names(tiny, reads, cli):
    rows = slide_cohort(8)
    for seed, row in enumerate(rows):
        write_svs(f"slides/{row['slide']}.svs", tissue(512, 512, seed), 0.25)
    line = "run --encoder mean:tiny.py --task task.yaml"
    assert cli(line).code == 0 and reads == [Decoding.DIRECT] * 8
    outcome = cli(line, "--fast")
    assert reads[8:] == [Decoding.SCALED] * 8
    assert "mean:tiny[fast]" in outcome.out and "cosine to its exact features of" in outcome.err
    (file,) = Path("results").glob("*/*/linear-seed0-fast/result.json")
    record = json.loads(file.read_text())
    assert record["command"][-1] == "--fast" and record["features"][0]["decoding"] == "scaled"
    assert set(slidebench.leaderboard("results").scores.encoder) == {"mean:tiny", "mean:tiny[fast]"}
    assert cli("extract slides --tile-encoder tiny.py --out out --fast").code == 0
    assert len(list(Path("out/tiny-fast").iterdir())) == 8 and len(reads) == 16
    assert "opposites" in cli(line, "--fast", "--exact").err


def age(entries, **metadata):
    """Makes cache entries look like an earlier release's, with features that give them away."""
    for entry in entries:
        with h5py.File(entry, "r+") as file:
            stored = json.loads(file.attrs["facts"]) | metadata
            stored.pop("format", None)
            file.attrs["facts"] = json.dumps(stored)
            file["features"][...] = file["features"][()] + 1
        entry.rename(entry.with_stem(entry.stem.partition("-")[0]))


def entries():
    return sorted(Path("cache").glob("v1/features/*/*.h5"))


def run(**options):
    return slidebench.run("mean:tiny.py", "task.yaml", **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("metadata", "count"),
    [({"precision": "int8"}, 3), ({"decoding": "scaled"}, 12), ({"precision": "float16"}, 6)],
)
def test_odd_entries_are_encoded_again_or_serve_with_a_note(metadata, count, tiny, reads):
    slide_cohort()
    clean = run()
    expected, (made,) = clean.predictions, clean.records[0].features
    age(entries()[:count], **metadata)
    shutil.move("slides", "away")
    (mixed,) = run().records
    assert any("serve as they are" in note for note in mixed.notes)
    odd = [f.slides for f in mixed.features if metadata.items() <= f.model_dump().items()]
    assert odd == [count] and sum(f.slides for f in mixed.features) == 12

    shutil.move("away", "slides")
    assert slidebench.dry_run("mean:tiny.py", "task.yaml").tasks[0].extraction[0].missing_slides
    reads.clear()
    mended = run()
    assert len(reads) == 2 * count
    # Lossy entries make way, and sound ones may serve another cohort.
    assert len(entries()) == 12 + (count if "float16" in metadata.values() else 0)
    # The embeddings and fits of the mixed features are in the cache too, and must not be used.
    assert mended.predictions.equals(expected)
    (stated,) = mended.records[0].features
    assert (stated.precision, stated.decoding, stated.slides) == (made.precision, "direct", 12)
    assert not any("serve as they are" in note for note in mended.records[0].notes)


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_cpu_adds_a_few_slides_to_a_gpus_cohort_in_the_gpus_precision(has_moved, tiny):
    slide_cohort()
    run()
    first, *others = entries()
    expected = read_h5(first)["features"].astype(float)
    first.unlink()
    age(others, precision="float16")
    others = entries()
    before = [entry.read_bytes() for entry in others]
    if has_moved:
        shutil.move("slides", "moved")
        write_task(slides="moved", split={"folds": 2})
    (made,) = run().records[0].features
    assert (made.precision, made.slides) == ("float16", 12)
    assert before == [entry.read_bytes() for entry in others]
    (first,) = (entry for entry in entries() if entry.stem.endswith("-float16"))
    assert cosine(read_h5(first)["features"].astype(float), expected).min() > 0.9999


def test_the_few_slides_that_a_cpu_made_follow_the_many_that_a_gpu_did(tiny, reads):
    slide_cohort()
    run()
    age(entries()[3:], precision="float16")
    reads.clear()
    (made,) = run().records[0].features
    assert (made.precision, made.slides, len(reads)) == ("float16", 12, 6)


def test_a_few_cached_slides_follow_the_many_that_are_new(tiny):
    rows = slide_cohort()
    slidebench.extract([f"slides/{row['slide']}.svs" for row in rows[:2]], tiny, "out")
    age(entries(), precision="float16")
    (made,) = run().records[0].features
    assert made.precision != "float16" and made.slides == 12


def test_cohorts_that_share_slides_keep_their_own_precisions(tiny, reads):
    rows = slide_cohort(16)
    for name, own in {"a": rows[:12], "b": rows[8:]}.items():
        write_table(own, f"{name}.csv")
        write_task(f"{name}.yaml", table=f"{name}.csv", slides="slides", split={"folds": 2})
    slidebench.run("mean:tiny.py", "a.yaml", device="cpu")
    age(entries(), precision="float16")

    def run_both():
        results = slidebench.run("mean:tiny.py", ["b.yaml", "a.yaml"], device="cpu")
        return [[(made.precision, made.slides) for made in r.features] for r in results.records]

    slidebench.extract([f"slides/{row['slide']}.svs" for row in rows[12:]], tiny, "o", device="cpu")
    ((own, _),), in_a = first = run_both()
    assert own != "float16" and in_a == [("float16", 12)]
    reads.clear()
    assert run_both() == first and not reads


def test_a_result_of_several_decodings_and_formats_reopens_after_a_prune(tiny, cli):
    slide_cohort(8)
    write_svs("slides/s00.svs", tissue(512, 1024), 0.25)
    run(fast=True)
    age(entries()[:3])
    sizes = {"epochs": 1, "min_batches": 1}
    results = slidebench.run("elf-scratch:tiny.py", "task.yaml", fast=True, options=sizes)
    assert {made.decoding for made in results.records[0].features} == {"direct", "scaled"}
    assert cli("cache prune --name", "tiny (fast)").code == 0 and not entries()
    assert len(slidebench.heatmap(results.folders[0], "s00", overlap=0).tiles.scores) == 2


def test_emulated_half_precision_rounds_as_autocast_does():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 64).requires_grad_(False), torch.randn(50, 64)
    exact, expected = layer(x), layer.half()(x.half()).float()
    tile_model._emulate(layer, torch.float16)
    assert (layer(x) - expected).norm() < 0.1 * (exact - expected).norm()


@pytest.fixture
def half_precision(monkeypatch, caplog):
    monkeypatch.setattr(tile_model, "half_types", lambda *_: [torch.float16])
    caplog.set_level("INFO", "slidebench")


EYE = "torch.eye(3, device=x.device)"


@pytest.mark.parametrize(
    "where", ["1", "(x.std((2, 3)).amax(1, True) < 0.05)"], ids=["all", "real"]
)
def test_a_model_that_half_precision_spoils_falls_back(where, half_precision, caplog):
    write_svs("a.svs", np.full((256, 768, 3), (200, 100, 150), "uint8"))
    offset = f"30_000 * {where}"
    encoder = plugin("touchy", f"((x.mean((2, 3)) + {offset}) @ {EYE}).float() - {offset}")
    found = features(encoder)
    assert "s in float32" in caplog.text
    assert cosine(found, features(encoder, exact=True)).min() > 0.9999


def test_a_tile_that_overflows_is_redone_in_float32_and_changes_no_other(half_precision, caplog):
    image = tissue(256, 256 * 6)
    write_svs("b.svs", image, tile=256)
    image[:, :256] = 200, 100, 150
    write_svs("a.svs", image, tile=256)
    gain = "(1 + 1e6 * (x.std((2, 3)).amax(1, True) < 0.05))"
    encoder = plugin("big", f"(x.mean((2, 3)) * {gain}) @ {EYE}")
    found, without = features(encoder), features(encoder, "b.svs")
    assert "s in float32" not in caplog.text
    exact = features(encoder, exact=True)
    assert np.abs(exact[0]).max() > 65_504 and found[0] == pytest.approx(exact[0], rel=1e-3)
    assert np.array_equal(found[1:], without[1:])


def test_the_tiles_that_are_checked_come_from_all_over():
    assert all(len(set(axis)) >= 6 for axis in np.divmod(spread(8, 256), 16))
    assert spread(8, 3) == [0, 1, 2] and spread(8, 0) == []


@pytest.mark.parametrize(("width", "columns"), [(768, None), (128, (0, 64))])
def test_each_half_of_a_wide_output_and_the_kept_columns_must_agree(width, columns):
    reference = np.hstack([np.ones((8, width // 2)), np.full((8, width // 2), 100.0)])
    spoiled = reference.copy()
    spoiled[:, :10] = 0
    assert cosine(spoiled, reference).min() > 0.9999
    assert not agrees(spoiled, reference, columns=columns)


POOLER = """
import slidebench, torch
class Model(torch.nn.Module):
    def __init__(self, widths):
        super().__init__()
    def forward(self, bags):
        x = bags[0].features
        return ((x + {offset}) @ torch.eye(8, device=x.device)).float().mean(0) - {offset}
SPEC = slidebench.SlideEncoderSpec(name="pooler", build=Model)
"""


@pytest.mark.parametrize(("offset", "expected"), [(0, "float16"), (3000, "float32")])
def test_a_slide_encoder_has_one_precision_that_its_output_allows(offset, expected, monkeypatch):
    Path("pooler.py").write_text(POOLER.format(offset=offset))
    vectors = np.random.default_rng(0).normal(size=(20, 8)).astype("float32")
    vectors[1] *= 1e6
    np.savez("f.npz", slide_id=[f"s{i}" for i in range(20)], embedding=vectors)
    write_task(features={"f": "f.npz"}, split={"folds": 2})
    rows = [{"slide": f"s{i}", "patient": f"p{i}", "label": i % 2} for i in range(20)]
    write_table(rows[10:])
    slidebench.embed("pooler.py:f", "task.yaml")  # Half of the cohort is cached in float32.
    write_table(rows)
    monkeypatch.setattr(slide_model, "_gains_from_half", lambda *_: True)
    assert slidebench.run("pooler.py:f", "task.yaml").records[0].embedding_precision == expected
    found = slidebench.embed("pooler.py:f", "task.yaml")
    wanted = vectors[[int(unit[1:]) for unit in found.ids]]
    exact = slidebench.embed("pooler.py:f", "task.yaml", exact=True).embeddings
    assert found.embeddings == pytest.approx(wanted, rel=1e-3, abs=1e-3)
    assert (found.embeddings != exact).any(1).sum() == (19 if expected == "float16" else 0)


def test_workers_and_not_the_driver_bring_embeddings_into_one_precision(monkeypatch):
    worker_only = f"""
import os
from slidebench.features import slide_model
slide_model._gains_from_half = lambda *_: os.getpid() != {os.getpid()}
"""
    monkeypatch.setattr(slide_model, "_gains_from_half", None)  # So that it is put back.
    Path("pooler.py").write_text(POOLER.format(offset=0) + worker_only)
    rows = feature_cohort(6)
    write_table(rows[:4])
    slidebench.embed("pooler.py:f", "task.yaml")
    write_table(rows)
    with monkeypatch.context() as driver:
        driver.setattr(slide_model, "SlideModel", None)
        slidebench.embed("pooler.py:f", "task.yaml", "e.h5", cluster="local:1")
    with h5py.File("e.h5") as file:
        assert file.attrs["precision"] == "float16"
