"""What the tissue detector keeps of real images, and how long it takes.

    python benchmarks/tissue.py DATA [--earlier TISSUE.py] [--pen-slides FOLDER] [--ink-free FOLDER]
                                [--pictures FOLDER]

DATA holds `overviews`, `slides` and `panda`, which docs/tissue.md describes. TISSUE.py is another
version of slidebench/slides/tissue.py, to compare with. `--pen-slides` names the thumbnails of
PenAnnotationExtractor, and `--ink-free` those of INK_FREE. The ink masks are HistoQC's authors'.
The outlines below are model-labelled: a language model drew them by eye on the bare images.
"""

import argparse
import runpy
from pathlib import Path
from time import process_time

import cv2
import numpy as np
from PIL import Image
from tabulate import tabulate

from slidebench.slides.formats import open_slide
from slidebench.slides.overview import read_overview
from slidebench.slides.tiles import MIN_TISSUE
from slidebench.slides.tissue import find_tissue

MPP = 8
"""None of the overviews states its scale, so this one is assumed."""
TILE_UM = 128
CYTOKERATIN = "Rat-Kidney_PanCytokeratin.jpg"
# Each polygon is x, y, x, y and so on. Fat and small lumens are inside.
OUTLINES = {
    "pen_black.png": [],
    "pen_green.png": [
        "225 310 300 210 335 150 380 115 430 75 540 45 600 15 700 25 760 55 820 20 870 35 885 80 "
        "930 85 950 140 900 185 830 250 795 265 680 380 595 495 490 430 400 375 350 375",
        "185 440 215 410 270 405 330 440 345 485 300 495 250 485",
        "65 610 100 580 190 590 230 520 330 510 440 530 500 520 550 510 560 580 600 640 560 685 "
        "520 700 420 670 330 745 220 785 150 795 100 770 110 700 65 690",
    ],
    "pen_red.png": [
        "165 120 300 105 375 140 520 155 740 195 725 420 745 660 750 715 630 770 625 805 510 820 "
        "420 895 300 860 220 840 110 790 95 700 135 620 145 470 200 420 270 390 310 340 290 285 "
        "230 285 180 310 165 230"
    ],
    CYTOKERATIN: [
        "35 340 110 230 200 160 320 100 420 55 500 50 530 65 580 30 700 22 830 50 960 115 1050 210 "
        "1095 350 1075 480 1000 600 900 665 750 690 600 690 480 660 350 595 220 515 110 490 55 420"
    ],
    "Rat-Kidney_HE.jpg": [
        "32 370 100 245 200 170 320 95 420 45 510 35 540 55 590 20 700 8 830 30 970 105 1070 210 "
        "1125 360 1110 500 1030 640 900 735 750 745 600 735 480 700 350 630 220 550 100 520 50 450"
    ],
}
# The scale of the TCGA section is a guess, for its file states none.
SLIDES = {
    "CMU-1-Small-Region.svs": 0.499,
    "OS-1-detail.ome.tif": 0.227,
    "tcga-cr-7395-01a-01-ts1.svs": 2,
    "dicom/multi_frame_jpeg_camelyon_challenge_image.dcm": 28.97,
}
# Each image's file, assumed scale, and the part of it that shows a slide.
INK_FREE = [
    ("tma_spots.jpeg", 16, np.s_[:]),
    ("slide.jpeg", 0.5, np.s_[:]),
    ("TCGA-EJ-5509-01A-01-BS1_ROI.svs_thumb_small.png", 4, np.s_[:]),
    ("tile03_HE.jpg", 0.5, np.s_[:]),
    ("Overview.png", 20, np.s_[51:570, 13:583]),
    ("Overview.png", 20, np.s_[685:1166, 165:685]),
    ("img.png", 4, np.s_[267:883, 62:1157]),
    ("img2.png", 30, np.s_[5:245, 26:459]),
    *((f"ihc_{number}.png", 30, np.s_[20:-20, 20:-20]) for number in range(1, 6)),
]


def read(path, mode="RGB"):
    return np.array(Image.open(path).convert(mode))


def tile_shares(mask, shape, mpp):
    """The share of each tile that the mask covers. It spans an image of that shape and scale."""
    grid = [max(1, round(side * mpp / TILE_UM)) for side in shape[1::-1]]
    return cv2.resize((mask > 0).astype("float32"), grid, interpolation=cv2.INTER_AREA)


def kept_tiles(detector, image, mpp):
    found = detector(image, mpp)
    return tile_shares(getattr(found, "mask", found), image.shape, mpp) >= MIN_TISSUE


