"""What every format's reader returns, the checks that they share, and what their failures mean.

Only a file's own bytes may be blamed for it.
"""

import re
import threading
from dataclasses import dataclass
from enum import IntEnum
from math import prod
from typing import Literal

import numpy as np
import pyarrow as pa

from imgparquet.errors import ImageError, MissingExtraError, UnsupportedError

TRUNCATED = "the file is truncated"
_NO_MEMORY = re.compile(r"(out.of|insufficient|not enough).memory|allocation fail|bad_alloc", re.IGNORECASE)
_NO_DECODER = re.compile(
    r"not (available|installed)|no codec available|requires the .* package", re.IGNORECASE
)
_UNSUPPORTED = re.compile(
    r"unsupported|not (yet )?(supported|implemented|configured)|can ?not handle|no decoding plugin|palette size",
    re.IGNORECASE,
)
# The most that a decoder takes: OpenJPEG holds four channels twice, as 32-bit numbers.
_BYTES_PER_PIXEL = 48
_PIECE_BYTES = 32 * 2**20
_PIECES_FOR_THREADS = 4


class Revised(IntEnum):
    """What the first release would give otherwise for a file. Datasets that store the file must know."""

    NOTHING = 0
    VALUES = 1  # or it would refuse the file
    LAYOUT = 2  # shape, dtype or orientation


@dataclass(slots=True)
class Raster:
    """The first frame of a file, before it is turned, recoloured or resized."""

    pixels: np.ndarray
    # The EXIF code, 1 to 8.
    orientation: int = 1
    # "light" is grey or RGB, and "cmyk" four inks, then straight alpha if any. "bands" are any other channels.
    model: Literal["light", "cmyk", "bands"] = "light"
    # The largest value of the file's depth, where that does not fill the dtype.
    white: int | None = None
    # A JPEG can be decoded at 1/2, 1/4 or 1/8 of its full (height, width).
    reduction: int = 1
    full_size: tuple[int, int] | None = None
    # The value of cells that hold no measurement, where it would do harm.
    no_data: float | None = None
    revised: Revised = Revised.NOTHING
    # Whether compression has changed the values, which matters to a mask.
    is_lossy: bool = False
    # What the file leaves open, and what was assumed. It becomes a warning.
    doubt: str | None = None


def recycled(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, for what one thread fills and another frees.

    malloc would keep some of that for each thread, and hand the rest back to the system, to fault anew.
    """
    return np.ndarray(shape, dtype, pa.allocate_buffer(prod(shape) * dtype.itemsize))


class _Admitted(threading.local):
    """The size of the image that this thread is decoding, by which a failure for lack of memory is told."""

    pixels = 0


admitted = _Admitted()


def check_pixel_limit(height: int, width: int, max_pixels: int) -> None:
    """Refuse an image by the size in its header, before memory is allocated for it."""
    admitted.pixels = int(height * width)  # A damaged TIFF may give its size as a float.
    if height * width > max_pixels:
        raise ImageError(
            f"the image is {width:,} wide and {height:,} high, over the limit of {max_pixels:,} pixels; "
            "raise max_pixels if it is genuine"
        )


class UnsupportedImageError(ImageError, UnsupportedError):
    """The file may be sound, but no decoder here reads its kind."""


class MissingDecoderError(ImageError, MissingExtraError):
    """The decoder is not installed. That is no fault of the file, so a build stops instead of rejecting it."""


def explain(error: Exception, format_name: str) -> Exception:
    """Return what to raise for an error of a decoder. They raise nearly every built-in exception."""
    detail = f"{str(error) or type(error).__name__:.200}"
    if isinstance(error, MemoryError) or _NO_MEMORY.search(detail):
        return MemoryError(f"There is not enough memory to decode the {format_name} file ({detail}).")
    if _NO_DECODER.search(detail):
        return MissingDecoderError(f"this installation lacks a decoder for the {format_name} file ({detail})")
    if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(detail):
        return UnsupportedImageError(f"this kind of {format_name} file is unsupported ({detail})")
    if "decompression bomb" in detail:
        return ImageError(f"the {format_name} file is over Pillow's own pixel limit ({detail})")
    return ImageError(f"the {format_name} file is damaged or truncated ({detail})")


def is_environment_error(error: Exception) -> bool:
    # Pillow's own OSErrors, about the bytes, have no number.
    return isinstance(error, ImportError) or (isinstance(error, OSError) and error.errno is not None)


def has_memory_for(pixels: int) -> bool:
    """Whether any decoder could have had the memory for so many pixels. The pages are never touched."""
    try:
        # In pieces, since Linux refuses one request beyond the machine's size even where nothing is limited.
        pieces = range(_PIECES_FOR_THREADS + max(pixels, 0) * _BYTES_PER_PIXEL // _PIECE_BYTES)
        return bool([np.empty(_PIECE_BYTES, np.uint8) for _ in pieces])
    except MemoryError:
        return False
