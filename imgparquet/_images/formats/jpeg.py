"""JPEG, through libjpeg-turbo: simplejpeg for nearly all files, imagecodecs for those it refuses."""

import re
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from imgparquet._images.geometry import exif_orientation, place, turned_size, xmp_orientation
from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import (
    TRUNCATED,
    Raster,
    Revised,
    UnsupportedImageError,
    check_pixel_limit,
    recycled,
)
from imgparquet.errors import ImageError

_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]..", re.DOTALL)
_marker_and_length = struct.Struct(">HH").unpack_from
_frame_fields = struct.Struct(">BHHB").unpack_from
_FRAMES = frozenset(range(0xFFC0, 0xFFD0)) - {0xFFC4, 0xFFC8, 0xFFCC}
_PROGRESSIVE_FRAME, _LOSSLESS_FRAME, _SCAN, _APP1 = 0xFFC2, 0xFFC3, 0xFFDA, 0xFFE1
_BASELINE_FRAME, _RESTART_INTERVAL = 0xFFC0, 0xFFDD
_END, _JPEG_LS_FRAME = b"\xff\xd9", b"\xff\xf7\0"
_EXIF, _XMP = b"Exif\0", b"http://ns.adobe.com/xap/1.0/\0"
# libjpeg's complaints that mean pixels were lost, where the others are about form.
_LOST_PIXELS = re.compile(r"premature end|bad huffman code|bad arithmetic code|instead of RST", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
# Something to decode, behind each restart marker too.
_FILLER = b"".join(b"\x55" * 16 + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8))
# Shrinking in the decoder aliases. Leaving the resize at least this factor filters that out again.
_LEFT_FOR_RESIZE = 1.3
# A scaled image ends in a partly filled pixel, which shifts the picture noticeably when there are few.
_SMALLEST_SCALED_SIDE = 32
_WORTH_RECYCLING = 2**20  # bytes; for less, malloc is quicker


class Header(NamedTuple):
    size: tuple[int, int]  # as stored
    channels: int
    bits: int
    is_lossless: bool
    orientation: int
    is_turned_by_xmp: bool
    # Without an end marker, only `read` can tell whether the file is whole.
    has_end: bool
    # Where the height is written, if the rows come from the top down: in one scan, with no restart markers.
    height_at: int | None


def read(data: bytes, options: DecodeOptions, as_mask: bool) -> Raster:
    header = read_header(data, options)
    check_pixel_limit(*header.size, options.max_pixels)
    revised = Revised.NOTHING
    if not header.has_end:
        data, revised = _with_end(data, header), Revised.VALUES
    reduction = 1
    pixels = None
    if header.bits == 8 and not header.is_lossless:
        reduction = _reduction(header, options)
        pixels = _decode_strictly(data, header, options, reduction)
    if pixels is None:
        pixels, reduction = _decode_leniently(data, header), 1
        if header.is_lossless and header.channels == 3 and data.startswith(b"JFIF", 6):
            revised = Revised.VALUES
    raster = Raster(pixels, header.orientation, reduction=reduction, full_size=header.size)
    raster.white = None if header.bits == 8 * pixels.itemsize else 2**header.bits - 1
    raster.revised = Revised.LAYOUT if header.is_turned_by_xmp else revised
    raster.is_lossy = not header.is_lossless
    if header.channels == 4:
        # JPEG stores ink inverted, as Photoshop does.
        raster.pixels, raster.model = (2**header.bits - 1) - pixels, "cmyk"
    return raster


def read_header(data: bytes | memoryview, options: DecodeOptions) -> Header:
    """Walk the segments up to the first scan. simplejpeg's own header has no orientation or depth.

    The orientation is the one that `options` apply. Raises `ImageError` if there is no whole header.
    """
    frame = orientation = xmp = None
    is_lossless = has_restarts = False
    height_at = None
    position = 2
    try:
        while True:
            marker, length = _marker_and_length(data, position)
            if not 0xFFDA <= marker < 0xFFFF and not 0xFFC0 <= marker < 0xFFD0:
                stray_bytes_end = _SEGMENT.search(data, position)
                position = stray_bytes_end.start() if stray_bytes_end else len(data)
                continue
            start = position + 4
            position += 2 + length if length > 2 else 4
            if marker == _SCAN:
                break
            if marker in _FRAMES and frame is None:
                frame, is_lossless = _frame_fields(data, start), marker == _LOSSLESS_FRAME
                height_at = start + 1 if marker == _BASELINE_FRAME else None
            elif marker == _RESTART_INTERVAL:
                has_restarts = True
            elif marker == _APP1 and options.exif:
                name = bytes(data[start : start + len(_XMP)])
                if name == _XMP:
                    xmp = data[start:position]
                elif orientation is None and name.startswith(_EXIF):
                    orientation = exif_orientation(bytes(data[start + 6 : position])) or 0
    except struct.error:
        raise ImageError(TRUNCATED) from None
    if frame is None:
        if _JPEG_LS_FRAME in bytes(data[:position]):
            raise UnsupportedImageError("this kind of JPEG file is unsupported (it is JPEG-LS)")
        raise ImageError("the JPEG file is damaged or truncated (it has no frame header)")
    bits, height, width, channels = frame
    by_xmp = 1 if orientation or xmp is None or options.first_layout else xmp_orientation(xmp)
    # An end marker before the scan would be a thumbnail's.
    has_end = position < len(data) and (bytes(data[-2:]) == _END or bytes(data).rfind(_END, position) >= 0)
    # A scan with fewer components than the frame is one of several.
    if has_restarts or not has_end or data[start] != channels:
        height_at = None
    orientation = orientation or by_xmp
    return Header((height, width), channels, bits, is_lossless, orientation, by_xmp != 1, has_end, height_at)


