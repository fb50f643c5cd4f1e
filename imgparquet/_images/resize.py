"""Antialiased bilinear resizing of any array. Pairs are (vertical, horizontal).

libstb has Pillow's filter and is several times as fast, but it takes only bytes, and windows of whole pixels.
Pillow gets the rest, and NumPy whole batches of tiny crops. The choice depends on the arguments alone, so it is
the same on every machine.
"""

import math
from collections.abc import Callable
from functools import partial

import libstb
import numpy as np

_BYTE = np.dtype(np.uint8)
_scale = libstb.Resizer("linear", srgb=False, max_bytes=2**40).resize
# How far a window's edge may move to lie between two pixels, in pixels of the result.
_TOLERANCE = 0.1
_MAX_SPARE_PIXELS = 16
# libstb repeats a window's edge, where Pillow looks past it. In a small image, the edge is much of the whole.
_SMALL_AREA = 80 * 80
_TINY_SIDE, _WEIGHT_SUM = 48, 2**15
_new_bytes = partial(np.empty, dtype=_BYTE)


# Along one axis: the first pixel and the one past the last, the length that they scale to, and how much of
# that lies before the window. Plain tuples are several times quicker to make than named ones.
_Span = tuple[int, int, int, int]


def resize(
    pixels: np.ndarray,
    corner: tuple[float, float],
    window: tuple[float, float],
    size: tuple[int, int],
    *,
    has_alpha: bool,
    flip: bool = False,
) -> np.ndarray:
    """Scale the `window` whose top left is `corner` to `size`. The result may be read-only, or a view."""
    if quickly := plan_quick_resize(pixels, corner, window, size, has_alpha, flip, _new_bytes):
        return quickly()
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.ndim == 2 or (pixels.dtype == np.uint8 and channels == 3):
        resized = _with_pillow(pixels, corner, window, size)
    elif has_alpha and channels <= 4:
        alpha = pixels[..., -1:].astype(np.float32)
        weighted = resize(np.dstack([pixels[..., :-1] * alpha, alpha]), corner, window, size, has_alpha=False)
        weighted[..., :-1] /= np.where(weighted[..., -1:] == 0, np.inf, weighted[..., -1:])
        resized = _from_float(weighted, pixels.dtype)
    else:
        bands = [resize(band, corner, window, size, has_alpha=False) for band in np.moveaxis(pixels, 2, 0)]
        resized = np.stack(bands, axis=-1)
    return mirror(resized) if flip else resized


def plan_quick_resize(
    pixels: np.ndarray,
    corner: tuple[float, float],
    window: tuple[float, float],
    size: tuple[int, int],
    has_alpha: bool,
    flip: bool,
    allocate: Callable[[tuple[int, ...]], np.ndarray],
) -> Callable[[], np.ndarray] | None:
    """Return a call that has libstb resize what `pixels` then hold, or None if it is a case for Pillow."""
    # libstb takes a second or fourth channel for alpha.
    bands = pixels.shape[2:]
    if pixels.dtype != _BYTE or bands not in (((2,), (4,)) if has_alpha else ((), (1,), (3,))):
        return None
    if size[0] * size[1] <= _SMALL_AREA and window[0] * window[1] <= _SMALL_AREA:
        return None
    rows, columns = _span(corner[0], window[0], size[0]), _span(corner[1], window[1], size[1])
    if rows is None or columns is None:
        return None
    (top, bottom, height, above), (left, right, width, beside) = rows, columns
    inside = pixels[top if top > 0 else 0 : bottom, left if left > 0 else 0 : right]
    shape = (bottom - top, right - left, *bands)
    # libstb shares only memory that is contiguous and writable. NumPy copies without the GIL.
    is_padded, has_spare, result_shape = inside.shape != shape, (height, width) != size, size + bands
    source = inside if not is_padded and inside.flags.carray else allocate(shape)
    shared = libstb.Image(source)

    def run() -> np.ndarray:
        if is_padded:
            _pad_with_edges(inside, max(-top, 0), max(-left, 0), source)
        elif source is not inside:
            source[...] = inside
        image = _scale(shared, width, height)
        if has_spare:
            image = image.crop(beside, above, size[1], size[0])
        return np.ndarray(result_shape, _BYTE, image.flip_horizontal() if flip else image)

    return run


