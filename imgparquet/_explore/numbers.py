"""Summaries of numbers that take one pass over a batch, and then merge.

`Numbers` merge to the same result in any order. `Comoments` round, so they are added in the rows' order.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from imgparquet._schema.decoding import Column

MOST_BINS = 256

_FLOAT_DIGITS = sys.float_info.mant_dig - 1
_SMALLEST_EXPONENT = sys.float_info.min_exp
_LARGEST_FLOAT = Fraction(sys.float_info.max)


@dataclass(frozen=True)
class Histogram:
    """Bin i counts the values x with `floor(x / 2**exponent) == first + i`.

    Such bins nest, so two histograms merge exactly without the range being known beforehand.
    """

    exponent: int
    first: int
    counts: np.ndarray

    @property
    def last(self) -> int:
        return self.first + len(self.counts) - 1

    def __add__(self, other: "Histogram") -> "Histogram":
        exponent = max(self.exponent, other.exponent)
        parts = [part._widened(exponent - part.exponent) for part in (self, other)]
        first, last = min(part.first for part in parts), max(part.last for part in parts)
        shift = _shift_to_fit(first, last, MOST_BINS)
        first, last = first >> shift, last >> shift
        counts = np.zeros(last - first + 1, np.int64)
        for part in (part._widened(shift) for part in parts):
            counts[part.first - first : part.last - first + 1] += part.counts
        return Histogram(exponent + shift, first, counts)

    def at_most(self, bins: int) -> "Histogram":
        return self._widened(_shift_to_fit(self.first, self.last, bins))

    def edges(self) -> list[Fraction]:
        return [index * Fraction(2) ** self.exponent for index in range(self.first, self.last + 2)]

    def _widened(self, shift: int) -> "Histogram":
        if not shift:
            return self
        first = self.first >> shift
        starts = [max(0, (index << shift) - self.first) for index in range(first, (self.last >> shift) + 1)]
        return Histogram(self.exponent + shift, first, np.add.reduceat(self.counts, starts))


@dataclass(frozen=True)
class Numbers:
    """One or more finite numbers. The sums are fractions, which add up without rounding."""

    count: int
    low: int | float
    high: int | float
    total: Fraction
    squares: Fraction
    histogram: Histogram

    def __add__(self, other: "Numbers") -> "Numbers":
        return Numbers(
            self.count + other.count,
            min(self.low, other.low),
            max(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
            self.histogram + other.histogram,
        )

    def figures(self) -> dict[str, int | float]:
        mean = self.total / self.count
        variance = self.squares / self.count - mean**2
        scale = Fraction(2) ** _exponent_of(self.low, self.high)  # the variance may be too large for a float
        deviation = float(Fraction(math.sqrt(variance / scale**2)) * scale)
        return {"min": self.low, "max": self.high, "mean": float(mean), "std": deviation}

    def bins(self, most: int) -> dict[str, list[Any]]:
        if self.low == self.high and isinstance(self.low, float):
            return {"edges": [self.low, self.high], "counts": [self.count]}
        histogram = self.histogram.at_most(most)
        number = type(self.low)
        edges = [number(max(-_LARGEST_FLOAT, min(edge, _LARGEST_FLOAT))) for edge in histogram.edges()]
        return {"edges": edges, "counts": histogram.counts.tolist()}


def summarize(values: np.ndarray) -> Numbers | None:
    """Summarize the finite values of a flat array, if it has any."""
    if values.dtype.kind in "fO":
        values = values.astype(np.float64, copy=False)
        finite = np.isfinite(values)
        values = values if finite.all() else values[finite]
    if not values.size:
        return None
    if values.dtype.kind == "f":
        return _of_floats(values)
    if values.dtype.itemsize > 2:
        return _of_wide_integers(values)
    low = int(values.min())
    return of_counts(np.bincount(np.subtract(values, low, dtype=np.intp)), low)


def of_counts(counts: np.ndarray, first: int = 0) -> Numbers:
    """Summarize integers, given that `first + i` occurs `counts[i]` times."""
    seen = np.flatnonzero(counts)
    values, times = seen + first, counts[seen]
    low, high = int(values[0]), int(values[-1])
    histogram = Histogram(0, low, counts[seen[0] : seen[-1] + 1]).at_most(MOST_BINS)
    squares = values**2  # summed in halves, so that billions of 16-bit values cannot overflow
    total_squares = (int((squares >> 16) @ times) << 16) + int((squares & 0xFFFF) @ times)
    return Numbers(
        int(times.sum()), low, high, Fraction(int(values @ times)), Fraction(total_squares), histogram
    )


def _of_wide_integers(values: np.ndarray) -> Numbers:
    low, high = int(values.min()), int(values.max())
    shift = _shift_to_fit(low, high, MOST_BINS)
    counts = np.bincount(((values >> shift) - (low >> shift)).astype(np.intp))
    # Measured from the lowest, since ids and timestamps have more digits than a float.
    above_low = (values - low).view(f"u{values.itemsize}").astype(np.float64)
    sums = _sums(above_low, unit=Fraction(1), origin=low)
    return Numbers(len(values), low, high, *sums, Histogram(shift, low >> shift, counts))


def _of_floats(values: np.ndarray) -> Numbers:
    low, high = float(values.min()), float(values.max())
    magnitude = _exponent_of(low, high)
    scaled = values * 2.0**-magnitude  # below 2 in size, so that squares neither overflow nor vanish
    first, last = (math.floor(end * 2.0**-magnitude * 2**_FLOAT_DIGITS) for end in (low, high))
    shift = _shift_to_fit(first, last, MOST_BINS)
    bins = np.floor(scaled * 2.0 ** (_FLOAT_DIGITS - shift)) - (first >> shift)
    histogram = Histogram(
        magnitude - _FLOAT_DIGITS + shift, first >> shift, np.bincount(bins.astype(np.intp))
    )
    scaled -= low * 2.0**-magnitude
    sums = _sums(scaled, unit=Fraction(2) ** magnitude, origin=low)
    return Numbers(len(values), low, high, *sums, histogram)


def _sums(offsets: np.ndarray, *, unit: Fraction, origin: float) -> tuple[Fraction, Fraction]:
    """Return the sum, and the sum of squares, of `origin + offsets * unit`."""
    count = len(offsets)
    mean = Fraction(origin) + Fraction(offsets.sum()) / count * unit
    return count * mean, count * (Fraction(offsets.var()) * unit**2 + mean**2)


def _exponent_of(low: float, high: float) -> int:
    largest = max(abs(low), abs(high))
    return max(math.frexp(largest)[1] - 1, _SMALLEST_EXPONENT) if largest else _SMALLEST_EXPONENT


def _shift_to_fit(first: int, last: int, bins: int) -> int:
    """Return how often bins must double in width for `first` to `last` to need no more than `bins`."""
    shift = max(0, (last - first).bit_length() - bins.bit_length())
    while (last >> shift) - (first >> shift) >= bins:
        shift += 1
    return shift


@dataclass(frozen=True)
class Comoments:
    """What Pearson's correlation needs. Element [i, j] is about column i, over the rows where i and j are finite."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # of the distances from the mean
    products: np.ndarray  # of both columns' distances

    @classmethod
    def empty(cls, columns: int) -> "Comoments":
        return cls(*np.zeros((4, columns, columns)))

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, columns: Sequence[Column]) -> "Comoments":
        values = np.array([np.array(column, np.float64) for column in columns])  # None becomes NaN
        known = np.isfinite(values)
        # Distances from one of its own values keep a column's digits, and are 0 where it is constant.
        origin = np.nan_to_num(np.take_along_axis(values, known.argmax(axis=1, keepdims=True), axis=1))
        offsets, weights = np.where(known, values - origin, 0), known.astype(np.float64)
        count, sums = _dots(weights, weights), _dots(offsets, weights)
        mean = sums / np.maximum(count, 1)
        squares = _dots(offsets**2, weights) - sums * mean
        return cls(count, np.where(count, origin + mean, 0), squares, _dots(offsets, offsets) - sums * mean.T)

    @np.errstate(all="ignore")
    def __add__(self, other: "Comoments") -> "Comoments":
        count = self.count + other.count
        share, step = other.count / np.maximum(count, 1), other.mean - self.mean
        weighted = step * self.count * share
        return Comoments(
            count,
            self.mean + step * share,
            self.squares + other.squares + weighted * step,
            self.products + other.products + weighted * step.T,
        )

    @np.errstate(all="ignore")
    def pearson(self) -> list[list[float | None]]:
        """Return the matrix. A pair has no correlation if either column is constant."""
        spread = np.sqrt(self.squares)
        matrix = self.products / (spread * spread.T)
        known = np.isfinite(matrix) & np.isfinite(spread * spread.T)
        return np.where(known, matrix.clip(-1, 1).round(12), np.array(None)).tolist()


def _dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    # Not `@`: the last digits of BLAS depend on how many threads a worker gives it.
    return np.einsum("in,jn->ij", first, second)
