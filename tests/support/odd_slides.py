"""Slide files that ordinary writers do not make."""

import struct
from pathlib import Path

import imagecodecs
import tifffile

_LEICA = """<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="{canvas[0]}" sizeY="{canvas[1]}"><barcode>YQ==</barcode><image>
<creationDate>2020-01-01T00:00:00Z</creationDate><device model="made up" version="1"/>
<pixels><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
<view sizeX="{size[0]}" sizeY="{size[1]}" offsetX="{corner[0]}" offsetY="{corner[1]}"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><numericalAperture>0.4</numericalAperture>
<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>
</image></collection></scn>"""


def write_scn(path, image, offset):
    """Leica's format at 0.5 um a pixel: a scan at `offset` on a transparent canvas."""
    height, width = image.shape[:2]
    size, corner = [500 * width, 500 * height], [500 * int(pixels) for pixels in offset]
    canvas = [side + start + 300_000 for side, start in zip(size, corner, strict=True)]
    tifffile.imwrite(
        path,
        image,
        bigtiff=True,
        tile=(256, 256),
        compression="jpeg",
        metadata=None,
        description=_LEICA.format(
            canvas=canvas, width=width, height=height, size=size, corner=corner
        ),
        resolution=(20_000, 20_000),
        resolutionunit="CENTIMETER",
    )
    return Path(path)


def claim(path, **tags):
    """Changes what the first page's header says, and none of its data."""
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in tags.items():
            tiff.pages[0].tags[name].overwrite(value, dtype="I")
    return Path(path)


def claim_in_jpeg(path, side):
    """Every JPEG tile says that it is `side` pixels square."""
    content, frame = Path(path).read_bytes(), b"\xff\xc0\x00\x11\x08"
    was = frame + struct.pack(">HH", 256, 256)
    assert was in content
    Path(path).write_bytes(content.replace(was, frame + struct.pack(">HH", side, side)))
    return Path(path)


def write_dicom(path, image, mpp, series=1, tile=64, jpeg=False):
    """One level. Its sequences have no stated length, as most scanners write them. Its JPEG frames
    are YCbCr under a header that says RGB, as in the levels that wsidicomizer adds."""

    def element(tag, kind, value):
        value = value.encode() if isinstance(value, str) else value
        value += bytes(len(value) % 2)
        layout = "<2H2s2xI" if kind == "OB" else "<2H2sH"
        return struct.pack(layout, *divmod(tag, 1 << 16), kind.encode(), len(value)) + value

    def sequence(tag, content):
        start = struct.pack("<2H2s2xi2Hi", *divmod(tag, 1 << 16), b"SQ", -1, 0xFFFE, 0xE000, -1)
        return start + content + struct.pack("<2HI2HI", 0xFFFE, 0xE00D, 0, 0xFFFE, 0xE0DD, 0)

    height, width = image.shape[:2]
    frames = image.reshape(height // tile, tile, width // tile, tile, 3).swapaxes(1, 2)
    slide_class, instance = "1.2.840.10008.5.1.4.1.1.77.1.6", f"2.25.{series}.{width}.{height}"
    meta = element(0x2_0002, "UI", slide_class) + element(0x2_0003, "UI", instance)
    meta += element(0x2_0010, "UI", "1.2.840.10008.1.2." + ("4.50" if jpeg else "1"))
    shorts = {0x02: 3, 0x06: 0, 0x10: tile, 0x11: tile, 0x100: 8, 0x101: 8, 0x102: 7, 0x103: 0}
    values = {0x28_0000 + tag: ("US", struct.pack("<H", n)) for tag, n in shorts.items()} | {
        0x08_0008: ("CS", "ORIGINAL\\PRIMARY\\VOLUME\\NONE"),
        0x08_0016: ("UI", slide_class),
        0x08_0018: ("UI", instance),
        0x20_000E: ("UI", f"2.25.{series}"),
        0x20_9311: ("CS", "TILED_FULL"),
        0x28_0004: ("CS", "RGB "),
        0x28_0008: ("IS", f"{height * width // tile**2:<6}"),
        0x48_0006: ("UL", struct.pack("<I", width)),
        0x48_0007: ("UL", struct.pack("<I", height)),
    }
    spacing = element(0x28_0030, "DS", f"{mpp / 1000:.6f}\\{mpp / 1000:.6f} ")
    parts = [bytes(128), b"DICM", element(0x2_0000, "UL", struct.pack("<I", len(meta))), meta]
    parts += [element(tag, *values[tag]) for tag in sorted(values)]
    parts.append(sequence(0x5200_9229, sequence(0x28_9110, spacing)))
    if jpeg:
        parts.append(struct.pack("<2H2s2xi", 0x7FE0, 0x10, b"OB", -1))
        tiles = frames.reshape(-1, tile, tile, 3)
        for item in [b"", *(imagecodecs.jpeg8_encode(pixels, level=98) for pixels in tiles)]:
            item += bytes(len(item) % 2)
            parts.append(struct.pack("<2HI", 0xFFFE, 0xE000, len(item)) + item)
        parts.append(struct.pack("<2HI", 0xFFFE, 0xE0DD, 0))
    else:
        parts.append(element(0x7FE0_0010, "OB", frames.tobytes()))
    Path(path).write_bytes(b"".join(parts))
    return Path(path)


def philips_description(spacings):
    """The XML on the first page of a Philips TIFF, with each level's microns a pixel."""
    spacing = '<Attribute Name="DICOM_PIXEL_SPACING">"{0}" "{0}"</Attribute>'.format
    levels = "".join(
        f'<DataObject ObjectType="PixelDataRepresentation">{spacing(mpp / 1000)}</DataObject>'
        for mpp in spacings
    )
    return f"""<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">
<Attribute Name="PIM_DP_SCANNED_IMAGES"><Array><DataObject ObjectType="DPScannedImage">
<Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>{spacing(spacings[0] / 1000)}
<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>{levels}</Array></Attribute>
</DataObject></Array></Attribute></DataObject>"""
