"""Which rows a rank reads in an epoch, and in what order. No I/O; docs/order.md specifies it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from imgparquet._read.order.hashing import Use, key_of, permutation, shuffled

# The epoch so far, as (world size, rows consumed per rank).
History = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Shuffle:
    enabled: bool
    seed: int
    window: int  # rows


class Window(NamedTuple):
    """Spans that are riffled together. A span is rows `start:stop` of a row group's permutation."""

    spans: np.ndarray  # (n, 3): row group, start, stop
    tape_start: int
    rows: int


def bounds_of(counts: np.ndarray) -> np.ndarray:
    """Return where each of some consecutive runs starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def slice_of(rows: int, rank: int, world_size: int) -> range:
    """Return a rank's part of a tape. The first `rows % world_size` ranks have one row more."""
    each, extra = divmod(rows, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def rows_left(rows: int, history: History) -> int:
    for world_size, consumed in history:
        rows -= min(rows, world_size * consumed)
    return rows


class Tape:
    """The rows of one epoch that `history` has not consumed. `counts` is the view's rows per row group."""

    def __init__(self, counts: np.ndarray, shuffle: Shuffle, epoch: int, history: History) -> None:
        self._counts, self._shuffle, self._epoch = counts, shuffle, epoch
        self._first_positions = bounds_of(counts)
        groups = np.arange(len(counts))
        if shuffle.enabled:
            groups = permutation(key_of(Use.GROUPS, shuffle.seed, epoch), len(counts))
        self._stage = 0
        self._lay(np.column_stack([groups, np.zeros_like(groups), counts[groups]]))
        for world_size, consumed in history:
            self._lay(np.concatenate([self._spans[:0], *self._unconsumed(world_size, consumed)]))
            self._stage += 1

    def windows(self, rank: int, world_size: int) -> Iterator[Window]:
        """Cut a rank's slice, between spans, into the fewest windows of about equal size."""
        own = slice_of(self.rows, rank, world_size)
        if not own:
            return
        spans = self._cut(own)
        bounds = bounds_of(spans[:, 2] - spans[:, 1])
        count = -(-len(own) // self._shuffle.window)
        numbers = bounds[:-1] // -(-len(own) // count)
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(spans)]
        for first, last in pairwise(edges):
            yield Window(spans[first:last], own.start + int(bounds[first]), int(bounds[last] - bounds[first]))

    def padding(self, rank: int, world_size: int) -> Window:
        """Return the row that a short rank repeats: one of its own, if it has any."""
        own = slice_of(self.rows, rank, world_size)
        at = own[-1] if own else rank % self.rows
        return Window(self._cut(range(at, at + 1)), at, 1)

    def positions(self, window: Window) -> np.ndarray:
        """Return the window's rows as positions in the view, span after span."""
        parts = []
        for group, start, stop in window.spans.tolist():
            if self._shuffle.enabled:
                key = key_of(Use.ROWS, self._shuffle.seed, self._epoch, group)
                inside = permutation(key, int(self._counts[group]))[start:stop]
            else:
                inside = np.arange(start, stop)
            parts.append(inside + self._first_positions[group])
        return np.concatenate(parts)

    def turns(self, window: Window) -> np.ndarray:
        """Return the order of delivery, as indices into `positions`."""
        draws = self._draws(window).astype(np.min_scalar_type(len(window.spans)))  # so NumPy sorts by radix
        turns = np.empty(window.rows, np.int64)
        turns[np.argsort(draws, kind="stable")] = np.arange(window.rows)
        return turns

    def _draws(self, window: Window, first: int | None = None) -> np.ndarray:
        """Return which span gives its next row at each turn; or at the `first` turns, in any order."""
        numbers = np.arange(len(window.spans), dtype=np.uint32)
        draws = np.repeat(numbers, window.spans[:, 2] - window.spans[:, 1])
        if not self._shuffle.enabled:
            return draws[:first]
        key = key_of(Use.RIFFLE, self._shuffle.seed, self._epoch, self._stage, window.tape_start)
        return shuffled(key, draws, first)

    def _unconsumed(self, world_size: int, consumed: int) -> Iterator[np.ndarray]:
        for rank in range(min(world_size, self.rows)):
            left = consumed
            for window in self.windows(rank, world_size):
                if left < window.rows:
                    spans = window.spans.copy()
                    if left > 0:
                        spans[:, 1] += np.bincount(self._draws(window, left), minlength=len(spans))
                    yield spans
                left -= window.rows

    def _lay(self, spans: np.ndarray) -> None:
        self._spans = spans[spans[:, 1] < spans[:, 2]]
        self._bounds = bounds_of(self._spans[:, 2] - self._spans[:, 1])
        self.rows = int(self._bounds[-1])

    def _cut(self, part: range) -> np.ndarray:
        first, last = np.searchsorted(self._bounds, [part[0], part[-1]], side="right") - 1
        spans = self._spans[first : last + 1].copy()
        spans[0, 1] += part.start - self._bounds[first]
        spans[-1, 2] -= self._bounds[last + 1] - part.stop
        return spans
