"""Decoding many small PNGs at once, such as digits saved one to a file.

Starting a decoder costs more than running it on so few pixels. So their rows are joined into one tall PNG,
which takes the usual route.
"""

import struct
from collections.abc import Sequence
from dataclasses import replace
from zlib import crc32

import numpy as np
from imagecodecs import DeflateError, deflate_decode, deflate_encode

from imgparquet._images.decode import decode
from imgparquet._images.options import DecodeOptions
from imgparquet.errors import ImageError

SMALL_BYTES = 2**14

_START, _END = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\0\0\0\0IEND\xaeB`\x82"
_CHANNELS = {b"\x08\0\0\0\0": 1, b"\x08\2\0\0\0": 3, b"\x08\6\0\0\0": 4}  # 8 bits, and not interlaced
_HEADER_END = 33


def decode_together(files: Sequence[object], options: DecodeOptions) -> np.ndarray | None:
    """Return what `decode` gives for each file, stacked.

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
