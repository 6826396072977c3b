"""The metrics and slide readers whose code lies in the core join through the usual hooks."""

from functools import cache

from slidebench.filenames import IMAGE_SUFFIXES, OPENSLIDE_SUFFIXES, TIFF_SUFFIXES
from slidebench.plugin.hooks import hookimpl
from slidebench.plugin.specs import SlideReaderSpec
from slidebench.targets.metrics import RANKABLE, Metric


@hookimpl
def slidebench_metrics() -> tuple[Metric, ...]:
    return RANKABLE


@hookimpl
def slidebench_slide_readers() -> tuple[SlideReaderSpec, ...]:
    return built_in_readers()


@cache
def built_in_readers() -> tuple[SlideReaderSpec, ...]:
    """They are made on first use, which a reader's process is spared."""
    return (
        SlideReaderSpec(
            name="openslide",
            description="Aperio, Hamamatsu, Leica, Ventana, Sakura and DICOM, through OpenSlide",
            suffixes=OPENSLIDE_SUFFIXES,
            build="slidebench.slides.formats:vendor_slide",
        ),
        SlideReaderSpec(
            name="mirax",
            description="3DHISTECH, with its data folder, through OpenSlide",
            suffixes=(".mrxs",),
            companions=("{stem}/*",),
            build="slidebench.slides.formats:mirax_slide",
        ),
        SlideReaderSpec(
            name="vms",
            description="Hamamatsu's older formats, with their image files, through OpenSlide",
            suffixes=(".vms", ".vmu"),
            companions=("{stem}[._(]*",),
            build="slidebench.slides.formats:vendor_slide",
        ),
        SlideReaderSpec(
            name="tiff",
            description="OME-TIFF and plain TIFF through tifffile; scanners' through OpenSlide",
            suffixes=TIFF_SUFFIXES,
            build="slidebench.slides.formats:tiff_slide",
        ),
        SlideReaderSpec(
            name="image",
            description="Plain images, through Pillow",
            suffixes=IMAGE_SUFFIXES,
            build="slidebench.slides.formats:image_slide",
        ),
        SlideReaderSpec(
            name="czi",
            description="Zeiss, through pylibCZIrw",
            suffixes=(".czi",),
            build="slidebench.slides.formats.czi:CziSlide",
        ),
        SlideReaderSpec(
            name="vsi",
            description="Olympus, with its data folder, through slideio (the `vsi` extra)",
            suffixes=(".vsi",),
            companions=("_{stem}_/stack*/[!.]*",),
            build="slidebench.slides.formats.vsi:VsiSlide",
        ),
    )
