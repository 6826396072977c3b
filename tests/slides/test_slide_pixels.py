"""Scenes, padded levels, resolutions and colour spaces. `reading` must be empty just where the
first release gave the same pixels or refused the file."""

import io
import zlib
from functools import cache
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from made_up import damage, difference, glass, tissue
from odd_slides import claim, philips_description, write_dicom
from slidebench import Tiling
from slidebench.errors import SlideError
from slidebench.slides.formats import open_slide
from slidebench.slides.overview import read_overview
from slidebench.slides.resolution import choose_mpp
from slidebench.slides.slide import StoredLevel, without_padding
from slidebench.slides.tiles import Decoding, GridTiles

picture = cache(tissue)
A, B = picture(256, 384), picture(192, 256, 1)
TILED = {"tile": (64, 64), "photometric": "rgb"}


def reduced(image, factor):
    size = image.shape[1] // factor, image.shape[0] // factor
    whole = image[: size[1] * factor, : size[0] * factor]
    return cv2.resize(whole, size, interpolation=cv2.INTER_AREA)


def padded(image, factor, tile=64):
    small = reduced(image, factor)
    return np.pad(small, [(0, -side % tile) for side in small.shape[:2]] + [(0, 0)])


def tags(mpp):
    return {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"} if mpp else {}


def series(image, mpp=0.5, name=None, at=None, levels=(), **options):
    metadata = {"axes": "YXS"} | ({"Name": name} if name else {})
    metadata |= {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
    metadata |= {"Plane": {"PositionX": at[0], "PositionY": at[1]}} if at else {}
    return image, levels, metadata | options.pop("metadata", {}), TILED | options


def write_ome(*images):
    with tifffile.TiffWriter("a.ome.tif") as writer:
        for image, levels, metadata, options in images:
            writer.write(image, subifds=len(levels), metadata=metadata, **options)
            for level in levels:
                writer.write(level, subfiletype=1, **options)
    return Path("a.ome.tif")


def write_pages(*pages, path="a.tif"):
    with tifffile.TiffWriter(path) as writer:
        for image, options in pages:
            writer.write(image, **{"metadata": None} | TILED | options)
    return Path(path)


def assert_reads(path, images, reading, within=0.0):
    with open_slide(Path(path)) as slide:
        full = slide.levels[0]
        boxes = getattr(slide, "scenes", ()) or [(0, 0, full.width, full.height)]
        assert [box[:1:-1] for box in boxes] == [image.shape[:2] for image in images]
        for box, image in zip(boxes, images, strict=True):
            for shrink in (None, 1):
                assert difference(slide.read_level(0, *box, shrink), image) <= within
        assert slide.reading == reading
        return slide


WIDE = picture(128, 640, 2)


@pytest.mark.parametrize(
    ("images", "scenes", "reading"),
    [
        ([series(A), series(B)], [A, B], "scenes"),
        ([series(A), series(A)], [A, A], "scenes"),
        ([series(A), series(picture(128, 192, 3))], [A, picture(128, 192, 3)], "scenes"),
        (
            [series(A, None), series(B, None), series(WIDE, None, "x.czi macro image")],
            [A, B],
            "scenes",
        ),
        ([series(WIDE, 3.4), series(A)], [A], "scenes"),
        ([series(WIDE, None), series(A)], [A], "scenes"),
        ([series(WIDE, 0.5, "a.vsi - Overview"), series(A, 0.5, "label.vsi - 20x")], [A], "scenes"),
        ([series(picture(256, 640, 4), 9), series(A, None)], [A], "scenes"),
        ([series(A, name="macrophages"), series(B, name="label image")], [A], ""),
        ([series(A, 0.25, levels=[reduced(A, 2)]), series(reduced(A, 2)[2:], 0.5)], [A], ""),
        ([series(A), series(B, 0.25)], [A], ""),
        ([series(A, at=(0, 0)), series(B, 0.25, at=(20, 20))], [A], ""),
        ([series(A, at=(0, 0)), series(B, 0.25, at=(900, 0))], [A, reduced(B, 2)], "scenes"),
        ([series(A), series(WIDE[..., 0], photometric=1, metadata={"axes": "YX"})], [A], ""),
    ],
    ids=[
        "two",
        "twins",
        "half the size",
        "no sizes",
        "wide overview",
        "wide and no size",
        "named overview",
        "scan with no size",
        "label",
        "rescanned",
        "detail",
        "detail inside",
        "elsewhere at 40x",
        "mask",
    ],
)
def test_the_scenes_of_the_scan_are_read_and_nothing_else(images, scenes, reading):
    assert_reads(write_ome(*images), scenes, reading)


@pytest.mark.parametrize("mpp", [lambda f: 0.5, lambda f: None, lambda f: 0.5 * f])
def test_flattened_pyramids_are_levels(mpp):
    other = picture(256, 384, 5)
    images = [
        series(reduced(image, f), 0.5 if f == 1 else mpp(f))
        for f in (1, 2, 4)
        for image in (A, other)
    ]
    with open_slide(assert_reads(write_ome(*images), [A, other], "scenes").path) as slide:
        assert (slide.read(2, *slide.scenes[1][:2], 96, 64) == reduced(other, 4)).all()
    assert len(assert_reads(write_ome(*images[::2]), [A], "levels").levels) == 3


@pytest.mark.parametrize(
    ("pages", "scenes", "reading"),
    [
        ([(A, {}), (B, {})], [A, B], "scenes"),
        ([(A, {}), (picture(256, 384, 5), {})], [A, picture(256, 384, 5)], ""),
        ([(A, {}), (picture(128, 192, 3), {})], [A, picture(128, 192, 3)], "scenes"),
        ([(A, {}), (reduced(A, 2), {}), (reduced(A, 8), {})], [A], ""),
        ([(A, {}), (B, {"tile": None}), (reduced(A, 8), {"tile": None})], [A], ""),
        ([(A, {}), (WIDE, {"description": "Macro"})], [A], "scenes"),
        ([(cv2.blur(A, (5, 5)), {}), (A, {}), (cv2.blur(A, (9, 9)), {})], [A], ""),
    ],
    ids=["two", "one size", "half the size", "pyramid", "label", "macro", "focal planes"],
)
@pytest.mark.parametrize("mpp", [0.5, None])
def test_the_pages_of_a_plain_tiff(pages, scenes, reading, mpp):
    path = write_pages(*[(image, options | tags(mpp)) for image, options in pages])
    assert_reads(path, scenes, reading)


@pytest.mark.parametrize(
    ("positions", "corners"),
    [
        ([(-900, 50), (-1500, 100)], [(1200, 0), (0, 100)]),
        ([(0, 0), (170, 0)], [(0, 0), (404, 32)]),
        ([(0, 0), (0, 0)], [(0, 0), (2048, 0)]),
        ([(0, 0), (60_000, 20_000)], [(0, 0), (2048, 0)]),
        ([(0, 0), None], [(0, 0), (2048, 0)]),
    ],
    ids=["corners", "centres", "overlapping", "far apart", "one missing"],
)
def test_scenes_lie_at_their_stage_positions_where_those_are_sane(positions, corners):
    with open_slide(write_ome(series(A, at=positions[0]), series(B, at=positions[1]))) as slide:
        full = slide.levels[0]
        expected = np.full((full.height, full.width, 3), 255, "uint8")
        for (x, y), image in zip(corners, (A, B), strict=True):
            expected[y : y + len(image), x : x + image.shape[1]] = image
        assert np.array_equal(slide.read(0, 0, 0, full.width, full.height), expected)


def test_an_empty_canvas_is_never_read_at_full_size(monkeypatch):
    path = write_ome(series(A, at=(0, 0)), series(B, at=(16_000, 800)))
    with open_slide(path) as slide:
        areas, read = [], slide.read_level
        monkeypatch.setattr(slide, "read_level", lambda *a: areas.append(a[3] * a[4]) or read(*a))
        overview, _ = read_overview(slide, 0.5)
    assert sum(areas) < 1.1 * overview[..., 0].size
    assert difference(overview[100:, 2000:], reduced(B, 16)) < 1


def test_jpeg_tiles_of_a_scene_are_decoded_directly_and_a_damaged_one_is_lost():
    path = write_ome(*[series(image, 0.25, compression="jpeg") for image in (A, B)])
    damage(path, 1, [0])
    coords = np.array([[2048, 0], [2112, 64]])
    tiles = GridTiles(path, 0.25, Tiling(px=32, mpp=0.5), coords=coords)
    assert tiles.read(0, Decoding.DIRECT) is None
    assert difference(tiles.read(1, Decoding.SCALED), reduced(B[64:128, 64:128], 2)) < 3


LONG = picture(576, 832)


def write_padded(kind, factors):
    levels = [(padded(LONG, factor), 0.5 * factor) for factor in factors]
    if kind == "dicom":
        write_dicom("other.dcm", levels[1][0], 0.9, series=2)
        return min(write_dicom(f"{mpp}.dcm", image, mpp) for image, mpp in levels)
    if kind == "ome":
        return write_ome(series(LONG, levels=[image for image, _ in levels[1:]]))
    options = {"description": "Aperio\n|MPP = 0.5"} if kind == "aperio" else {}
    if kind == "philips":
        description = philips_description([mpp for _, mpp in levels])
        options = {"description": description, "software": "Philips DP v1.0"}
    pages = [
        (image, options | tags(mpp if "tags" in kind else 0.5) | {"subfiletype": int(mpp > 0.5)})
        for image, mpp in levels
    ]
    return write_pages(*pages, path="a.svs" if kind in ("aperio", "tags in svs") else "a.tif")


@pytest.mark.parametrize(
    ("kind", "factors", "reading"),
    [
        ("dicom", (1, 2, 4), "spacing"),
        ("dicom", (1, 3), "spacing"),
        ("ome", (1, 2, 4, 8), "spacing"),
        ("ome", (1, 4, 16), "spacing"),
        ("philips", (1, 2, 4), ""),
        ("aperio", (1, 4), "spacing"),
        ("tags in svs", (1, 3), "spacing"),
        ("tags", (1, 3), "levels"),
        ("plain", (1, 2, 4), "levels"),
    ],
)
def test_padded_levels_have_their_true_scale(kind, factors, reading):
    with open_slide(write_padded(kind, factors)) as slide:
        assert [level.downsample for level in slide.levels] == list(factors)
        assert slide.reading == reading
        for level, factor in enumerate(factors):
            side = 96 // factor
            expected = reduced(LONG[480:, 720:816], factor)
            assert difference(slide.read_level(level, 720, 480, side, side, 1), expected) < 1


def test_the_padding_of_a_philips_scan_is_explained_without_its_spacing():
    """These sizes give the wrong factors that OpenSlide was reported to find for a real scan."""
    tiles = [(102, 54), (52, 28), (26, 14), (14, 8), (8, 4), (4, 2), (2, 2)]
    stored = [StoredLevel(1024 * across, 1024 * down, (1024, 1024)) for across, down in tiles]
    assert [level.downsample for level in without_padding(stored)] == [1, 2, 4, 8, 16, 32, 64]


@pytest.mark.parametrize(
    "sizes",
    [
        [(4096, 2048), (1024, 512)],
        [(4099, 2049), (1024, 512)],
        [(3072, 1536), (1024, 512)],
        [(7680, 3840), (5120, 2560)],
        [(4000, 3000), (1000, 750)],
    ],
)
@pytest.mark.parametrize("spacing", [None, (0.499, 0.499)])
def test_levels_that_are_not_padded_keep_the_ratio_of_their_sizes(sizes, spacing):
    (width, height), (columns, rows) = sizes
    levels = without_padding([StoredLevel(*size, (256, 256), spacing) for size in sizes])
    assert levels[1].downsample == (width / columns + height / rows) / 2


def test_a_dicom_slide_that_is_not_padded_keeps_its_key():
    write_dicom("1.dcm", reduced(A, 2), 1)
    assert_reads(write_dicom("0.dcm", A, 0.499), [A], "")


@pytest.mark.parametrize("mpp", [0.025, 0.05, 264.6, 250_000])
def test_an_impossible_resolution_gives_way_to_a_stated_one(mpp):
    with open_slide(write_ome(series(WIDE, 8 * mpp), series(A, mpp))) as slide:
        with pytest.raises(SlideError, match=r"implausible resolution.*--mpp"):
            choose_mpp(slide.mpp, None)
        assert choose_mpp(slide.mpp, 0.25) == 0.25 and slide.levels[0].width == 384
    assert choose_mpp((0.1, 0.1), 0.25) == 0.1


@pytest.mark.parametrize(
    ("unit", "mpp"), [("micron", 0.25), ("\\u00B5m", 0.25), ("um", 0.25), ("pixel", None)]
)
def test_imagejs_unit(unit, mpp):
    tifffile.imwrite("a.tif", A, imagej=True, resolution=(4, 4), metadata={"unit": unit})
    assert assert_reads("a.tif", [A], "").mpp == (mpp and (mpp, mpp))


def by_pillow(mode):
    return Image.fromarray(A).convert(mode)


@pytest.mark.parametrize(
    ("mode", "reading", "within"),
    [("YCbCr", "colours", 1.5), ("CMYK", "colours", 0), ("LAB", "colours", 1), ("P", "", 0)],
)
def test_colour_spaces_as_pillow_saves_them(mode, reading, within):
    by_pillow(mode).save("a.tif", compression="tiff_lzw" if mode != "YCbCr" else None)
    expected = np.asarray(by_pillow(mode).convert("RGB")) if mode == "P" else A
    assert_reads("a.tif", [expected], reading, within)


@pytest.mark.parametrize(("across", "down"), [(2, 1), (2, 2)])
def test_subsampled_ycbcr_gives_libtiffs_pixels(across, down):
    units = np.asarray(by_pillow("YCbCr")).reshape(256 // down, down, -1, across, 3).swapaxes(1, 2)
    luma = units[..., 0].reshape(*units.shape[:2], -1)
    data = zlib.compress(np.dstack([luma, units[:, :, 0, 0, 1:]]).tobytes())
    options = {"photometric": "ycbcr", "compression": "zlib", "rowsperstrip": 256}
    tifffile.imwrite("a.tif", iter([data]), shape=A.shape, dtype="uint8", **options)
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        tiff.pages[0].tags["YCbCrSubSampling"].overwrite((across, down))
    with Image.open("a.tif") as image:
        assert_reads("a.tif", [np.asarray(image.convert("RGB"))], "", 0.5)


@pytest.mark.parametrize(("mode", "reading"), [("YCbCr", "colours"), ("RGB", "")])
def test_aperios_jpeg_2000_code_in_a_plain_tiff(mode, reading):
    stream = io.BytesIO()
    by_pillow(mode).save(stream, "JPEG2000", no_jp2=True, mct=int(mode == "RGB"))
    options = {"shape": A.shape, "dtype": "uint8", "tile": (256, 384), "compression": 33003}
    assert_reads(write_pages((iter([stream.getvalue()]), options)), [A], reading, 1.5)


def with_fourth(colours, value):
    return np.dstack([colours, np.full(colours.shape[:2], value, colours.dtype)])


@pytest.mark.parametrize(
    ("stored", "options", "expected", "reading"),
    [
        (with_fourth(A, 0), {"extrasamples": ["unspecified"]}, A, "colours"),
        (with_fourth(A // 2, 128), {"extrasamples": ["assocalpha"]}, A // 2 + 127, "colours"),
        (with_fourth(A, 255), {"extrasamples": ["unassalpha"]}, A, ""),
        (255 - A, {"photometric": "miniswhite", "planarconfig": "contig"}, A, "colours"),
        (A, {"photometric": "minisblack", "planarconfig": "contig"}, A, ""),
        (A, {"extratags": [("Orientation", "H", 1, 6)]}, A, ""),
    ],
    ids=["not alpha", "premultiplied", "alpha", "inverted", "unlabelled", "orientation"],
)
def test_samples_mean_what_the_tags_say(stored, options, expected, reading):
    assert_reads(write_pages((stored, options)), [expected], reading, 0.5)


def channels(image, names):
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    return series(image.transpose(2, 0, 1), photometric="minisblack", metadata=metadata)


def test_channels_are_ordered_by_their_names():
    assert_reads(write_ome(channels(A[..., ::-1], ["Blue", "Green", "Red"])), [A], "colours")
    assert_reads(write_ome(channels(A, ["Red", "Green", "Blue"])), [A], "")


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_deep_images_have_one_scale_for_the_whole_slide(bits):
    image = np.hstack([A, glass(256, 128), A[:, :64] // 3])
    deep = image.astype("uint16") << (bits - 8)
    deep[:64, 384:448], image[:64, 384:448] = 65535, 255
    assert_reads(write_pages((deep, {})), [image], "")
    Path("a.png").write_bytes(imagecodecs.png_encode(deep, level=0))
    assert_reads("a.png", [image], "depth" if bits < 16 else "")


def test_scenes_share_their_scale():
    images = [series(image.astype("uint16") << 4) for image in (A, B // 3)]
    assert_reads(write_ome(*images), [A, B // 3], "")


def glowing(background, signal, dtype):
    image = np.full((256, 256, 3), background, dtype)
    image[64:160, 64:160] = signal
    return image


@pytest.mark.parametrize(
    "images",
    [
        [series(glowing(900, (3000, 2600, 3500), "uint16"))],
        [channels(glowing(100, (200, 900, 40_000), "uint16"), ["1", "2", "3"])],
        [channels(glowing(4, (20, 90, 200), "uint8"), ["1", "2", "3"])],
        [channels(A, ["DAPI", "FITC", "Cy5"]), series(B, 9)],
        [series(glowing(4, (20, 90, 200), "uint8"))] * 2,
    ],
    ids=["deep", "deep channels", "channels", "named", "scenes"],
)
def test_fluorescence_is_refused(images):
    with pytest.raises(SlideError, match="not a brightfield scan"):
        open_slide(write_ome(*images))


@pytest.mark.parametrize(
    ("stored", "options", "cause"),
    [
        (A.astype("float32"), {}, "float32"),
        (with_fourth(A, 9), {"photometric": 1, "planarconfig": "contig"}, "4 channels"),
    ],
)
def test_what_is_not_colour_is_refused(stored, options, cause):
    with pytest.raises(SlideError, match=f"not RGB.*{cause}"):
        open_slide(write_pages((stored, options)))


def test_an_unknown_colour_space_is_refused():
    with pytest.raises(SlideError, match=r"not RGB.*ICCLAB"):
        open_slide(claim(write_pages((A, {})), PhotometricInterpretation=9))


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_the_sharpest_plane_of_the_first_time_point_serves_at_all_levels(compression):
    planes = [cv2.blur(A, (9, 9)), cv2.blur(A, (5, 5)), cv2.blur(A, (3, 3)), A]
    full, half = (
        np.array([[reduced(plane, f) for plane in planes], [reduced(255 - A, f)] * 4])
        for f in (1, 2)
    )
    stack = series(full, levels=[half], metadata={"axes": "TZYXS"}, compression=compression)
    with open_slide(write_ome(stack)) as slide:
        for level in (0, 1):
            expected = tifffile.imread(slide.path, level=level)[0, 3, :64, :64]
            assert difference(slide.read_level(level, 0, 0, 64, 64, 1), expected) < 0.5
        assert slide.reading == "" and slide.shrink_for(0, 2) == (2 if compression else 1)


@pytest.mark.parametrize("truncate", [False, True])
def test_an_imagej_stack(truncate):
    planes = np.stack([cv2.blur(A, (9, 9)), cv2.blur(A, (5, 5)), A])
    tifffile.imwrite("a.tif", planes, imagej=True, truncate=truncate, metadata={"axes": "ZYXS"})
    assert_reads("a.tif", [A], "scenes" if truncate else "")


def test_a_scan_whose_own_name_has_a_previews_word_is_still_the_scan():
    for label_mpp in (None, 20):
        scan, label = series(A, name="macro section 12"), series(B, label_mpp, name="Image1")
        assert_reads(write_ome(scan, label), [A], "")


def test_bio_formats_jpeg_in_separate_planes_is_rgb_whatever_its_tag_says():
    options = {"planarconfig": "separate", "compression": "jpeg", "software": "OME Bio-Formats 7"}
    path = write_pages((np.moveaxis(A, 2, 0), options))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["PhotometricInterpretation"].overwrite(6)
    assert_reads(path, [A], "", within=2)


@pytest.mark.parametrize("is_ycbcr", [True, False])
def test_libvips_jpeg_2000_is_read_in_its_true_colours_at_every_level(is_ycbcr):
    def stored(image):
        return np.asarray(Image.fromarray(image).convert("YCbCr" if is_ycbcr else "RGB"))

    options = {"compression": 33004, "compressionargs": {"codecformat": "j2k"}, "software": False}
    scan = B // 2 + 128
    full = stored(scan)
    path = write_pages((full, options), (stored(reduced(full, 2)), options | {"subfiletype": 1}))
    slide = assert_reads(path, [scan], "colours" if is_ycbcr else "", within=1.5)
    assert len(slide.levels) == (1 if is_ycbcr else 2)


def test_dicom_levels_of_ycbcr_that_are_called_rgb_have_their_true_colours():
    write_dicom("1.dcm", reduced(A, 2), 1, jpeg=True)
    with open_slide(write_dicom("0.dcm", A, 0.5)) as slide:
        assert np.array_equal(slide.read(0, 0, 0, 384, 256), A) and slide.reading == "colours"
        pixels = slide.read(1, 0, 0, 200, 128)
        assert difference(pixels[:, :192], reduced(A, 2)) < 6 and (pixels[:, 192:] == 255).all()


@pytest.mark.parametrize("px", [64, 90, 200])
@pytest.mark.parametrize("at", [None, (192, 7.5)], ids=["side by side", "touching"])
def test_each_scene_is_tiled_as_it_would_be_alone(px, at):
    tiles = GridTiles(
        write_ome(series(A, at=(0, 0)), series(B, at=at)), 0.5, Tiling(px=px, mpp=0.5)
    )
    expected = [
        image[y : y + px, x : x + px].tobytes()
        for image in (A, B)
        for y in range(0, image.shape[0] - px + 1, px)
        for x in range(0, image.shape[1] - px + 1, px)
    ]
    assert [tiles.read(i, Decoding.DIRECT).tobytes() for i in range(tiles.count)] == expected
