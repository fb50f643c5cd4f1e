"""Quicker ways to what `decode` gives, for many ordinary files at once. Any other file is left to `decode`."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from zlib import crc32

import numpy as np
from imagecodecs import DeflateError, deflate_decode, deflate_encode

from imgparquet._images.decode import Decoded, decode
from imgparquet._images.geometry import place
from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import Revised
from imgparquet.errors import ImageError

SMALL_BYTES = 2**14

_START, _END = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\0\0\0\0IEND\xaeB`\x82"
_CHANNELS = {b"\x08\0\0\0\0": 1, b"\x08\2\0\0\0": 3, b"\x08\6\0\0\0": 4}  # 8 bits, and not interlaced
_HEADER_END = 33


def decode_photos(files: Sequence[object], options: DecodeOptions) -> list[Decoded | None]:
    """Decode the upright colour JPEGs that fill `options.size`, and give None for each other file.

    Python runs several times slower once a decoder has flushed the caches, so all are planned before the first is made.
    """
    decoded: list[Decoded | None] = [None] * len(files)
    jpegs = {n: data for n, data in enumerate(files) if isinstance(data, bytes) and data[:2] == b"\xff\xd8"}
    if not (jpegs and options.size and options.fit in ("crop", "stretch") and options.color == "rgb"):
        return decoded
    from imgparquet._images.crop import crop_bytes, plain_jpeg

    in_colour = replace(options, color="native")
    photos, boxes = {}, []
    try:
        for index, data in jpegs.items():
            if (photo := plain_jpeg(data, in_colour, 3)) and photo.orientation == 1:
                photos[index] = photo._replace(height_at=None)  # every row is decoded, so that damage shows
                height, width = place(photo.size, options).window
                boxes.append(
                    [(photo.size[0] - height) / 2, (photo.size[1] - width) / 2, height, width, False]
                )
        stack = np.empty((len(photos), *options.size, 3), np.uint8)
        refused = crop_bytes(list(photos.values()), boxes, stack)
    except MemoryError:
        return decoded  # one at a time, they may fit
    for row, (index, photo) in enumerate(photos.items()):
        if row not in refused:
            decoded[index] = Decoded(stack[row], photo.size, Revised.NOTHING, None, 1)
    return decoded


def decode_small_pngs(files: Sequence[object], options: DecodeOptions) -> np.ndarray | None:
    """Return what `decode` gives for each file, stacked.

    Starting a decoder costs more than running it on so few pixels, so the files' rows are joined into one tall PNG.
    That takes sound files of one small size, each a header and one chunk of pixels. For any others, return None.
    """
    first = files[0]
    if not isinstance(first, bytes) or not first.startswith(_START) or first[24:29] not in _CHANNELS:
        return None
    (width, height), layout = struct.unpack_from(">II", first, 16), first[24:29]
    row_bytes = 1 + width * _CHANNELS[layout]
    needs_resizing = options.size not in (None, (height, width))
    if needs_resizing or height * row_bytes > SMALL_BYTES or not 0 < height * width <= options.max_pixels:
        return None
    header, size = _header(width, height, layout), height * row_bytes
    streams = []
    for data in files:
        if not isinstance(data, bytes):
            return None
        chunk = data[_HEADER_END + 4 : -16]
        if not chunk.startswith(b"IDAT") or data != header + _chunk(chunk) + _END:
            return None
        streams.append(chunk[4:])
    try:
        # A file's first row is filtered against zeros, so a black row goes above each.
        rows = bytes(row_bytes).join([b"", *[deflate_decode(stream, out=size) for stream in streams]])
        if len(rows) != len(files) * (size + row_bytes):
            return None
        tall_height = len(files) * (height + 1)
        tall = _header(width, tall_height, layout) + _chunk(b"IDAT" + deflate_encode(rows, 0)) + _END
        pixels = decode(tall, replace(options, size=None, max_pixels=tall_height * width)).pixels
    except (DeflateError, ImageError):
        return None
    return pixels.reshape(len(files), height + 1, *pixels.shape[1:])[:, 1:]


def _header(width: int, height: int, layout: bytes) -> bytes:
    return _START[:8] + _chunk(b"IHDR" + struct.pack(">II", width, height) + layout)


def _chunk(named: bytes) -> bytes:
    return b"".join(((len(named) - 4).to_bytes(4), named, crc32(named).to_bytes(4)))
