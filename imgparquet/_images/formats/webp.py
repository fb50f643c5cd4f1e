"""WebP, through libwebp."""

import struct

from imagecodecs import webp_decode

from imgparquet._images.geometry import exif_orientation, revise_orientation, xmp_orientation
from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import TRUNCATED, Raster, check_pixel_limit
from imgparquet.errors import ImageError


def read(data: bytes, options: DecodeOptions, as_mask: bool) -> Raster:
    end = 8 + int.from_bytes(data[4:8], "little")
    if len(data) < end:
        raise ImageError(TRUNCATED)
    check_pixel_limit(*_canvas_size(data), options.max_pixels)
    chunks = _chunks(data, end)
    if b"ANIM" in chunks:
        from imgparquet._images.formats import general

        # The first frame may cover only part of the canvas.
        pixels = general.read(data, options, as_mask).pixels
    else:
        pixels = webp_decode(data)
    orientation = exif_orientation(data[chunks[b"EXIF"]]) if b"EXIF" in chunks else None
    raster = Raster(pixels, orientation or 1, is_lossy=b"VP8 " in chunks)
    if orientation is None and b"XMP " in chunks:
        revise_orientation(raster, xmp_orientation(data[chunks[b"XMP "]]), options)
    return raster


def _canvas_size(data: bytes) -> tuple[int, int]:
    """Return (height, width) from the first chunk. imagecodecs cannot read a header alone."""
    kind = data[12:16]
    if kind == b"VP8X":
        return int.from_bytes(data[27:30], "little") + 1, int.from_bytes(data[24:27], "little") + 1
    if kind == b"VP8L":
        packed = int.from_bytes(data[21:25], "little")
        return (packed >> 14 & 0x3FFF) + 1, (packed & 0x3FFF) + 1
    if kind == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return height & 0x3FFF, width & 0x3FFF
    raise ValueError(f"it starts with a {kind!r} chunk")


def _chunks(data: bytes, end: int) -> dict[bytes, slice]:
    chunks = {}
    position = 12
    while position + 8 <= end:
        name, length = struct.unpack_from("<4sI", data, position)
        chunks[name] = slice(position + 8, position + 8 + length)
        position += 8 + length + length % 2
    return chunks
