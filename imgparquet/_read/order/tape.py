"""The plain order: row groups are laid end to end as a tape, which is cut for ranks and into windows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from imgparquet._read.order import Draw, Window
from imgparquet._read.order.hashing import Use, key_of, permutation, shuffled
from imgparquet._read.order.schedule import Epoch, History, Schedule, slice_of


@dataclass(frozen=True)
class Shuffle:
    enabled: bool
    seed: int
    window: int  # rows


class TapeRows(Protocol):
    """What the order needs to know of a view. `views.ViewRows` explains it."""

    counts: np.ndarray
    is_in_storage_order: bool

    @property
    def most_copies(self) -> int: ...
    def sorted_positions(self, positions: np.ndarray) -> np.ndarray: ...
    def at_sorted(self, positions: np.ndarray) -> np.ndarray: ...
    def repeats(self, positions: np.ndarray) -> np.ndarray: ...


class Spans(NamedTuple):
    """A window's part of the tape. A span is rows `start:stop` of a row group's permutation."""

    spans: np.ndarray  # (n, 3): row group, start, stop
    tape_start: int
    rows: int


def bounds_of(counts: np.ndarray) -> np.ndarray:
    """Return where each of some consecutive parts starts, and where the last one ends."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    bounds[1:] = counts
    return np.cumsum(bounds, out=bounds)


@dataclass(frozen=True)
class TapeOrder:
    """The order in which every row of one view comes once in an epoch."""

    rows: TapeRows
    shuffle: Shuffle
    schedule: Schedule

    def windows(self, first: int, stride: int) -> Iterator[Window]:
        rank, world_size = self.schedule.rank, self.schedule.world_size
        for epoch in self.schedule.epochs_left(first, stride):
            tape, start = Tape(self.rows.counts, self.shuffle, epoch.number, epoch.history), 0
            for spans in tape.windows(rank, world_size):
                yield from self._window(tape, spans, epoch, start)
                start += spans.rows
            if start < epoch.stop:
                yield from self._window(tape, tape.padding(rank, world_size), epoch, start)

    def _window(self, tape: "Tape", spans: Spans, epoch: Epoch, start: int) -> Iterator[Window]:
        """Yield the stream's own of these rows, if it has any. The rank has `start` rows before them."""
        stop = start + spans.rows
        size = epoch.own_before(stop) - epoch.own_before(start)

        def draw() -> Draw:
            positions, delivery = tape.positions(spans), tape.delivery(spans)
            if size < spans.rows:
                delivery = delivery[epoch.own_mask(start, stop)]
                needed = np.zeros(spans.rows, bool)
                needed[delivery] = True
                positions, delivery = positions[needed], (np.cumsum(needed) - 1)[delivery]
            if not (self.shuffle.enabled or self.rows.is_in_storage_order):
                positions, indices = np.unique(self.rows.sorted_positions(positions), return_inverse=True)
                delivery = indices[delivery]
            return Draw(
                self.rows.at_sorted(positions), delivery, lambda: self.rows.repeats(positions[delivery])
            )

        if size:
            is_partial = self.shuffle.enabled and spans.rows < self.schedule.rows
            yield Window(epoch.number, size, epoch.edges(start, stop), draw, is_partial)


class Tape:
    """The rows of one epoch that `history` has not consumed. `counts` is the view's rows per row group."""

    def __init__(self, counts: np.ndarray, shuffle: Shuffle, epoch: int, history: History) -> None:
        self._counts, self._shuffle, self._epoch = counts, shuffle, epoch
        self._stage = 0
        self._lay(_whole_groups(counts, key_of(Use.GROUPS, shuffle.seed, epoch) if shuffle.enabled else None))
        for world_size, consumed in history:
            left = (spans.astype(self._spans.dtype) for spans in self._unconsumed(world_size, consumed))
            self._lay(np.concatenate([self._spans[:0], *left]))
            self._stage += 1
        self._first_positions = bounds_of(counts)

    def windows(self, rank: int, world_size: int) -> Iterator[Spans]:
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
            yield Spans(spans[first:last], own.start + int(bounds[first]), int(bounds[last] - bounds[first]))

    def padding(self, rank: int, world_size: int) -> Spans:
        """Return the row that a short rank repeats: one of its own, if it has any."""
        own = slice_of(self.rows, rank, world_size)
        at = own[-1] if own else rank % self.rows
        return Spans(self._cut(range(at, at + 1)), at, 1)

    def positions(self, window: Spans) -> np.ndarray:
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

    def delivery(self, window: Spans) -> np.ndarray:
        """Return the order of delivery, as indices into `positions`."""
        riffle = self._riffle(window).astype(np.min_scalar_type(len(window.spans)))  # so NumPy sorts by radix
        delivery = np.empty(window.rows, np.int64)
        delivery[np.argsort(riffle, kind="stable")] = np.arange(window.rows)
        return delivery

    def _riffle(self, window: Spans, first: int | None = None) -> np.ndarray:
        """Return the span that each delivered row comes from; or each of the `first`, in any order."""
        numbers = np.arange(len(window.spans), dtype=np.uint32)
        riffle = np.repeat(numbers, window.spans[:, 2] - window.spans[:, 1])
        if not self._shuffle.enabled:
            return riffle[:first]
        key = key_of(Use.RIFFLE, self._shuffle.seed, self._epoch, self._stage, window.tape_start)
        return shuffled(key, riffle, first)

    def _unconsumed(self, world_size: int, consumed: int) -> Iterator[np.ndarray]:
        for rank in range(min(world_size, self.rows)):
            left = consumed
            for window in self.windows(rank, world_size):
                if left < window.rows:
                    spans = window.spans.copy()
                    if left > 0:
                        spans[:, 1] += np.bincount(self._riffle(window, left), minlength=len(spans))
                    yield spans
                left -= window.rows

    def _lay(self, spans: np.ndarray) -> None:
        has_rows = spans[:, 1] < spans[:, 2]
        self._spans = spans if has_rows.all() else spans[has_rows]
        self._bounds = bounds_of(self._spans[:, 2] - self._spans[:, 1])
        self.rows = int(self._bounds[-1])

    def _cut(self, part: range) -> np.ndarray:
        first, last = np.searchsorted(self._bounds, [part[0], part[-1]], side="right") - 1
        spans = self._spans[first : last + 1].astype(np.int64)
        spans[0, 1] += part.start - self._bounds[first]
        spans[-1, 2] -= self._bounds[last + 1] - part.stop
        return spans


def _whole_groups(counts: np.ndarray, key: int | None) -> np.ndarray:
    """Return a span for each row group. A billion photos have ten million, so they are narrow and made in place."""
    is_narrow = max(len(counts), counts.max(initial=0)) < 2**31
    groups = np.arange(len(counts)) if key is None else permutation(key, len(counts))
    spans = np.zeros((len(counts), 3), np.int32 if is_narrow else np.int64)
    spans[:, 0], spans[:, 2] = groups, counts[groups]
    return spans
