"""Segmentation masks: class numbers that follow their image's geometry and are never blended."""

from collections.abc import Sequence

import numpy as np

from imgparquet._images.color import expand_color, reduce_color
from imgparquet._images.formats.dispatch import read_raster
from imgparquet._images.geometry import pad, place, turn_upright
from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import Raster
from imgparquet.errors import ImageError

_LOSSY = (
    "its mask is in a lossy format, such as JPEG, whose noise becomes class numbers. Save masks as PNG, "
    "or map their values back to the true classes with a function, such as a threshold"
)


def decode_mask(
    data: bytes | bytearray | memoryview,
    options: DecodeOptions,
    *,
    image_size: tuple[int, int],
    fill: int = 255,
    colors: Sequence[tuple[int, int, int]] | None = None,
) -> tuple[np.ndarray, str | None]:
    """Return a mask's (H, W) values, placed as `options` place an image of the upright `image_size`, and any doubt.

    A mask is turned by its own orientation only: without one, it is taken to be drawn on the upright image.
    """
    as_stored = DecodeOptions(None, options.fit, "native", options.exif, options.max_pixels)
    raster = read_raster(data, as_stored, as_mask=not colors)
    values = _color_numbers(raster, colors) if colors else _one_channel(raster.pixels, raster.is_lossy)
    mask = turn_upright(values, raster.orientation if options.exif else 1)
    _check_size(mask.shape, image_size, exif=options.exif)
    if mask.dtype.kind == "b":
        mask = mask.astype(np.uint8)
    return place_mask(mask, options, fill), _LOSSY if raster.is_lossy else raster.doubt


def place_mask(mask: np.ndarray, options: DecodeOptions, fill: int) -> np.ndarray:
    """Crop, scale and pad an (H, W) mask as `options` do an image of its size."""
    image_size = mask.shape[0], mask.shape[1]
    placement = place(image_size, options)
    rows, columns = map(_nearest, image_size, placement.window, placement.size)
    mask = mask.take(rows, axis=0).take(columns, axis=1)
    if options.fit == "pad" and options.size:
        # Widened whether or not this mask needs padding, so that all rows share a dtype.
        mask = mask.astype(np.promote_types(mask.dtype, np.min_scalar_type(fill)), copy=False)
    return pad(mask, placement, fill)


def _color_numbers(raster: Raster, colors: Sequence[tuple[int, int, int]]) -> np.ndarray:
    """Return each pixel's position in `colors`. Alpha plays no part."""

    def packed(rgb: np.ndarray) -> np.ndarray:
        return rgb[..., 0].astype(np.int32) << 16 | rgb[..., 1].astype(np.int32) << 8 | rgb[..., 2]

    pixels = expand_color(reduce_color(raster, "rgba"), "rgba")
    known, found = packed(np.array(colors, np.uint8)), packed(pixels)
    order = np.argsort(known).astype(np.min_scalar_type(len(colors) - 1))
    numbers = order.take(np.searchsorted(known[order], found), mode="clip")
    if (is_unknown := known[numbers] != found).any():
        color = tuple(pixels[np.unravel_index(is_unknown.argmax(), found.shape)][:3].tolist())
        cause = "; its lossy format may have made it, so save masks as PNG" * raster.is_lossy
        raise ImageError(f"the mask has the colour {color}, which mask_colors lacks{cause}")
    return numbers


def _nearest(length: int, window: float, output_length: int) -> np.ndarray:
    """Along one axis, return the source pixel under the centre of each output pixel."""
    centres = (length - window) / 2 + (np.arange(output_length) + 0.5) * window / output_length
    return centres.astype(np.intp)


def _one_channel(pixels: np.ndarray, is_lossy: bool) -> np.ndarray:
    """Undo what editors do when they save a grey mask as RGB, or with alpha."""
    if pixels.ndim == 2:
        return pixels
    values, has_alpha = pixels[..., 0], pixels.shape[2] in (2, 4)
    colors = pixels[..., :-1] if has_alpha else pixels
    if (colors != values[..., None]).any():
        cause = ", which its lossy format may have caused" * is_lossy
        raise ImageError(
            f"the mask holds colours, not class numbers{cause}; list them in mask_colors, "
            "or save it as a palette or grey PNG"
        )
    if has_alpha and np.ptp(pixels[..., -1]) and not np.ptp(values):
        raise ImageError("the mask is drawn in its alpha channel only; save it as a palette or grey PNG")
    return values


def _check_size(mask_size: tuple[int, ...], image_size: tuple[int, int], *, exif: bool) -> None:
    height, width = image_size
    if mask_size == (height, width):
        return
    reason = f"the mask is {mask_size[1]} wide and {mask_size[0]} high, but its image is {width} by {height}"
    if mask_size == (width, height):
        reason += f"; if the image has an EXIF or XMP rotation that the mask lacks, use exif={not exif}"
    raise ImageError(reason)
