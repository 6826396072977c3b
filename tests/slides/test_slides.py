import io
import struct
from pathlib import Path

import cv2
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image, ImageCms

import slidebench
from made_up import damage, difference, glass, tissue, write_svs
from slidebench import Tiling
from slidebench.errors import SlideError
from slidebench.slides import blocks
from slidebench.slides.blocks import UnreadableRegion
from slidebench.slides.discover import discover
from slidebench.slides.formats import open_slide
from slidebench.slides.jpeg2000 import Codestream
from slidebench.slides.tiles import Decoding, GridTiles


def tiles_of(path, scanned_at=0.5, **tiling):
    return GridTiles(Path(path), scanned_at, Tiling(**tiling))


def by_openslide(path, tiles, index, level=0):
    slide = openslide.OpenSlide(path)
    side = round(tiles.size / slide.level_downsamples[level])
    return np.asarray(slide.read_region(tiles.coords[index].tolist(), level, (side, side)))[..., :3]


@pytest.mark.parametrize(
    "options", [{}, {"compressionargs": {"outcolorspace": "rgb"}}, {"compression": "zlib"}]
)
def test_direct_decoding_gives_openslides_pixels(options):
    path = write_svs("a.svs", tissue(1100, 1300), 0.25, **options)
    tiles = tiles_of(path, 0.25)
    assert tiles.count == 4 and tiles.can_scale == ("compression" not in options)
    for index in range(4):
        expected = by_openslide(path, tiles, index)
        assert (tiles.read(index, Decoding.DIRECT) == expected).all()
        scaled = tiles.read(index, Decoding.SCALED)
        assert difference(scaled, cv2.resize(expected, scaled.shape[:2])) < 2


def test_real_aperio_rgb_tiles_with_shared_tables(shared):
    path = shared / "slides/CMU-1-Small-Region.svs"
    tiles = tiles_of(path, 0.25)
    assert tiles.can_scale
    for index in range(tiles.count):
        assert (tiles.read(index, Decoding.DIRECT) == by_openslide(path, tiles, index)).all()


def j2k(block, **options):
    stream = io.BytesIO()
    options = {"no_jp2": True, "irreversible": True, "num_resolutions": 4} | options
    Image.fromarray(block).save(stream, "JPEG2000", **options)
    return stream.getvalue()


def ycbcr(block):
    return np.asarray(Image.fromarray(block).convert("YCbCr"))


def j2k_422(block):
    """No encoder here subsamples, so this interleaves the packets of three grey streams."""
    packets = []
    for channel, step in enumerate((1, 2, 2)):
        plane = np.ascontiguousarray(ycbcr(block)[:, ::step, channel])
        head, body = j2k(plane, plt=True).split(b"\xff\x93", 1)
        body, length = io.BytesIO(body), 0
        packets.append([])
        for byte in head[head.rindex(b"\xff\x58") + 5 :]:
            length = length << 7 | byte & 127
            if byte < 128:
                packets[-1].append(body.read(length))
                length = 0
    body = b"".join(packet for level in zip(*packets, strict=True) for packet in level)
    head = bytearray(j2k(block, mct=0).split(b"\xff\x90")[0])
    head[46] = head[49] = 2
    tile_part = struct.pack(">3HI2BH", 0xFF90, 10, 0, len(body) + 14, 0, 1, 0xFF93)
    return bytes(head) + tile_part + body + b"\xff\xd9"


def write_j2k(path, image, encode=j2k, compression=33005):
    height, width = image.shape[:2]
    corners = [(y, x) for y in range(0, height, 128) for x in range(0, width, 128)]
    tifffile.imwrite(
        path,
        (encode(image[y : y + 128, x : x + 128].copy()) for y, x in corners),
        shape=image.shape,
        dtype="uint8",
        tile=(128, 128),
        compression=compression,
        photometric="rgb",
        metadata=None,
        description="Aperio Image Library\n" if path.endswith(".svs") else None,
    )
    return path


def resized(pixels, side):
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC))


LAYERS = {"quality_layers": [20, 2]}


