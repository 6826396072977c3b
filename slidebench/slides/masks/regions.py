"""This module reads regions that were drawn in QuPath (GeoJSON) or ASAP (XML)."""

import gzip
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError, UserError
from slidebench.files import read_text
from slidebench.slides.masks import TOO_LARGE, UNCLASSIFIED, UNREADABLE, Names

MAX_BYTES = 100_000_000

Ring = NDArray[np.float64]
"""A ring is [corners, 2], as x and y in level-0 pixels."""

_QUPATH_KEYS = {"objectType", "object_type", "isLocked", "classification"}
_DETECTIONS = re.compile("cell|detection|tile", re.IGNORECASE)
_WITHOUT_AREA = {"point", "multipoint", "linestring", "multilinestring"}
_ASAP_WITHOUT_AREA = {"dot", "pointset", "measurement"}
_ASAP_DEFAULT_NAME = re.compile(r"(Annotation|_)? ?\d*")
_CAMELYON16 = {"_0": "Tumor", "_1": "Tumor", "_2": "Exclusion"}
_SPLINE_STEPS = 8
_READ_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile, RuntimeError, UserError)
_STRUCTURE_ERRORS = (SyntaxError, ValueError, LookupError, TypeError, AttributeError, OverflowError)


@dataclass(frozen=True)
class Region:
    names: Names
    outline: Ring
    holes: tuple[Ring, ...] = ()
    is_from_qupath: bool = False
    """QuPath counts from the corner of the scanned area, and other programs from the file's."""


def read_regions(path: Path) -> list[Region]:
    try:
        text = read_text(path, _unpacked(path)).lstrip("\ufeff \t\r\n")
        if not text:
            raise ValueError("the file is empty")
        regions = _from_asap(text) if text.startswith("<") else _from_geojson(text)
        return [region for region in regions if len(region.outline) > 2]
    except SlideError:
        raise
    except json.JSONDecodeError as error:
        raise SlideError(UNREADABLE, f"{path} is not valid JSON or XML: {error}") from error
    except _READ_ERRORS + _STRUCTURE_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise SlideError(UNREADABLE, f"{path}: {cause}") from error


def _unpacked(path: Path) -> bytes:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
            if len(names) != 1:
                raise ValueError(f"it holds {len(names)} files, not one")
            with archive.open(names[0]) as member:
                content = member.read(MAX_BYTES + 1)
    else:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise SlideError(
            TOO_LARGE, f"{path} is over {MAX_BYTES:,} bytes. Export the annotations without cells"
        )
    return content


def _ring(points: Any) -> Ring:
    ring = np.array([point[:2] for point in points], np.float64).reshape(len(points), 2)
    if not np.isfinite(ring).all():
        raise ValueError("a coordinate is not a number")
    return ring


def _from_geojson(text: str) -> list[Region]:
    annotations: list[Region] = []
    detections: list[Region] = []
    for feature in _features(json.loads(text)):
        properties = feature.get("properties") or {}
        # QuPath 0.2 has the kind of object as its ID, and 0.3 as `object_type`.
        legacy = feature["id"] if str(feature.get("id")).startswith("Path") else ""
        kind = str(properties.get("objectType") or properties.get("object_type") or legacy)
        if "root" in kind.lower() or properties.get("isMissing"):
            continue
        names, is_from_qupath = _names(properties), not _QUPATH_KEYS.isdisjoint(properties)
        found = detections if _DETECTIONS.search(kind) else annotations
        for outline, *holes in filter(None, _polygons(feature["geometry"])):
            found.append(Region(names, _ring(outline), tuple(map(_ring, holes)), is_from_qupath))
    # An export of all objects also has the cells that were detected inside the annotations.
    return annotations or detections


