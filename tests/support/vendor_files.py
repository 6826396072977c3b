"""Made-up CZI, DICOM and VSI data, written byte by byte so that no reader checks its own work."""

import struct
from pathlib import Path

import cv2
import imagecodecs
import numpy as np

_JPEG_XR_FORMAT = bytes.fromhex("24c3dd6f034efe4bb1853d77768dc9")


def _jpeg_xr(pixels):
    """libCZI takes 24-bit colour only where the container calls it BGR. The stream is the same."""
    stream = imagecodecs.jpegxr_encode(np.ascontiguousarray(pixels))
    return bytes(stream).replace(_JPEG_XR_FORMAT + b"\x0d", _JPEG_XR_FORMAT + b"\x0c", 1)


CZI_COMPRESSIONS = {
    "none": (0, lambda pixels: pixels[..., ::-1].tobytes()),
    "jpegxr": (4, _jpeg_xr),
    "zstd": (5, lambda pixels: imagecodecs.zstd_encode(pixels[..., ::-1].tobytes())),
}
SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"


def czi_scene(image, x=0, y=0, layers=(), frame=256, overlap=0, unscanned=(), **plane):
    """Subblocks as (pixels, logical box, plane). The frames whose corners are in `unscanned` are
    left out, and the pyramid is black there."""
    height, width = image.shape[:2]
    blocks, seen = [], np.zeros_like(image)
    for top in range(0, height - overlap, frame - overlap):
        for left in range(0, width - overlap, frame - overlap):
            if (left, top) not in unscanned:
                part = seen[top : top + frame, left : left + frame]
                part[:] = image[top : top + frame, left : left + frame]
                box = x + left, y + top, part.shape[1], part.shape[0]
                blocks.append((part, box, {"C": 0, "M": len(blocks)} | plane))
    for layer in layers:
        side = frame * layer
        for top in range(0, height, side):
            for left in range(0, width, side):
                part = seen[top : top + side, left : left + side]
                h, w = part.shape[:2]
                small = cv2.resize(part, (w // layer, h // layer), interpolation=cv2.INTER_AREA)
                blocks.append((small, (x + left, y + top, w, h), {"C": 0} | plane))
    return blocks


def write_czi(path, blocks, mpp=0.5, compression="jpegxr", about=""):
    """Returns where each subblock's data lie, as (offset, length)."""

    def segment(name, body):
        padded = body + bytes(-len(body) % 32)
        return struct.pack("<16sqq", name, len(padded), len(body)) + padded

    code, encode = CZI_COMPRESSIONS[compression]
    content, entries, spans = bytearray(544), [], []
    for pixels, (x, y, w, h), plane in blocks:
        sizes = [("X", x, w, pixels.shape[1]), ("Y", y, h, pixels.shape[0])]
        sizes += [(name, place, 1, 1) for name, place in plane.items()]
        pixel_type = 3 * (pixels.ndim == 3) + (pixels.dtype == np.uint16)
        is_smaller = 2 * (w != pixels.shape[1])
        entry = struct.pack(
            "<2siqiiB5xi", b"DV", pixel_type, len(content), 0, code, is_smaller, len(sizes)
        )
        for name, start, size, stored in sizes:
            entry += struct.pack("<4siifi", name.encode(), start, size, 0, stored)
        data = encode(pixels)
        head = (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0")
        entries.append(entry)
        spans.append((len(content) + 32 + len(head), len(data)))
        content += segment(b"ZISRAWSUBBLOCK", head + data)
    boxes = np.array([(x, y, x + w, y + h) for _, (x, y, w, h), _ in blocks])
    width, height = boxes[:, 2:].max(0) - boxes[:, :2].min(0)
    scenes = len({plane.get("S") for *_, plane in blocks})
    distances = "".join(
        f'<Distance Id="{axis}"><Value>{mpp / 1e6}</Value></Distance>' for axis in "XY" if mpp
    )
    xml = (
        f"<ImageDocument><Metadata><Information><Image><SizeX>{width}</SizeX>"
        f"<SizeY>{height}</SizeY><SizeS>{scenes}</SizeS>{about}</Image></Information>"
        f"<Scaling><Items>{distances}</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    metadata_at = len(content)
    content += segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    attachments_at = len(content)
    content += segment(b"ZISRAWATTDIR", bytes(256))
    places = len(content), metadata_at, attachments_at
    header = struct.pack("<ii44xqq4xq", 1, 0, *places).ljust(512, b"\0")
    content += segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    content[:544] = segment(b"ZISRAWFILE", header)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return spans


def write_dicom(path, series, side=32, kind="VOLUME", sop_class=SLIDE_CLASS):
    """One grey level of a slide that is 32 pixels wide. It refers to another series first."""

    def element(group, number, vr, value):
        value = value.encode() if isinstance(value, str) else value
        value += (b"\0" if vr == "UI" else b" ") * (len(value) % 2)
        size = "<2xI" if vr == "OB" else "<H"
        head = struct.pack("<HH2s", group, number, vr.encode())
        return head + struct.pack(size, len(value)) + value

    def sequence(group, number, inner):
        start = struct.pack("<HH2s2xiHHi", group, number, b"SQ", -1, 0xFFFE, 0xE000, -1)
        return start + inner + struct.pack("<HHiHHi", 0xFFFE, 0xE00D, 0, 0xFFFE, 0xE0DD, 0)

    def shorts(values):
        return [element(0x28, n, "US", struct.pack("<H", value)) for n, value in values.items()]

    meta = element(2, 2, "UI", sop_class) + element(2, 0x10, "UI", "1.2.840.10008.1.2.1")
    spacing = element(0x28, 0x30, "DS", f"{0.016 / side}\\{0.016 / side}")
    body = [
        element(8, 8, "CS", f"ORIGINAL\\PRIMARY\\{kind}\\NONE"),
        element(8, 0x18, "UI", f"2.25.{series}.{side}"),
        sequence(8, 0x1115, element(0x20, 0xE, "UI", "2.25.999")),
        element(0x20, 0xE, "UI", f"2.25.{series}"),
        element(0x20, 0x9311, "CS", "TILED_FULL"),
        *shorts({2: 3}),
        element(0x28, 4, "CS", "RGB"),
        *shorts({6: 0}),
        element(0x28, 8, "IS", "1"),
        *shorts({0x10: side, 0x11: side, 0x100: 8, 0x101: 8, 0x102: 7, 0x103: 0}),
        *(element(0x48, number, "UL", struct.pack("<I", side)) for number in (6, 7)),
        sequence(0x5200, 0x9229, sequence(0x28, 0x9110, spacing)),
        element(0x7FE0, 0x10, "OB", bytes([series % 256]) * (side * side * 3)),
    ]
    length = element(2, 0, "UL", struct.pack("<I", len(meta)))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(bytes(128) + b"DICM" + length + meta + b"".join(body))


def write_ets(path, size, colour, tile=512, levels=6):
    """A scene of a VSI. Its first tile is in `colour`, its last is grey, and the rest is absent."""
    columns, rows = ((side - 1) // tile for side in size)
    tiles = [(columns, rows, 0, tile, (90, 90, 90))]
    tiles += [(0, 0, level, tile >> level, colour) for level in range(levels)]
    data, index, start = b"", b"", 64 + 228
    for column, row, level, side, fill in tiles:
        pixels = np.full((tile, tile, 3), 255, np.uint8)
        pixels[:side, :side] = fill
        stream = imagecodecs.jpeg8_encode(pixels, level=95)
        index += struct.pack("<4x4iqI4x", column, row, 0, level, start + len(data), len(stream))
        data += stream
    head = struct.pack("<4s3IQI4xQI20x", b"SIS", 64, 2, 4, 64, 228, start + len(data), len(tiles))
    about = struct.pack("<4s9I112xI", b"ETS", 3, 2, 3, 4, 2, 95, tile, tile, 1, 1).ljust(228, b"\0")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(head + about + data + index)
