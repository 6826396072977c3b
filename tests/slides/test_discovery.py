"""Which files of a folder are slides, and what each is called."""

import os
from pathlib import Path

import openslide
import pytest

from slidebench.cohort.matching import Names, match
from slidebench.slides import dicom
from slidebench.slides.discover import discover
from slidebench.slides.formats import open_slide
from vendor_files import write_dicom

ROOT = Path("root")


def touch(*names):
    for name in names:
        (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / name).touch()


def found(root=ROOT):
    slides = discover(root)
    assert len({slide.name for slide in slides}) == len(slides)
    return {slide.name: [file.name for file in slide.files] for slide in slides}


def joined(*ids):
    """Each ID's file to open, as a run finds it."""
    listed = Names(ids)
    slides = discover(ROOT, lambda name: bool(listed.find(name)))
    files = {s.path.relative_to(ROOT).as_posix(): s.files[0].relative_to(ROOT) for s in slides}
    return {i: str(files[name]) for i, name in match(ids, list(files), "root").items()}


def series(number, *names):
    for level, name in enumerate(names):
        write_dicom(ROOT / name, number, 32 >> level)


def test_labels_and_thumbnails_beside_and_below_slides_are_no_slides():
    touch("a.svs", "a.jpg", "a_label.png", "a.svs.thumb.jpg", "Macro_a.tif", "gone_macro.jpg")
    touch("a/label.jpg", "a/macro.tif", "gone/thumbnail.jpg", "thumbnails/20x/gone.jpg")
    touch("b/b.ndpi", "b/overview.tif", "c.png", "tiles/a.png", "tiles/2.png", "tiles/thumb.jpg")
    assert found() == {
        "a": ["a.svs"],
        "b": ["b.ndpi"],
        "c": ["c.png"],
        "tiles": ["2.png", "a.png"],
    }
    assert joined("a", "b", "gone", "tiles") == {
        "a": "a.svs",
        "b": "b/b.ndpi",
        "tiles": "tiles/2.png",
    }
    assert joined("a_label") == {"a_label": "a_label.png"}


def test_a_large_file_is_a_slide_whatever_its_name():
    touch("12.tif", "macro_12.tif", "12_label.tif")
    os.truncate(ROOT / "macro_12.tif", 60 << 20)
    assert set(found()) == {"12", "macro_12"}


def test_a_cohort_of_thumbnails_alone_is_still_a_cohort():
    touch("a_thumb.png", "overviews/b.png", "overviews/c.png")
    assert set(joined("a_thumb", "b", "c")) == {"a_thumb", "b", "c"}
    assert "a_thumb" in found()


def test_a_data_folder_is_part_of_its_slide():
    touch("a [1].vsi", "_a [1]_/stack1/frame_t.ets", "_a [1]_/stack2/frame_t.tif")
    touch("_a [1]_/stack1/.DS_Store", "m.mrxs", "m/Index.dat", "m/scan.jpg")
    touch("v.vms", "v(0,1).jpg", "v_macro.jpg", "v_2.vms")
    assert found() == {
        "a [1]": ["a [1].vsi", "frame_t.ets", "frame_t.tif"],
        "m": ["m.mrxs", "Index.dat", "scan.jpg"],
        "v": ["v.vms", "v(0,1).jpg", "v_2.vms", "v_macro.jpg"],
        "v_2": ["v_2.vms"],
    }


