"""Splits that are datasets of their own, and together one dataset, with each row stored once.

The build partitions by split. Each partition's folder then gets a snapshot that lists its files alone.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from math import isclose
from numbers import Real
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from imgparquet._build.chunk import NamedRow
from imgparquet._build.steps import RowStep
from imgparquet._check import whole_number
from imgparquet._digests.fingerprint import digest
from imgparquet._feature_store.catalog import check_name
from imgparquet._format.commit import commit
from imgparquet._format.manifest import Manifest
from imgparquet._format.numbering import snapshot_name
from imgparquet._format.operations import Operation
from imgparquet._format.partitions import SPLIT_COLUMN
from imgparquet._format.petastorm_metadata import write_petastorm_metadata
from imgparquet._format.snapshot import Snapshot
from imgparquet._fs.folder import Folder
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._text import printable, some_of
from imgparquet.errors import ColumnError, OptionError, SchemaError


@dataclass(frozen=True)
class AssignSplit(RowStep):
    """Hashes a column, or else the row's origin, which keeps the rows made from one input together."""

    names: list[str]
    bounds: list[float]
    by: str | None
    seed: int

    def apply_to_row(self, row: NamedRow) -> Iterable[dict[str, Any]]:
        if SPLIT_COLUMN in row.values:
            raise SchemaError(f"The column name {SPLIT_COLUMN!r} is kept for the splits. Rename that column.")
        if self.by is not None and self.by not in row.values:
            raise ColumnError(
                f"split_by is {self.by!r}, but {printable(row.where)} has only {some_of(row.values, 20)}."
            )
        key = row.where if self.by is None else np.asarray(row.values[self.by]).tolist()
        if isinstance(key, float) and key.is_integer():
            key = int(key)  # 3 and 3.0 are stored alike
        position = xxh3_64_intdigest(ascii((self.seed, key)).encode()) / 2**64
        return (row.values | {SPLIT_COLUMN: self.names[bisect_right(self.bounds, position)]},)

    def digest(self) -> str:
        return digest(vars(self))


@dataclass(frozen=True)
class _Adopt(Operation):
    """The first snapshot of a folder whose files a build has already placed."""

    contents: Snapshot

    noun = "split"

    def conflict(self, later: list[Snapshot]) -> str | None:
        return f"another writer's {later[0].operation} came first" if later else None

    def applied_to(self, previous: Snapshot) -> Snapshot:
        return self.contents


def assign_splits(splits: Any, by: Any, seed: Any) -> AssignSplit:
    shares = list(splits.values()) if isinstance(splits, Mapping) else []
    if not all(isinstance(share, Real) and float(share) > 0 for share in shares) or not isclose(
        sum(shares), 1, abs_tol=1e-6
    ):
        raise OptionError(
            f"splits takes fractions above 0 that add up to 1, such as {{'train': 0.8, 'test': 0.2}}, not {splits!r}."
        )
    for name in splits:
        check_name(name, "A split")
    if not isinstance(by, str | None):
        raise OptionError(f"split_by takes a column's name, not {by!r}.")
    return AssignSplit(
        list(splits), list(accumulate(map(float, shares[:-1]))), by, whole_number("seed", seed)
    )


def with_split_field(schema: Any) -> Any:
    if not isinstance(schema, Unischema) or SPLIT_COLUMN in schema.fields:
        return schema
    return Unischema(schema.name, [*schema.fields.values(), UnischemaField(SPLIT_COLUMN, np.str_, ())])


def split_folder(folder: Folder, name: str) -> Folder:
    return folder.child(f"{SPLIT_COLUMN}={name}")


def separate_splits(folder: Folder, built: Snapshot, names: list[str]) -> dict[str, int]:
    """Give each split a snapshot, and take the split column out of the whole's. Return the rows in each.

    Replacing a snapshot is safe only because no entry names this folder yet.
    """
    assert built.schema is not None
    fields = [field for field in built.schema.fields.values() if field.name != SPLIT_COLUMN]
    whole = replace(
        built,
        schema=Unischema(built.schema.name, fields),
        partition_by=built.partition_by[1:],
        field_ids={},
        next_field_id=0,
        files=replace(
            built.files, partitions={key: built.files.partitions[key] for key in built.partition_by[1:]}
        ),
    )
    rows, parts = {}, [(folder, whole)]
    for name in names:
        files = _files_in(whole.files, f"{SPLIT_COLUMN}={name}/")
        rows[name] = int(files.row_groups.sum())
        # What the build rejected belongs to no split.
        record = replace(built.builds[0], rows=rows[name], rejected=0, ignored=0, filtered=0)
        parts.append(
            (split_folder(folder, name), replace(whole, files=files, builds=[record], next_row_id=rows[name]))
        )
    folder.remove(snapshot_name(built.number))
    for place, snapshot in parts:
        commit(_Adopt(place, built.id, None, snapshot))
        if built.petastorm:
            # Petastorm takes whichever `_common_metadata` it finds last under a folder, so each lists the whole too.
            listed = replace(snapshot, files=whole.files + snapshot.files)
            write_petastorm_metadata(place, listed, warn=False)  # the build has warned
    return rows


def _files_in(files: Manifest, prefix: str) -> Manifest:
    inside = files.where(lambda path: path.startswith(prefix))
    return replace(inside, paths=[path.removeprefix(prefix) for path in inside.paths]).renumbered()
