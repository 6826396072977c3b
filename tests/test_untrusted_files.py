"""Files that hold code, or that claim more memory than there is, are refused by every reader."""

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

import h5py
import numpy as np
import pytest
import tifffile
import torch

from made_up import (
    feature_cohort,
    tissue,
    write_svs,
    write_task,
)
from odd_slides import claim, claim_in_jpeg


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
from slidebench.features.imported import open_features
from slidebench.slides.tiles import FolderTiles, GridTiles
from slidebench.specs.yaml_file import read_yaml
from slidebench_plugins.slide_encoders.abmil import Abmil

def read(path):
    if path.stem == "ready":
        return FolderTiles((path,)).read(0, "reference")
    match path.suffix:
        case ".csv" | ".xlsx": read_table(path, ["slide"])
        case ".npz": open_features("f", path, None)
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
