"""CZI and VSI, and previews that must not pass for slides."""

import re
import select
import socket
import sys
from pathlib import Path

import cv2
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

import slidebench
from made_up import difference, tissue, write_table
from slidebench import SlideError, Tiling
from slidebench.slides.formats import open_slide
from slidebench.slides.slide import on_white
from slidebench.slides.tiles import Decoding, GridTiles
from vendor_files import czi_scene, write_czi, write_ets

IMAGE = tissue(384, 512)
CZI = Path("a.czi")


def whole(slide, level=0):
    return slide.read(level, 0, 0, slide.levels[level].width, slide.levels[level].height)


def shrunk(image, by):
    height, width = (side // by for side in image.shape[:2])
    part = image[: height * by, : width * by]
    return cv2.resize(part, (width, height), interpolation=cv2.INTER_AREA)


@pytest.mark.parametrize("compression", ["jpegxr", "zstd", "none"])
def test_czi_gives_the_pixels_that_were_written(compression):
    blocks = czi_scene(IMAGE, -70_001, -33, layers=(2, 4), overlap=32, S=0)
    write_czi("Gewebe ü.CZI", blocks, 0.25, compression)
    with open_slide(Path("Gewebe ü.CZI")) as slide:
        assert slide.mpp == (0.25, 0.25)
        assert [level.downsample for level in slide.levels] == [1, 2, 4]
        for level, by in enumerate((1, 2, 4)):
            assert np.array_equal(whole(slide, level), shrunk(IMAGE, by))
        assert np.array_equal(slide.read(1, 200, 100, 50, 70), shrunk(IMAGE, 2)[50:120, 100:150])
        assert (slide.read(0, 500, 0, 30, 8)[:, 12:] == 255).all()


def test_czi_scenes_lie_where_openslide_puts_them():
    blocks = czi_scene(IMAGE, -900, 40, S=0) + czi_scene(IMAGE[::-1], 1800, -100, S=1)
    write_czi(CZI, blocks, compression="zstd")
    with open_slide(CZI) as slide, openslide.OpenSlide(CZI) as other:
        theirs = on_white(other.read_region((0, 0), 0, other.dimensions))
        assert np.array_equal(whole(slide), theirs)


def test_a_czi_from_the_makers_own_writer_is_read_across_chunks():
    from pylibCZIrw import czi

    image = np.tile(IMAGE[:64], (1, 5, 1))
    with czi.create_czi(str(CZI)) as file:
        file.write(np.ascontiguousarray(image[..., ::-1]), location=(-5, 7))
    with open_slide(CZI) as slide:
        assert slide.mpp is None
        assert np.array_equal(slide.read(0, 2000, 3, 100, 50), image[3:53, 2000:2100])


def test_the_filler_of_a_czi_scene_is_white_and_hides_no_other_scene():
    small = tissue(128, 128, seed=1)
    blocks = czi_scene(small, 320, 64, S=0)
    blocks += czi_scene(IMAGE, layers=(2, 4), unscanned=[(256, 0)], S=1)
    write_czi(CZI, blocks)
    expected = IMAGE.copy()
    expected[:256, 256:] = 255
    expected[64:192, 320:448] = small
    with open_slide(CZI) as slide:
        for level, by in enumerate((1, 2, 4)):
            assert np.array_equal(whole(slide, level), shrunk(expected, by))


@pytest.mark.parametrize("layers", [(2, 4), (3, 9)])
def test_czi_subblocks_that_are_a_little_off_their_scale_leave_no_holes(layers):
    image = cv2.resize(tissue(40, 40), (311, 301))
    write_czi(CZI, czi_scene(image, 5, -3, layers, frame=64))
    with open_slide(CZI) as slide:
        assert [level.downsample for level in slide.levels] == [1, *layers]
        for level, by in enumerate(layers, 1):
            assert whole(slide, level).min(axis=2).max() < 255
            assert difference(whole(slide, level), shrunk(image, by)) < 3


@pytest.mark.parametrize(("bits", "stated"), [(16, 16), (14, 14), (12, None), (12, 16)])
def test_48_bit_czi_gives_its_8_bit_colours(bits, stated):
    deep = np.rint(IMAGE[:99, :99] * ((2**bits - 1) / 255)).astype("uint16")
    about = f"<ComponentBitCount>{stated}</ComponentBitCount>" if stated else ""
    write_czi(CZI, czi_scene(deep), about=about)
    with open_slide(CZI) as slide:
        assert np.array_equal(whole(slide), IMAGE[:99, :99])


def test_czi_gives_the_middle_of_a_z_stack_and_its_colour_channel():
    planes = [tissue(64, 64, seed) for seed in range(3)]
    blocks = [block for z in range(3) for block in czi_scene(planes[z], C=1, Z=z + 2)]
    write_czi(CZI, blocks + czi_scene(planes[0][..., 0], C=0, Z=3))
    with open_slide(CZI) as slide:
        assert np.array_equal(whole(slide), planes[1])


def test_fluorescence_czi_is_refused():
    channel = "<Channel><ContrastMethod>Fluorescence</ContrastMethod></Channel>"
    about, bright = f"<Dimensions><Channels>{channel}</Channels></Dimensions>", IMAGE[:64, :64]
    dark = np.full_like(bright, 6)
    dark[::8, ::8] = 20, 250, 20
    for image in (bright[..., 0], dark):
        write_czi(CZI, czi_scene(image), about=about)
        with pytest.raises(SlideError, match=r"not a brightfield scan.*fluorescence"):
            open_slide(CZI)
    write_czi(CZI, czi_scene(bright), about=about)
    with open_slide(CZI) as slide:
        assert np.array_equal(whole(slide), bright)


def test_a_damaged_czi_subblock_costs_its_tiles_and_a_cut_file_is_refused():
    offset, length = write_czi(CZI, czi_scene(IMAGE[:256], frame=128, layers=(2,)))[5]
    content = bytearray(CZI.read_bytes())
    content[offset : offset + length] = bytes(length)
    CZI.write_bytes(content)
    coords = np.array([(x, y) for y in (0, 128) for x in range(0, 512, 128)])
    tiles = GridTiles(CZI, 0.5, Tiling(px=128), coords=coords)
    assert [i for i in range(8) if tiles.read(i, Decoding.DIRECT) is None] == [5]
    CZI.write_bytes(content[: len(content) // 2])
    with pytest.raises(SlideError, match="unreadable file: it is cut short"):
        open_slide(CZI)


@pytest.mark.parametrize("compression", ["jpegxr", "none"])
def test_neighbouring_tiles_of_a_czi_share_one_decoding(compression):
    ((offset, length),) = write_czi(CZI, czi_scene(IMAGE, frame=512), compression=compression)
    with open_slide(CZI) as slide:
        slide.read(0, 0, 0, 64, 64)
        with CZI.open("r+b") as file:
            file.seek(offset)
            file.write(bytes(length))
        assert np.array_equal(slide.read(0, 300, 300, 64, 64), IMAGE[300:364, 300:364])


def test_a_czi_path_that_looks_like_an_address_is_a_local_file():
    with socket.create_server(("127.0.0.1", 0)) as server:
        path = Path(f"http://127.0.0.1:{server.getsockname()[1]}/a.czi")
        write_czi(path, czi_scene(IMAGE[:32, :32]))
        with open_slide(path) as slide:
            assert np.array_equal(whole(slide), IMAGE[:32, :32])
        assert select.select([server], [], [], 0)[0] == []


def test_a_real_czi(shared):
    path = shared / "vendor/RGB-8bit.czi"
    with open_slide(path) as slide:
        assert slide.mpp == pytest.approx((1.0833333, 1.0833333))
        pixels = whole(slide)
    assert pixels.shape == (624, 924, 3)
    assert pixels[..., ::-1].tobytes() in path.read_bytes()  # It is stored as plain BGR.


def test_crc_msi_runs_on_slides_as_surgen_gives_them(tiny):
    Path("surgen").mkdir()
    for number, part in enumerate(("train", "validate", "test")):
        cases = range(1 + 4 * number, 5 + 4 * number)
        tables = {
            f"SR386_msi_{part}": [f"SR386_40X_HE_T{case}" for case in cases],
            f"SR1482_{part}_msi": [f"SR1482_40X_HE_T{case:03}_01" for case in cases[:2]],
        }
        for table, ids in tables.items():
            rows = [
                {"case_id": i, "slide_id": "slide_0", "label": n % 2} for n, i in enumerate(ids)
            ]
            write_table(rows, f"surgen/{table}.csv")
            for seed, row in enumerate(rows, 10 * number + 100 * len(table)):
                name = re.sub(r"T(\d+)$", lambda n: f"T{n[1]:0>3}_01", row["case_id"])
                image = tissue(160, 160, seed, 0.7 + 0.6 * row["label"])
                blocks = czi_scene(image, -9000, 500, layers=(2, 4), S=0)
                write_czi(f"surgen/slides/{name}.czi", blocks, mpp=0.1112)
    (record,) = slidebench.run(f"mean:{tiny}@32px", "crc_msi", data=".").records
    scores = [score.plain() for score in record.scores]
    assert {s["cohort"]: s["n"] for s in scores} == {"development": 12, "SR1482": 6}
    assert {s["value"] for s in scores if s["metric"] == "auroc"} == {1}


@pytest.fixture
def vsi(shared):
    """A real container, which lists two scanned regions, with made-up data for them."""
    pytest.importorskip("slideio")
    Path("a.vsi").symlink_to(shared / "vendor/Image_Mouse13_PB_H7.vsi")
    write_ets("_a_/stack1/frame_t.ets", (16045, 7598), (0, 0, 0))  # The overview.
    write_ets("_a_/stack10001/frame_t.ets", (12758, 12757), (200, 100, 50))
    write_ets("_a_/stack10004/frame_t.ets", (12151, 12757), (50, 100, 200))
    return Path("a.vsi")


def test_vsi_gives_every_scanned_region_and_not_the_overview(vsi):
    with open_slide(vsi) as slide:
        assert slide.mpp == pytest.approx((0.1716, 0.1716), abs=1e-4)
        (*corner, _, _), (left, top, _, _) = slide.scenes
        assert corner == [0, 0] and (left, top) == (13312, 0)
        for level in (0, 3):
            first = slide.read(level, 0, 0, 600, 8)
            second = slide.read(level, left - (16 << level), 0, 32, 8)
            assert first[4, 4] == pytest.approx((50, 100, 200), abs=3)
            assert second[4, 20] == pytest.approx((200, 100, 50), abs=3)
            assert (first[:, 530:] == 255).all() and (second[:, :16] == 255).all()


def test_a_vsi_that_lacks_a_region_is_refused(vsi):
    data = Path("_a_/stack10004/frame_t.ets")
    data.write_bytes(data.read_bytes()[:2000])
    with pytest.raises(SlideError, match=r"slide data missing.* 1 of its 2"):
        open_slide(vsi)


def test_an_uncompressed_vsi_is_refused_rather_than_read_as_blank(vsi):
    with Path("_a_/stack10004/frame_t.ets").open("r+b") as file:
        file.seek(84)  # The code of its compression.
        file.write(bytes(4))
    with pytest.raises(SlideError, match="Uncompressed, so convert"):
        open_slide(vsi)


@pytest.mark.parametrize(("name", "library"), [("a.vsi", "slideio"), ("a.czi", "pylibCZIrw")])
def test_a_missing_library_is_named(name, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    write_ets("_a_/stack1/frame_t.ets", (600, 600), (0, 0, 0), levels=1)
    Path(name).touch()
    with pytest.raises(SlideError, match=f"no reader.*pip install {library}"):
        open_slide(Path(name))


@pytest.mark.parametrize("content", ["jpeg", "tiff", "tiled tiff"])
def test_a_preview_under_a_scanners_suffix_is_never_read(content):
    reasons = dict.fromkeys((".mrxs", ".vsi"), "slide data missing")
    reasons |= dict.fromkeys((".scn", ".bif", ".ndpi", ".vms", ".czi", ".dcm"), "unreadable file")
    reasons |= dict.fromkeys((".kfb", ".isyntax", ".unknown"), "no reader")
    for suffix, reason in reasons.items():
        if content == "jpeg":
            Image.fromarray(IMAGE[:64]).save(f"a{suffix}", "JPEG")
        else:
            tifffile.imwrite(f"a{suffix}", IMAGE[:64], tile=None if content == "tiff" else (32, 32))
        with pytest.raises(SlideError, match=reason):
            open_slide(Path(f"a{suffix}"))


def test_a_vms_without_its_images_is_refused():
    keys = "NoLayers=1\nNoJpegColumns=1\nNoJpegRows=1\nImageFile=a.jpg\nMapFile=a_map.jpg\n"
    Path("a.vms").write_text(f"[Virtual Microscope Specimen]\n{keys}")
    Image.fromarray(IMAGE[:64]).save("a_map.jpg")
    with pytest.raises(SlideError, match=r"unreadable file.*a\.jpg"):
        open_slide(Path("a.vms"))
