"""Tell a file's format from its first bytes, and hand it to that format's reader."""

import functools
import importlib
import logging
import re
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from math import prod

from imgparquet._images.options import DEFAULT_MAX_PIXELS, DecodeOptions
from imgparquet._images.raster import Raster, admitted, explain, has_memory_for, is_environment_error
from imgparquet.errors import ImageError

# Format: its signature, and the module that reads it. Only these reach a decoder; Pillow alone would
# also run Ghostscript on a PostScript file named like an image.
_FORMATS = {
    "PNG": (rb"\x89PNG\r\n\x1a\n", "png"),
    "JPEG": (rb"\xff\xd8\xff", "jpeg"),
    "WebP": (rb"RIFF....WEBP", "webp"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", "tiff"),
    "AVIF": (rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,5}avi[fs])", "avif"),
    "HEIC": (rb"....ftyp(?:he[iv][cxms]|m[is]f1)", "heic"),
    "BMP": (rb"BM.{12}[\x0c-\x7c]\0\0\0", "bmp"),
    "GIF": (rb"GIF8[79]a", "general"),
    "JPEG2000": (rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", "jpeg2000"),
    "Netpbm": (rb"P[1-6]\s", "netpbm"),
}
# The decoders of the others may fail for lack of memory in the same words as for damage.
_SAY_WHEN_MEMORY_RUNS_OUT = ("JPEG", "PNG", "BMP", "Netpbm")
_NO_PIXELS = DecodeOptions(size=None, fit="crop", color="native", exif=False, max_pixels=0)
_SIGNATURES = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), signature) for name, (signature, _) in _FORMATS.items()),
    re.DOTALL,
)


class _Quiet(threading.local):
    """Drops what decoders log about harmless quirks, but only while this thread is decoding for us."""

    active = False

    def filter(self, record: logging.LogRecord) -> bool:
        return not self.active


_quiet = _Quiet()
for _library in ("imagecodecs", "tifffile"):
    logging.getLogger(_library).addFilter(_quiet)


def format_of(data: bytes) -> str | None:
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def read_raster(
    data: bytes | bytearray | memoryview, options: DecodeOptions, as_mask: bool = False
) -> Raster:
    """Read the first frame. With `as_mask`, values stay as stored, and palettes are not looked up."""
    if type(data) is not bytes:
        data = bytes(data)
    format_name = format_of(data)
    if format_name is None:
        raise ImageError(_describe_non_image(data))
    try:
        raster = _read(format_name, data, options, as_mask)
    except ImageError as error:
        if format_name in _SAY_WHEN_MEMORY_RUNS_OUT or error.__cause__ is None:
            raise
        if not has_memory_for(admitted.pixels):
            raise MemoryError(
                f"The {format_name} decoder failed, and memory is so short that the file may well be sound."
            ) from error.__cause__
        # Another thread may have held the memory a moment ago.
        raster = _read(format_name, data, options, as_mask)
    if not raster.pixels.size:
        raise ImageError("the image has no pixels")
    return raster


def pixels_in(data: memoryview) -> int:
    """Return how many pixels a file's header announces, without decoding any; 0 if it is unreadable."""
    admitted.pixels = 0
    with suppress(Exception):  # decoding it will say what is wrong
        if data[:4] == b"\x89PNG":
            return min(prod(struct.unpack_from(">II", data, 16)), DEFAULT_MAX_PIXELS)
        if data[:2] == b"\xff\xd8":
            from simplejpeg import decode_jpeg_header

            return prod(decode_jpeg_header(data, strict=False)[:2])
        read_raster(data, _NO_PIXELS)  # every reader checks the limit first, which notes the size
    return min(admitted.pixels, DEFAULT_MAX_PIXELS)


def _read(format_name: str, data: bytes, options: DecodeOptions, as_mask: bool) -> Raster:
    read = _reader(format_name)
    _quiet.active, admitted.pixels = True, 0
    try:
        return read(data, options, as_mask)
    except Exception as error:
        if isinstance(error, ImageError) or is_environment_error(error):
            raise
        raise explain(error, format_name) from error
    finally:
        _quiet.active = False


@functools.cache
def _reader(format_name: str) -> Callable[[bytes, DecodeOptions, bool], Raster]:
    # Imported on first use: a worker pays only for the formats that it meets.
    return importlib.import_module(f"{__package__}.{_FORMATS[format_name][1]}").read


def _describe_non_image(data: bytes) -> str:
    if not data:
        return "the file is empty"
    return f"not an image in a supported format (it starts with {data[:24]!r})"