@pytest.mark.parametrize(
    ("compression", "encode", "rounding", "can_scale"),
    [
        (33005, lambda block: j2k(block, mct=1), 0, True),
        (33005, lambda block: j2k(block, irreversible=False), 0, True),
        (
            33005,
            lambda block: j2k(block, progression="RPCL", precinct_size=(32, 32), **LAYERS),
            0,
            True,
        ),
        (33003, lambda block: j2k(ycbcr(block)), 1, True),
        (33003, j2k_422, 1, True),
        (33005, lambda block: j2k(block, num_resolutions=1), 0, False),
        (33005, lambda block: j2k(block, **LAYERS), 0, False),
        (33005, lambda block: j2k(block, progression="CPRL"), 0, False),
        (33005, lambda block: j2k(block, tile_size=(64, 64)), 0, False),
    ],
    ids=["rgb", "5/3", "precincts", "ycbcr", "4:2:2", "no levels", "layers", "cprl", "tiled"],
)
def test_jpeg_2000_gives_openslides_pixels(compression, encode, rounding, can_scale, monkeypatch):
    path = write_j2k("a.svs", tissue(128, 384), encode, compression)
    tiles = tiles_of(path, 0.2527, px=62)
    assert (tiles.count, tiles.size, tiles.can_scale) == (3, 123, can_scale)
    monkeypatch.setattr(tiles.slide, "read", None)  # Nothing may fall back to OpenSlide.
    for index in range(3):
        expected = by_openslide(path, tiles, index)
        assert cv2.absdiff(tiles.read(index, Decoding.DIRECT), expected).max() <= rounding
        scaled = tiles.read(index, Decoding.SCALED)
        assert len(scaled) == (62 if can_scale else 123)
        assert difference(scaled, resized(expected, len(scaled))) < 0.6 + rounding


@pytest.mark.parametrize("mpp", [0.22, 0.124, 0.06])
def test_jp2_blocks_in_a_plain_tiff_shrink_without_a_shift(mpp):
    image = tissue(256, 384)
    path = write_j2k("a.tif", image, lambda block: j2k(block, no_jp2=False), 34712)
    tiles = tiles_of(path, mpp, px=21)
    x, y = tiles.coords[-1]
    expected = resized(image[y : y + tiles.size, x : x + tiles.size], 21)
    assert difference(tiles.read(tiles.count - 1, Decoding.SCALED), expected) < tiles.size / 80


def test_real_jpeg_2000_tiles(shared):
    path = shared / "slides/tcga-cr-7395-01a-01-ts1.svs"
    with open_slide(path) as slide, tifffile.TiffFile(path) as tiff:
        assert slide.shrink_for(0, 4) == 4
        expected = np.asarray(openslide.OpenSlide(path).read_region((2001, 1500), 0, (507, 507)))
        region = (0, 2001, 1500, 507, 507)
        assert (slide.read_level(*region, 1) == expected[..., :3]).all()
        assert difference(slide.read_level(*region, 2, 256), resized(expected[..., :3], 256)) < 1.5
        data = slide.file.block(tiff.pages[0], 116)
        for dropped in (1, 2, 3):
            by_pillow = Image.open(io.BytesIO(data))
            by_pillow.reduce = dropped
            by_pillow.load()
            assert (Codestream(tiff.pages[0], data).decode(1 << dropped) == by_pillow).all()


@pytest.mark.parametrize(("path", "compression"), [("a.svs", 33005), ("a.tif", 34712)])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: bytes(len(data)),
        lambda data: data[:-100],
        lambda data: data[:30],
        lambda data: data[:8] + struct.pack(">2I", 60_000, 60_000) + data[16:],
        lambda data: data[:-500] + bytes(500),
    ],
    ids=["zeroed", "cut off", "half a header", "huge", "zeroed end"],
)
def test_a_damaged_jpeg_2000_block_costs_only_its_tile(path, compression, spoil):
    block = j2k(tissue(128, 128), quality_layers=[50])
    blocks = iter([block] * 9 + [spoil(block)] + [block] * 86)
    write_j2k(path, glass(768, 2048), lambda _: next(blocks), compression)
    tiles = tiles_of(path, 0.25, px=64)
    assert tiles.can_scale
    for decoding in Decoding:
        assert [i for i in range(7, 12) if tiles.read(i, decoding) is None] == [9]


