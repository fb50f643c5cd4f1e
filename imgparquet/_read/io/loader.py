"""From row numbers to a Table: by direct access where a chunk allows it, else through Parquet."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa

from imgparquet._format.manifest import DataFile
from imgparquet._read.io.cells import Cells
from imgparquet._read.io.columns import Scalars, Stored, from_arrow, join_stored
from imgparquet._read.io.fetch import CachedFetcher, Extents, LocalFetcher, RemoteFetcher, Want
from imgparquet._read.io.layout import LENGTH_BYTES, Layout
from imgparquet._read.io.store import Store
from imgparquet._read.io.table import Table, runs_of
from imgparquet._read.workers import Pool, close_pools
from imgparquet._schema.unischema import UnischemaField, is_scalar

_CONCURRENT_ROW_GROUPS = 16
_CONCURRENT_REQUESTS = 32
_WORTH_A_MAPPING = 2**16  # bytes; a process has only so many mappings
_WORTH_KEEPING = 0.75  # of a buffer; if less of it is wanted, that part is copied out
_FOOTER_GROWTH = 10  # once parsed

Fetcher = LocalFetcher | RemoteFetcher


class Loader:
    """`keep` says what the store remembers for the next call: the "mappings" of a local dataset, and its
    scalars; or all "chunks", also those that were fetched or decompressed, which suits random access.

    `threads` decompress local files. Remote ones always get threads, since those mostly wait.
    """

    def __init__(
        self,
        store: Store,
        columns: Sequence[str],
        *,
        threads: int = 0,
        verify: bool = False,
        keep: Literal["nothing", "mappings", "chunks"] = "nothing",
    ) -> None:
        self._store, self._verify, self._keep = store, verify, "nothing" if verify else keep
        self._fields = [store.schema.fields[name] for name in columns]
        self._is_local = store.folder.local_path() is not None
        self._row_groups = Pool(threads if self._is_local else _CONCURRENT_ROW_GROUPS)
        self._requests = Pool(_CONCURRENT_REQUESTS)
        self.pools = (self._row_groups, self._requests)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        close_pools(*self.pools)

    def load(self, rows: np.ndarray) -> Table:
        """Fetch one or more rows. Those of one row group should be neighbours."""
        groups = self._store.groups_of(rows)
        runs = [(int(groups[run.start]), rows[run]) for run in runs_of(groups)]
        # A fetcher of its own lets the mappings that are not kept end with the table.
        fetcher = self._fetcher()
        if not self._is_local and len(runs) > 1:
            self.layouts([group for group, _ in runs])
        # Mapping is all Python, which threads would only slow down.
        in_turn = self._is_local and (len(runs) == 1 or self._is_direct(fetcher, runs[0][0]))
        parts = self._row_groups.map(lambda run: self._load_run(fetcher, *run), runs, in_turn=in_turn)
        columns = {field.name: join_stored([part[field.name] for part in parts]) for field in self._fields}
        return Table(self._store, rows, columns)

    def load_scattered(self, rows: np.ndarray) -> tuple[Table, np.ndarray]:
        """Fetch rows in any order, and return their slots too."""
        distinct, slots = np.unique(rows, return_inverse=True)
        return self.load(distinct), slots

    def layouts(self, groups: Sequence[int]) -> dict[str, Layout]:
        """Return the layout of these row groups' files, by path."""
        files = {file.path: file for file, _ in map(self._store.locate, groups)}
        read = partial(self._layout, self._fetcher())
        layouts = self._requests.map(read, list(files.values()), in_turn=self._is_local)
        return dict(zip(files, layouts, strict=True))

    def _fetcher(self) -> Fetcher:
        store = self._store
        if self._is_local:
            return LocalFetcher(store.folder)
        if store.cache:
            return CachedFetcher(store.folder, self._requests, store.cache, store.snapshot.id)
        return RemoteFetcher(store.folder, self._requests)

    def _is_direct(self, fetcher: Fetcher, group: int) -> bool:
        file, number = self._store.locate(group)
        if self._verify or not (arrays := [field for field in self._fields if not is_scalar(field)]):
            return not self._verify
        layout = self._layout(fetcher, file)
        with self._store.reading(file):
            return all(field.name in layout.leaves and layout.cells(number, field) for field in arrays)

    def _layout(self, fetcher: Fetcher, file: DataFile) -> Layout:
        layout = self._store.recent.get(file.path)
        if layout is None:
            with self._store.reading(file):
                layout = Layout(file, partial(fetcher.read, file), self._store.snapshot)
            self._store.recent.put(file.path, layout, layout.metadata.serialized_size * _FOOTER_GROWTH)
        return layout

    def _load_run(self, fetcher: Fetcher, group: int, rows: np.ndarray) -> dict[str, Stored]:
        file, _ = self._store.locate(group)
        inside = rows - self._store.bounds[group]
        loaded: dict[str, Stored] = {}
        stamp = None
        if self._keep != "nothing" and isinstance(fetcher, LocalFetcher):
            with self._store.reading(file):
                stamp = fetcher.stamp(file)
        for field in self._fields:
            if field.name in file.partition:
                loaded[field.name] = Scalars.repeated(field, file.partition[field.name], len(rows))
            elif self._keep != "nothing" and (chunk := self._store.recent.get((group, field.name, stamp))):
                loaded[field.name] = chunk.select(inside)
        if unread := [field for field in self._fields if field.name not in loaded]:
            layout = self._layout(fetcher, file)
            with self._store.reading(file):
                loaded |= self._read(fetcher, layout, group, stamp, unread, inside)
        return loaded

    def _read(
        self,
        fetcher: Fetcher,
        layout: Layout,
        group: int,
        stamp: Hashable,
        fields: list[UnischemaField],
        inside: np.ndarray,
    ) -> dict[str, Stored]:
        file, number = self._store.locate(group)
        keeps_mapping = self._keep != "nothing" and self._is_local
        wanted = slice(None) if keeps_mapping else inside
        direct, wants = {}, []
        for field in fields:
            if field.name not in layout.leaves:
                raise ValueError(f"it has no column {field.name!r}")
            cells = None if self._verify else layout.cells(number, field)
            if cells:
                cells = direct[field.name] = (cells[0][wanted], cells[1][wanted])
            wants += [Want(chunk, cells) for chunk in layout.chunks(number, field.name)]
        extents = fetcher.fetch(file, wants)

        loaded: dict[str, Stored] = {}
        for field in fields:
            if field.name in direct and (found := _direct_cells(field, extents, *direct[field.name])):
                if keeps_mapping:
                    self._store.recent.put((group, field.name, stamp), found, 16 * file.row_groups[number])
                    found = found.select(inside)
                fetched = sum(map(len, extents.buffers))
                least = _WORTH_A_MAPPING if fetcher.is_mapped else fetched * _WORTH_KEEPING
                loaded[field.name] = found.detached() if found.nbytes < least and not keeps_mapping else found
        general = [field for field in fields if field.name not in loaded]
        if general:
            columns = layout.read(
                self._source(file, extents), number, [f.name for f in general], self._verify
            )
        for field in general:
            chunk = from_arrow(field, columns[field.name])
            if self._keep == "chunks" or (keeps_mapping and is_scalar(field)):
                self._store.recent.put((group, field.name, stamp), chunk, chunk.nbytes)
            part = chunk.select(inside)
            if isinstance(part, Cells) and part.nbytes < chunk.nbytes * _WORTH_KEEPING:
                part = part.detached()
            loaded[field.name] = part
        return loaded

    def _source(self, file: DataFile, extents: Extents) -> pa.NativeFile:
        if self._is_local:
            return pa.BufferReader(extents.buffers[0])
        from imgparquet._read.io.sparse_file import SparseFile

        return pa.PythonFile(SparseFile(self._store.folder, file, extents), "r")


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
            field, extents.buffers[indices[run.start]], starts[run] - firsts[indices[run]], sizes[run]
        )
        for run in runs_of(indices)
    ]
    return Cells.joined(parts).select(np.argsort(order))
