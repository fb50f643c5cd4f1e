"""From an image file's bytes to pixels: the one route that builds, readers and inference all take."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from imgparquet._images.color import expand_color, has_alpha, reduce_color
from imgparquet._images.formats.dispatch import read_raster
from imgparquet._images.geometry import pad, place, turn_upright, turned_size
from imgparquet._images.no_data import resize_around
from imgparquet._images.options import DEFAULT_MAX_PIXELS, DecodeOptions, decode_options
from imgparquet._images.raster import Revised
from imgparquet.errors import ImgParquetWarning, OptionError

_AS_STORED = decode_options(color="native", exif=False)


class Decoded(NamedTuple):
    pixels: np.ndarray
    # The upright (height, width), before resizing.
    original_size: tuple[int, int]
    revised: Revised
    doubt: str | None
    orientation: int  # the one that was applied


def decode_image(
    data: bytes | bytearray | memoryview,
    *,
    size: int | Sequence[int] | None = None,
    fit: str = "crop",
    color: str = "rgb",
    exif: bool = True,
    max_pixels: int = DEFAULT_MAX_PIXELS,
) -> np.ndarray:
    """Return the pixels of an image file's bytes, exactly as a build with these options stores them.

    The content decides the format, and an animation gives its first frame. `size` is an int or (height,
    width); `fit` is "crop", "pad", "stretch", "inside" or "cover"; `color` is "rgb", "gray", "rgba" or
    "native". Raises `ImageError` if the data is truncated, is no image, or has more than `max_pixels` pixels.
    """
    options = decode_options(size=size, fit=fit, color=color, exif=exif, max_pixels=max_pixels)
    try:
        is_bytes = memoryview(data).ndim == 1
    except TypeError:
        is_bytes = False
    if not is_bytes:
        raise OptionError(
            f"data must be the bytes of an image file, not {type(data).__name__}. "
            "For a file, pass Path(name).read_bytes()."
        )
    decoded = decode(data, options)
    if decoded.doubt:
        warnings.warn(f"In this image, {decoded.doubt}.", ImgParquetWarning, stacklevel=2)
    return decoded.pixels


def decode(data: bytes | bytearray | memoryview, options: DecodeOptions) -> Decoded:
    """Decode with checked options. The pixels are writable and contiguous."""
    raster = read_raster(data, options)
    orientation = raster.orientation if options.exif else 1
    stored_size = raster.full_size or raster.pixels.shape[:2]
    original_size = turned_size(stored_size, orientation)
    is_native = options.color == "native"
    pixels = raster.pixels if is_native else reduce_color(raster, options.color)

    placement = None
    if options.size is not None and options.size != original_size:
        from imgparquet._images.resize import resize

        # A centred window is the same whichever way up, and turning after resizing moves fewer pixels.
        placement = place(original_size, options)
        height, width = turned_size(placement.window, orientation)
        reduction = raster.reduction
        fit = partial(
            resize,
            corner=((stored_size[0] - height) / 2 / reduction, (stored_size[1] - width) / 2 / reduction),
            window=(height / reduction, width / reduction),
            size=turned_size(placement.size, orientation),
        )
        if is_native and raster.no_data is not None:
            pixels = resize_around(pixels, raster.no_data, partial(fit, has_alpha=False))
        else:
            pixels = fit(pixels, has_alpha=has_alpha(pixels, raster.model if is_native else "light"))
    if orientation != 1:
        pixels = turn_upright(pixels, orientation)
    pixels = expand_color(pixels, options.color)
    if placement:
        pixels = pad(pixels, placement, 0)
    pixels = pixels if pixels.flags.carray else pixels.copy()
    return Decoded(pixels, original_size, raster.revised, raster.doubt, orientation)


def decode_stored(data: bytes | bytearray | memoryview) -> np.ndarray:
    """Decode a PNG or JPEG cell as it was encoded: its own channels and depth, in RGB order, never turned."""
    return decode(data, _AS_STORED).pixels