def test_an_oversized_jpeg_2000_block_is_refused_from_its_header():
    path = write_j2k("a.tif", glass(128, 128), lambda _: j2k(glass(256, 256), no_jp2=False), 34712)
    with open_slide(Path(path)) as slide, pytest.raises(UnreadableRegion, match="larger than"):
        slide.read_level(0, 0, 0, 128, 128, 1)


def test_the_reading_order_decodes_few_blocks_twice(monkeypatch):
    """The slide is scaled down with the room for blocks, and a row of it would not fit."""
    monkeypatch.setattr(blocks, "_KEPT_BYTES", 48 << 12)
    path = write_svs("a.svs", tissue(256, 4096), mpp=0.5, levels=(1,), tile=16)
    tiles = GridTiles(path, 0.5, Tiling(px=31, mpp=0.5))
    decoded, block = [], blocks.OpenFile.block
    monkeypatch.setattr(blocks.OpenFile, "block", lambda *a: decoded.append(a[2]) or block(*a))
    for index in tiles.reading_order():
        tiles.read(index, Decoding.DIRECT)
    assert len(decoded) < 1.15 * len(set(decoded))


def test_a_level_factor_that_is_not_whole_does_not_drift():
    path = write_svs("a.svs", tissue(1027, 6147), 0.25)
    tiles = tiles_of(path, 0.25, mpp=1.0)
    assert tiles.coords[:, 0].tolist() == list(range(0, 6144, 1024))
    for index in range(6):
        direct = tiles.read(index, Decoding.DIRECT)
        assert difference(direct, by_openslide(path, tiles, index, level=1)) < 1


@pytest.mark.parametrize(("mpp", "levels"), [(0.22, (1, 4)), (0.265, (1, 2, 4)), (0.5, (1,))])
def test_any_scanner_gives_the_same_field_of_view(mpp, levels):
    scene = tissue(540, 800)
    scan = cv2.resize(scene, None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=cv2.INTER_CUBIC)
    tiles = tiles_of(write_svs("a.svs", scan, mpp, levels), mpp)
    assert tiles.count == 6
    last = cv2.resize(tiles.read(5, Decoding.DIRECT), (256, 256), interpolation=cv2.INTER_AREA)
    assert difference(last, scene[256:512, 512:768]) < 4


@pytest.mark.parametrize("tile", [(256, 256), None])
@pytest.mark.parametrize(
    ("resolution", "unit", "mpp"),
    [(20_000, "CENTIMETER", 0.5), (101_600, "INCH", 0.25), (72, "INCH", None), (1, "NONE", None)],
)
def test_tiff_resolution_tags(tile, resolution, unit, mpp):
    tifffile.imwrite(
        "a.tif", glass(300, 300), tile=tile, resolution=(resolution,) * 2, resolutionunit=unit
    )
    with open_slide(Path("a.tif")) as slide:
        assert slide.mpp == (mpp and pytest.approx((mpp, mpp)))


@pytest.mark.parametrize("layout", ["interleaved", "planar", "channels", "strips"])
def test_ome_pyramids(layout):
    image = tissue(1040, 1560)
    options = {
        "interleaved": {"photometric": "rgb", "tile": (256, 256)},
        "planar": {"photometric": "rgb", "planarconfig": "separate", "tile": (256, 256)},
        "channels": {"photometric": "minisblack", "tile": (256, 256)},
        "strips": {"photometric": "rgb", "rowsperstrip": 100},
    }[layout]
    axes = {"planar": "SYX", "channels": "CYX"}.get(layout, "YXS")
    sizes = {"PhysicalSizeX": 250, "PhysicalSizeY": 250}
    metadata = {"axes": axes} | sizes | {f"{name}Unit": "nm" for name in sizes}
    full, half = (a if axes == "YXS" else a.transpose(2, 0, 1) for a in (image, image[::2, ::2]))
    with tifffile.TiffWriter("a.ome.tif") as writer:
        writer.write(full, subifds=1, metadata=metadata, **options)
        writer.write(half, subfiletype=1, **options)
    tiles = tiles_of("a.ome.tif", 0.25)
    assert tiles.slide.mpp == (0.25, 0.25) and tiles.count == 6
    assert (tiles.read(5, Decoding.DIRECT) == image[512:1024:2, 1024:1536:2]).all()


