"""Segmentation masks: class numbers that follow their image's geometry and are never blended."""

import numpy as np

from imgparquet._images.formats.dispatch import read_raster
from imgparquet._images.geometry import pad, place, turn_upright
from imgparquet._images.options import DecodeOptions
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
) -> tuple[np.ndarray, str | None]:
    """Return a mask's (H, W) values, placed as `options` place an image of the upright `image_size`, and any doubt.

    A mask is turned by its own orientation only: without one, it is taken to be drawn on the upright image.
    """
    as_stored = DecodeOptions(None, options.fit, "native", options.exif, options.max_pixels)
    raster = read_raster(data, as_stored, as_mask=True)
    mask = turn_upright(
        _one_channel(raster.pixels, raster.is_lossy), raster.orientation if options.exif else 1
    )
    _check_size(mask.shape, image_size, exif=options.exif)
    if mask.dtype.kind == "b":
        mask = mask.astype(np.uint8)

    placement = place(image_size, options)
    rows, columns = map(_nearest, image_size, placement.window, placement.size)
    mask = mask.take(rows, axis=0).take(columns, axis=1)
    if options.fit == "pad" and options.size:
        # Widened whether or not this mask needs padding, so that all rows share a dtype.
        mask = mask.astype(np.promote_types(mask.dtype, np.min_scalar_type(fill)), copy=False)
    return pad(mask, placement, fill), _LOSSY if raster.is_lossy else raster.doubt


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
            f"the mask holds colours, not class numbers{cause}; save it as a palette or grey PNG"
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
