"""The tissue detector, on overviews that are drawn at 8 um a pixel and on real ones."""

import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest

from slidebench.errors import SlideError
from slidebench.slides.formats import open_slide
from slidebench.slides.overview import read_overview
from slidebench.slides.tissue import find_tissue

SIDE = 256
SECTION = np.s_[48:208, 48:208]
GLASS = (243, 243, 243)
STAINS = {
    "H&E": (215, 140, 190),
    "pale H&E": (236, 220, 232),
    "lymphoid": (85, 45, 135),
    "blood": (200, 55, 75),
    "melanin": (75, 50, 40),
    "negative IHC": (215, 213, 220),
    "dark DAB": (95, 60, 35),
    "Papanicolaou": (120, 180, 190),
    "blue trichrome": (60, 90, 180),
    "green trichrome": (90, 160, 140),
    "Alcian blue": (120, 190, 225),
    "PAS": (180, 60, 160),
    "silver": (110, 108, 110),
    "Giemsa": (90, 100, 175),
}
PENS = {
    "red": (210, 45, 70),
    "black": (45, 42, 45),
    "green": (40, 150, 125),
    "blue": (35, 70, 190),
}


def stained(colour, side=SIDE, roughness=0.15):
    """The amount of stain varies from one pixel to the next, as cells make it."""
    amount = np.random.default_rng(0).normal(1, roughness, (side, side, 1))
    return 243 * (np.array(colour) / 243) ** amount


def slide(colour=STAINS["H&E"]):
    image = np.full((SIDE, SIDE, 3), GLASS, float)
    image[SECTION] = stained(colour)[SECTION]
    return image


def area(*places):
    mask = np.zeros((SIDE, SIDE), bool)
    for place in places:
        mask[place] = True
    return mask


def ring(radius, width):
    return cv2.circle(np.zeros((SIDE, SIDE), "uint8"), (128, 128), radius, 1, width) > 0


def inked(image, stroke, pen):
    amount = cv2.GaussianBlur(stroke.astype(float), (0, 0), 1.5)[..., None]
    return image * (np.array(PENS[pen]) / 243) ** amount


def find(image, mpp=8):
    """As from a scanner: with noise, and through JPEG."""
    image = image + np.random.default_rng(1).normal(0, 0.7, image.shape)
    _, data = cv2.imencode(".jpg", image.clip(0, 255).astype("uint8")[..., ::-1])
    return find_tissue(cv2.imdecode(data, cv2.IMREAD_COLOR)[..., ::-1], mpp)


def grown(mask, pixels):
    return cv2.dilate(mask.astype("uint8"), np.ones((2 * pixels + 1,) * 2)) > 0


def assert_finds(image, tissue, slack=4):
    found = find(image)
    assert found.mask[~grown(~tissue, slack)].mean() > 0.98
    assert found.mask[~grown(tissue, slack)].mean() < 0.005
    return found


@pytest.mark.parametrize("stain", STAINS)
def test_every_stain_is_tissue_alone_and_amid_h_and_e(stain):
    assert_finds(slide(STAINS[stain]), area(SECTION))
    image = slide()
    image[100:150, 48:208] = stained(STAINS[stain])[100:150, 48:208]
    assert assert_finds(image, area(SECTION)).doubts == ()


@pytest.mark.parametrize("pen", PENS)
@pytest.mark.parametrize("stain", ["H&E", "negative IHC"])
@pytest.mark.parametrize("radius", [42, 92], ids=["over tissue", "partly on glass"])
def test_ink_is_left_out_with_its_fringe(pen, stain, radius):
    stroke = ring(radius, 20)
    found = assert_finds(
        inked(slide(STAINS[stain]), stroke, pen), area(SECTION) & ~grown(stroke, 5), slack=6
    )
    assert not found.mask[grown(stroke, 2)].any()
    assert "ink over tissue" in found.doubts


@pytest.mark.parametrize("pen", PENS)
@pytest.mark.parametrize("stain", ["blood", "lymphoid", "dark DAB", "blue trichrome"])
def test_a_pen_on_the_glass_does_not_cost_tissue_of_its_colour(pen, stain):
    image = slide()
    image[100:150, 48:208] = stained(STAINS[stain])[100:150, 48:208]
    found = assert_finds(inked(image, area(np.s_[:, 6:30]), pen), area(SECTION))
    assert found.doubts == ("much ink",)


