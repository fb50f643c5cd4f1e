"""PNG, through libspng for the common kinds, and libpng for 16 bits, grey with alpha and colour keys."""

import io
import struct
import zlib
from contextlib import suppress

import numpy as np
from imagecodecs import png_decode, spng_decode

from imgparquet._images.geometry import exif_orientation, revise_orientation, xmp_orientation
from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import TRUNCATED, Raster, Revised, check_pixel_limit
from imgparquet.errors import ImageError

_CHUNK = struct.Struct(">I4s")
_HEADER = struct.Struct(">IIBB")
_PALETTE, _GRAY_ALPHA = 3, 4
_END, _MISSING_END = b"\0\0\0\0IEND\xaeB`\x82", b"missing end"
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
# The keywords of text that may hold an orientation. ImageMagick writes its profiles in hexadecimal.
_EXIF, _HEXADECIMAL_EXIF, _XMP = b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp"
_MAX_TEXT_BYTES = 2**20
_INFLATED_AT_ONCE = 2**14


def read(data: bytes, options: DecodeOptions, as_mask: bool) -> Raster:
    chunks = _chunks(data)
    if b"CgBI" in chunks:
        raise NotImplementedError("it is Apple's variant for iOS apps")
    revised = Revised.NOTHING
    width, height, bits, color_type = _HEADER.unpack_from(data, chunks[b"IHDR"][0])
    check_pixel_limit(height, width, options.max_pixels)
    if _MISSING_END in chunks:
        data, revised = _with_end(data, chunks), Revised.VALUES

    if bits <= 8 and color_type != _GRAY_ALPHA and b"tRNS" not in chunks and not as_mask:
        pixels = spng_decode(data)
    else:
        # When libpng fails among the rows, imagecodecs leaks the array and drops a reference to None, which
        # in the end crashes Python 3.11. Pillow checks no pixel checksums at all. So find damage first.
        _chunks(data, verify=True)
        if as_mask and color_type == _PALETTE:
            from PIL.PngImagePlugin import PngImageFile

            pixels = np.asarray(PngImageFile(io.BytesIO(data)))
        else:
            pixels = png_decode(data)
    if bits < 8 and color_type != _PALETTE:
        # The decoders stretch these greys to 0-255.
        if as_mask:
            pixels = pixels // (255 // (2**bits - 1))
        elif bits == 1 and pixels.ndim == 2 and options.color == "native":
            pixels = pixels != 0
    orientation = exif_orientation(data[slice(*chunks[b"eXIf"])]) if b"eXIf" in chunks else None
    raster = Raster(pixels, orientation or 1, revised=revised)
    if orientation is None and not chunks.keys().isdisjoint((_EXIF, _HEXADECIMAL_EXIF, _XMP)):
        revise_orientation(raster, _orientation_in_text(data, chunks), options)
    return raster


def _orientation_in_text(data: bytes, chunks: dict[bytes, tuple[int, int]]) -> int:
    def text(keyword: bytes) -> bytes:
        if keyword not in chunks:
            return b""
        start, stop = chunks[keyword]
        name, body = data[start - 4 : start], data[start + len(keyword) + 1 : stop]
        if name == b"tEXt":
            return body
        is_compressed = name == b"zTXt" or body.startswith(b"\1")
        body = body[1:] if name == b"zTXt" else body[2:].split(b"\0", 2)[-1]
        try:
            return zlib.decompressobj().decompress(body, _MAX_TEXT_BYTES) if is_compressed else body
        except zlib.error:
            return b""

    exif = text(_EXIF)
    with suppress(ValueError):  # Malformed metadata loses no pixels.
        digits = b"".join(text(_HEXADECIMAL_EXIF).split(b"\n")[3:])
        exif = exif or bytes.fromhex(digits[: len(digits) // 2 * 2].decode())
    return exif_orientation(exif) or xmp_orientation(text(_XMP))


def _chunks(data: bytes, verify: bool = False) -> dict[bytes, tuple[int, int]]:
    """Return where the first chunk of each name starts and stops. Text goes by its keyword.

    Decoders stop at the first frame's last row, so only this walk notices that the rest is missing.
    """
    chunks: dict[bytes, tuple[int, int]] = {}
    position, last_chunk = 8, len(data) - 12
    while position <= last_chunk:
        length, name = _CHUNK.unpack_from(data, position)
        if name == b"IEND":
            return chunks
        start = position + 8
        stop = start + length
        if not name.isalpha():
            if not data[position:].strip(b"\0"):
                break
            raise ValueError(f"no chunk starts at byte {position:,}")
        if verify and name == b"IDAT":
            checksum = zlib.crc32(data[start - 4 : stop]).to_bytes(4)
            if not data.startswith(checksum, stop):
                raise ValueError("its pixels do not match their checksum")
        if name in _TEXT_CHUNKS:
            keyword = data[start : start + 80].partition(b"\0")[0]
            name = keyword if keyword in (_EXIF, _HEXADECIMAL_EXIF, _XMP) else name
        chunks.setdefault(name, (start, stop))
        position = stop + 4
    if position > len(data) or b"IDAT" not in chunks or not _END.startswith(data[position:].rstrip(b"\0")):
        raise ImageError(TRUNCATED)
    return chunks | {_MISSING_END: (position, position)}


def _with_end(data: bytes, chunks: dict[bytes, tuple[int, int]]) -> bytes:
    """Add the end chunk that a file lacks, unless it lacks pixels or frames too."""
    end, position = chunks[_MISSING_END][0], chunks[b"IDAT"][0] - 8
    stream = zlib.decompressobj()
    while position < end:
        length, name = _CHUNK.unpack_from(data, position)
        rest = data[position + 8 : position + 8 + length] if name == b"IDAT" else b""
        for start in range(0, len(rest), _INFLATED_AT_ONCE):
            stream.decompress(rest[start : start + _INFLATED_AT_ONCE])
        position += length + 12
    if not stream.eof or b"acTL" in chunks:
        raise ImageError(TRUNCATED)
    return data[:end] + _END
