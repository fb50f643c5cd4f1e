"""The crops that a reader takes, and the box that each chooses. docs/order.md specifies the random numbers."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import numpy as np

from imgparquet._check import column_name, fraction, whole_number
from imgparquet._images.options import decode_options
from imgparquet._read.order.hashing import Use, Visits, hashed, key_of
from imgparquet.errors import OptionError

_ATTEMPTS = 10
_UNIFORMS = np.arange(3 + 2 * _ATTEMPTS, dtype=np.uint64)
_UNIFORMS_PER_REPEAT = 32
_MAX_PADDING = 2**16


class Crop:
    """A box is top, left, height and width in the image's pixels, and then 1 if it is flipped, else 0."""

    size: Any
    column: str | None

    def _boxes(self, sizes: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _may_pad(self, height: int | None, width: int | None) -> bool:
        return False

    def _keep(self, **checked: Any) -> None:
        if self.size is None:
            raise OptionError("size must be a positive integer or (height, width), not None.")
        if self.column is not None:
            column_name("column", self.column)
        vars(self).update(checked, size=decode_options(size=self.size).size)


@dataclass(frozen=True)
class RandomResizedCrop(Crop):
    """Resize a random box to `size`, with torchvision's distribution of boxes.

    The box has a share of the image's area within `scale`, and a width over height within `ratio`.
    `flip` is the probability of a horizontal flip.
    """

    size: int | tuple[int, int]
    _: KW_ONLY
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: float = 0.0
    column: str | None = None

    def __post_init__(self) -> None:
        scale, ratio = _interval("scale", self.scale), _interval("ratio", self.ratio)
        if scale[0] > 1:
            raise OptionError(f"scale is a share of the image's area, as in (0.08, 1.0), not {self.scale!r}.")
        self._keep(scale=scale, ratio=ratio, flip=fraction("flip", self.flip))

    def _boxes(self, sizes: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        height, width = sizes[:, :1], sizes[:, 1:]
        (least, most), (narrowest, widest) = self.scale, self.ratio
        area = height * width * (least + (most - least) * uniforms[:, 3::2])
        ratio = narrowest * (widest / narrowest) ** uniforms[:, 4::2]
        heights, widths = np.rint(np.sqrt(area / ratio)), np.rint(np.sqrt(area * ratio))
        fits = (heights <= height) & (widths <= width) & (heights * widths > 0)
        chosen = np.arange(len(sizes)), fits.argmax(axis=1)
        lengths, is_found = np.column_stack([heights[chosen], widths[chosen]]), fits[chosen]
        corners = np.floor(uniforms[:, :2] * (sizes - lengths + 1))
        if not is_found.all():
            # The middle of the image, as large as the ratio allows.
            largest = np.clip(np.rint(np.hstack([width / narrowest, height * widest])), 1, sizes)
            lengths[~is_found], corners[~is_found] = largest[~is_found], (sizes - largest)[~is_found] // 2
        return np.column_stack([corners, lengths, uniforms[:, 2] < self.flip])


@dataclass(frozen=True)
class RandomCrop(Crop):
    """Take a box of `size` at a random place, without resizing.

    The image is first padded by `padding` on each side, and further if it is still too small.
    `flip` is the probability of a horizontal flip.
    """

    size: int | tuple[int, int]
    _: KW_ONLY
    padding: int = 0
    flip: float = 0.0
    column: str | None = None

    def __post_init__(self) -> None:
        padding = whole_number("padding", self.padding, 0, _MAX_PADDING)
        self._keep(padding=padding, flip=fraction("flip", self.flip))

    def _may_pad(self, height: int | None, width: int | None) -> bool:
        return self.padding > 0 or bool(np.less((height or 0, width or 0), self.size).any())

    def _boxes(self, sizes: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        lengths = np.broadcast_to(self.size, sizes.shape)
        slack = sizes + 2 * self.padding - lengths
        corners = np.floor(uniforms[:, :2] * (np.abs(slack) + 1)) + np.minimum(slack, 0) - self.padding
        return np.column_stack([corners, lengths, uniforms[:, 2] < self.flip])


@dataclass(frozen=True)
class CenterCrop(Crop):
    """Resize the middle of the image to `size`, for evaluation.

    The box is the largest of that shape, with its sides times `fraction`. ImageNet's models use 0.875.
    """

    size: int | tuple[int, int]
    _: KW_ONLY
    fraction: float = 1.0
    column: str | None = None

    def __post_init__(self) -> None:
        self._keep(fraction=fraction("fraction", self.fraction))
        if not self.fraction:
            raise OptionError("fraction must be above 0, or the crop would be empty.")

    def _boxes(self, sizes: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        size = np.array(self.size)
        lengths = np.minimum(size * (sizes / size).min(axis=1, keepdims=True), sizes) * self.fraction
        return np.column_stack([(sizes - lengths) / 2, lengths, np.zeros(len(sizes))])


def choose_boxes(crop: Crop, sizes: np.ndarray, visits: Visits) -> np.ndarray:
    """Return a box for each (height, width), as float64 (N, 5)."""
    seed, epoch, ids, repeats = visits
    firsts = hashed(key_of(Use.CROP, seed, epoch), ids) + repeats.astype(np.uint64) * _UNIFORMS_PER_REPEAT
    return crop._boxes(sizes, (hashed(0, firsts[:, None] + _UNIFORMS) >> 11) * 2.0**-53)


def may_pad(crop: Crop, height: int | None, width: int | None) -> bool:
    """Whether a box can reach outside an image of this size, where None is any length."""
    return crop._may_pad(height, width)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _interval(name: str, value: Any) -> tuple[float, float]:
    is_pair = isinstance(value, Sequence | np.ndarray) and len(value) == 2 and all(map(_is_number, value))
    if not is_pair or not 0 < value[0] <= value[1]:
        raise OptionError(
            f"{name} must be two positive numbers, the smaller first, not {reprlib.repr(value)}."
        )
    return float(value[0]), float(value[1])
