"""The balanced order: each value's stream gives its share of an epoch, and of every window in it.

An epoch's rows are delivered in *slots*. The ranks that begin the epoch get a slice of those each, and settle
which row fills which slot. A resume at another world size only deals out the slots that are left.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from imgparquet._read.order import Draw, Window
from imgparquet._read.order.hashing import Use, hashed, key_of
from imgparquet._read.order.schedule import Epoch, History, Schedule, slice_of
from imgparquet._read.order.shares import Shares
from imgparquet._read.order.streams import INDEX_BITS, MOST_ROWS, StreamRows, Streams, ranges_of
from imgparquet._read.order.tape import Shuffle, TapeRows, bounds_of

_FRACTION_BITS = 64 - 2 * INDEX_BITS


@dataclass(frozen=True)
class Balance:
    column: str
    streams: Streams
    weights: np.ndarray  # whole numbers without a common factor

    @cached_property
    def shares(self) -> Shares:
        return Shares(self.weights, self.streams.keys)

    @cached_property
    def digest(self) -> str:
        return xxh3_64_hexdigest(ascii([self.column, self.streams.digest, self.weights.tolist()]).encode())


class _EpochRows(NamedTuple):
    starts: np.ndarray  # where the epoch begins in each stream
    shares: Shares  # of its slots


@dataclass(frozen=True)
class BalancedOrder:
    rows: TapeRows
    balance: Balance
    shuffle: Shuffle
    schedule: Schedule

    def windows(self, first: int, stride: int) -> Iterator[Window]:
        for epoch in self.schedule.epochs_left(first, stride):
            epoch_rows, start = self._epoch_rows(epoch.number), 0
            for window, slots in self._slots_by_window(epoch):
                stop = start + len(slots)
                if size := epoch.own_before(stop) - epoch.own_before(start):
                    draw = partial(self._draw, epoch, epoch_rows, window, slots, start)
                    yield Window(epoch.number, size, epoch.edges(start, stop), draw, False)
                start = stop

    def _epoch_rows(self, epoch: int) -> _EpochRows:
        starts, stops = (self.balance.shares.of(n * self.schedule.rows) for n in (epoch, epoch + 1))
        ties = hashed(key_of(Use.TIES, self.shuffle.seed, epoch), self.balance.streams.keys)
        return _EpochRows(starts, Shares(stops - starts, ties))

    def _slots_by_window(self, epoch: Epoch) -> Iterator[tuple[range, range]]:
        """Yield the slots of each window that the rank has a part of, and that part."""
        rank, world_size = self.schedule.rank, self.schedule.world_size
        left = _slots_left(self.schedule.rows, epoch.history)
        count = sum(map(len, left))
        own = slice_of(count, rank, world_size)
        runs = _cut(left, own)
        if len(own) < epoch.stop:
            padding = own[-1] if own else rank % count
            runs += _cut(left, range(padding, padding + 1))
        first_ranks = epoch.history[0][0] if epoch.history else world_size
        for run in runs:
            start = run.start
            while start < run.stop:
                ranks_slots = _part_holding(start, range(self.schedule.rows), first_ranks)
                windows = -(-len(ranks_slots) // min(self.shuffle.window, MOST_ROWS))
                window = _part_holding(start, ranks_slots, windows)
                yield window, range(start, min(run.stop, window.stop))
                start = window.stop

    def _draw(self, epoch: Epoch, epoch_rows: _EpochRows, window: range, slots: range, start: int) -> Draw:
        """The rank has `start` rows before these slots."""
        streams, seed = self.balance.streams, self.shuffle.seed
        starts, stops = (
            epoch_rows.starts + epoch_rows.shares.of(slot) for slot in (window.start, window.stop)
        )
        stretch = streams.stretch(seed, starts, stops)
        order = _interleaved(key_of(Use.SLOTS, seed, epoch.number, window.start), stretch, stops - starts)
        order = order[slots.start - window.start : slots.stop - window.start]
        if epoch.own_before(start + len(slots)) - epoch.own_before(start) < len(slots):
            order = order[epoch.own_mask(start, start + len(slots))]
        positions, delivery = _distinct(streams.positions[stretch.places[order]])

        def repeats() -> np.ndarray:
            # A row that the view lists several times has as many places in a pass.
            passes = streams.repeats(seed, stretch, epoch_rows.starts)[order]
            return passes * self.rows.most_copies + self.rows.repeats(positions)[delivery]

        return Draw(self.rows.at_sorted(positions), delivery, repeats)


def _slots_left(slots: int, history: History) -> list[range]:
    left = [range(slots)]
    for world_size, consumed in history:
        count = sum(map(len, left))
        unconsumed = (slice_of(count, rank, world_size)[consumed:] for rank in range(min(world_size, count)))
        left = _cut(left, *unconsumed)
    return left


def _cut(runs: list[range], *parts: range) -> list[range]:
    """Return parts of runs that are laid end to end."""
    bounds = bounds_of(np.array([len(run) for run in runs]))
    cut = []
    for part in filter(None, parts):
        first, last = bounds.searchsorted([part[0], part[-1]], side="right") - 1
        for run, before in zip(runs[first : last + 1], bounds[first : last + 1].tolist(), strict=True):
            cut.append(run[max(0, part.start - before) : part.stop - before])
    return cut


def _part_holding(slot: int, slots: range, parts: int) -> range:
    """Cut slots as `slice_of` does, and return the part with this one."""
    (each, extra), place = divmod(len(slots), parts), slot - slots.start
    number = place // (each + 1) if place < extra * (each + 1) else (place - extra) // each
    part = slice_of(len(slots), number, parts)
    return slots[part.start : part.stop]


def _interleaved(key: int, stretch: StreamRows, counts: np.ndarray) -> np.ndarray:
    """Return the order of delivery: each segment shuffled, and each value spread evenly over the window."""
    size, counts = len(stretch.places), counts[counts > 0]
    indices = np.arange(size, dtype=np.uint64)
    hashes = hashed(key, indices)

    # Each row falls at a random point of its own segment.
    points = hashes >> 32
    points *= stretch.segment_rows.astype(np.uint64).repeat(stretch.segment_rows)
    points >>= 32 - _FRACTION_BITS
    points += (bounds_of(stretch.segment_rows)[:-1].astype(np.uint64) << _FRACTION_BITS).repeat(
        stretch.segment_rows
    )
    shuffled = _sorted_by(points, indices)
    del indices

    # Row k of a value's n falls at a random point between k / n and (k + 1) / n of the window.
    points = ranges_of(np.zeros_like(counts), counts).view(np.uint64)
    points <<= _FRACTION_BITS
    hashes &= 2**_FRACTION_BITS - 1
    points |= hashes
    points *= (2 ** (64 - INDEX_BITS) // counts).astype(np.uint64).repeat(counts)
    points >>= _FRACTION_BITS
    return _sorted_by(points, shuffled).astype(np.int32)


def _sorted_by(keys: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Order indices by their keys, in the memory of those. It is several times faster than argsort."""
    keys <<= INDEX_BITS
    keys |= indices
    keys.sort()
    keys &= MOST_ROWS - 1
    return keys


def _distinct(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `np.unique` with `return_inverse`, and quicker."""
    tagged = positions.astype(np.int64)
    tagged <<= INDEX_BITS
    tagged |= np.arange(len(tagged))
    tagged.sort()
    ascending = tagged >> INDEX_BITS
    is_first = np.append(True, ascending[1:] != ascending[:-1])
    ascending = ascending[is_first]
    tagged &= MOST_ROWS - 1
    inverse = np.empty(len(tagged), np.int64)
    inverse[tagged] = is_first.cumsum(dtype=np.int32) - 1
    return ascending, inverse