def is_tiny(shape: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Whether `resize_tiny` is quicker than a call of `resize` for each image."""
    return max(*shape[:2], *size) <= _TINY_SIDE


def resize_tiny(stack: np.ndarray, boxes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Scale a box of each image in a uint8 stack (N, H, W, C), as two products of matrices.

    Weights are whole numbers, so float32 adds them exactly, in whatever order a machine chooses.
    """
    count, height, width, channels = stack.shape
    tops, lefts, heights, widths, flips = boxes.T
    rows = _weights(tops, heights, np.zeros_like(flips), size[0], height)
    columns = _weights(lefts, widths, flips, size[1], width)
    planes = stack.transpose(0, 3, 1, 2).astype(np.float32, order="C")
    narrow = np.rint(planes.reshape(count, -1, width) @ columns.mT / _WEIGHT_SUM)
    resized = np.rint(rows[:, None] @ narrow.reshape(count, channels, height, -1) / _WEIGHT_SUM)
    return np.stack(list(resized.astype(np.uint8).swapaxes(0, 1)), axis=-1)


def _weights(
    starts: np.ndarray, lengths: np.ndarray, flips: np.ndarray, count: int, available: int
) -> np.ndarray:
    """Return how much each pixel along one axis adds to each of the result's, as (N, count, available)."""
    steps, places = (lengths / count)[:, None], np.arange(count) + 0.5
    centres = starts[:, None] + steps * np.where(flips[:, None], places[::-1], places)
    weights = centres.astype(np.float32)[..., None] - np.arange(0.5, available, dtype=np.float32)
    np.subtract(np.maximum(steps, 1).astype(np.float32)[..., None], np.abs(weights, out=weights), out=weights)
    np.maximum(weights, 0, out=weights)
    weights *= _WEIGHT_SUM / np.maximum(weights.sum(axis=2, keepdims=True), 1e-6)
    return np.rint(weights, out=weights)


def mirror(pixels: np.ndarray) -> np.ndarray:
    """Swap left and right. NumPy would copy a few bytes at a time, which takes longer than resizing."""
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((3,), (4,)):
        return pixels[:, ::-1]
    return libstb.Image(pixels.copy()).flip_horizontal().numpy()


def _span(start: float, length: float, output_length: int) -> _Span | None:
    """Widen a window by whole pixels of the result, until both its edges lie between pixels of the source."""
    if not (start % 1 or length % 1):
        return int(start), int(start + length), output_length, 0
    step = length / output_length
    before, after = _spare_pixels(start, -step), _spare_pixels(start + length, step)
    if before is None or after is None:
        return None
    first, stop = round(start - before * step), round(start + length + after * step)
    return (first, stop, before + output_length + after, before) if first < stop else None


def _spare_pixels(edge: float, step: float) -> int | None:
    for count in range(_MAX_SPARE_PIXELS + 1):
        if abs(math.remainder(edge + count * step, 1)) <= _TOLERANCE * abs(step):
            return count
    return None


def _pad_with_edges(pixels: np.ndarray, top: int, left: int, out: np.ndarray) -> None:
    bottom, right = top + pixels.shape[0], left + pixels.shape[1]
    rows = out[top:bottom]
    rows[:, :left], rows[:, left:right], rows[:, right:] = pixels[:, :1], pixels, pixels[:, -1:]
    out[:top], out[bottom:] = rows[0], rows[-1]


def _with_pillow(
    pixels: np.ndarray, corner: tuple[float, float], window: tuple[float, float], size: tuple[int, int]
) -> np.ndarray:
    from PIL import Image

    rows, top, bottom = _reach(corner[0], window[0], size[0], pixels.shape[0])
    columns, left, right = _reach(corner[1], window[1], size[1], pixels.shape[1])
    values = np.ascontiguousarray(pixels[rows, columns], np.uint8 if pixels.dtype == np.uint8 else np.float32)
    image = Image.fromarray(values).resize(size[::-1], Image.Resampling.BILINEAR, (left, top, right, bottom))
    return _from_float(np.asarray(image), pixels.dtype)


def _reach(start: float, length: float, output_length: int, available: int) -> tuple[slice, float, float]:
    """Along one axis, return the pixels that the filter reads, and the window's start and end in them."""
    margin = length / output_length + 1
    first = max(0, int(start - margin))
    stop = min(available, math.ceil(start + length + margin))
    # Pillow refuses a window that rounding has pushed over the edge.
    return slice(first, stop), max(0, start - first), min(start + length, stop) - first


def _from_float(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "b":
        return values >= 0.5
    if dtype.kind == "f" or values.dtype == dtype:
        return values.astype(dtype, copy=False)
    # float32 rounds the largest 32-bit integers up, out of their dtype's range.
    largest = np.nextafter(float(np.iinfo(dtype).max), 0)
    return np.rint(np.minimum(values, largest, dtype=np.float64)).astype(dtype)
