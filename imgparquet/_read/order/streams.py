"""Each value of a column as an endless stream of shuffled passes over its rows.

A pass takes the value's *blocks* in random order. A block is a few hundred of its rows, or more, in whole row
groups, so that any stretch of a stream lies in few of those. Any stretch is found without the rows before it.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from imgparquet._read.order.hashing import Use, hashed, key_of
from imgparquet._read.order.tape import bounds_of

_BLOCK_ROWS = 256
# What is sorted together has its index in the lowest bits of its key, so a stretch has at most this many rows.
INDEX_BITS = 22
MOST_ROWS = 2**INDEX_BITS


class StreamRows(NamedTuple):
    """A stretch of each stream, value after value. A *segment* is those of one pass."""

    places: np.ndarray  # in `Streams.positions`
    segment_values: np.ndarray
    segment_passes: np.ndarray
    segment_rows: np.ndarray


class _Blocks(NamedTuple):
    """All blocks of some passes, pass after pass, and within each in storage order."""

    numbers: np.ndarray
    passes: np.ndarray  # an index into those asked for
    sizes: np.ndarray
    starts: np.ndarray  # how many rows of its pass come before it
    hashes: np.ndarray
    order: np.ndarray  # in which they are taken


class Streams:
    """`keys` are the values as integers, ascending, and `counts` their rows.

    `scans` gives the view in parts: the rows in each of a part's row groups, and each row's index in `keys`.
    """

    def __init__(
        self, keys: np.ndarray, counts: np.ndarray, scans: Iterable[tuple[np.ndarray, np.ndarray]]
    ) -> None:
        self.keys, self.counts = keys, counts
        firsts = bounds_of(counts)
        # The view's sorted positions, value after value. This is all that grows with the rows.
        self.positions = np.empty(firsts[-1], np.uint32 if firsts[-1] <= 2**32 else np.int64)
        self.runs = 0  # how many pairs of a value and a row group have rows
        filled, block_starts, scanned = firsts[:-1].copy(), [firsts[-1:]], 0
        for group_rows, values in scans:
            order = np.argsort(values, kind="stable")
            found = np.bincount(values, minlength=len(keys))
            places = ranges_of(filled, found)
            self.positions[places] = order + scanned
            groups = np.arange(len(group_rows), dtype=np.int32).repeat(group_rows)[order]
            is_first = np.append(True, groups[1:] != groups[:-1])
            is_first[bounds_of(found[found > 0])[:-1]] = True
            runs = np.flatnonzero(is_first)
            before = places[runs] - firsts[values[order[runs]]]
            starts_block = -before % _BLOCK_ROWS < np.diff(runs, append=len(order))
            block_starts.append(places[runs[starts_block]])
            filled += found
            scanned, self.runs = scanned + len(values), self.runs + len(runs)
        self._block_bounds = np.sort(np.concatenate(block_starts))
        self._first_blocks = self._block_bounds.searchsorted(firsts)

    @cached_property
    def digest(self) -> str:
        digest = xxh3_64()
        for array in (self.keys, self.counts, self.positions):
            digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).data)
        return digest.hexdigest()

    def stretch(self, seed: int, starts: np.ndarray, stops: np.ndarray) -> StreamRows:
        """Return rows `starts[v]:stops[v]` of each value's stream."""
        values = np.flatnonzero(stops > starts)
        first_passes, last_passes = (ends[values] // self.counts[values] for ends in (starts, stops - 1))
        passes = ranges_of(first_passes, last_passes - first_passes + 1)
        values = values.repeat(last_passes - first_passes + 1)
        counts = self.counts[values]
        begins, ends = ((edges[values] - passes * counts).clip(0, counts) for edges in (starts, stops))

        blocks = self._blocks(seed, values, passes)
        lows, highs = (
            (edges[blocks.passes] - blocks.starts).clip(0, blocks.sizes) for edges in (begins, ends)
        )
        used = blocks.order[(highs > lows)[blocks.order]]
        rows, sizes = (highs - lows)[used], blocks.sizes[used]
        offsets, strides = _walks(blocks.hashes[used], sizes)
        places = ranges_of(lows[used], rows)
        places *= strides.repeat(rows)
        places += offsets.repeat(rows)
        places %= sizes.repeat(rows)
        places += self._block_bounds[blocks.numbers[used]].repeat(rows)
        return StreamRows(places, values, passes, ends - begins)

    def repeats(self, seed: int, stretch: StreamRows, since: np.ndarray) -> np.ndarray:
        """Return how often each row has come in its stream, from row `since[v]` of that up to this one."""
        values, of_segment = np.unique(stretch.segment_values, return_inverse=True)
        first_passes, skipped = np.divmod(since[values], self.counts[values])
        blocks = self._blocks(seed, values, first_passes)
        own_blocks = self._block_bounds.searchsorted(stretch.places, side="right") - 1
        used, of_row = np.unique(blocks.numbers.searchsorted(own_blocks), return_inverse=True)
        sizes = blocks.sizes[used]
        offsets, strides = _walks(blocks.hashes[used], sizes)
        inverses = np.array([pow(a, -1, n) for a, n in zip(strides.tolist(), sizes.tolist(), strict=True)])
        inside = stretch.places - self._block_bounds[own_blocks] - offsets[of_row]
        turns = blocks.starts[used][of_row] + inside * inverses[of_row] % sizes[of_row]
        later_passes = (stretch.segment_passes - first_passes[of_segment]).repeat(stretch.segment_rows)
        return later_passes - (turns < skipped[of_segment].repeat(stretch.segment_rows))

    def _blocks(self, seed: int, values: np.ndarray, passes: np.ndarray) -> _Blocks:
        firsts = self._first_blocks[values]
        counts = self._first_blocks[values + 1] - firsts
        owners, inside = np.arange(len(values)).repeat(counts), ranges_of(np.zeros_like(counts), counts)
        numbers = firsts[owners] + inside
        sizes = self._block_bounds[numbers + 1] - self._block_bounds[numbers]
        keys = hashed(hashed(key_of(Use.PASS, seed), self.keys[values]), passes)
        hashes = hashed(keys[owners], inside)
        order = np.argsort(owners.astype(np.uint64) << 64 - INDEX_BITS | hashes >> INDEX_BITS, kind="stable")
        starts = np.empty_like(sizes)
        starts[order] = bounds_of(sizes[order])[:-1] - bounds_of(self.counts[values])[owners]
        return _Blocks(numbers, owners, sizes, starts, hashes, order)


def ranges_of(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return ranges laid end to end."""
    bounds = bounds_of(lengths)
    numbers = (starts - bounds[:-1]).repeat(lengths)
    numbers += np.arange(bounds[-1])
    return numbers


def _walks(hashes: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where to start in each block, and a stride that reaches each of its rows once."""
    offsets, strides = (
        (hashed(hashes, np.full(len(sizes), n)) % sizes.astype(np.uint64)).astype(np.int64) for n in (0, 1)
    )
    unfit = np.arange(len(sizes))
    while len(unfit := unfit[np.gcd(strides[unfit], sizes[unfit]) != 1]):
        strides[unfit] += 1
    return offsets, strides
