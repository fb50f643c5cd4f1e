"""Which rows and columns of a snapshot a Dataset shows."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_64

from imgparquet._format.snapshot import Snapshot
from imgparquet._fs.folder import Folder
from imgparquet._read.io.columns import Loaded, Scalars, equal_neighbours
from imgparquet._read.io.loader import KeepingLoader, RowLoader
from imgparquet._read.io.members import Concatenation, Member, MembersLoader
from imgparquet._read.io.row_groups import RowGroups
from imgparquet._read.order.tape import bounds_of
from imgparquet._schema.roles import classes_field
from imgparquet._schema.unischema import UnischemaField, describe_field, is_scalar
from imgparquet._text import counted, some_of
from imgparquet.errors import ColumnError, OptionError, RowIndexError

_SCAN_ROWS = 2**20
_SCAN_GROUPS = 256
_NAMED_MEMBERS = 3

# For each row group that keeps any row: `np.packbits` of a mask over `rows_in(group)`, or None for all.
Masks = Mapping[int, np.ndarray | None]


class ViewRows:
    """Rows in storage order, as a bitmap for each row group that is only partly there."""

    is_in_storage_order = True

    def __init__(self, bounds: np.ndarray, counts: np.ndarray, bitmaps: dict[int, np.ndarray]) -> None:
        self.counts = counts  # per row group
        self.firsts = bounds_of(counts)
        self._bounds, self._bitmaps = bounds, bitmaps

    @staticmethod
    def end_to_end(parts: Sequence["ViewRows"], bounds: np.ndarray) -> "ViewRows":
        """Join the rows of several sources, whose row groups together have these bounds."""
        firsts = bounds_of(np.array([len(part.counts) for part in parts]))[:-1].tolist()
        placed = list(zip(firsts, parts, strict=True))
        if any(isinstance(part, ListedRows) for part in parts):
            rows = [part.at(np.arange(len(part))) + bounds[first] for first, part in placed]
            return ListedRows(bounds, np.concatenate(rows))
        bitmaps = {first + group: bits for first, part in placed for group, bits in part._bitmaps.items()}
        return ViewRows(bounds, np.concatenate([part.counts for part in parts]), bitmaps)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Return the snapshot's row at each position."""
        if len(self) == self._bounds[-1]:
            return positions
        groups = self.firsts.searchsorted(positions, side="right") - 1
        order = np.argsort(groups, kind="stable")
        rows = np.empty(len(positions), np.int64)
        for part in equal_neighbours(groups[order]):
            group = int(groups[order[part.start]])
            rows[order[part]] = self.rows_in(group)[positions[order[part]] - self.firsts[group]]
        return rows

    def sorted_positions(self, positions: np.ndarray) -> np.ndarray:
        """Return where these positions would be if the rows were in storage order."""
        return positions

    def at_sorted(self, positions: np.ndarray) -> np.ndarray:
        """Like `at`, for sorted positions."""
        return self.at(positions)

    def repeats(self, positions: np.ndarray) -> np.ndarray:
        """Return how often the row at each sorted position has come before."""
        return np.broadcast_to(0, positions.shape)

    @property
    def most_copies(self) -> int:
        """How often a row is listed at most."""
        return 1

    def rows_in(self, group: int) -> np.ndarray:
        """Return the rows that lie in one row group, ascending."""
        if group in self._bitmaps:
            return np.flatnonzero(np.unpackbits(self._bitmaps[group]).view(bool)) + self._bounds[group]
        return np.arange(self.counts[group]) + self._bounds[group]

    def rows_in_all(self, groups: list[int]) -> np.ndarray:
        return np.concatenate([self.rows_in(group) for group in groups])

    def masks_of(self, groups: list[int], is_kept: np.ndarray) -> dict[int, np.ndarray]:
        """Cut a mask over `rows_in_all(groups)` into what `keeping` takes."""
        parts = np.split(is_kept, bounds_of(self.counts[groups])[1:-1])
        return dict(zip(groups, map(np.packbits, parts), strict=True))

    def keeping(self, masks: Masks) -> "ViewRows":
        counts, bitmaps = np.zeros_like(self.counts), {}
        for group in masks:
            kept = self.rows_in(group)[self._mask(masks, group)] - self._bounds[group]
            counts[group] = len(kept)
            bits = np.zeros(self._bounds[group + 1] - self._bounds[group], bool)
            if 0 < len(kept) < len(bits):
                bits[kept] = True
                bitmaps[group] = np.packbits(bits)
        return ViewRows(self._bounds, counts, bitmaps)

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


