import gzip
import json
import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from slidebench.cache.metadata import MetadataStore
from slidebench.errors import SlideError, UserError
from slidebench.slides.discover import discover, slide_at
from slidebench.slides.masks import Mask
from slidebench.slides.masks.attach import check_masks, find_masks, without_masks
from slidebench.slides.masks.coverage import read_mask
from slidebench.slides.slide import Level
from slidebench.specs.task import Masks
from slidebench.specs.yaml_file import read_yaml
from slidebench.tasks.loading import parse_task

# The slide is 4,000 x 3,000 pixels, and the result has a pixel for every 100 x 100.
SIZE = (40, 30)


def read(path, *classes, size=SIZE, origin=(0, 0)):
    slide = SimpleNamespace(levels=[Level(4000, 3000, 1)], origin=origin)
    return read_mask(Mask(Path(path), classes), slide, size)


def painted(*boxes, scale=1):
    """Each box is its left, top, right and bottom in pixels of the result, and its value."""
    image = np.zeros((30 * scale, 40 * scale), np.uint8)
    for left, top, right, bottom, value in boxes:
        image[top * scale : bottom * scale, left * scale : right * scale] = value
    return image


A, B, INNER = (4, 2, 20, 14), (24, 16, 36, 28), (8, 6, 12, 10)
ONLY_A = painted((*A, 255))


