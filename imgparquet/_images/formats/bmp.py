"""BMP, through Pillow, except for embedded files and the bit fields that it does not know."""

import struct

import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from imgparquet._images.formats import jpeg, png
from imgparquet._images.formats.pillow import read_with
from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import TRUNCATED, Raster, Revised, check_pixel_limit
from imgparquet.errors import ImageError

_HEADER = struct.Struct("<10xIIii2xHI20x")
_BIT_FIELDS, _JPEG, _PNG, _ALPHA_BIT_FIELDS = 3, 4, 5, 6
_HEADER_WITH_ALPHA = 56


def read(data: bytes, options: DecodeOptions, as_mask: bool) -> Raster:
    try:
        return read_with(BmpImageFile, data, options, as_mask)
    except OSError as error:
        if not str(error).startswith("Unsupported") or len(data) < _HEADER.size:
            raise
        start, _, width, height, bits, compression = _HEADER.unpack_from(data)
        if compression in (_JPEG, _PNG) and data.startswith((b"\xff\xd8\xff", b"\x89PNG"), start):
            raster = (jpeg if data[start] == 0xFF else png).read(data[start:], options, as_mask)
        elif compression in (_BIT_FIELDS, _ALPHA_BIT_FIELDS) and bits in (16, 32) and width > 0:
            check_pixel_limit(abs(height), width, options.max_pixels)
            raster = Raster(_unpack_bit_fields(data))
        else:
            raise
    raster.revised = max(raster.revised, Revised.VALUES)
    return raster


def _unpack_bit_fields(data: bytes) -> np.ndarray:
    """imagecodecs reads these too, but wraps the values of fields wider than 8 bits."""
    start, header_size, width, height, bits, compression = _HEADER.unpack_from(data)
    row_bytes = -(-width * bits // 32) * 4
    if start + abs(height) * row_bytes > len(data):
        raise ImageError(TRUNCATED)
    rows = np.ndarray((abs(height), width), f"<u{bits // 8}", data, start, (row_bytes, bits // 8))
    may_have_alpha = header_size >= _HEADER_WITH_ALPHA or compression == _ALPHA_BIT_FIELDS
    masks = struct.unpack_from("<4I" if may_have_alpha else "<3I", data, _HEADER.size)
    channels = [
        np.rint((rows & np.uint32(mask)) * (255 / max(mask, 1))).astype(np.uint8)
        for mask in (masks if masks[-1] else masks[:3])
    ]
    return np.dstack(channels)[:: -1 if height > 0 else 1]