@pytest.mark.parametrize("mpp", [12, 20])
def test_a_long_line_of_ink_is_left_out_of_rough_tissue(mpp):
    stroke = ring(105, 14)
    image = inked(stained(STAINS["H&E"], roughness=0.2), stroke, "blue")
    mask = find(image, mpp).mask
    assert not mask[stroke].any() and mask[~grown(stroke, 8)].all()


def test_a_core_that_crosses_a_broad_blurred_stroke_is_kept_beyond_it():
    core = area(np.s_[116:140, 160:250])
    image = np.where(core[..., None], stained(STAINS["H&E"]), GLASS)
    amount = cv2.GaussianBlur(ring(50, 24).astype(float), (0, 0), 8)[..., None]
    assert find(image * 0.15**amount).mask[118:138, 220:248].all()


def test_colloid_a_fold_and_a_lake_of_blood_are_tissue_without_grain():
    image = slide()
    image[80:180, 80:180] = (235, 190, 215)
    image[48:70, 48:208] = (115, 25, 52)
    assert_finds(image, area(SECTION))
    image[SECTION] = STAINS["blood"]
    assert find(image, mpp=16).mask[SECTION].mean() > 0.98


def test_a_pool_of_blood_is_tissue_but_a_red_dot_or_line_of_its_colour_is_ink():
    image = slide()
    image[100:150, 100:160] = (205, 85, 115)
    assert assert_finds(image, area(SECTION)).doubts == ()
    for stroke in (area(np.s_[4:30, 100:126]), ring(50, 16)):
        image = slide()
        image[stroke] = (205, 85, 115)
        assert not find(image).mask[stroke].any()


def test_a_deep_red_dot_on_tissue_is_ink():
    dot = ring(10, 24)
    image = slide()
    image[dot] = (215, 30, 40)
    assert not find(image).mask[dot].any()


@pytest.mark.parametrize("colour", [(217, 214, 220), (185, 160, 140), (120, 80, 50)])
def test_smooth_tissue_is_kept_for_a_few_nuclei_or_its_width_but_a_smudge_is_not(colour):
    disc = ring(40, 80)
    image = np.where(disc[..., None], colour, np.array(GLASS, float))
    assert find(image).mask[disc].mean() < 0.2
    assert find(image, mpp=20).mask[disc].mean() > 0.98
    image[disc & (np.random.default_rng(0).random(disc.shape) < 0.04)] -= 12
    assert_finds(image, disc)


@pytest.mark.parametrize("colour", [(38, 28, 20), (82, 25, 60)], ids=["DAB", "thick H&E"])
def test_a_dark_smooth_section_is_not_black_ink_even_where_it_is_narrow(colour):
    section = area(np.s_[30:150, 30:150], np.s_[80:110, 150:240])
    image = np.where(section[..., None], stained(colour, roughness=0.04), GLASS)
    image[190:240, 30:230] = stained(STAINS["negative IHC"])[190:240, 30:230]
    found = find(image, mpp=30)
    assert found.mask[section].mean() > 0.98 and found.doubts == ()


def test_a_black_marker_wider_than_a_pen_is_not_a_section():
    image, blot = slide(), area(np.s_[150:240, 150:240])
    image[blot] = (23, 20, 14)
    mask = find(image, mpp=30).mask
    assert not mask[blot].any() and mask[50:135, 50:200].all()


def test_a_straight_band_of_shadow_is_not_tissue():
    image = slide()
    image[8:40, 16:240] = 205
    assert not find(image, mpp=80).mask[12:36, 20:236].any()


@pytest.mark.parametrize("wall", [(238, 228, 236), (231, 231, 233)], ids=["H&E", "IHC"])
def test_fat_at_the_edge_of_a_section_is_tissue(wall):
    image = slide()
    image[48:208, 120:208] = GLASS
    image[48:208:11, 120:208] = image[48:208, 130:208:11] = wall
    assert_finds(image, area(np.s_[48:203, 48:208]))


def test_the_glass_in_a_ring_of_tissue_or_of_ink_is_not_fat():
    image = np.full((SIDE, SIDE, 3), GLASS, float)
    wall = ring(30, 20)
    image[wall] = stained(STAINS["H&E"])[wall]
    assert_finds(inked(image, ring(100, 16), "green"), wall)


