"""Sorting more rows than one process can hold. Tasks write sorted runs, and others gather a range of keys each.

A run is a file of blocks. Only the first key of each block comes back to the client, which cuts the ranges.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import isqrt
from typing import Any, NamedTuple

import pyarrow as pa
from xxhash import xxh3_64

from imgparquet._format.parquet_writer import checksum_of
from imgparquet._format.workspace import Workspace, new_id

KEY = "key"  # the column of bytes that rows are sorted by
_BLOCK_ROWS = 1024
_LEAST_ROWS = 2**16


class RunBytes(NamedTuple):
    name: str
    start: int
    end: int


class Run(NamedTuple):
    name: str
    rows: int
    firsts: list[bytes]  # of each block
    last: bytes
    offsets: list[int]  # of each block, and of the end
    checksum: str

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Run":
        return cls(
            **{
                **stored,
                "firsts": [*map(bytes.fromhex, stored["firsts"])],
                "last": bytes.fromhex(stored["last"]),
            }
        )

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "firsts": [key.hex() for key in self.firsts], "last": self.last.hex()}

    @property
    def whole(self) -> RunBytes:
        return RunBytes(self.name, 0, self.offsets[-1])

    def holding(self, start: int, stop: int) -> tuple[RunBytes, int]:
        """Return the blocks of these rows, and how many others come first in them."""
        first, before = divmod(start, _BLOCK_ROWS)
        return RunBytes(self.name, self.offsets[first], self.offsets[-(-stop // _BLOCK_ROWS)]), before


class KeyRange(NamedTuple):
    low: bytes
    high: bytes | None  # the first key past it
    blocks: list[RunBytes]


def rows_at_once(total: int) -> int:
    """Return how many rows a task takes. With fewer, it would read more of others' rows than of its own."""
    return max(_LEAST_ROWS, isqrt(_BLOCK_ROWS * total))


def write_run(workspace: Workspace, table: pa.Table, *, is_sorted: bool = False) -> Run:
    """Store one or more rows. Those with equal keys keep their order."""
    table = (table if is_sorted else table.sort_by(KEY)).combine_chunks()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    starts, blocks = range(0, len(table), _BLOCK_ROWS), []
    for start in starts:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table.slice(start, _BLOCK_ROWS))
        blocks.append(sink.getvalue())
    name, keys, data = workspace.name(f"{new_id()}.run"), table[KEY], b"".join(blocks)
    workspace.folder.write(name, data)
    firsts, offsets = [keys[start].as_py() for start in starts], [0, *accumulate(map(len, blocks))]
    return Run(name, len(table), firsts, keys[-1].as_py(), offsets, checksum_of(xxh3_64(data)))


def read_blocks(workspace: Workspace, blocks: Sequence[RunBytes]) -> pa.Table:
    options, tables = pa.ipc.IpcReadOptions(use_threads=False), []
    for data in workspace.folder.each(lambda each: workspace.folder.read(*each), blocks):
        file = pa.BufferReader(data)
        while file.tell() < len(data):
            tables.append(pa.ipc.open_stream(file, options=options).read_all())
    return pa.concat_tables(tables, promote_options="default")


def cuts_for(runs: Sequence[Run]) -> list[bytes]:
    """Return the keys at which these runs divide into a range for each task."""
    blocks = sorted(
        (key, min(_BLOCK_ROWS, run.rows - number * _BLOCK_ROWS))
        for run in runs
        for number, key in enumerate(run.firsts)
    )
    total = sum(run.rows for run in runs)
    wanted, held, cuts = total / (total // rows_at_once(total) + 1), 0, []
    for key, rows in blocks:
        if held >= wanted:
            cuts.append(key)
            held = 0
        held += rows
    return sorted(set(cuts))


def key_ranges(runs: Sequence[Run], cuts: Sequence[bytes]) -> list[KeyRange]:
    ranges = [KeyRange(low, high, []) for low, high in zip([b"", *cuts], [*cuts, None], strict=True)]
    for run in runs:
        for low, high, blocks in ranges[bisect_right(cuts, run.firsts[0]) : bisect_right(cuts, run.last) + 1]:
            first = max(0, bisect_left(run.firsts, low) - 1)
            end = len(run.firsts) if high is None else bisect_left(run.firsts, high)
            blocks.append(RunBytes(run.name, run.offsets[first], run.offsets[end]))
    return ranges


def gather(workspace: Workspace, wanted: KeyRange) -> pa.Table | None:
    """Return a range's rows, sorted, or None if it has none. Equal keys come in the order of their runs."""
    if not wanted.blocks:
        return None
    table = read_blocks(workspace, wanted.blocks).sort_by(KEY)
    start, stop = (
        len(table) if key is None else bisect_left(table[KEY], key, key=lambda cell: cell.as_py())
        for key in (wanted.low, wanted.high)
    )
    return table.slice(start, stop - start) if start < stop else None


class StoredRows(NamedTuple):
    """A slice that lies in runs: blocks, how many rows to pass over in them, and how many to take."""

    parts: list[tuple[RunBytes, int, int]]

    def load(self, workspace: Workspace) -> pa.Table:
        tables = [read_blocks(workspace, [blocks]).slice(before, rows) for blocks, before, rows in self.parts]
        return pa.concat_tables(tables, promote_options="default").drop_columns(KEY).combine_chunks()


def stored_rows(runs: Sequence[Run], cuts: Sequence[range]) -> Iterator[StoredRows]:
    """Yield these rows of the runs, which are laid end to end."""
    bounds = [0, *accumulate(run.rows for run in runs)]
    for cut in cuts:
        parts = []
        for number in range(bisect_right(bounds, cut.start) - 1, bisect_left(bounds, cut.stop)):
            start, stop = (
                max(0, cut.start - bounds[number]),
                min(runs[number].rows, cut.stop - bounds[number]),
            )
            parts.append((*runs[number].holding(start, stop), stop - start))
        yield StoredRows(parts)
