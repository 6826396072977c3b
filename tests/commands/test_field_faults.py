"""Faults that users of pathology tools meet, where no test of one module holds them."""

import io
import json
import os
import pickle
import re
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import cv2
import h5py
import numpy as np
import openslide
import pytest
import tifffile
import torch
from PIL import Image, ImageCms

import slidebench
from made_up import (
    damage,
    feature_cohort,
    glass,
    read_h5,
    slide_cohort,
    tissue,
    write_svs,
    write_task,
)
from odd_slides import claim, claim_in_jpeg, write_scn
from slidebench.features.formats import read_bag
from slidebench.slides.tiles import Decoding, GridTiles


def test_one_scene_from_four_scanners_gives_close_features(tiny):
    scene = tissue(540, 800)
    scene[:, 256:512] = tissue(540, 256, strength=2)
    scanners = {0.22: (1, 4, 16), 0.25: (1, 2, 4), 0.265: (1, 2, 4), 0.5: (1,)}
    for number, (mpp, levels) in enumerate(scanners.items()):
        scan = cv2.resize(scene, None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=cv2.INTER_CUBIC)
        write_svs(f"slides/{number}.svs", scan, mpp, levels)
    found = np.stack([read_h5(s.file)["features"] for s in slidebench.extract("slides", tiny, "o")])
    assert found.shape == (4, 6, 16)
    between_tiles = np.linalg.norm(found[0, 0] - found[0, 1])
    assert np.linalg.norm(found - found[0], axis=2).max() < 0.02 * between_tiles


@pytest.mark.parametrize(("levels", "side"), [((1, 2, 4), 64), ((1, 4, 16), 128)])
def test_each_pyramid_serves_its_own_nearest_level(levels, side):
    path = write_svs("a.svs", tissue(512, 512), 0.2527, levels)
    tiles = GridTiles(path, 0.2527, slidebench.Tiling(px=64, mpp=0.5))
    assert len(tiles.read(0, Decoding.REFERENCE)) == pytest.approx(side, abs=1)


def test_a_scan_at_an_offset_keeps_openslides_frame_and_its_surround_is_glass(tiny):
    image = tissue(512, 640)
    path = write_scn("a.scn", image, (1024, 256))
    assert openslide.OpenSlide(path).properties["openslide.bounds-x"] == "1024"
    (status,) = slidebench.extract(path, tiny, "out")
    corners = [[x, y] for y in (256, 512) for x in (1024, 1280, 1536)]
    assert read_h5(status.file)["coords"].tolist() == corners
    last = GridTiles(path, 0.5, slidebench.Tiling()).read(5, Decoding.DIRECT)
    assert np.abs(last[:, :128] - image[256:, 512:].astype(float)).mean() < 3
    assert (last[:, 128:] == 255).all()


@pytest.mark.parametrize("name", ["a.svs", "a.tif"])
def test_a_corrupt_tile_is_counted_in_a_slide_without_a_pyramid(name, tiny):
    image = tissue(1100, 1600)
    if name == "a.svs":
        write_svs(name, image, levels=(1,), tile=256)
    else:
        tifffile.imwrite(name, image, tile=(256, 256), compression="jpeg")
    with tifffile.TiffFile(name) as tiff:
        middle = tiff.pages[0].dataoffsets[9] + tiff.pages[0].databytecounts[9] // 2
    with Path(name).open("r+b") as file:
        file.seek(middle)
        file.write(b"\xff\xd9")  # A lenient decoder would fill the rest with grey.
    for exact in (False, True):
        (status,) = slidebench.extract(name, tiny, f"out{exact}", mpp=0.5, exact=exact)
        assert (status.tiles, status.lost_tiles) == (23, 1)
        assert [512, 256] not in read_h5(status.file)["coords"].tolist()


def test_a_file_that_is_cut_short_gets_no_filler(tiny):
    tifffile.imwrite("a.tif", tissue(1024, 1024), tile=(256, 256))
    os.truncate("a.tif", Path("a.tif").stat().st_size - 256 * 256 * 3)
    (status,) = slidebench.extract("a.tif", tiny, "out", mpp=0.5)
    assert (status.tiles, status.lost_tiles) == (15, 1)


PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.svs", {"compression": 33005}),
        ("a.svs", {"iccprofile": PROFILE}),
        ("a.tif", {"compression": "jpeg"}),
        ("a.tif", {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}}),
        ("a.tif", {"compression": "zlib", "iccprofile": PROFILE}),
    ],
    ids=["JPEG 2000", "ICC", "YCbCr TIFF", "RGB JPEG TIFF", "ICC TIFF"],
)
def test_colours_are_openslides_and_as_stored_on_every_path(name, options):
    image = tissue(512, 512)
    if name == "a.svs":
        write_svs(name, image, 0.25, levels=(1,), tile=256, **options)
    else:
        tifffile.imwrite(name, image, tile=(256, 256), **options)
    expected = np.asarray(openslide.OpenSlide(name).read_region((0, 0), 0, (512, 512)))[..., :3]
    assert np.abs(expected - image.astype(float)).mean() < 3
    tiles = GridTiles(Path(name), 0.25, slidebench.Tiling())
    assert (tiles.read(0, Decoding.REFERENCE) == expected).all()
    assert (tiles.read(0, Decoding.DIRECT) == expected).all()
    scaled = tiles.read(0, Decoding.SCALED)
    assert scaled.mean((0, 1)) == pytest.approx(expected.mean((0, 1)), abs=0.5)


def test_a_ring_of_ink_is_left_out_and_the_tumour_in_it_is_kept():
    image = glass(1280, 1280)
    cv2.circle(image, (640, 640), 500, (40, 110, 90), 200)
    image[512:768, 512:768] = tissue(256, 256)
    tiles = GridTiles(write_svs("a.svs", image), 0.5, slidebench.Tiling())
    assert tiles.coords.tolist() == [[512, 512]]


def test_coordinates_in_another_unit_than_the_tile_size_are_not_trusted():
    cells = np.mgrid[:5, :4].reshape(2, -1).T
    for step, size in {1: None, 102: 512, 512: 512}.items():
        with h5py.File("a.h5", "w") as file:
            file["features"], file["coords"] = np.ones((20, 4)), cells * step
            file["coords"].attrs["patch_size_level0"] = 512
        assert read_bag(Path("a.h5")).tile_size == size


def test_slides_that_all_embed_alike_get_a_warning(cli):
    rows = feature_cohort(4)
    line = "embed --encoder mean:f --task task.yaml --out e.h5"
    assert "alike" not in cli(line).err
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=np.ones((8, 3)))
    assert "embeds all units alike" in cli(line).err


def test_features_that_are_not_finite_in_any_type_are_never_stored():
    write_svs("a.svs", tissue(256, 256))
    Path("endless.py").write_text(
        "import torch, slidebench\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x): return x.mean((2, 3)) / 0\n"
        "SPEC = slidebench.TileEncoderSpec(name='endless', build=Model, input_px=8)\n"
    )
    (status,) = slidebench.extract("a.svs", "endless.py", "out")
    assert "not finite" in status.reason and not list(Path().rglob("*.h5"))