class ListedRows(ViewRows):
    """Rows in an order of the user's, perhaps with repeats."""

    def __init__(self, bounds: np.ndarray, rows: np.ndarray) -> None:
        self._rows, self._sorted = rows, np.sort(rows)
        self.is_in_storage_order = np.array_equal(rows, self._sorted)
        super().__init__(bounds, np.diff(self._sorted.searchsorted(bounds)), {})

    def at(self, positions: np.ndarray) -> np.ndarray:
        return self._rows[positions]

    def at_sorted(self, positions: np.ndarray) -> np.ndarray:
        return self._sorted[positions]

    def sorted_positions(self, positions: np.ndarray) -> np.ndarray:
        return self._sorted_positions[positions]

    def repeats(self, positions: np.ndarray) -> np.ndarray:
        return super().repeats(positions) if self._repeats is None else self._repeats[positions]

    @cached_property
    def most_copies(self) -> int:
        return 1 if self._repeats is None else int(self._repeats.max()) + 1

    @cached_property
    def _repeats(self) -> np.ndarray | None:
        if (self._sorted[1:] != self._sorted[:-1]).all():
            return None
        repeats = np.arange(len(self)) - self._sorted.searchsorted(self._sorted)
        return repeats.astype(np.min_scalar_type(repeats.max()))

    @cached_property
    def _sorted_positions(self) -> np.ndarray:
        positions = np.empty(len(self), np.int64)
        positions[np.argsort(self._rows, kind="stable")] = np.arange(len(self))
        return positions

    def rows_in(self, group: int) -> np.ndarray:
        return self._sorted[self.firsts[group] : self.firsts[group + 1]]

    def keeping(self, masks: Masks) -> "ViewRows":
        kept = [self.rows_in(group)[self._mask(masks, group)] for group in masks]
        return ListedRows(
            self._bounds, self._rows[np.isin(self._rows, np.concatenate([self._rows[:0], *kept]))]
        )

    def contents(self) -> list[np.ndarray]:
        return [self._rows.astype("<i8"), np.frombuffer(b"listed", np.uint8)]


