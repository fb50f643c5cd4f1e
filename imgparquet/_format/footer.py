"""What a data file's footer says beyond Parquet's own metadata, and whether it bears out the snapshot."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pyarrow as pa

from imgparquet._format.manifest import DataFile
from imgparquet._format.numbering import snapshot_name
from imgparquet._format.retiring import stat_either_name
from imgparquet._format.snapshot import Snapshot
from imgparquet._fs.folder import Folder
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet.errors import DamagedDatasetError, SchemaError

UNISCHEMA_KEY = b"imgparquet.unischema"
# JSON from column name to one base64 string per row group: each cell's size, as little-endian uint32.
# It lists the direct columns whose cells vary in size.
CELL_SIZES_KEY = b"imgparquet.cell_sizes"
# In the footer of Petastorm's `_common_metadata`.
ROW_GROUPS_KEY = b"dataset-toolkit.num_row_groups_per_file.v1"
SCHEMA_KEY = b"dataset-toolkit.unischema.v1"

_ROWS_TAKEN_ON_TRUST = 2**20
_LIKELY_ROWS_PER_BYTE = 8


class SnapshotMismatchError(ValueError):
    """Says how a sound file differs from its snapshot. Reading on would give wrong values."""


def check_agreement(snapshot: Snapshot | None, file: DataFile, footer: Any) -> list[str]:
    """Raise SnapshotMismatchError, or return the differences that change no value that is read."""
    rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
    if rows != file.row_groups:
        raise SnapshotMismatchError(
            f"its row counts, {sum(rows):,} in all, are not the rows that the snapshot lists"
        )
    stored = (footer.metadata or {}).get(UNISCHEMA_KEY)
    # Another tool's dataset got its schema from these same footers.
    if not (snapshot and snapshot.schema and stored) or snapshot.is_foreign:
        return []
    try:
        written = _parsed(stored).fields
    except SchemaError:
        raise SnapshotMismatchError("the schema in its footer cannot be read") from None
    columns, listed, doubts = set(footer.schema.names), snapshot.schema.fields, []
    for name in file.side_columns or [name for name in {**written, **listed} if name not in snapshot.added]:
        if name not in listed:
            doubts += [f"it has the column {name!r}, which the snapshot leaves out"] * (name in columns)
        elif name not in written:
            raise SnapshotMismatchError(f"it has no column {name!r}, which the snapshot lists")
        elif (name in columns) == (name in file.partition):
            raise SnapshotMismatchError(
                f"it differs from the snapshot on whether {name!r} is a partition column"
            )
        elif written[name] != listed[name]:
            doubts += _compare(written[name], listed[name])
    return doubts


def check_longest_file(folder: Folder, snapshot: Snapshot) -> None:
    """Readers plan with memory for each row before they open a file, so a large count must be a true one."""
    counts = snapshot.files.file_rows
    if snapshot.is_foreign or (rows := int(counts.max(initial=0))) <= _ROWS_TAKEN_ON_TRUST:
        return
    from imgparquet._fs.ranges import open_parquet

    longest, found = snapshot.files[int(counts.argmax())], None
    with suppress(pa.ArrowException, OSError):
        if entry := stat_either_name(folder, longest.path):
            found = open_parquet(folder, entry.name, entry.size).metadata.num_rows
    # With a likely count, reading the file, or `verify`, says what is wrong with it.
    if found == rows or (found is None and rows <= longest.size * _LIKELY_ROWS_PER_BYTE):
        return
    holds = "is missing or unreadable" if found is None else f"holds {found:,}"
    raise DamagedDatasetError(
        f"The snapshot {folder.url_of(snapshot_name(snapshot.number))!r} counts {rows:,} rows in "
        f"{longest.path!r}, which {holds}. Restore both from a copy."
    )


def _compare(written: UnischemaField, listed: UnischemaField) -> list[str]:
    nullable = written.nullable or listed.nullable
    if replace(written, classes=None, nullable=nullable) != replace(listed, classes=None):
        raise SnapshotMismatchError(f"it was written with {written}, but the snapshot has {listed}")
    # An append adds classes at the end.
    before, after = written.classes or [], listed.classes or []
    if before == after[: len(before)]:
        is_same = written.nullable == listed.nullable
        return [] if is_same else [f"it allows no nulls in {written.name!r}, and the snapshot does"]
    number_of = {name: number for number, name in enumerate(after)}
    if len(after) < len(before) or any(number_of.get(name, n) != n for n, name in enumerate(before)):
        raise SnapshotMismatchError(
            f"it numbers the classes of {written.name!r} otherwise than the snapshot does"
        )
    return [f"it has other names for classes of {written.name!r} than the snapshot has"]


_parsed = lru_cache(maxsize=8)(Unischema.from_json)  # a build's files all hold the same text
