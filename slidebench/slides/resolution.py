"""A slide's microns a pixel are read from the file or stated by the user, and never guessed."""

import math
from typing import Any
from xml.etree.ElementTree import Element

from slidebench.errors import SlideError
from slidebench.plugin.specs import Tiling

MAX_ENLARGEMENT = 1.25
_MAX_ASPECT = 1.05
# A 100x oil lens gives about 0.1 um a pixel, and a 20x scan that is ten times off states 0.05.
_FINEST_MPP = 0.06
_COARSEST_MPP = 50
# Coarser resolution tags are print settings such as 72 or 300 dpi, not measurements.
_COARSEST_TAG_MPP = 10
_TIFF_UNITS = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}
_MICRON = ("µm", "μm", "um", "micron", "microns", "micrometer", "\\u00B5m")
_UNITS = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6} | dict.fromkeys(_MICRON, 1.0)

Resolution = tuple[float, float]


def resolution_of(across: Any, down: Any) -> Resolution | None:
    if across is None or not 0 < float(across) < math.inf:
        return None
    return float(across), float(down or across)


def microns(length: str | None, unit: str) -> float | None:
    """Convert a length, or return None if its unit is none, such as OME's "reference frame"."""
    return float(length) * _UNITS[unit] if length and unit in _UNITS else None


def from_ome(pixels: Element) -> Resolution | None:
    across, down = (
        microns(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "µm"))
        for axis in "XY"
    )
    return resolution_of(across, down)


def tag_spacing(page: Any) -> Resolution | None:
    """Return a TIFF page's pixel size in the unit of its tags, whatever that is."""
    across, down = page.resolution
    return (1 / across, 1 / down) if min(across, down) > 0 else None


def from_tags(page: Any) -> Resolution | None:
    # ImageJ names in its description the units that TIFF lacks.
    described = (page.parent.imagej_metadata or {}).get("unit")
    unit: float | None = _TIFF_UNITS.get(page.resolutionunit)
    if "XResolution" in page.tags:
        unit = _UNITS.get(str(described), unit)
    if unit is None or min(page.resolution) <= unit / _COARSEST_TAG_MPP:
        return None
    return resolution_of(unit / page.resolution[0], unit / page.resolution[1])


def is_believable(resolution: Resolution) -> bool:
    return min(resolution) >= _FINEST_MPP and max(resolution) <= _COARSEST_MPP


def choose_mpp(in_file: Resolution | None, stated: float | None) -> float:
    if in_file is None or not is_believable(in_file):
        if stated is not None:
            return stated
        remedy = "with `mpp:` or `columns.mpp` in the task, or with --mpp for `extract`"
        if in_file is None:
            raise SlideError(
                "no resolution", f"the file does not state its microns a pixel. State them {remedy}"
            )
        raise SlideError(
            "implausible resolution",
            f"the file states {in_file[0]:.4g} by {in_file[1]:.4g} um a pixel, which no slide "
            f"scanner gives. State the true value {remedy}",
        )
    across, down = in_file
    if max(across, down) > min(across, down) * _MAX_ASPECT:
        raise SlideError("pixels are not square", f"{across:.3g} by {down:.3g} um")
    return across


def refuse_coarse(mpp: float, tiling: Tiling) -> None:
    if mpp > tiling.mpp * MAX_ENLARGEMENT:
        raise SlideError(
            "scan too coarse", f"it has {mpp:.4g} um a pixel and the encoder needs {tiling.mpp:.4g}"
        )