@pytest.mark.parametrize("glass", [(238, 232, 214), (215, 225, 238), (236, 222, 238), (180,) * 3])
@pytest.mark.parametrize("filler", [None, 0, 200, 230, 255])
def test_tinted_glass_and_filler_are_not_tissue(glass, filler):
    image = slide(STAINS["negative IHC"]) * np.array(glass) / 243
    if filler is not None:
        image[~area(np.s_[32:224, 32:224])] = filler
    assert assert_finds(image, area(SECTION)).doubts == ()


def test_vignetting_dust_and_the_edge_of_a_coverslip_are_not_tissue():
    image = slide()
    cv2.line(image, (10, 0), (25, SIDE), (70, 70, 70), 3, cv2.LINE_AA)
    image[10::30, 235] = image[235, 40::30] = 120
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    assert_finds(image * (1 - 0.12 * (x**2 + y**2))[..., None], area(SECTION))


@pytest.mark.parametrize("stain", ["H&E", "pale H&E", "negative IHC", "blue trichrome"])
def test_an_image_that_is_all_tissue_is_kept_whole(stain):
    found = find(stained(STAINS[stain], roughness=0.3))
    assert found.mask.all() and "no glass found" in found.doubts


def test_thin_cores_are_kept_apart():
    cores = area(np.s_[20:230, 60:72], np.s_[20:230, 110:122])
    image = np.where(cores[..., None], stained(STAINS["H&E"]), GLASS)
    assert assert_finds(image, cores, slack=3).doubts == ()


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (SIDE, SIDE)])
@pytest.mark.parametrize("glass", [GLASS, (255, 255, 255), (236, 222, 238)])
def test_a_blank_slide_has_no_tissue(shape, glass):
    found = find_tissue(np.full((*shape, 3), glass, "uint8"), 8)
    assert not found.mask.any() and found.doubts == ("very little tissue",)


def test_faint_tissue_and_smooth_colour_that_is_left_out_are_doubtful():
    assert find(slide((238, 229, 236))).doubts == ("very pale",)
    image = slide()
    image[48:208, 128:208] = (170, 195, 215)
    assert find(image).doubts == ("much left out that is not glass",)


@pytest.mark.parametrize("stain", ["lymphoid", "dark DAB"])
def test_dark_tissue_in_black_filler_is_brightfield(stain):
    image = slide(STAINS[stain]) * area(SECTION)[..., None]
    assert_finds(image, area(SECTION), slack=6)


@pytest.mark.parametrize("colour", [(0, 0, 220), (30, 200, 40), (220, 220, 220), (0, 0, 0)])
def test_cells_that_glow_on_black_are_refused(colour):
    cells = np.random.default_rng(0).random((SIDE, SIDE)) < 0.2
    glow = cv2.GaussianBlur((cells & area(SECTION)).astype(float), (0, 0), 0.6)
    with pytest.raises(SlideError, match="not a brightfield scan"):
        find(4 + glow[..., None] * colour)


def test_dense_fluorescence_and_greyscale_stored_as_rgb_are_refused():
    glow = np.where(area(SECTION)[..., None], stained((150, 80, 120)), (30, 22, 18))
    with pytest.raises(SlideError, match="as in fluorescence"):
        find(glow)
    with pytest.raises(SlideError, match="greyscale"):
        find_tissue(slide()[..., [1, 1, 1]].astype("uint8"), 8)


def test_real_fluorescence_is_refused(shared):
    scan = open_slide(shared / "slides" / "test3-TRITC 2 (560).ndpi")
    overview, _ = read_overview(scan, 0.228)
    scan.close()
    for gain in (1, 4):
        with pytest.raises(SlideError, match="not a brightfield scan"):
            find_tissue(cv2.convertScaleAbs(overview, alpha=gain), 2.8)


def test_real_ink_is_left_out_and_real_tissue_is_kept(shared):
    benchmark = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "tissue.py")
    for name in benchmark["OUTLINES"]:
        ink, tissue, glass = benchmark["score"](find_tissue, shared / "overviews" / name)
        assert ink[0] <= 0.05 * ink[1], name
        assert tissue[0] >= 0.97 * tissue[1], name
        assert glass[0] <= 0.12 * glass[1], name