def _features(item: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(item, list):
        for member in item:
            yield from _features(member)
    elif not isinstance(item, dict) or not item.keys() & {"type", "geometry", "features", "root"}:
        raise ValueError("it is JSON, but not GeoJSON")
    elif "geometry" in item:
        yield item
        yield from _features((item.get("properties") or {}).get("childObjects", []))
    elif "features" in item or "root" in item:
        yield from _features(item.get("features", item.get("root")))
    else:
        yield {"geometry": item}


def _polygons(geometry: Mapping[str, Any] | None) -> list[Any]:
    if geometry is None or (kind := geometry["type"].lower()) in _WITHOUT_AREA:
        return []
    if kind == "geometrycollection":
        return [polygon for part in geometry["geometries"] for polygon in _polygons(part)]
    if kind not in ("polygon", "multipolygon"):
        raise ValueError(f"'{geometry['type']}' is no GeoJSON geometry")
    return [geometry["coordinates"]] if kind == "polygon" else list(geometry["coordinates"])


def _names(properties: Mapping[str, Any]) -> Names:
    """A derived class, such as `Tumor: Positive`, also goes by its first part."""
    stated = (properties.get(key) for key in ("classification", "class", "label"))
    found = next((value for value in stated if value is not None), "")
    if isinstance(found, dict):
        found = found.get("names") or found.get("name") or ""
    parts = found if isinstance(found, list) else str(found).split(": ")
    # A TMA core's name is its place in the grid, which is no class.
    fallback = UNCLASSIFIED if "isMissing" in properties else ""
    names = [": ".join(parts) or fallback, *parts[:1], str(properties.get("name") or "")]
    return tuple(dict.fromkeys(filter(None, names))) or (UNCLASSIFIED,)


def _from_asap(text: str) -> list[Region]:
    root = ElementTree.fromstring(text)
    annotations = list(root.iter("Annotation"))
    if root.tag != "ASAP_Annotations" and root.find(".//Annotation/Coordinates") is None:
        raise ValueError("it is XML, but not ASAP's. Open it in QuPath and export GeoJSON")
    parents = {g.get("Name", ""): g.get("PartOfGroup", "None") for g in root.iter("Group")}
    groups = {annotation.get("PartOfGroup") for annotation in annotations}
    # CAMELYON17 draws `normal` around what is not tumour inside its `metastases`.
    renamed = {"normal": "Exclusion"} if groups == {"metastases", "normal"} else _CAMELYON16
    regions = []
    for annotation in annotations:
        if (kind := annotation.get("Type", "").lower()) in _ASAP_WITHOUT_AREA:
            continue
        corners = sorted(annotation.iter("Coordinate"), key=lambda c: int(c.get("Order", 0)))
        # ASAP writes numbers in the computer's language, so some have a decimal comma.
        ring = _ring([[c.attrib[axis].replace(",", ".") for axis in "XY"] for c in corners])
        names = _groups(annotation, parents)
        if names[0] in renamed:
            names.insert(0, renamed[names[0]])
        regions.append(Region(tuple(names), _spline(ring) if kind == "spline" else ring))
    return regions


def _groups(annotation: ElementTree.Element, parents: Mapping[str, str]) -> list[str]:
    """List an annotation's groups from the innermost outwards, or else the name it was given."""
    groups: list[str] = []
    group = annotation.get("PartOfGroup", "None")
    while group not in ("None", "", *groups):
        groups.append(group)
        group = parents.get(group, "None")
    name = annotation.get("Name", "")
    return groups or [UNCLASSIFIED if _ASAP_DEFAULT_NAME.fullmatch(name) else name]


def _spline(points: Ring) -> Ring:
    """Trace the closed centripetal Catmull-Rom curve through the points, as ASAP shows it."""
    points = points[(points != np.roll(points, 1, axis=0)).any(axis=1)]
    chords = np.roll(points, -1, axis=0) - points
    after = np.linalg.norm(chords, axis=1, keepdims=True) ** 0.5
    before, speeds = np.roll(after, 1, axis=0), chords / after
    tangents = (speeds * before + np.roll(speeds, 1, axis=0) * after) / (before + after)
    leaving, arriving = tangents * after, np.roll(tangents, -1, axis=0) * after
    t = np.linspace(0, 1, _SPLINE_STEPS, endpoint=False)[:, None, None]
    bend = t * (1 - t) * ((1 - t) * (leaving - chords) - t * (arriving - chords))
    curve: Ring = (points + t * chords + bend).transpose(1, 0, 2).reshape(-1, 2)
    return curve