def test_one_bad_slide_is_left_out_for_every_encoder_and_the_summary_says_so(tiny, cli):
    rows = slide_cohort(features={"f": "feats.npz"})
    embedding = np.random.default_rng(0).normal(size=(12, 8))
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=embedding)
    write_svs("slides/s03.svs", tissue(256, 512) // 8)
    outcome = cli(f"run --encoder mean:f --encoder mean:{tiny} --task task.yaml")
    assert outcome.code == 0 and "Left out 1 (not a brightfield scan): s03" in outcome.err
    records = [json.loads(file.read_text()) for file in Path("results").rglob("result.json")]
    assert [record["excluded"] for record in records] == [{"not a brightfield scan": 1}] * 2
    assert {score["n"] for record in records for score in record["scores"]} == {11}


@pytest.mark.parametrize("reader", ["direct", "tifffile", "OpenSlide", "pre-tiled"])
def test_a_passing_read_error_leaves_nothing_in_the_cache(reader, tiny, in_readers):
    image, path = (
        tissue(1024, 1024),
        Path("slides/a.tif" if reader == "tifffile" else "slides/a.svs"),
    )
    if reader == "pre-tiled":
        Path("slides/a").mkdir(parents=True)
        for number, tile in enumerate(np.split(image[:64], 16, axis=1)):
            Image.fromarray(tile).save(f"slides/a/{number}.png")
    else:
        write_svs(path, image, tile=256)
    if reader == "tifffile":
        tifffile.imwrite(path, image, tile=(256, 256))

    def extract():
        return slidebench.extract("slides", tiny, "out", mpp=0.5, exact=reader == "OpenSlide")[0]

    in_readers(f"failing_storage({reader!r})")
    assert "Input/output error" in extract().reason
    assert not list(Path("cache").rglob("*.h5"))
    in_readers(None)
    status = extract()
    assert (status.tiles, status.lost_tiles) == (16, 0)


def test_damage_that_hides_all_tissue_is_not_a_blank_slide(tiny):
    image = glass(2048, 2048)
    image[256:512, 256:512] = tissue(256, 256)
    damage(write_svs("a.svs", image, levels=(1,), tile=256), 0, [9])
    assert "damaged image data" in slidebench.extract("a.svs", tiny, "out")[0].reason
    assert not list(Path("cache").rglob("*.h5"))


class LeavesAMark:
    def __reduce__(self):
        return os.mkdir, (str(Path("mark").absolute()),)


@pytest.mark.parametrize(
    "line",
    [
        "embed --encoder mean:pt --task task.yaml --out e.h5",
        "embed --encoder mean:npz --task task.yaml --out e.h5",
        "embed --encoder mean:bare --task task.yaml --out e.h5",
        "embed --encoder elf:f --task task.yaml --out e.h5 --weights elf=pt/slide-000a.pt",
        "embed --encoder elf:f --task task.yaml --out e.h5 --weights elf=bare.npz",
        "extract a.svs --tile-encoder tiny.py --out out --weights tiny=pt/slide-000a.pt",
    ],
)
def test_a_pickle_with_code_is_refused_as_features_or_weights(line, tiny, cli):
    feature_cohort(1)
    write_task(features={"f": "feats.npz", "pt": "pt", "npz": "x.npz", "bare": "bare.npz"})
    write_svs("a.svs", tissue(256, 256))
    Path("pt").mkdir()
    torch.save({"features": LeavesAMark()}, "pt/slide-000a.pt")
    np.savez("x.npz", slide_id=["slide-000a"], embedding=np.array([LeavesAMark()]))
    Path("bare.npz").write_bytes(pickle.dumps(LeavesAMark(), 2))
    outcome = cli(line)
    assert outcome.code == 2 and re.search("plain (tensors|arrays)", outcome.err)
    assert not Path("mark").exists()


def write_png(name, width, height):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(99))))


def write_archive(name, members, unpacked=None):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content)
        archive.filelist[-1].file_size = unpacked or archive.filelist[-1].file_size