@dataclass(frozen=True)
class View:
    source: RowGroups | Concatenation
    columns: tuple[str, ...]
    rows: ViewRows
    splits: int = 0  # how many led here; each hashes differently, or a split of a split would be lopsided
    pattern: str | None = None  # the glob that picked its files

    @classmethod
    def whole(cls, source: RowGroups) -> "View":
        return cls(source, tuple(source.schema.fields), ViewRows(source.bounds, source.counts, {}))

    @property
    def members(self) -> Sequence[Member]:
        return self.source.members if isinstance(self.source, Concatenation) else [Member(self.source)]

    @property
    def sources(self) -> list[RowGroups]:
        """The snapshots that it reads, each once."""
        sources = (member.source for member in self.members)
        return list({(source.folder.url, source.identity): source for source in sources}.values())

    @property
    def snapshot_id(self) -> str:
        """What changes with any commit to what it reads, as a build's fingerprint must."""
        if isinstance(self.source, RowGroups):
            return self.source.snapshot.id
        ids = [self.source.identity, *(member.source.snapshot.id for member in self.members)]
        return xxh3_64(ascii(ids).encode()).hexdigest()

    @property
    def only_source(self) -> RowGroups:
        if isinstance(self.source, Concatenation):
            raise OptionError(
                f"{self.name} is read-only, and has no folder or snapshot of its own. "
                "Use the datasets that it was made of, or store it with write_dataset(from_dataset(ds), url)."
            )
        return self.source

    @property
    def name(self) -> str:
        """Its URL, or what stands for one in messages."""
        if isinstance(self.source, RowGroups):
            return self.pattern or self.folder.url_of()
        urls = [member.source.folder.url_of() for member in self.members[:_NAMED_MEMBERS]]
        more = len(self.members) - len(urls)
        return f"concat({', '.join(urls)}{f' and {more:,} more' if more else ''})"

    @property
    def folder(self) -> Folder:
        return self.only_source.folder

    @property
    def row_bytes(self) -> int:
        return self.source.row_bytes

    @property
    def snapshot(self) -> Snapshot:
        return self.only_source.snapshot

    @property
    def fields(self) -> list[UnischemaField]:
        return [self.source.schema.fields[name] for name in self.columns]

    @property
    def groups(self) -> list[int]:
        """The row groups that hold any of its rows."""
        return np.flatnonzero(self.rows.counts).tolist()

    @property
    def label_field(self) -> UnischemaField | None:
        return classes_field(self.fields)

    @cached_property
    def digest(self) -> str:
        """What tells its rows and columns from those of other views of its snapshot."""
        digest = xxh3_64(ascii(self.columns).encode())
        for array in self.rows.contents():
            digest.update(array.data)
        return digest.hexdigest()

    @cached_property
    def scanned(self) -> dict[str, Any]:
        """What `balance` has learned of each column, kept for the next reader."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"scanned": {}}

    def field(self, name: Any) -> UnischemaField:
        if not isinstance(name, str) or name not in self.columns:
            left_out = isinstance(name, str) and name in self.source.schema.fields
            advice = " An earlier select left it out." if left_out else ""
            raise ColumnError(
                f"There is no column {name!r}. The columns are {some_of(self.columns, 20)}.{advice}"
            )
        return self.source.schema.fields[name]

    def scalar_field(self, name: Any, use: str) -> UnischemaField:
        field = self.field(name)
        if not is_scalar(field):
            raise OptionError(f"{use} needs a column of scalars, but {name!r} is {describe_field(field)}.")
        return field

    def cut_by_row_group(self) -> list[range]:
        """Return the positions in each row group; of a reordered subset, ranges of those sizes."""
        return [range(start, stop) for start, stop in pairwise(self.rows.firsts.tolist()) if start < stop]

    def loader(
        self, columns: Sequence[str], kind: type[RowLoader] = RowLoader, **options: Any
    ) -> RowLoader | MembersLoader:
        if isinstance(self.source, Concatenation):
            return MembersLoader(self.source, columns, partial(kind, **options))
        return kind(self.source, columns, **options)

    def load(self, columns: Sequence[str], positions: np.ndarray) -> tuple[Loaded, np.ndarray]:
        """Fetch the rows at any positions. Also return the index of each among those loaded."""
        rows = self.rows.at(positions)
        distinct, indices = (
            (rows, np.zeros(1, int)) if len(rows) == 1 else np.unique(rows, return_inverse=True)
        )
        with self.loader(columns, KeepingLoader, keeps_decompressed=True) as loader:
            return loader.load(distinct), indices

    def stored_cells(self, column: str, rows: Any) -> list[Any]:
        """Return undecoded cells: bytes or None, or Python values where another tool nests them."""
        positions = positions_of(rows, len(self.rows)).reshape(-1)
        if not len(positions):
            return []
        loaded, indices = self.load([self.field(column).name], positions)
        cells = loaded.columns[column]
        if isinstance(cells, Scalars):
            raise OptionError(f"Column {column!r} holds scalars, which have no stored form of their own.")
        return [bytes(cell) if isinstance(cell, memoryview) else cell for cell in cells.stored(indices)]


def positions_of(indices: Any, size: int) -> np.ndarray:
    """Return a fresh array of positions from a slice, a mask or indices; from one index, a 0-d array."""
    if isinstance(indices, str):
        raise OptionError(f"Rows are indexed by number. For a column, use ds.select([{indices!r}])[:].")
    try:
        if isinstance(indices, slice):
            return np.arange(*indices.indices(size))
        has_no_array = isinstance(indices, Iterable) and not hasattr(indices, "__array__")
        array = np.asarray(list(indices) if has_no_array else indices)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype == bool and array.ndim == 1:
        if len(array) != size:
            raise RowIndexError(f"The mask has {len(array):,} values, but there are {counted(size, 'row')}.")
        return np.flatnonzero(array)
    is_huge = array.dtype == object and all(type(index) is int for index in array.flat)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu" and not is_huge):
        raise OptionError(
            f"Expected a row's index, a slice, a list of indices or a mask, not {reprlib.repr(indices)}."
        )
    outside = np.asarray((array < -size) | (array >= size))
    if outside.any():
        raise RowIndexError(f"There is no row {array[outside][0]} in a dataset of {counted(size, 'row')}.")
    array = array.astype(np.int64)
    return np.where(array < 0, array + size, array)