def test_a_dicom_slide_goes_by_its_folder():
    series(1, "plain/b.dcm", "plain/a.dcm")
    write_dicom(ROOT / "plain/label.dcm", 1, 4, "LABEL")
    series(2, "one/000001.dcm")
    series(3, "bare/IM1", "bare/IM2")
    series(4, "1.2.840.4/1.2.840.4.1", "1.2.840.4/1.2.840.4.2")
    series(5, "stray/1.dcm", "stray/2.dcm")
    write_dicom(ROOT / "stray/label.dcm", 6, 64, "LABEL")
    write_dicom(ROOT / "stray/report.dcm", 5, 64, sop_class="1.2.840.10008.5.1.4.1.1.88.11")
    series(7, "disc/DICOM/0001/IM1")
    write_dicom(ROOT / "disc/DICOMDIR", 7, sop_class="1.2.840.10008.1.3.10")
    touch("stray/empty.dcm", "bare/LICENSE", "bare/thumbnail.jpg")
    expected = {
        "plain": ["b.dcm", "a.dcm", "label.dcm"],
        "one": ["000001.dcm"],
        "bare": ["IM1", "IM2"],
        "1.2.840.4": ["1.2.840.4.1", "1.2.840.4.2"],
        "stray": ["1.dcm", "2.dcm"],
        "disc": ["IM1"],
    }
    assert found() == expected
    assert {i: [Path(file).name] for i, file in joined(*expected).items()} == {
        name: files[:1] for name, files in expected.items()
    }
    touch("one/photo.png")
    assert "one" in found() and joined("one") == {"one": "one/000001.dcm"}
    assert found(ROOT / "one")["one"] == ["000001.dcm"]
    for slide in (slide for slide in discover(ROOT) if slide.name in expected):
        with open_slide(slide.files[0], slide.reader) as opened:
            assert opened.mpp == (0.5, 0.5)


def test_a_flat_folder_of_dicom_slides_is_grouped_as_openslide_does():
    for number in range(1, 4):
        series(number, f"S{number}.dcm", f"x{number}.dcm")
    touch("S4.dcm")
    assert found() == {f"S{n}": [f"S{n}.dcm", f"x{n}.dcm"] for n in (1, 2, 3)} | {"S4": ["S4.dcm"]}
    for slide in discover(ROOT)[:3]:
        assert (
            len({openslide.OpenSlide(f).properties["openslide.quickhash-1"] for f in slide.files})
            == 1
        )


@pytest.mark.parametrize(
    "files",
    [
        {"S1": "P1/S1.dcm", "S2": "P2/S2.dcm"},
        {"2": "1/2.dcm", "1": "2/1.dcm"},
        {"1": "1/1.dcm", "2": "2/1.dcm", None: "3/1.dcm"},
        {"a/1.dcm": "a/1.dcm", "b/1": "b/1.dcm"},
        {"P1": "P1/1.2.3/SM_1.2.4/f3a.dcm", "1.2.5.6": "1.2.5.6.dcm"},
    ],
)
def test_the_tables_ids_choose_between_a_dicom_file_and_its_folders(files):
    for number, name in enumerate(files.values()):
        series(number, name)
    listed = {slide: name for slide, name in files.items() if slide}
    assert joined(*listed) == listed


def test_a_lone_dicom_file_keeps_its_name_where_the_folder_is_not_its_own():
    series(1, "batch/S1.dcm")
    touch("batch/S2.svs")
    series(2, "only/S3.dcm")
    assert set(found(ROOT / "batch")) == {"S1", "S2"}
    series(3, "more/DICOM/S4.dcm")
    series(4, "more/S5/DICOM/0001.dcm")
    assert set(found(ROOT / "more")) == {"S4", "S5"}
    assert set(found(ROOT / "only")) == {"S3"}


def test_few_unrelated_files_are_opened(monkeypatch):
    touch(*(f"array/0.{n}" for n in range(200)), *(f"tiles/{n}.png" for n in range(50)))
    opened = []
    monkeypatch.setattr(dicom, "_header_of", opened.append)
    assert list(found()) == ["tiles"]
    assert len(opened) <= 16


def test_a_real_dicom_file_is_found(shared):
    (slide,) = discover(shared / "slides/dicom")
    assert slide.name == "multi_frame_jpeg_camelyon_challenge_image"
    assert dicom.dicom_in(slide.path.parent, [slide.path.name]).series == [slide.files]
