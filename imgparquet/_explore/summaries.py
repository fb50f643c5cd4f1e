"""The statistics of one column, gathered batch by batch."""

from collections import Counter, defaultdict
from itertools import zip_longest
from typing import Any

import numpy as np
from PIL import Image

from imgparquet._explore.numbers import MOST_BINS, Numbers, of_counts, summarize
from imgparquet._schema.decoding import Column
from imgparquet._schema.dtypes import dtype_name, kind_of
from imgparquet._schema.roles import (
    channels_last,
    class_name,
    class_names,
    column_kind,
    image_shape,
    is_label,
)
from imgparquet._schema.unischema import UnischemaField

_BINS = 64
_MOST_TEXTS = 100
_MOST_LABELS = 100_000
_MOST_SIZES = 100_000
_SIZES_SHOWN = 10
# Values are widened to 8 bytes to be counted. This many at a time stay in the processor's cache.
_VALUES_AT_ONCE = 2**18
_NO_FIGURES = dict.fromkeys(("min", "max", "mean", "std"))


class Frequencies:
    """How often each value occurs, until more than `limit` differ: then `counts` is None."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.counts: Counter[Any] | None = Counter()

    def add(self, values: Any) -> None:
        """Count an iterable of values, or add the `counts` of another."""
        if self.counts is not None and values is not None:
            self.counts.update(values)
        if self.counts is None or values is None or len(self.counts) > self.limit:
            self.counts = None


class ColumnSummary:
    """Counts rows and nulls. Subclasses look at the values."""

    def __init__(self, field: UnischemaField) -> None:
        self.field = field
        self.count = 0
        self.nulls = 0

    def add(self, column: Column) -> None:
        cells = column if isinstance(column, np.ndarray) else [cell for cell in column if cell is not None]
        self.count += len(cells)
        self.nulls += len(column) - len(cells)
        if len(cells):
            self._add_cells(cells)

    def merge(self, other: Any) -> None:
        self.count += other.count
        self.nulls += other.nulls

    def counts(self) -> dict[str, Any]:
        field = self.field
        about = {
            "kind": column_kind(field),
            "dtype": dtype_name(field.numpy_dtype),
            "shape": list(field.shape),
        }
        return {**about, "count": self.count, "nulls": self.nulls}

    def figures(self) -> dict[str, Any]:
        return {}

    def histograms(self) -> dict[str, Any]:
        return {}

    def _add_cells(self, cells: Column) -> None:
        pass


class OrderedSummary(ColumnSummary):
    """Text and times, which have a first and a last but no mean."""

    def __init__(self, field: UnischemaField) -> None:
        super().__init__(field)
        self.ends: list[Any] = []
        self.tally = Frequencies(_MOST_LABELS if is_label(field) else _MOST_TEXTS)

    def merge(self, other: "OrderedSummary") -> None:
        super().merge(other)
        self._stretch(other.ends)
        self.tally.add(other.tally.counts)

    def figures(self) -> dict[str, Any]:
        low, high = [str(end) for end in self.ends] or (None, None)
        figures: dict[str, Any] = {"min": low, "max": high}
        if self.tally.counts:
            figures["classes" if is_label(self.field) else "values"] = dict(sorted(self.tally.counts.items()))
        return figures

    def _add_cells(self, cells: Column) -> None:
        if kind_of(self.field.numpy_dtype) == "M":
            times = _flat(cells)
            times = times[~np.isnat(times)]
            self._stretch([times.min(), times.max()] if times.size else [])
        else:
            texts = _flat(cells).tolist() if self.field.shape else list(cells)
            self._stretch(texts)
            self.tally.add(texts)

    def _stretch(self, values: list[Any]) -> None:
        if values := self.ends + values:
            self.ends = [min(values), max(values)]


class NumberSummary(ColumnSummary):
    """Scalars, and arrays taken element by element."""

    def __init__(self, field: UnischemaField) -> None:
        super().__init__(field)
        self.elements = 0
        self.numbers: Numbers | None = None
        self.labels = Frequencies(_MOST_LABELS) if is_label(field) else None

    def merge(self, other: "NumberSummary") -> None:
        super().merge(other)
        self.elements += other.elements
        self.numbers = _plus(self.numbers, other.numbers)
        if self.labels and other.labels:
            self.labels.add(other.labels.counts)

    def figures(self) -> dict[str, Any]:
        figures = {**_figures(self.numbers), **_non_finite(self.field, self.elements, [self.numbers])}
        if self.labels and (counts := self.labels.counts) is not None:
            names = class_names(self.field)
            labels = [*range(len(names)), *sorted(counts.keys() - range(len(names)))]
            figures["classes"] = {class_name(names, label): counts[label] for label in labels}
        return figures

    def histograms(self) -> dict[str, Any]:
        return {"histogram": _bins(self.numbers, _BINS)}

    def _add_cells(self, cells: Column) -> None:
        values = _flat(cells)
        self.elements += values.size
        for numbers in _by_channel(values.reshape(-1, 1)):
            self.numbers = _plus(self.numbers, numbers)
        if self.labels:
            self.labels.add(values.tolist())


class MaskSummary(NumberSummary):
    def figures(self) -> dict[str, Any]:
        figures, numbers, names = super().figures(), self.numbers, class_names(self.field)
        if numbers and isinstance(numbers.low, int) and not numbers.histogram.exponent:
            pixels = enumerate(numbers.histogram.counts.tolist(), numbers.low)
            figures["values"] = {class_name(names, value): count for value, count in pixels if count}
        return figures

    def histograms(self) -> dict[str, Any]:
        return {"histogram": _bins(self.numbers, MOST_BINS)}


class ImageSummary(ColumnSummary):
    """Every pixel counts once, so a large image weighs more than a small one."""

    def __init__(self, field: UnischemaField) -> None:
        super().__init__(field)
        self.elements = 0
        self.channels: list[Numbers | None] = [None] * (image_shape(field)[2] or 0)
        self.sides: list[Numbers | None] = [None, None]
        self.sizes = Frequencies(_MOST_SIZES)

    def merge(self, other: "ImageSummary") -> None:
        super().merge(other)
        self.elements += other.elements
        self.channels = _plus_each(self.channels, other.channels)
        self.sides = _plus_each(self.sides, other.sides)
        self.sizes.add(other.sizes.counts)

    def figures(self) -> dict[str, Any]:
        channels = [_figures(channel) for channel in self.channels]
        counts = self.sizes.counts
        commonest = sorted((counts or {}).items(), key=lambda item: (-item[1], item[0]))[:_SIZES_SHOWN]
        return {
            **{name: [channel[name] for channel in channels] for name in _NO_FIGURES},
            **_non_finite(self.field, self.elements, self.channels),
            "height": _figures(self.sides[0]),
            "width": _figures(self.sides[1]),
            "distinct_sizes": None if counts is None else len(counts),
            "sizes": [{"height": size[0], "width": size[1], "count": count} for size, count in commonest],
        }

    def histograms(self) -> dict[str, Any]:
        return {
            "histogram": [_bins(channel, MOST_BINS) for channel in self.channels],
            "height_histogram": _bins(self.sides[0], _BINS),
            "width_histogram": _bins(self.sides[1], _BINS),
        }

    def _add_cells(self, cells: Column) -> None:
        stacks = [cells] if isinstance(cells, np.ndarray) else [cell[np.newaxis] for cell in cells]
        sizes: Counter[tuple[int, int]] = Counter()
        by_depth = defaultdict(list)
        for stack in (channels_last(self.field, stack) for stack in stacks):
            count, height, width, depth = stack.shape
            sizes[height, width] += count
            self.elements += stack.size
            by_depth[depth].append(stack.reshape(count * height * width, depth))
        for parts in by_depth.values():
            pixels = parts[0] if len(parts) == 1 else np.concatenate(parts)
            self.channels = _plus_each(self.channels, _by_channel(pixels))
        self.sides = _plus_each(self.sides, _by_channel(np.repeat(list(sizes), list(sizes.values()), axis=0)))
        self.sizes.add(sizes)


_SUMMARY_OF_KIND = {
    "number": NumberSummary,
    "array": NumberSummary,
    "mask": MaskSummary,
    "image": ImageSummary,
    "text": OrderedSummary,
    "time": OrderedSummary,
    "other": ColumnSummary,
}


def summary_for(field: UnischemaField) -> ColumnSummary:
    return _SUMMARY_OF_KIND[column_kind(field)](field)


def _by_channel(pixels: np.ndarray) -> list[Numbers | None]:
    """Summarize each column of a (pixels, channels) array."""
    count, depth = pixels.shape
    if pixels.dtype == np.uint8 and count and depth in (1, 3, 4):
        # Pillow counts bytes where they lie, without the GIL, and np.bincount does neither.
        counts = np.zeros((depth, 256), np.int64)
        for start in range(0, count, _VALUES_AT_ONCE):
            line = pixels[np.newaxis, start : start + _VALUES_AT_ONCE]
            counts += np.reshape(
                Image.fromarray(line[..., 0] if depth == 1 else line).histogram(), (depth, -1)
            )
        return [of_counts(channel) for channel in counts]
    channels: list[Numbers | None] = [None] * depth
    for start in range(0, count, _VALUES_AT_ONCE):
        channels = _plus_each(
            channels, [summarize(part) for part in pixels[start : start + _VALUES_AT_ONCE].T]
        )
    return channels


def _flat(cells: Column) -> np.ndarray:
    return cells.ravel() if isinstance(cells, np.ndarray) else np.concatenate(cells, axis=None)


def _plus(first: Numbers | None, second: Numbers | None) -> Numbers | None:
    return first + second if first and second else first or second


def _plus_each(first: list[Numbers | None], second: list[Numbers | None]) -> list[Numbers | None]:
    return [_plus(*pair) for pair in zip_longest(first, second)]


def _figures(numbers: Numbers | None) -> dict[str, Any]:
    return numbers.figures() if numbers else dict(_NO_FIGURES)


def _bins(numbers: Numbers | None, most: int) -> dict[str, Any]:
    return numbers.bins(most) if numbers else {"edges": [], "counts": []}


def _non_finite(field: UnischemaField, elements: int, summaries: list[Numbers | None]) -> dict[str, int]:
    finite = sum(numbers.count for numbers in summaries if numbers)
    return {"non_finite": elements - finite} if kind_of(field.numpy_dtype) == "f" else {}
