"""Putting a box of each image into its place in a batch, decoding no more of a JPEG than the box needs.

A box is top, left, height and width, and whether to flip. Pixels are (height, width, channels).
"""

import struct
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from simplejpeg import decode_jpeg

from imgparquet._images.formats.jpeg import choose_reduction, read_header
from imgparquet._images.geometry import FLIPS_COLUMNS, FLIPS_ROWS, turn_back, turned_size
from imgparquet._images.options import DecodeOptions
from imgparquet._images.resize import is_tiny, mirror, plan_quick_resize, resize, resize_tiny
from imgparquet.errors import ImageError

_set_number = struct.Struct(">H").pack_into
# libjpeg reports its first complaint, and this one comes only after the last row.
_ROWS_LEFT_OVER: tuple[str, ...] = ("extraneous bytes before marker 0xd9",)
_EXACT = (False, False)  # neither of the decoder's quick approximations
_TINY_AT_ONCE = 32  # so that their floats stay in the cache
_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}
_LEAST_BYTES, _MAX_KEPT_BYTES = 2**22, 2**26


class _Scratch(threading.local):
    """Memory that a thread uses for one image after another."""

    def __init__(self) -> None:
        self.memory = np.empty(0, np.uint8)

    def pixels(self, shape: tuple[int, ...]) -> np.ndarray:
        memory = self.memory
        if len(memory) < (length := shape[0] * shape[1] * shape[2]):
            memory = self.memory = np.empty(max(_LEAST_BYTES, length + length // 4), np.uint8)
        return np.ndarray(shape, memory.dtype, memory)

    def trim(self) -> None:
        if len(self.memory) > _MAX_KEPT_BYTES:
            self.memory = np.empty(0, np.uint8)


_decoded, _windows = _Scratch(), _Scratch()


class PlainJpeg(NamedTuple):
    """An 8-bit grey or colour JPEG, which any decoder takes."""

    data: bytes | memoryview
    size: tuple[int, int]  # upright
    orientation: int
    height_at: int | None  # where a crop may lower the height in `data`, to decode fewer rows


def plain_jpeg(data: bytes | memoryview, options: DecodeOptions, channels: int) -> PlainJpeg | None:
    """Return None for any file that needs the general decoder to give so many channels."""
    if data[:3] != b"\xff\xd8\xff":
        return None
    try:
        header = read_header(data, options)
    except ImageError:
        return None
    (height, width), own_channels, bits, is_lossless, orientation, _, has_end, height_at = header
    is_plain = bits == 8 and own_channels in (1, 3) and has_end and not is_lossless
    has_channels = options.color != "native" or own_channels == channels
    if not (is_plain and has_channels and 0 < height * width <= options.max_pixels):
        return None
    return PlainJpeg(data, turned_size(header.size, orientation), orientation, height_at)


def crop_pixels(pixels: np.ndarray, box: Sequence[float], out: np.ndarray) -> None:
    """Crop any array. Only a box of the output's own size may reach outside the image, where it finds zeros."""
    top, left, height, width, flip = box
    size = out.shape[:2]
    if not _is_cut_out(box, size):
        out[...] = resize(pixels, (top, left), (height, width), size, has_alpha=False, flip=bool(flip))
    elif not flip:
        out[...] = _cut_out(pixels, box)
    else:
        out[...] = mirror(_cut_out(pixels, box))


def crop_bytes(
    images: Sequence[PlainJpeg | np.ndarray], boxes: list[list[float]], out: np.ndarray
) -> list[int]:
    """Crop into a uint8 stack of 1, 3 or 4 channels. Return which JPEGs need the general decoder.

    Every photo of every epoch comes this way, so it holds the GIL as little as it can. Python runs several
    times slower once a decoder has flushed the caches, so all crops are planned before the first is made.
    """
    size, plans = out.shape[1:3], []
    tiny: dict[tuple[int, ...], list[int]] = {}
    for index, (image, box, place) in enumerate(zip(images, boxes, out, strict=True)):
        if isinstance(image, np.ndarray) and is_tiny(image.shape, size) and not _is_cut_out(box, size):
            tiny.setdefault(image.shape, []).append(index)
            continue
        decode, harmless, pixels, window, place = (
            _plan_decode(image, box, place) if isinstance(image, PlainJpeg) else (None, (), image, box, place)
        )
        quickly = None
        if not _is_cut_out(window, place.shape[:2]):
            top, left, height, width, flip = window
            quickly = plan_quick_resize(
                pixels, (top, left), (height, width), place.shape[:2], False, bool(flip), _windows.pixels
            )
        plans.append((index, decode, harmless, quickly, pixels, window, place))
    for alike in tiny.values():
        for start in range(0, len(alike), _TINY_AT_ONCE):
            some = alike[start : start + _TINY_AT_ONCE]
            out[some] = resize_tiny(
                np.array([images[n] for n in some]), np.array([boxes[n] for n in some]), size
            )
    refused = []
    for index, decode, harmless, quickly, pixels, window, place in plans:
        try:
            if decode:
                decode()
        except ValueError as error:
            if not str(error).endswith(harmless):
                refused.append(index)
        if quickly:
            place[...] = quickly()
        else:
            crop_pixels(pixels, window, place)
    _decoded.trim()
    _windows.trim()
    return refused


def _plan_decode(
    jpeg: PlainJpeg, box: Sequence[float], out: np.ndarray
) -> tuple[Callable[[], object], tuple[str, ...], np.ndarray, Sequence[float], np.ndarray]:
    """Return a call that decodes, the endings of its harmless errors, and then the arguments of `crop_pixels`.

    These are as the image is stored, not upright, and perhaps reduced.
    """
    size, channels = out.shape[:2], out.shape[2]
    data, (full_height, full_width), orientation, height_at = jpeg
    top, left, height, width, flip = box
    if orientation in FLIPS_COLUMNS:
        left = full_width - left - width
    if orientation in FLIPS_ROWS:
        top = full_height - top - height
    if orientation >= 5:
        top, left, height, width = left, top, width, height
        full_height, full_width, size = full_width, full_height, size[::-1]

    shrink = height / size[0]
    reduction = 1 if shrink < 2 else choose_reduction((full_height, full_width), min(shrink, width / size[1]))
    # The filter reaches below the box, and the last row decoded has its colour smoothed differently.
    rows = max(0, int(top + height + shrink / 2)) + 3 * reduction
    # Entropy decoding is most of the work. The rows above a box cannot be skipped, but those below it can,
    # by lowering the height in the header.
    if height_at and rows < full_height:
        _set_number(data, height_at, rows)
        harmless = _ROWS_LEFT_OVER
    else:
        rows, harmless = full_height, ()
    if orientation != 1:
        out, flip = turn_back(out[:, ::-1] if flip else out, orientation), False
    pixels = _decoded.pixels((-(-rows // reduction), -(-full_width // reduction), channels))
    # simplejpeg takes the smallest scale that gives at least this size.
    least = pixels.shape[:2] if reduction > 1 else (0, 0)
    decode = partial(decode_jpeg, data, _COLORSPACES[channels], *_EXACT, *least, 1, pixels)
    box = (top / reduction, left / reduction, height / reduction, width / reduction, flip)
    return decode, harmless, pixels, box, out


def _is_cut_out(box: Sequence[float], size: tuple[int, ...]) -> bool:
    """Whether a box takes whole pixels as they are."""
    return size == (box[2], box[3]) and not (box[0] % 1 or box[1] % 1)


def _cut_out(pixels: np.ndarray, box: Sequence[float]) -> np.ndarray:
    """Return such a box, with zeros where it reaches outside the image."""
    top, left, height, width = map(int, box[:4])
    first_row, first_column = max(top, 0), max(left, 0)
    inside = pixels[first_row : max(0, top + height), first_column : max(0, left + width)]
    if inside.shape[:2] == (height, width):
        return inside
    padded = np.zeros((height, width, *pixels.shape[2:]), pixels.dtype)
    padded[first_row - top :, first_column - left :][: len(inside), : inside.shape[1]] = inside
    return padded
