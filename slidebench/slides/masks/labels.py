"""A mask image as label values, however it was saved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from slidebench.errors import SlideError
from slidebench.slides.masks.mask import BACKGROUND, TOO_LARGE, UNREADABLE, Names
from slidebench.slides.masks.pixels import sample_image

MAX_VALUES = 32
_WHITE = 255
_NOISE = 32
"""How far JPEG strays from black or white."""
_COLOUR = 1 << 24
"""Added to a packed colour, to tell it from a grey value."""


@dataclass(frozen=True)
class LabelImage:
    values: NDArray[Any]
    names: dict[int, Names]
    """Each value that occurs, as `classes` spells it."""
    full_size: tuple[int, int]


def read_labels(path: Path, most: tuple[int, int]) -> LabelImage:
    try:
        sample = sample_image(path, most)
        values, is_colour = _one_channel(sample.pixels, sample.is_lossy)
        found = _distinct(values)
        if sample.is_lossy or len(found) > MAX_VALUES or _has_soft_edges(values, found):
            values = _black_and_white(values)
            found = _distinct(values)
    except (Image.DecompressionBombError, SlideError) as error:
        if isinstance(error, SlideError) and error.reason != "image too large":
            raise SlideError(UNREADABLE, f"{path}: {error.detail}") from error
        raise SlideError(TOO_LARGE, f"save {path} smaller, or as a tiled TIFF") from error
    except (OSError, SyntaxError, ValueError, RuntimeError, LookupError, TypeError) as error:
        raise SlideError(UNREADABLE, f"{path}: {error}") from error
    names = {value: _names(value, is_colour) for value in found}
    return LabelImage(values, names, sample.full_size)


def _names(value: int, is_colour: bool) -> Names:
    if value == 0:
        return [BACKGROUND, "0"]
    return [f"#{value - _COLOUR:06x}" if is_colour and value >= _COLOUR else str(value)]


def _one_channel(pixels: NDArray[Any], is_lossy: bool) -> tuple[NDArray[Any], bool]:
    """The values, and whether colours are among them."""
    if pixels.dtype == bool:
        pixels = np.where(pixels, np.uint8(_WHITE), np.uint8(0))
    elif pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels)
        is_share = pixels.max() <= 1 and (pixels % 1).any()
        pixels = np.rint(pixels * _WHITE if is_share else pixels).astype(np.int32)
    if pixels.shape[2] in (2, 4):
        pixels = _on_black(pixels[..., :-1], pixels[..., -1])
    if pixels.shape[2] == 1:
        return pixels[..., 0], False
    red, green, blue = np.moveaxis(pixels, 2, 0)
    spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    # PANDA keeps its labels in the red channel.
    is_value = (spread <= _NOISE * is_lossy) | ((red < MAX_VALUES) & (green == 0) & (blue == 0))
    if is_value.all():
        return red, False
    if pixels.dtype != np.uint8:
        raise ValueError("its colours have more than 8 bits. Save it as a PNG")
    packed = np.ones(red.shape, np.int32)
    for channel in (red, green, blue):
        packed <<= 8
        packed |= channel
    np.copyto(packed, red, where=is_value)
    return packed, True


def _on_black(colours: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    is_drawn = alpha > alpha.max() / 2
    if is_drawn.all():
        return colours
    colours = colours * is_drawn[..., None]
    # Black paint on a transparent layer is a mask too.
    return colours if colours.any() else np.atleast_3d(is_drawn * np.uint8(_WHITE))


def _distinct(values: NDArray[Any]) -> list[int]:
    """Only the ends of runs are sorted, and a mask has few."""
    flat = values.ravel()
    return [
        int(value) for value in np.unique(np.append(flat[:-1][flat[:-1] != flat[1:]], flat[-1]))
    ]


def _has_soft_edges(values: NDArray[Any], found: list[int]) -> bool:
    """Resizing leaves greys along the edges of a black and white mask, and nowhere else."""
    if len(found) < 3 or (found[0], found[-1]) != (0, _WHITE):
        return False
    is_grey = ((values > 0) & (values < _WHITE)).view(np.uint8)
    return not cv2.erode(is_grey, np.ones((3, 3), np.uint8)).any()


def _black_and_white(values: NDArray[Any]) -> NDArray[np.uint8]:
    black = np.count_nonzero(values < _NOISE)
    white = np.count_nonzero((values > _WHITE - _NOISE) & (values <= _WHITE))
    if values.size - black - white > min(black, white) or (values.any() and not white):
        raise ValueError(
            "it is a picture or a map of probabilities rather than a mask. "
            f"Save it in black and white, or as a PNG of up to {MAX_VALUES} values"
        )
    return (values > _WHITE // 2) * np.uint8(_WHITE)