def labelled_tiles(path, shape, mpp):
    """The tiles that are mostly ink, those that are ink-free tissue, and those of bare glass."""
    ink_file = path.with_name(f"{path.stem}_mask.png")
    ink = read(ink_file, "L") if ink_file.exists() else np.zeros(shape[:2], "uint8")
    tissue = np.zeros(shape[:2], "uint8")
    for outline in OUTLINES[path.name]:
        cv2.fillPoly(tissue, [np.array(outline.split(), "int32").reshape(-1, 2)], 1)
    ink, tissue = tile_shares(ink, shape, mpp), tile_shares(tissue, shape, mpp)
    return ink > 0.5, (tissue > 0.5) & (ink == 0), (tissue == 0) & (ink == 0)


def score(detector, path, change=None, mpp=MPP):
    """[ink, tissue, glass] x [tiles kept, tiles]."""
    image = read(path)
    kept = kept_tiles(detector, change(image) if change else image, mpp)
    labels = labelled_tiles(path, image.shape, mpp)
    return np.array([[(kept & tiles).sum(), tiles.sum()] for tiles in labels])


def lit(*gains):
    return lambda image: cv2.transform(image, np.diag(gains))


def jpeg(image):
    _, data = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 70])
    return cv2.imdecode(data, cv2.IMREAD_COLOR)[..., ::-1].copy()


def vignetted(image):
    y, x = (np.linspace(-1, 1, side) ** 2 for side in image.shape[:2])
    return (image * (1 - 0.12 * (y[:, None] + x))[..., None]).astype("uint8")


def noisy(image):
    return (image + np.random.default_rng(0).normal(0, 2, image.shape)).clip(0, 255).astype("uint8")


CHANGES = {
    "none": {},
    **{f"taken for {mpp} um a pixel": {"mpp": mpp} for mpp in (4, 6, 12, 16)},
    "yellow": {"change": lit(0.98, 0.955, 0.88)},
    "blue": {"change": lit(0.885, 0.925, 0.98)},
    "pink": {"change": lit(0.98, 0.92, 0.98)},
    "dim": {"change": lit(0.75, 0.74, 0.78)},
    "overexposed": {"change": lit(1.06, 1.06, 1.06)},
    "vignetted": {"change": vignetted},
    "JPEG at quality 70": {"change": jpeg},
    "noise of 2 levels": {"change": noisy},
}


def mosaic(folder):
    """A biopsy's tiles in a row on glass, at 8 um a pixel, and where they are not nearly white."""
    tiles = [read(file) for file in sorted(folder.glob("*.jpg"))]
    row = np.pad(np.hstack(tiles), [(256, 256), (256, 256), (0, 0)], constant_values=245)
    image = cv2.resize(row, None, fx=1 / 8, fy=1 / 8, interpolation=cv2.INTER_AREA)
    return image, tile_shares(row[..., 1] < 220, image.shape, MPP) > 0.5


def score_pen_slide(detector, path):
    """[ink, tissue] x [tiles kept, tiles]. These thumbnails have no ink masks, so plain colour
    rules label the clear cases: nearly black or deep blue, and pink with no such pixel near."""
    image, mpp = read(path), 20
    red, green, blue = cv2.split(image.astype("int16"))
    ink = ((image.max(axis=2) < 90) | (blue > red + 70)).astype("uint8")
    pink = (np.minimum(red, blue) > green + 10) & (red > 140)
    near_ink = tile_shares(cv2.dilate(ink, np.ones((9, 9))), image.shape, mpp) > 0
    ink, pink = (tile_shares(mask, image.shape, mpp) > 0.5 for mask in (ink, pink))
    kept = kept_tiles(detector, image, mpp)
    return np.array([[(kept & tiles).sum(), tiles.sum()] for tiles in (ink, pink & ~near_ink)])


def score_ink_free(detector, folder, blur):
    """For each image, the tiles kept and the tiles that are mostly 25 levels darker than the glass.
    `blur` is in pixels of the overview. Some images have a green frame, which is left out."""
    for name, mpp, part in INK_FREE:
        image = read(folder / name)[part].copy()
        red, green, _ = cv2.split(image.astype("int16"))
        dark = (green < np.quantile(green, 0.99) - 25) & (green < red + 20)
        tiles = tile_shares(dark, image.shape, mpp) > 0.5
        if blur:
            image = cv2.GaussianBlur(image, (0, 0), blur * max(1, MPP / mpp))
        yield (kept_tiles(detector, image, mpp) & tiles).sum(), tiles.sum()