def ring(box):
    left, top, right, bottom = (100 * side for side in box)
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def feature(box, label=None, **properties):
    properties = {"objectType": "annotation"} | properties
    if label:
        properties["classification"] = {"name": label, "color": [200, 0, 0]}
    geometry = {"type": "Polygon", "coordinates": [ring(box)]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def geojson(content, name="a.geojson"):
    Path(name).write_text(json.dumps(content))
    return name


def asap(*annotations, name="a.xml", groups=""):
    """Each annotation is its type, group and corners, which are written in a shuffled order."""
    text = ""
    for number, (kind, group, corners) in enumerate(annotations):
        lines = [f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(corners)]
        text += (
            f'<Annotation Name="_{number}" Type="{kind}" PartOfGroup="{group}">'
            f"<Coordinates>{''.join(lines[::2] + lines[1::2])}</Coordinates></Annotation>"
        )
    Path(name).write_text(
        f'<?xml version="1.0"?><ASAP_Annotations><Annotations>{text}</Annotations>'
        f"<AnnotationGroups>{groups}</AnnotationGroups></ASAP_Annotations>"
    )
    return name


def failure(path, *classes):
    with pytest.raises(SlideError) as caught:
        read(path, *classes)
    assert Path(path).name in caught.value.detail and Path(path).name not in caught.value.reason
    return str(caught.value)


def test_a_stored_task_of_version_3():
    stored = Path(__file__).parents[1] / "stored" / "task_v3" / "task.yaml"
    task = parse_task(read_yaml(stored))
    assert task.override_mpp and task.masks == Masks(
        path="regions/", classes=("Tumor", "-Necrosis", "2"), tissue_only=True, others="detect"
    )
    start = "table: t.csv\ncolumns: {slide: s}\nmasks: m\n"
    Path("t.yaml").write_text(start + "slides: s")
    assert parse_task(read_yaml(Path("t.yaml"))).masks == Masks(path="m")
    Path("t.yaml").write_text("masks: {path: m, others: , classes: Tumor, Stroma}")
    with pytest.raises(UserError, match="'Stroma' has no key"):
        read_yaml(Path("t.yaml"))
    Path("t.yaml").write_text(start + "features: {f: f}")
    with pytest.raises(UserError, match="`masks` needs `slides`"):
        parse_task(read_yaml(Path("t.yaml")))


def paletted(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


def save_pyramid(path, on):
    with tifffile.TiffWriter(path) as writer:
        writer.write(on, tile=(48, 48), compression="lzw", subifds=1)
        writer.write(on[::2, ::2] * 0, tile=(48, 48), subfiletype=1)


IMAGES = {
    "1-bit.png": lambda p, on: Image.fromarray(on > 0).save(p),
    "ones.png": lambda p, on: Image.fromarray(on).save(p),
    "16-bit.png": lambda p, on: Image.fromarray(on * np.uint16(65535)).save(p),
    "rgb.bmp": lambda p, on: Image.fromarray(on * 255).convert("RGB").save(p),
    "green.png": lambda p, on: Image.fromarray(np.dstack([on * 0, on * 200, on * 0])).save(p),
    "opaque.png": lambda p, on: Image.fromarray(on * 255).convert("RGBA").save(p),
    "black paint.png": lambda p, on: Image.fromarray(np.dstack([on * 0] * 3 + [on * 90])).save(p),
    "white layer.png": lambda p, on: Image.fromarray(np.dstack([on | 255, on * 255])).save(p),
    "qupath.png": lambda p, on: paletted(on, [255, 255, 255, 200, 0, 0]).save(p),
    "optimised.png": lambda p, on: paletted(1 - on, [255, 255, 255, 0, 0, 0]).save(p),
    "grey.JPG": lambda p, on: Image.fromarray(on * 255).convert("RGB").save(p),
    "bool.tif": lambda p, on: tifffile.imwrite(p, on > 0, rowsperstrip=7),
    "fax.tif": lambda p, on: Image.fromarray(on > 0).save(p, compression="group4"),
    "float.tif": lambda p, on: tifffile.imwrite(p, on.astype("float32"), compression="zlib"),
    "jpeg.tif": lambda p, on: tifffile.imwrite(p, on * 255, tile=(64, 64), compression="jpeg"),
    "planes.tif": lambda p, on: tifffile.imwrite(
        p, np.stack([on * 255] * 3), photometric="rgb", planarconfig="separate", rowsperstrip=16
    ),
    "pyramid.ome.tif": save_pyramid,
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_gives_the_same_mask_however_it_was_saved(name):
    IMAGES[name](name, painted((*A, 1), (36, 27, 40, 30, 1), scale=5))
    assert np.array_equal(read(name), painted((*A, 255), (36, 27, 40, 30, 255)))


def test_an_image_may_have_any_scale_and_soft_edges():
    Image.fromarray(ONLY_A[::2, ::2]).save("small.png")
    assert np.array_equal(read("small.png"), ONLY_A)
    soft = cv2.resize(painted((*A, 255), scale=10), (133, 100), interpolation=cv2.INTER_AREA)
    Image.fromarray(soft).save("soft.png")
    assert len(np.unique(soft)) > 2 and np.array_equal(read("soft.png") > 127, ONLY_A > 0)


def test_label_values_and_colours_are_chosen_by_classes():
    labels = painted((*A, 2), (*B, 3), scale=3)
    tifffile.imwrite("panda.tiff", np.dstack([labels, labels * 0, labels * 0]), tile=(32, 32))
    assert np.array_equal(read("panda.tiff", "2"), ONLY_A)
    assert np.array_equal(read("panda.tiff", "all", "-3"), ONLY_A)
    assert np.array_equal(read("panda.tiff", "-2"), 255 - ONLY_A)
    assert np.array_equal(read("panda.tiff", "0", "3"), 255 - ONLY_A)
    assert "has 2, 3" in failure("panda.tiff")
    colours = np.array([[255] * 3, [0] * 3, [255, 0, 0], [0, 0, 255]], np.uint8)
    Image.fromarray(colours[labels]).save("colours.png")
    assert np.array_equal(read("colours.png", "#FF0000"), ONLY_A)


def test_the_real_pen_masks_keep_their_area(shared):
    for path in sorted((shared / "data" / "overviews").glob("pen_*_mask.png")):
        with Image.open(path) as image:
            slide = SimpleNamespace(levels=[Level(image.width * 16, image.height * 16, 1)])
            size, share = (image.width // 3, image.height // 3), np.mean(np.asarray(image) > 0)
        assert read_mask(Mask(path), slide, size).mean() / 255 == pytest.approx(share, rel=0.01)


def test_images_that_are_no_mask_of_this_slide():
    Image.fromarray(ONLY_A.T).save("turned.png")
    assert failure("turned.png").startswith("mask does not fit the slide")
    picture = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(picture).save("picture.png")
    Image.fromarray(ONLY_A // 255).save("ones.jpg")
    assert all("rather than a mask" in failure(name) for name in ("picture.png", "ones.jpg"))
    tifffile.imwrite("stack.tif", np.stack([ONLY_A] * 2))
    assert "several planes" in failure("stack.tif")
    tifffile.imwrite("cut.tif", ONLY_A)
    for name in ("cut.tif", "turned.png"):
        for length in (-40, 9, 0):
            Path(name).write_bytes(Path(name).read_bytes()[:length])
            assert failure(name).startswith("unreadable mask")


def test_polygons_are_filled_as_matplotlib_fills_them():
    from matplotlib.path import Path as Outline

    random = np.random.default_rng(0)
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    outer, hole, other = (
        centre + circle * random.uniform(*radii, (60, 1))
        for centre, radii in [(1500, (700, 1900)), (1500, (200, 650)), (2300, (300, 1200))]
    )
    parts = [[outer.tolist(), hole.tolist()], [other[::-1].tolist()]]
    geojson({"type": "MultiPolygon", "coordinates": parts})
    centres = (np.indices((80, 60)).T.reshape(-1, 2) + 0.5) * 50
    inside = [Outline(points).contains_points(centres) for points in (outer, hole, other)]
    expected = (inside[0] & ~inside[1] | inside[2]).reshape(30, 2, 40, 2).mean(axis=(1, 3)) * 255
    assert np.abs(read("a.geojson") - expected).max() <= 1


def test_every_form_of_qupaths_export():
    one = feature(A, "Tumor")
    line = {"type": "Feature", "geometry": {"type": "LineString", "coordinates": ring(B)}}
    cell = feature(B, "Immune cells", objectType="cell")
    root = feature((0, 0, 40, 30), objectType="root", childObjects=[one])
    forms = [
        one,
        one["geometry"],
        [one, line, cell],
        {"type": "FeatureCollection", "features": [one]},
        {"root": root},
        [one, feature(B) | {"id": "PathDetectionObject", "properties": {"isLocked": False}}],
        [feature(A, name="A-1", isMissing=False), feature(B, name="A-2", isMissing=True)],
        {"type": "GeometryCollection", "geometries": [one["geometry"], line["geometry"]]},
    ]
    for form in forms:
        assert np.array_equal(read(geojson(form)), ONLY_A), form
    Path("a.geojson.gz").write_bytes(gzip.compress(json.dumps(one).encode("utf-16")))
    with zipfile.ZipFile("a.geojson.zip", "w") as archive:
        archive.writestr("a.geojson", json.dumps(one))
    assert all(np.array_equal(read(f"a.geojson.{end}"), ONLY_A) for end in ("gz", "zip"))


def test_regions_are_chosen_and_cut_out_by_class_or_name():
    derived = feature(A, classification={"names": ["Tumor", "Positive"]})
    geojson([derived, feature(INNER, "Necrosis"), feature(B, name="Margin")])
    with_hole = painted((*A, 255), (*INNER, 0))
    for classes in (["tumour"], ["Tumor: Positive"], ["all", "-margin"]):
        assert np.array_equal(read("a.geojson", *classes), ONLY_A)
    assert np.array_equal(read("a.geojson", "Tumor", "-Necrosis"), with_hole)
    assert np.array_equal(read("a.geojson", "-Tumor"), 255 - ONLY_A)
    assert not read("a.geojson", "Stroma").any()
    geojson([feature(INNER, "Ignore*"), feature(A, "Tumor")])
    assert np.array_equal(read("a.geojson", "Tumor"), with_hole)
    assert np.array_equal(read("a.geojson", "Ignore"), painted((*INNER, 255)))


def test_only_qupath_counts_from_the_corner_of_the_scanned_area():
    moved = np.roll(ONLY_A, (3, 5), axis=(0, 1))
    assert np.array_equal(read(geojson(feature(A)), origin=(500, 300)), moved)
    trident = feature(A) | {"properties": {"tissue_id": 0}}
    with pytest.raises(SlideError, match="several scenes"):
        read(geojson(feature(A)), origin=None)
    assert np.array_equal(read(geojson(trident), origin=(500, 300)), ONLY_A)
    assert np.array_equal(read(asap(("Polygon", "None", ring(A))), origin=(500, 300)), ONLY_A)


def test_asap_groups_commas_and_camelyons_exclusions():
    commas = [(f"{x},25", f"{y},0") for x, y in ring(A)[:4]]
    asap(
        ("Rectangle", "G3", commas),
        ("PointSet", "G3", ring(B)),
        groups='<Group Name="G3" PartOfGroup="Cancer"/><Group Name="Cancer" PartOfGroup="None"/>',
    )
    assert all(np.array_equal(read("a.xml", *c), ONLY_A) for c in ([], ["G3"], ["cancer"]))
    expected = painted((*A, 255), (*B, 255), (*INNER, 0))
    for wanted, groups in [
        ("Tumor", ["_0", "_2", "_1"]),
        ("Tumor", ["Tumor", "Exclusion", "Tumor"]),
        ("metastases", ["metastases", "normal", "metastases"]),
    ]:
        asap(*(("Polygon", g, ring(box)) for g, box in zip(groups, (A, INNER, B), strict=True)))
        assert np.array_equal(read("a.xml", wanted), expected)


def test_an_asap_spline_is_a_curve_and_a_loop_drawn_twice_is_filled():
    angles = np.radians([0, 40, 40, 90, 130, 180, 215, 270, 320])
    corners = 1500 + 1200 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    # Straight lines between the same points would miss a tenth of the circle.
    area = read(asap(("Spline", "None", corners)), size=(200, 150)).mean() / 255 * 4000 * 3000
    assert area == pytest.approx(np.pi * 1200**2, rel=0.02)
    assert np.array_equal(read(asap(("Polygon", "None", ring(A) * 2))), ONLY_A)


def test_regions_that_are_damaged_or_of_another_slide(monkeypatch):
    assert np.array_equal(read(geojson(feature((-3, -3, 20, 14)))), painted((0, 0, 20, 14, 255)))
    for box in [(10, 10, 70, 50), (41, 5, 45, 9)]:
        assert failure(geojson(feature(box))).startswith("mask does not fit the slide")
    for text, cause in [
        ("", "is empty"),
        (json.dumps(feature(A))[:-9], "line 1"),
        ('{"mpp": 0.5}', "not GeoJSON"),
        ('{"type": "Polygon"}', "'coordinates' is missing"),
        ('{"type": "Polygon", "coordinates": [[[0, 0], [9, NaN], [9, 9]]]}', "not a number"),
        ("<Annotations><Annotation><Regions/></Annotation></Annotations>", "not ASAP's"),
        ("<ASAP_Annotations><Annotations>", "line 1"),
    ]:
        Path("a.json").write_text(text)
        assert failure("a.json").startswith("unreadable mask") and cause in failure("a.json")
    monkeypatch.setattr("slidebench.slides.masks.regions.MAX_BYTES", 20)
    assert failure("a.geojson").startswith("mask too large")


def check(*paths, classes=(), notes=None):
    masks = {path: Mask(Path(path), tuple(classes)) for path in paths}
    try:
        check_masks(masks, notes or MetadataStore(Path("notes")))
    except UserError as error:
        return str(error)
    return ""


def test_planning_stops_where_masks_could_mean_two_things():
    for name in ("Tumor", "tumour", "Normal", "Ignore*"):
        geojson(feature(A, name), name.strip("*") + ".json")
    geojson([feature(A, "Tumor"), feature(INNER, "Ignore*")], "both.json")
    geojson(feature(A), "plain.json")
    for value in (0, 1, 2, 255):
        Image.fromarray(painted((*A, value))).save(f"{value}.png")
    Path("bad.json").write_text("{")
    assert check("Tumor.json", "tumour.json", "bad.json") == ""
    assert check("0.png", "1.png", "255.png", "plain.json") == ""
    assert check("Tumor.json", "Normal.json", classes=["Normal"]) == ""
    assert "Tumor (in 1), Normal (in 1)" in check("Tumor.json", "Normal.json")
    assert "classes: [Tumor]}` in the task, or --mask-class Tumor" in check("both.json")
    assert 'classes: ["-Ignore*"], tissue_only: true' in check("Ignore.json")
    assert "1 (in 1), 2 (in 1)" in check("1.png", "2.png")
    assert "Did you mean 'Tumor'" in check("both.json", classes=["Tumro"])
    assert "class 'Ink'" in check("both.json", classes=["Tumor", "-Ink"])
    assert "255.png is an image" in check("Tumor.json", "255.png", classes=["Tumor"])
    assert "None of the masks can be read" in check("bad.json")
    assert "0 (in 1), 1 (in 1)" in check(geojson([feature(A, "0"), feature(B, "1")]))
    assert "are empty" in check("0.png")


def test_planning_reads_a_mask_again_only_when_it_changes(monkeypatch):
    notes = MetadataStore(Path("notes"))
    assert check(geojson(feature(A, "Tumor")), notes=notes) == ""
    with monkeypatch.context() as patch:
        patch.setattr("slidebench.slides.masks.attach.read_regions", pytest.fail)
        assert check("a.geojson", notes=notes) == ""
    assert "Stroma" in check(geojson([feature(A, "Tumor"), feature(B, "Stroma")]), notes=notes)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def found(folder, **slides):
    masks = find_masks(Path(folder), {k: slide_at(Path(v)) for k, v in slides.items()}, (), False)
    return {name: mask.path.as_posix() for name, mask in masks.items()}


def test_masks_are_found_as_users_name_them():
    named = {
        "a": "m/a_mask.tiff",
        "b.1": "m/B.1.SVS-Mask.PNG",
        "c": "m/c.svs/c.svs_mask_use.png",
        "d": "m/contours_geojson/d.geojson",
        "tumor_001": "m/tumor_001.xml",
        "e": "m/e/mask.png",
        "f": "m/mask_f.ome.tif",
        "g": "m/g.tissue_mask.geojson.gz",
        "g_roi": "m/g_roi_mask.png",
    }
    touch(*named.values(), "m/c.svs/c.svs_thumb.png", "m/a2_mask.png", "m/.h.png", "m/h.txt")
    assert found("m", h="s/h.svs", **{name: f"s/{name}.svs" for name in named}) == named
    assert found("m", a="s/scan 17.svs") == {"a": "m/a_mask.tiff"}
    mask = find_masks(Path("m"), {"a": slide_at(Path("a.svs"))}, ["Tumor"], True)["a"]
    assert pickle.loads(pickle.dumps(mask)) == Mask(Path("m/a_mask.tiff"), ("Tumor",), True)


def test_namesakes_are_told_apart_or_refused():
    touch("m/x/1.png", "m/y/1.png", "n/1.xml", "n/2.xml", "n/2_mask.png")
    assert found("m", x="s/x/1.svs", y="s/y/1.svs") == {"x": "m/x/1.png", "y": "m/y/1.png"}
    for folder, slides, message in [
        ("n", {"x": "s/x/1.svs", "y": "s/y/1.svs"}, "fits more than one slide: x, y"),
        ("n", {"2": "s/2.svs"}, "more than one mask: n/2.xml, n/2_mask.png"),
        ("n", {"p": "s/p.svs"}, "'p.svs', and that folder has '1.xml'"),
        ("nowhere", {"p": "s/p.svs"}, "does not exist"),
    ]:
        with pytest.raises(UserError, match=message):
            found(folder, **slides)


def test_masks_may_lie_among_the_slides():
    slides = ["s/a.tiff", "s/b.svs", "s/c.png", "s/d.tif", "s/e.svs"]
    masks = ["s/a_mask.tiff", "s/b.png", "s/c-roi.png", "s/qc/e.svs/e.svs_mask_use.png"]
    touch(*slides, *masks, "s/gone_mask.png", "s/qc/e.svs/e.svs_thumb.png")
    kept = without_masks(discover(Path("s")), Path("s"))
    assert [slide.path.as_posix() for slide in kept] == slides
    assert list(found("s", **{slide.name: slide.path for slide in kept}).values()) == masks
    touch("t/a.png", "t/masks/a.png", "t/masks/b.png")
    assert [slide.name for slide in without_masks(discover(Path("t")), Path("t/masks"))] == ["a"]
