"""A perceptual hash: a few bytes that barely change when an image is resized, recompressed, brightened or greyed.

A signature is the coarsest waves of an image's brightness, by the cosine transform, as in pHash. It keeps their
heights, where pHash keeps one bit of each, which cannot tell one pair of trousers from another. The constant wave is
left out and the rest are scaled to a fixed length, so brightness and contrast do not count. Zeros match nothing.
"""

from functools import lru_cache

import numpy as np

from imgparquet._explore.previews import present
from imgparquet._schema.decoding import Column
from imgparquet._schema.roles import channels_last
from imgparquet._schema.unischema import UnischemaField

SIGNATURE_BYTES = 64
LENGTH = 127  # of a signature, as a vector of int8

_WAVES = 9  # along each side
_FREQUENCIES = np.hypot(*np.indices((_WAVES, _WAVES))).ravel()
_COARSEST = np.argsort(_FREQUENCIES, kind="stable")[1 : SIGNATURE_BYTES + 1]
# In photos, a wave's height falls with its frequency. Unweighted, the first few would decide everything.
_WEIGHTS = _FREQUENCIES[_COARSEST].astype(np.float32)
# So would the waves that run straight down or across, in padded images, whose bars all look alike.
_WEIGHTS[(_COARSEST < _WAVES) | (_COARSEST % _WAVES == 0)] *= 0.15
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_LEAST_BANDS = 32
_MOST_SUMMED = 256  # bytes, in 16 bits
_VALUES_AT_ONCE = 2**19
# Waves that are this faint beside the constant one may be rounding errors.
_FAINTEST = 1e-4


def signatures_of(field: UnischemaField, column: Column) -> np.ndarray:
    if isinstance(column, np.ndarray) and column.size:
        images, step = channels_last(field, column), max(1, _VALUES_AT_ONCE // column[0].size)
        return _scaled(np.concatenate([_waves(images[n : n + step]) for n in range(0, len(images), step)]))
    signatures = np.zeros((len(column), SIGNATURE_BYTES), np.int8)
    waves = {
        row: _waves(channels_last(field, image)[np.newaxis]) for row, image in present(column) if image.size
    }
    if waves:
        signatures[list(waves)] = _scaled(np.concatenate(list(waves.values())))
    return signatures


@np.errstate(all="ignore")
def _waves(images: np.ndarray) -> np.ndarray:
    count, height, width, depth = images.shape
    if images.dtype.kind == "f":
        images = np.where(np.isfinite(images), images, 0)
    if depth in (2, 4) and images.dtype == np.uint8:  # as it looks on white
        darkness = (255 - images[..., :-1]).astype(np.uint16) * images[..., -1:]
        images, depth = 255 - (darkness // 255).astype(np.uint8), depth - 1
    # Adding up bands of rows is much quicker than turning every pixel into a float.
    band = min(max(1, height // _LEAST_BANDS), _MOST_SUMMED)
    rows, whole = images.reshape(count, height, width * depth), height // band * band
    if band > 1:
        total = np.uint16 if images.dtype == np.uint8 else np.float32
        sums = rows[:, :whole].reshape(count, -1, band, width * depth).sum(axis=2, dtype=total)
        rows = np.concatenate([sums, rows[:, whole:]], axis=1)
    down = (_cosines(height, band) @ rows.astype(np.float32)).reshape(count, _WAVES, width, depth)
    grey = down[..., 0] if depth == 1 else down @ _LUMA if depth == 3 else down.mean(axis=3)
    return (grey @ _cosines(width, 1).T).reshape(count, -1)


@np.errstate(all="ignore")
def _scaled(waves: np.ndarray) -> np.ndarray:
    kept = (waves[:, _COARSEST] * _WEIGHTS).astype(np.float64)
    lengths = np.sqrt(np.einsum("nk,nk->n", kept, kept))
    is_clear = np.isfinite(lengths) & (lengths > _FAINTEST * np.abs(waves[:, 0]))
    kept *= (LENGTH / lengths)[:, np.newaxis]
    kept[~is_clear] = 0
    return np.rint(kept, out=kept).astype(np.int8)


@lru_cache(maxsize=256)
def _cosines(length: int, band: int) -> np.ndarray:
    """Return each wave's value in the middle of each whole band, and then at each pixel that is left."""
    whole, frequencies = length // band * band, np.arange(_WAVES)[:, np.newaxis]
    places = np.concatenate([np.arange(0, whole, band) + band / 2, np.arange(whole, length) + 0.5])
    cosines = np.cos(np.pi * frequencies * places / length) / length
    # Uneven bands would otherwise find waves in an image of one colour.
    cosines[1:] -= np.average(cosines[1:], axis=1, weights=np.where(places < whole, band, 1), keepdims=True)
    return np.where(frequencies < length, cosines, 0).astype(np.float32)