def he_images(data):
    """The name, overview and scale of each real H&E file, and its ink mask if it has one."""
    for name, mpp in SLIDES.items():
        slide = open_slide(data / "slides" / name)
        image, _ = read_overview(slide, mpp)
        yield Path(name).name, image, mpp * slide.levels[0].width / image.shape[1], None
        slide.close()
    for name in ("Rat-Kidney_HE.jpg", "pen_green.png", "pen_red.png", "wsi-blue-pen.png"):
        path = data / "overviews" / name
        ink_file = path.with_name(f"{path.stem}_mask.png")
        yield name, read(path), MPP, read(ink_file, "L") if ink_file.exists() else None


def share(kept, tiles):
    return f"{kept} of {tiles} ({kept / tiles:.1%})" if tiles else ""


def show(title, rows, *headers):
    print(tabulate(rows, [title, *headers], "github"), end="\n\n")


def save_pictures(data, folder):
    """What is left out is tinted yellow."""
    folder.mkdir(parents=True, exist_ok=True)
    images = {name: (image, mpp) for name, image, mpp, _ in he_images(data)}
    images |= {
        p.name: (read(p), MPP) for p in (data / "overviews").iterdir() if "mask" not in p.name
    }
    for name, (image, mpp) in images.items():
        out = cv2.resize(find_tissue(image, mpp).mask, image.shape[1::-1]) == 0
        image[out] = 0.6 * image[out] + 0.4 * np.array([255, 220, 0])
        Image.fromarray(image).save(folder / f"{Path(name).stem}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--earlier")
    parser.add_argument("--pen-slides", type=Path)
    parser.add_argument("--ink-free", type=Path)
    parser.add_argument("--pictures", type=Path)
    options = parser.parse_args()
    cv2.setNumThreads(1)
    data, detectors = options.data, {"This detector": find_tissue}
    if options.earlier:
        detectors["The earlier one"] = runpy.run_path(options.earlier)["find_tissue"]
    paths = [data / "overviews" / name for name in OUTLINES]
    columns = "Ink kept", "Ink-free tissue kept", "Glass kept"
    mosaics = [mosaic(folder) for folder in sorted((data / "panda" / "tiles").iterdir())]
    large = np.tile(read(data / "overviews" / "diagnostic-slide-thumb-rgb.png"), (5, 5, 1))
    for title, detector in detectors.items():
        scores = {path.name: score(detector, path) for path in paths}
        scores["all"] = sum(scores.values())
        rows = [[name, *(share(*pair) for pair in pairs)] for name, pairs in scores.items()]
        show(title, rows, *columns)
        kept = sum((kept_tiles(detector, image, MPP) & tiles).sum() for image, tiles in mosaics)
        print("PANDA mosaics:", share(kept, sum(tiles.sum() for _, tiles in mosaics)))
        if options.pen_slides:
            # Every eighth was at hand while the limits were set.
            files = [f for f in options.pen_slides.glob("*.jpg") if int(f.stem[-5:]) % 8 != 1]
            counts = np.array([score_pen_slide(detector, file) for file in files])
            ink, tissue = counts.sum(axis=0)
            print(f"{len(files)} pen slides: ink {share(*ink)}, tissue {share(*tissue)}")
            inky = counts[:, 0, 0] > 0.05 * counts[:, 0, 1]
            print(f"{inky.sum()} of them keep more than 5% of their ink")
        for blur in (0, 1, 2) if options.ink_free else ():
            counts = np.array(list(score_ink_free(detector, options.ink_free, blur)))
            total, worst = share(*counts.sum(axis=0)), min(counts[:, 0] / counts[:, 1])
            print(f"Ink-free images, blurred by {blur} pixels: {total}, at worst {worst:.1%}")
        started = process_time()
        detector(large, MPP)
        print(f"{large.size / 3e6:.1f} megapixels with ink: {process_time() - started:.2f} s\n")
    rows = []
    for name, change in CHANGES.items():
        scores = {path.name: score(find_tissue, path, **change) for path in paths}
        pairs = [*sum(scores.values()), scores[CYTOKERATIN][1]]
        rows.append([name, *(f"{kept / tiles:.1%}" for kept, tiles in pairs)])
    show("Simulated change", rows, *columns, "Cytokeratin kept")
    if options.earlier:
        rows = []
        for name, image, mpp, ink in he_images(data):
            now, before = (kept_tiles(detector, image, mpp) for detector in detectors.values())
            if ink is not None:
                before &= tile_shares(ink, image.shape, mpp) == 0
            rows.append([name, share((now & before).sum(), before.sum()), ""])
            if name in OUTLINES:
                before &= ~labelled_tiles(data / "overviews" / name, image.shape, mpp)[2]
                rows[-1][2] = share((now & before).sum(), before.sum())
        show("H&E", rows, "Earlier ink-free tiles kept", "Of those that touch the outline")
    if options.pictures:
        save_pictures(data, options.pictures)


if __name__ == "__main__":
    main()