def choose_reduction(full_size: tuple[int, int], shrink: float) -> int:
    """Return how far the decoder itself can shrink an image that is to get `shrink` times smaller.

    Scales in between, such as 5/8, have no SIMD code and are slower than decoding in full.
    """
    shrink = min(shrink / _LEFT_FOR_RESIZE, min(full_size) / _SMALLEST_SCALED_SIDE)
    return 8 if shrink >= 8 else 4 if shrink >= 4 else 2 if shrink >= 2 else 1


def _reduction(header: Header, options: DecodeOptions) -> int:
    if options.size is None or 0 in header.size:
        return 1
    window, size, _, _ = place(turned_size(header.size, header.orientation), options)
    return choose_reduction(header.size, min(window[0] / size[0], window[1] / size[1]))


def _with_end(data: bytes, header: Header) -> bytes:
    """Add the end marker that a file lacks, unless it lacks pixels too."""
    # Padding would decode as pixels, so it goes. A zero follows each 0xFF that is data.
    body = data.rstrip(data[-1:]) if data.endswith((b"\0", data[-1:] * 8)) else data
    body = data[: len(body) + body.endswith(b"\xff")].rstrip(b"\xff")
    if _has_every_scan(body, header):
        if closed := _closed_if_whole(body, header):
            return closed
        # Encoders fill the last byte with ones, so a last zero is data only if its last bit is needed.
        ends_in_zero = data.startswith(b"\0", len(body)) and not _closed_if_whole(body + b"\1", header)
        if ends_in_zero and (closed := _closed_if_whole(body + b"\0", header)):
            return closed
    raise ImageError(TRUNCATED)


def _closed_if_whole(body: bytes, header: Header) -> bytes | None:
    try:
        simplejpeg.decode_jpeg(body + _END, "CMYK" if header.channels == 4 else "GRAY", min_height=1)
    except ValueError as error:
        # If more than a line ending is left over, other data follows, and no one can tell where it began.
        left_over = int(match[1]) if (match := _LEFT_OVER.search(str(error))) else 0
        if left_over > 2 or _LOST_PIXELS.search(str(error)):
            return None
        body = body[: len(body) - left_over]
    # libjpeg does not always notice that data ran out. A whole image is the same whatever follows it.
    alone, followed = (_decode_leniently(body + tail + _END, header) for tail in (b"", _FILLER))
    return body + _END if np.array_equal(alone, followed) else None


def _has_every_scan(data: bytes, header: Header) -> bool:
    """libjpeg takes a file that stops between two scans for a whole one, of less detail."""
    is_progressive, finished, position = False, set(), 2
    while segment := _SEGMENT.search(data, position):
        marker, length = _marker_and_length(data, segment.start())
        position = segment.end() + max(0, length - 2)
        is_progressive |= marker in _FRAMES and marker % 4 == _PROGRESSIVE_FRAME % 4
        if marker == _SCAN and position <= len(data):
            *components, first, last, precision = data[segment.end() + 1 : position]
            if not is_progressive:
                first, last, precision = 0, 63, 0
            if precision % 16 == 0:
                finished |= {(name, term) for name in components[::2] for term in range(first, last + 1)}
    return len(finished) >= 64 * header.channels


def _decode_strictly(
    data: bytes, header: Header, options: DecodeOptions, reduction: int
) -> np.ndarray | None:
    """Return None for a file that is unusual, but has lost no pixels as far as libjpeg says."""
    channels = 4 if header.channels == 4 else 1 if options.color == "gray" or header.channels == 1 else 3
    colorspace = {1: "GRAY", 3: "RGB", 4: "CMYK"}[channels]
    height, width = (-(-side // reduction) for side in header.size)
    smallest = {"min_height": height, "min_width": width} if reduction > 1 else {}
    # Pixels that are not resized go to the caller as they are, and from a reader to another thread.
    is_passed_on = options.size is None and height * width * channels >= _WORTH_RECYCLING
    buffer = recycled((height, width, channels), np.dtype(np.uint8)) if is_passed_on else None
    try:
        pixels = simplejpeg.decode_jpeg(data, colorspace, buffer=buffer, **smallest)
    except ValueError as error:
        # Without memory here, the other decoder might succeed, and give other pixels than usual.
        if _LOST_PIXELS.search(str(error)) or "memory" in str(error).lower():
            raise
        return None
    return pixels[..., 0] if colorspace == "GRAY" else pixels


def _decode_leniently(data: bytes, header: Header) -> np.ndarray:
    from imagecodecs import jpeg8_decode

    if header.is_lossless and header.channels == 3:
        # Converting to YCbCr would lose values, so these hold RGB even where a JFIF segment implies otherwise.
        return jpeg8_decode(data, colorspace="RGB", outcolorspace="RGB")
    return jpeg8_decode(data, outcolorspace="CMYK" if header.channels == 4 else None)
