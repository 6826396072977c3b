"""What extraction makes of slides that are damaged, or whose storage fails."""

import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import slidebench
from made_up import damage, glass, read_h5, tissue, write_svs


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
