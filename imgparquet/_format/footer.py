"""What a data file's footer says beyond Parquet's own metadata, and whether it bears out the snapshot."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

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
# JSON from a field's name to the count and two digests of its classes, where the schema here leaves them out.
CLASSES_KEY = b"imgparquet.classes"
# In the footer of Petastorm's `_common_metadata`.
ROW_GROUPS_KEY = b"dataset-toolkit.num_row_groups_per_file.v1"
SCHEMA_KEY = b"dataset-toolkit.unischema.v1"

_ROWS_TAKEN_ON_TRUST = 2**20
_LIKELY_ROWS_PER_BYTE = 8
# Class names are left out of a footer if they take more than this, and more than this share of the file.
_FREE_CLASS_BYTES = 2**12
_SHARE_FOR_CLASSES = 0.05


class SnapshotMismatchError(ValueError):
    """Says how a sound file differs from its snapshot. Reading on would give wrong values."""


def schema_keys(schema: Unischema, file_bytes: int) -> dict[bytes, str]:
    """Return what a footer says of its schema. With a file for each class, all names in each would be quadratic."""
    whole, bare, digests = _schema_texts(schema)
    if len(whole) - len(bare) <= max(_FREE_CLASS_BYTES, file_bytes * _SHARE_FOR_CLASSES):
        return {UNISCHEMA_KEY: whole}
    return {UNISCHEMA_KEY: bare, CLASSES_KEY: digests}


def classes_fit(digests: bytes, schema: Unischema) -> bool:
    """Whether the schema's classes begin with those that a footer left out."""
    try:
        return not _compare_digests(digests, schema)
    except SnapshotMismatchError:
        return False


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
    if digests := footer.metadata.get(CLASSES_KEY):
        doubts += _compare_digests(digests, snapshot.schema, file.side_columns)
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


def _compare_digests(digests: bytes, schema: Unischema, only: tuple[str, ...] = ()) -> list[str]:
    doubts = []
    for name, (count, in_order, as_set) in json.loads(digests).items():
        if name not in schema.fields or (only and name not in only):
            continue
        found = _digests(schema.fields[name], count)
        if found[0] < count or (found[1] != in_order and found[2] == as_set):
            raise SnapshotMismatchError(
                f"it numbers the classes of {name!r} otherwise than the snapshot does"
            )
        doubts += [f"it has other names for classes of {name!r} than the snapshot has"] * (
            found[1] != in_order
        )
    return doubts


@lru_cache(maxsize=64)
def _digests(field: UnischemaField, count: int) -> tuple[int, str, str]:
    names = (field.classes or [])[:count]
    in_order, as_set = (xxh3_64_hexdigest(json.dumps(each).encode()) for each in (names, sorted(names)))
    return len(names), in_order, as_set


@lru_cache(maxsize=8)
def _schema_texts(schema: Unischema) -> tuple[str, str, str]:
    bare = Unischema(schema.name, [replace(field, classes=None) for field in schema.fields.values()])
    digests = {name: _digests(f, len(f.classes)) for name, f in schema.fields.items() if f.classes}
    return schema.to_json(), bare.to_json(), json.dumps(digests)


_parsed = lru_cache(maxsize=8)(Unischema.from_json)  # a build's files all hold the same text
