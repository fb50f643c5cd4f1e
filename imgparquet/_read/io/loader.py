"""Loading rows: by direct access where a column chunk allows it, else through Parquet."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from imgparquet._format.manifest import DataFile
from imgparquet._read.io.cells import Cells, Mapped
from imgparquet._read.io.columns import (
    Loaded,
    Scalars,
    Stored,
    all_null,
    equal_neighbours,
    from_arrow,
    join_stored,
)
from imgparquet._read.io.layout import LENGTH_BYTES, Layout
from imgparquet._read.io.row_groups import (
    CELL_GAP,
    AnyFetcher,
    Extents,
    LocalFetcher,
    MakeFetcher,
    RemoteFetcher,
    RowGroups,
    Want,
)
from imgparquet._read.threads import Pool, close_pools
from imgparquet._schema.unischema import UnischemaField, is_scalar

_CONCURRENT_ROW_GROUPS = 16
_CONCURRENT_REQUESTS = 32
_LEAST_BYTES_ON_THE_WAY = 2**24
_WORTH_A_MAPPING = 2**16  # bytes; a process has only so many mappings
_WORTH_KEEPING = 0.75  # of a buffer; if less of it is wanted, that part is copied out
_FOOTER_GROWTH = 10  # once parsed
_BYTES_PER_MAPPED_CELL = 16  # its address and size


class RowLoader:
    """Fetches just what is asked for, and remembers only footers.

    `threads` decompress local files. Remote ones always get threads, since those mostly wait.
    `fetcher_for` says how those are fetched.
    """

    def __init__(
        self,
        source: RowGroups,
        columns: Sequence[str],
        *,
        threads: int = 0,
        verify: bool = False,
        is_frugal: bool = False,
        fetcher_for: Callable[[RowGroups], MakeFetcher | None] = lambda source: source.remote,
    ) -> None:
        self._source, self._verify, self._is_frugal = source, verify, is_frugal
        self._fields = [source.schema.fields[name] for name in columns]
        self._maps = source.can_map()
        self._remote = RemoteFetcher if source.is_local else fetcher_for(source) or RemoteFetcher
        self._threads = threads if source.is_local else _CONCURRENT_ROW_GROUPS
        self._reading = Pool(self._threads)
        self._requests = Pool(0 if source.is_local else _CONCURRENT_REQUESTS)
        self.pools = (self._reading, self._requests)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        close_pools(*self.pools)

    def load(self, rows: np.ndarray) -> Loaded:
        """Fetch one or more rows. Those of one row group should be neighbours."""
        return next(self.runs(rows, None))

    def runs(self, rows: np.ndarray, limit: int | None) -> Iterator[Loaded]:
        """Like `load`, but yield the rows so far whenever they take more than `limit` bytes of memory."""
        source, groups = self._source, self._source.groups_of(rows)
        wanted = [(int(groups[part.start]), rows[part]) for part in equal_neighbours(groups)]
        parts: list[dict[str, Stored]] = []
        first = stop = held = 0
        for (_, own), part in zip(wanted, self._parts(wanted, limit), strict=True):
            parts.append(part)
            stop += len(own)
            if limit is not None and stop < len(rows):
                held += sum(column.held_bytes for column in part.values())
            if stop == len(rows) or (limit is not None and held > limit):
                names = [field.name for field in self._fields]
                yield Loaded(source, rows[first:stop], _joined(parts, names))
                first, held = stop, 0

    def layouts(self, groups: Sequence[int]) -> dict[str, Layout]:
        """Return the layout of these row groups' files, by path."""
        files = {file.path: file for file, _ in map(self._source.locate, groups)}
        layouts = self._requests.map(partial(self._layout, self._fetcher()), list(files.values()))
        return dict(zip(files, layouts, strict=True))

    def is_direct(self, row: int) -> bool:
        """Whether a row's cells can be read without the others of its row group."""
        file, number = self._source.locate(int(self._source.groups_of(row)))
        if self._verify or not (arrays := [field for field in self._fields if not is_scalar(field)]):
            return not self._verify
        layout = self._layout(self._fetcher(), file)
        with self._source.reading(file):
            return all(field.name in layout.leaves and layout.cells(number, field) for field in arrays)

    def _fetcher(self) -> AnyFetcher:
        # A fetcher for each load lets the mappings that are not kept end with the rows.
        return LocalFetcher(self._source.folder) if self._maps else self._remote(self._source, self._requests)

    def _parts(self, wanted: list[tuple[int, np.ndarray]], limit: int | None) -> Iterator[dict[str, Stored]]:
        """Yield each row group's columns, while the next ones are on their way."""
        fetcher = self._fetcher()

        def load(one: tuple[int, np.ndarray]) -> dict[str, Stored]:
            return self._load_group(fetcher, *one)

        if not self._source.is_local and len(wanted) > 1:
            self.layouts([group for group, _ in wanted])
        is_direct = len(wanted) > 1 and self.is_direct(wanted[0][1][0])
        # Mapping is all Python, which threads would only slow down.
        if len(wanted) == 1 or not self._threads or (is_direct and self._source.is_local):
            return (self._reading.map(load, [one])[0] for one in wanted)
        if limit is None:
            return iter(self._reading.map(load, wanted))
        ahead = max(limit // 2, _LEAST_BYTES_ON_THE_WAY)
        takes_cells = is_direct and not getattr(fetcher, "takes_whole_chunks", False)

        def cost(one: tuple[int, np.ndarray]) -> int:
            (file, number), rows = self._source.locate(one[0]), len(one[1])
            size = sum(
                self._layout(fetcher, holder).decompressed_bytes(number, field.name)
                for holder, fields in self._holders(file, self._fields)
                if holder
                for field in fields
            )
            size = min(size, rows * (size // file.row_groups[number] + CELL_GAP)) if takes_cells else size
            return max(size, ahead // (2 * self._threads))  # more would only wait, once they are loaded

        return self._reading.map_ahead(load, wanted, ahead, cost)

    def _layout(self, fetcher: AnyFetcher, file: DataFile) -> Layout:
        layout = self._source.recent.get(file.path)
        if layout is None:
            with self._source.reading(file):
                layout = Layout(file, partial(fetcher.read, file), self._source.snapshot)
            self._source.recent.put(file.path, layout, layout.metadata.serialized_size * _FOOTER_GROWTH)
        return layout

    def _load_group(self, fetcher: AnyFetcher, group: int, rows: np.ndarray) -> dict[str, Stored]:
        file, _ = self._source.locate(group)
        columns: dict[str, Stored] = {
            field.name: Scalars.repeated(field, file.partition[field.name], len(rows))
            for field in self._fields
            if field.name in file.partition
        }
        for holder, fields in self._holders(file, [f for f in self._fields if f.name not in columns]):
            if holder is None:
                columns |= {field.name: all_null(field, len(rows)) for field in fields}
                continue
            with self._source.reading(holder):
                columns |= self._load_chunks(
                    fetcher, holder, group, fields, rows - self._source.bounds[group]
                )
        return columns

    def _holders(
        self, file: DataFile, fields: list[UnischemaField]
    ) -> list[tuple[DataFile | None, list[UnischemaField]]]:
        """Return the data file and side files that hold these fields. Where none does, a column is null."""
        if not (added := self._source.snapshot.added):
            return [(file, fields)] if fields else []
        stored, by_side = [field for field in fields if field.name not in added], defaultdict(list)
        for field in (field for field in fields if field.name in added):
            by_side[file.side_of(field.name)].append(field)
        sides = [(file.side_as_file(side) if side else None, held) for side, held in by_side.items()]
        return [(file, stored), *sides] if stored else sides

    def _load_chunks(
        self,
        fetcher: AnyFetcher,
        file: DataFile,
        group: int,
        fields: list[UnischemaField],
        inside: np.ndarray,
    ) -> dict[str, Stored]:
        direct, decompressed = self._read(fetcher, file, group, fields, inside)
        return direct | {name: _part_of(chunk, inside) for name, chunk in decompressed.items()}

    def _read(
        self,
        fetcher: AnyFetcher,
        file: DataFile,
        group: int,
        fields: list[UnischemaField],
        inside: np.ndarray | None,
    ) -> tuple[dict[str, Stored], dict[str, Stored]]:
        """Return the columns that have direct access, and the whole chunks of the others.

        Of the former it takes the rows `inside` the row group, or else all.
        """
        _, number = self._source.locate(group)
        layout, located, wants = self._layout(fetcher, file), {}, []
        for field in fields:
            if field.name not in layout.leaves:
                raise ValueError(f"it has no column {field.name!r}")
            cells = None if self._verify else layout.cells(number, field)
            if cells:
                cells = located[field.name] = (
                    cells if inside is None else (cells[0][inside], cells[1][inside])
                )
            wants += [Want(chunk, cells, self._is_frugal) for chunk in layout.chunks(number, field.name)]
        extents = fetcher.fetch(file, wants)

        direct: dict[str, Stored] = {}
        own = sum(len(buffer) for buffer in extents.buffers if not isinstance(buffer, Mapped))
        least = own * _WORTH_KEEPING if own else _WORTH_A_MAPPING
        for field in fields:
            if field.name in located and (found := _direct_cells(field, extents, *located[field.name])):
                direct[field.name] = (
                    found.detached() if inside is not None and found.nbytes < least else found
                )
        if not (others := {field.name: field for field in fields if field.name not in direct}):
            return direct, {}
        chunks = layout.read(fetcher.for_arrow(file, extents), number, list(others), self._verify)
        return direct, {name: from_arrow(field, chunks[name]) for name, field in others.items()}


class KeepingLoader(RowLoader):
    """Leaves whole chunks with the source for the next loader: those of scalars, and those that are mapped.

    With `keeps_decompressed` it leaves all that came through Parquet too, which suits random access.
    """

    def __init__(
        self,
        source: RowGroups,
        columns: Sequence[str],
        *,
        keeps_mappings: bool = True,
        keeps_decompressed: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(source, columns, **options)
        self._keeps_mappings, self._keeps_decompressed = keeps_mappings and self._maps, keeps_decompressed

    def _load_chunks(
        self,
        fetcher: AnyFetcher,
        file: DataFile,
        group: int,
        fields: list[UnischemaField],
        inside: np.ndarray,
    ) -> dict[str, Stored]:
        source, recent, stamp = self._source, self._source.recent, fetcher.stamp(file)
        kept = {field.name: recent.get((group, field.name, stamp)) for field in fields}
        columns = {name: chunk.select(inside) for name, chunk in kept.items() if chunk}
        if not (unread := [field for field in fields if field.name not in columns]):
            return columns
        direct, decompressed = self._read(
            fetcher, file, group, unread, None if self._keeps_mappings else inside
        )
        for name, cells in direct.items():
            if self._keeps_mappings:
                recent.put((group, name, stamp), cells, _BYTES_PER_MAPPED_CELL * int(source.counts[group]))
            columns[name] = cells.select(inside) if self._keeps_mappings else cells
        for name, chunk in decompressed.items():
            if self._keeps_decompressed or isinstance(chunk, Scalars):
                recent.put((group, name, stamp), chunk, chunk.nbytes)
            columns[name] = _part_of(chunk, inside)
        return columns


def _joined(parts: list[dict[str, Stored]], names: list[str]) -> dict[str, Stored]:
    """Join the parts' columns, and empty the list."""
    columns = {name: join_stored([part.pop(name) for part in parts]) for name in names}
    parts.clear()
    return columns


def _part_of(chunk: Stored, inside: np.ndarray) -> Stored:
    part = chunk.select(inside)
    return (
        part.detached() if isinstance(part, Cells) and part.nbytes < chunk.nbytes * _WORTH_KEEPING else part
    )


def _direct_cells(
    field: UnischemaField, extents: Extents, starts: np.ndarray, sizes: np.ndarray
) -> Cells | None:
    """Find cells in the fetched bytes. Return None if their lengths are not where the footer implies."""
    firsts = np.array(extents.starts)
    for cell in (0, -1):
        index = int(firsts.searchsorted(starts[cell], side="right")) - 1
        at = int(starts[cell] - firsts[index])
        if int.from_bytes(extents.buffers[index][at - LENGTH_BYTES : at].data, "little") != sizes[cell]:
            return None
    if len(firsts) == 1:
        return Cells.inside(field, extents.buffers[0], starts - firsts[0], sizes)
    order = np.argsort(starts)
    starts, sizes = starts[order], sizes[order]
    indices = firsts.searchsorted(starts, side="right") - 1
    parts = [
        Cells.inside(
            field, extents.buffers[indices[part.start]], starts[part] - firsts[indices[part]], sizes[part]
        )
        for part in equal_neighbours(indices)
    ]
    return Cells.joined(parts).select(np.argsort(order))
