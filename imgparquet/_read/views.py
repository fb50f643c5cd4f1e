"""Which rows and columns of a snapshot a Dataset shows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from xxhash import xxh3_64

from imgparquet._format.snapshot import Snapshot
from imgparquet._read.io.store import Store
from imgparquet._read.io.table import runs_of
from imgparquet._read.order.tape import bounds_of
from imgparquet._schema.unischema import UnischemaField

_SCAN_ROWS = 2**20
_SCAN_GROUPS = 256

# For each row group that keeps any row: `np.packbits` of a mask over `rows_in(group)`, or None for all.
Masks = Mapping[int, np.ndarray | None]


class Rows:
    """Rows in storage order, as a bitmap for each row group that is only partly there."""

    is_in_storage_order = True

    def __init__(self, bounds: np.ndarray, counts: np.ndarray, bitmaps: dict[int, np.ndarray]) -> None:
        self.counts = counts  # per row group
        self.firsts = bounds_of(counts)
        self._bounds, self._bitmaps = bounds, bitmaps

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Return the snapshot's row at each position."""
        if len(self) == self._bounds[-1]:
            return positions
        groups = self.firsts.searchsorted(positions, side="right") - 1
        order = np.argsort(groups, kind="stable")
        rows = np.empty(len(positions), np.int64)
        for run in runs_of(groups[order]):
            group = int(groups[order[run.start]])
            rows[order[run]] = self.rows_in(group)[positions[order[run]] - self.firsts[group]]
        return rows

    def at_sorted(self, positions: np.ndarray) -> np.ndarray:
        """Like `at`, as if the rows were in storage order."""
        return self.at(positions)

    def repeats(self, positions: np.ndarray, *, as_sorted: bool) -> np.ndarray:
        """Return how often the row at each position has come before: by `at_sorted`, or else by `at`."""
        return np.broadcast_to(0, positions.shape)

    def rows_in(self, group: int) -> np.ndarray:
        """Return the rows that lie in one row group, ascending."""
        if group in self._bitmaps:
            return np.flatnonzero(np.unpackbits(self._bitmaps[group]).view(bool)) + self._bounds[group]
        return np.arange(self.counts[group]) + self._bounds[group]

    def keeping(self, masks: Masks) -> "Rows":
        counts, bitmaps = np.zeros_like(self.counts), {}
        for group in masks:
            kept = self.rows_in(group)[self._mask(masks, group)] - self._bounds[group]
            counts[group] = len(kept)
            bits = np.zeros(self._bounds[group + 1] - self._bounds[group], bool)
            if 0 < len(kept) < len(bits):
                bits[kept] = True
                bitmaps[group] = np.packbits(bits)
        return Rows(self._bounds, counts, bitmaps)

    def scans(self, groups: list[int]) -> Iterator[list[int]]:
        """Yield the row groups a few at a time, to bound the memory of a scan."""
        first = rows = 0
        for last, group in enumerate(groups, 1):
            rows += int(self.counts[group])
            if rows >= _SCAN_ROWS or last - first >= _SCAN_GROUPS or last == len(groups):
                yield groups[first:last]
                first, rows = last, 0

    def contents(self) -> list[np.ndarray]:
        """Return arrays that tell these rows from any others."""
        return [self.counts.astype("<i8"), *(self._bitmaps[group] for group in sorted(self._bitmaps))]

    def _mask(self, masks: Masks, group: int) -> np.ndarray:
        packed, count = masks[group], int(self.counts[group])
        return np.ones(count, bool) if packed is None else np.unpackbits(packed, count=count).view(bool)


class ListedRows(Rows):
    """Rows in an order of the user's, perhaps with repeats."""

    def __init__(self, bounds: np.ndarray, rows: np.ndarray) -> None:
        self._rows, self._sorted = rows, np.sort(rows)
        self.is_in_storage_order = np.array_equal(rows, self._sorted)
        super().__init__(bounds, np.diff(self._sorted.searchsorted(bounds)), {})

    def at(self, positions: np.ndarray) -> np.ndarray:
        return self._rows[positions]

    def at_sorted(self, positions: np.ndarray) -> np.ndarray:
        return self._sorted[positions]

    def repeats(self, positions: np.ndarray, *, as_sorted: bool) -> np.ndarray:
        positions = positions if as_sorted else self._sorted_positions[positions]
        return positions - self._sorted.searchsorted(self._sorted[positions])

    @cached_property
    def _sorted_positions(self) -> np.ndarray:
        positions = np.empty(len(self), np.int64)
        positions[np.argsort(self._rows, kind="stable")] = np.arange(len(self))
        return positions

    def rows_in(self, group: int) -> np.ndarray:
        return self._sorted[self.firsts[group] : self.firsts[group + 1]]

    def keeping(self, masks: Masks) -> "Rows":
        kept = [self.rows_in(group)[self._mask(masks, group)] for group in masks]
        return ListedRows(
            self._bounds, self._rows[np.isin(self._rows, np.concatenate([self._rows[:0], *kept]))]
        )

    def contents(self) -> list[np.ndarray]:
        return [self._rows.astype("<i8"), np.frombuffer(b"listed", np.uint8)]


@dataclass(frozen=True)
class View:
    store: Store
    columns: tuple[str, ...]
    rows: Rows
    splits: int = 0  # how many led here; each hashes differently, or a split of a split would be lopsided

    @classmethod
    def whole(cls, store: Store) -> "View":
        return cls(store, tuple(store.schema.fields), Rows(store.bounds, store.counts, {}))

    @property
    def snapshot(self) -> Snapshot:
        return self.store.snapshot

    @property
    def fields(self) -> list[UnischemaField]:
        return [self.store.schema.fields[name] for name in self.columns]

    @property
    def groups(self) -> list[int]:
        """The row groups that hold any of its rows."""
        return np.flatnonzero(self.rows.counts).tolist()

    @property
    def label_field(self) -> UnischemaField | None:
        """The `label` field if it has classes, else the only field that has."""
        named = {field.name: field for field in self.fields if field.classes is not None}
        return named.get("label") or (next(iter(named.values())) if len(named) == 1 else None)

    @cached_property
    def digest(self) -> str:
        digest = xxh3_64(ascii(self.columns).encode())
        for array in self.rows.contents():
            digest.update(array.data)
        return digest.hexdigest()