def write_oversized_files():
    """Gives each file's name, and words of its refusal."""
    small, huge = tissue(256, 256), {"ImageWidth": 130_000, "ImageLength": 130_000}
    for name in ("wide.tif", "empty.tif", "tile.tif", "jpeg.tif", "count.tif"):
        tifffile.imwrite(name, small, tile=(256, 256), compression="jpeg", metadata=None)
    for name in ("empty.svs", "tile.svs", "jpeg.svs"):
        write_svs(name, small, levels=(1,), tile=256)
    tifffile.imwrite("strip.tif", small, metadata=None)
    claim("wide.tif", ImageWidth=3_000_000, ImageLength=1, TileWidth=3_000_000, TileLength=1)
    claim("strip.tif", RowsPerStrip=130_000, **huge)
    claim("count.tif", TileByteCounts=4_000_000_000, TileOffsets=3_000_000_000)
    for suffix in ("tif", "svs"):
        claim(f"empty.{suffix}", **huge)
        claim(f"tile.{suffix}", TileWidth=16_384, TileLength=16_384)
        claim_in_jpeg(f"jpeg.{suffix}", 60_000)
    write_png("huge.png", 100_000, 100_000)
    write_png("ready.png", 13_000, 13_000)
    with Path("long.csv").open("wb") as file:
        file.truncate(600_000_000)
    write_archive("packed.xlsx", {"xl/workbook.xml": "<a/>"}, 4_000_000_000)
    header = io.BytesIO()
    shape = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**4)}
    np.lib.format.write_array_header_1_0(header, shape)
    arrays = dict.fromkeys(["slide_id.npy", "embedding.npy"], header.getvalue())
    write_archive("packed.npz", arrays, 4_000_000_000)
    write_archive("header.npz", arrays)
    write_archive("packed.pt", {"a/data.pkl": "", "a/data/0": ""}, 4_000_000_000)
    torch.save(torch.zeros(1, 1).expand(10**6, 10**4), "view.pt")
    with h5py.File("declared.h5", "w") as file:
        file.create_dataset("features", (10**6, 10**4), "f4", chunks=True)
    Path("deep.yaml").write_text("a: " + "[" * 100_000)
    Path("aliases.yaml").write_text("a: &a [x, x]\nb: &b [*a, *a]\nc: [*b, *b]")
    Path("long.yaml").write_text("a: " + "x" * 2_000_000)
    return {
        **dict.fromkeys(["wide.tif", "strip.tif", "tile.tif", "tile.svs", "huge.png"], "too large"),
        **dict.fromkeys(["empty.tif", "empty.svs"], "holds far fewer"),
        **dict.fromkeys(["jpeg.tif", "jpeg.svs", "count.tif"], "damaged image data"),
        "ready.png": "too large for a pre-tiled image",
        **dict.fromkeys(["long.csv", "packed.xlsx", "long.yaml"], "limit"),
        **dict.fromkeys(["packed.npz", "packed.pt", "view.pt", "declared.h5"], "would unpack to"),
        "header.npz": "more than fits in memory",
        "deep.yaml": "nested more than",
        "aliases.yaml": "aliases",
    }


UNDER_A_CAP = """
import json, re, resource, sys, time
from pathlib import Path
import torch
from slidebench import Bag, Tiling, UserError
from slidebench.cohort.table import read_table
from slidebench.features.formats import read_bag
from slidebench.features.imported import FeatureArchive
from slidebench.slides.tiles import FolderTiles, GridTiles
from slidebench.specs.yaml_file import read_yaml
from slidebench_plugins.slide_encoders.abmil import Abmil

def read(path):
    if path.stem == "ready":
        return FolderTiles((path,)).read(0, "reference")
    match path.suffix:
        case ".csv" | ".xlsx": read_table(path, ["slide"])
        case ".npz": FeatureArchive("f", path)
        case ".pt" | ".h5": read_bag(path)
        case ".yaml": read_yaml(path)
        case _: GridTiles(path, 0.5, Tiling())

torch.set_num_threads(1)
used = int(re.search(r"VmData:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 400_000_000,) * 2)
found = {}
for name in sys.argv[1:]:
    started = time.process_time()
    try:
        found[name] = [repr(read(Path(name)))]
    except UserError as error:
        found[name] = [str(error)]
    found[name].append(time.process_time() - started)

model, tiles = Abmil([16], 32, 16, 0.0), torch.zeros(100_000, 16)
with torch.inference_mode():
    before, tiles[-1] = model([Bag(tiles)]), 1e4
    print(json.dumps([found, float((model([Bag(tiles)]) - before).abs().max())]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_under_a_memory_cap_oversized_files_are_refused_and_a_huge_bag_is_scored_whole():
    expected = write_oversized_files()
    output = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, *expected], timeout=120)
    found, effect_of_the_last_tile = json.loads(output)
    assert {n: text for n, (text, _) in found.items() if expected[n] not in text} == {}
    assert {name: seconds for name, (_, seconds) in found.items() if seconds > 2} == {}
    assert effect_of_the_last_tile > 1e-3
