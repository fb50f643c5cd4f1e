"""Which way up an image is, and where it lands in the output. Images, masks and `affine` all follow this one plan."""

import re
import struct
from typing import NamedTuple, TypeVar

import numpy as np

from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import Raster, Revised
from imgparquet.errors import ImageError

ORIENTATION_TAG = 0x0112
# The orientations that reverse an axis of the upright image. Those from 5 on swap the axes first.
FLIPS_ROWS, FLIPS_COLUMNS = (3, 4, 7, 8), (2, 3, 6, 7)
_LONG = 4
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation(?:\s*=\s*["']|>)\s*([0-9])""")
_Length = TypeVar("_Length", int, float)


class Placement(NamedTuple):
    """The centred `window` of the source is scaled to `size`, and put at `offset` on the `canvas`.

    Every pair is (vertical, horizontal). The window may be a fraction of a pixel wide.
    """

    window: tuple[float, float]
    size: tuple[int, int]
    offset: tuple[int, int]
    canvas: tuple[int, int]


def place(original_size: tuple[int, int], options: DecodeOptions) -> Placement:
    target = options.size or original_size
    if options.fit == "stretch":
        return Placement(original_size, target, (0, 0), target)
    (height, width), (target_height, target_width) = original_size, target
    is_wider = width * target_height > height * target_width
    if options.fit == "crop":
        if is_wider:
            return Placement((height, height * target_width / target_height), target, (0, 0), target)
        return Placement((width * target_height / target_width, width), target, (0, 0), target)
    if is_wider != (options.fit == "cover"):
        size = (max(1, round(height * target_width / width)), target_width)
    else:
        size = (target_height, max(1, round(width * target_height / height)))
    if options.fit == "cover" and size[0] * size[1] > options.max_pixels:
        raise ImageError(
            f"to cover the size, the image would be {size[1]:,} wide and {size[0]:,} high, over the limit of "
            f"{options.max_pixels:,} pixels; choose another fit, or raise max_pixels"
        )
    if options.fit in ("inside", "cover"):
        return Placement(original_size, size, (0, 0), size)
    offset = ((target_height - size[0]) // 2, (target_width - size[1]) // 2)
    return Placement(original_size, size, offset, target)


def affine(original_size: tuple[int, int], options: DecodeOptions) -> np.ndarray:
    """Return the 2×3 matrix that takes an upright source point (x, y, 1) to the output.

    Coordinates are continuous: the top left pixel covers (0, 0) to (1, 1).
    """
    window, size, offset, _ = place(original_size, options)
    scale_y, scale_x = np.divide(size, window)
    top, left = np.subtract(original_size, window) / 2
    return np.array([[scale_x, 0, offset[1] - left * scale_x], [0, scale_y, offset[0] - top * scale_y]])


def pad(pixels: np.ndarray, placement: Placement, fill: int) -> np.ndarray:
    """Put resized pixels on their canvas."""
    if placement.size == placement.canvas:
        return pixels
    (top, left), (height, width) = placement.offset, placement.size
    canvas = np.full(placement.canvas + pixels.shape[2:], fill, pixels.dtype)
    canvas[top : top + height, left : left + width] = pixels
    return canvas


def exif_orientation(exif: bytes) -> int | None:
    """Return the orientation in an EXIF block, or None if it has none.

    Pillow's parser warns about malformed blocks, and warnings cannot be silenced for one thread.
    """
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == _LONG else "H"), exif, entry + 8)
                return valid_orientation(value)
    except struct.error:
        pass
    return None


def xmp_orientation(xmp: bytes | memoryview) -> int:
    """Return the orientation in an XMP packet. It counts only where EXIF has none, as in Pillow."""
    match = _XMP_ORIENTATION.search(xmp)
    return valid_orientation(int(match[1])) if match else 1


def revise_orientation(raster: Raster, orientation: int, options: DecodeOptions) -> None:
    """Give a raster an orientation from a place where the first release did not look."""
    if orientation != 1 and options.exif and not options.first_layout:
        raster.orientation, raster.revised = orientation, Revised.LAYOUT


def valid_orientation(value: object) -> int:
    return int(value) if isinstance(value, int) and 1 <= value <= 8 else 1


def turned_size(size: tuple[_Length, _Length], orientation: int) -> tuple[_Length, _Length]:
    """Return a stored size as it is upright, or an upright size as it is stored."""
    return (size[1], size[0]) if orientation >= 5 else size


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of stored pixels as they are meant to be seen."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in FLIPS_COLUMNS:
        pixels = pixels[:, ::-1]
    if orientation in FLIPS_ROWS:
        pixels = pixels[::-1]
    return pixels


def turn_back(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of upright pixels as they are stored. Only the two quarter turns do not undo themselves."""
    return turn_upright(pixels, {6: 8, 8: 6}.get(orientation, orientation))