def test_greyscale_images_are_refused():
    tifffile.imwrite("a.tif", np.ones((300, 300), "uint16"), tile=(256, 256))
    with pytest.raises(SlideError, match="not RGB: it is greyscale"):
        open_slide(Path("a.tif"))


def test_pale_tissue_is_kept_and_ink_is_not():
    image = glass(512, 2048)
    image[:256, :256], image[:256, 256:512] = tissue(256, 256, 0, 2), tissue(256, 256, 0, 0.15)
    inks = [(40, 70, 170), (40, 140, 90), (25, 25, 30), (215, 40, 45), (130, 170, 220), (150,) * 3]
    for i, ink in enumerate(inks):
        image[256:, 512 + 256 * i : 768 + 256 * i] = ink
    assert tiles_of(write_svs("a.svs", image)).coords.tolist() == [[0, 0], [256, 0]]


def test_tinted_glass_is_not_tissue():
    image = np.full((512, 1024, 3), (236, 224, 238), "uint8")
    image[:256, :256] = tissue(256, 256)
    assert tiles_of(write_svs("a.svs", image)).coords.tolist() == [[0, 0]]


def test_transparency_is_glass():
    image = np.zeros((256, 1024, 4), "uint8")
    image[:, 256:700, :3], image[:, 256:700, 3] = tissue(256, 444), 255
    Image.fromarray(image).save("a.png")
    tiles = tiles_of("a.png")
    assert tiles.coords.tolist() == [[256, 0], [512, 0]]
    assert (tiles.read(1, Decoding.DIRECT)[:, 200:] == 255).all()


@pytest.mark.parametrize("decoding", list(Decoding))
def test_a_damaged_block_costs_only_its_tile(decoding):
    path = write_svs("a.svs", tissue(1024, 2048), tile=256)
    damage(path, 0, [9])
    tiles = tiles_of(path)
    assert [i for i in range(32) if tiles.read(i, decoding) is None] == [9]


def test_a_finer_level_serves_for_a_damaged_one():
    image = tissue(1024, 2048)
    damage(path := write_svs("a.svs", image, 0.25, levels=(1, 2)), 1, None)
    tiles = tiles_of(path, 0.25)
    assert tiles.count == 8
    assert difference(tiles.read(0, Decoding.DIRECT), image[:512, :512]) < 4


def test_folders_of_images_are_tiles_unless_the_table_names_the_images():
    for name in ("a/2.png", "a/10.png", "b/b.png", "c.png", "m.mrxs", "m/Data0.dat", ".hidden.png"):
        Path("root", name).parent.mkdir(parents=True, exist_ok=True)
        Path("root", name).touch()
    found = {slide.name: [file.name for file in slide.files] for slide in discover(Path("root"))}
    assert found == {
        "a": ["2.png", "10.png"],
        "b": ["b.png"],
        "c": ["c.png"],
        "m": ["m.mrxs", "Data0.dat"],
    }
    by_image = discover(Path("root"), lambda name: name in ("2", "10"))
    assert {slide.name for slide in by_image} == {"2", "10", "b", "c", "m"}


@pytest.mark.parametrize(("levels", "side"), [((1, 2, 4), 64), ((1, 4, 16), 128)])
def test_each_pyramid_serves_its_own_nearest_level(levels, side):
    path = write_svs("a.svs", tissue(512, 512), 0.2527, levels)
    tiles = GridTiles(path, 0.2527, slidebench.Tiling(px=64, mpp=0.5))
    assert len(tiles.read(0, Decoding.REFERENCE)) == pytest.approx(side, abs=1)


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
