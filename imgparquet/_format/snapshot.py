"""Snapshots: the JSON files that say what a dataset holds. docs/format.md describes them."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64

from imgparquet._format.manifest import Manifest
from imgparquet._format.numbering import newest_number, snapshot_name
from imgparquet._format.records import BuildRecord, KeyFile, checked_id
from imgparquet._format.segments import Segment, read_segment
from imgparquet._fs.folder import Folder
from imgparquet._schema.codecs import CODEC_FEATURES
from imgparquet._schema.unischema import Unischema, field_from_dict
from imgparquet._text import some_of
from imgparquet.errors import DamagedDatasetError, FormatVersionError, NotFoundError

COMMON_METADATA = "_common_metadata"  # Petastorm's

_LATEST_VERSION = 2
_FEATURES = {*CODEC_FEATURES, "manifests", "history", "tombstone"}
# What a snapshot with manifests stores as it is, beside its lists.
PLAIN_KEYS = {
    "lineage": str,
    "next_row_id": int,
    "field_ids": dict,
    "next_field_id": int,
    "added": list,
    "optional": list,
    "tags": dict,
    "salt": str,
    "ended": list,
}
# Its lists beside the files and the classes, with what parses an entry of each.
LISTS: dict[str, Callable[[Any], Any]] = {
    "builds": BuildRecord.from_json,
    "abandoned": checked_id,
    "finished": checked_id,
    "deleted_keys": KeyFile.from_json,
    "retiring": str,
}


@dataclass(frozen=True)
class Snapshot:
    number: int
    id: str  # of the operation that made it
    schema: Unischema | None  # None in a tombstone, and where a vacuum came before any build had committed
    files: Manifest
    operation: str = "create"
    created: str = ""
    partition_by: list[str] = field(default_factory=list)
    petastorm: bool = False
    builds: list[BuildRecord] = field(default_factory=list)  # those that its rows came from
    abandoned: list[str] = field(default_factory=list)  # builds and edits that may never commit
    finished: list[str] = field(default_factory=list)  # committed edits, and builds that `builds` has lost
    lineage: str = ""  # the id of the build that numbered rows and fields from 0
    next_row_id: int = 0
    field_ids: dict[str, int] = field(default_factory=dict)
    next_field_id: int = 0
    added: list[str] = field(default_factory=list)  # the columns that live in side files
    optional: list[str] = field(default_factory=list)  # those that were ever added, which an append may omit
    tags: dict[str, int] = field(default_factory=dict)
    deleted_keys: list[KeyFile] = field(default_factory=list)
    salt: str = ""  # of those keys' hashes
    retiring: list[str] = field(default_factory=list)  # replaced files, perhaps still under their old names
    ended: list[list[int]] = field(default_factory=list)  # the first and last of each run of tombstones
    keeps_history: bool = False  # from the first edit or tag on, replaced files are retired
    # Where its lists are stored, by their names. None if it has no manifests.
    segments: dict[str, list[Segment]] | None = None
    is_tombstone: bool = False

    is_foreign: ClassVar[bool] = False

    @property
    def rows(self) -> int:
        return int(self.files.file_rows.sum())

    @cached_property
    def rows_digest(self) -> str:
        """What tells its rows' ids and row groups from any others, whatever their values."""
        digest = xxh3_64((self.lineage or self.id).encode())
        for array in (self.files.row_groups, self.files.runs):
            digest.update(array.astype("<i8").tobytes())
        return digest.hexdigest()

    def row_ids(self, positions: np.ndarray) -> np.ndarray:
        """Return the ids that the rows at these positions keep for life. Splits and augmentation hash them."""
        return self.files.row_ids(positions)

    def positions_of(self, ids: np.ndarray) -> np.ndarray:
        """Return where the rows with these ids are, or -1."""
        return self.files.positions_of(ids)

    def has_ended(self, number: int) -> bool:
        """Whether a purge or a vacuum has ended that snapshot, even if its tombstone is yet to be written."""
        return any(first <= number <= last for first, last in self.ended)


@dataclass(frozen=True)
class ForeignSnapshot(Snapshot):
    """What the footers say of a folder that has no snapshots, such as another tool's dataset.

    It is never stored. Its number is 0, its id is a digest of its files, and those have no checksums.
    """

    # The files that others there call for, each with what is wrong.
    lacks: list[tuple[str, str]] = field(default_factory=list)

    is_foreign: ClassVar[bool] = True


def why_gone(snapshot: Snapshot, newest: Snapshot) -> str | None:
    """Say why an earlier snapshot can no longer be read, or return None."""
    if snapshot.is_tombstone or newest.has_ended(snapshot.number):
        return "a purge, or a vacuum with keep_history, has ended it"
    if snapshot.lineage in newest.abandoned:
        return "a later overwrite deleted its files"
    return None


def latest_snapshot(folder: Folder) -> Snapshot | None:
    number, snapshot = 0, None
    # A tombstone means that a later snapshot was committed just now.
    while (snapshot is None or snapshot.is_tombstone) and number < (number := newest_number(folder)):
        snapshot = read_snapshot(folder, number)
    if snapshot and snapshot.is_tombstone:
        raise DamagedDatasetError(
            f"The newest snapshot of {folder.url_of()!r} is missing: number {number} was ended by a later one. "
            "Restore it from a copy."
        )
    return snapshot


def read_snapshot(folder: Folder, number: int) -> Snapshot:
    stored = read_stored(folder, number)
    with naming_damage(folder, number):
        try:
            return _from_json(folder, stored, number)
        except NotFoundError as error:
            if read_stored(folder, number) == stored:
                raise ValueError(str(error).rstrip(".")) from None
    return read_snapshot(folder, number)  # it has just been ended, and its manifests have gone


def read_stored(folder: Folder, number: int) -> dict[str, Any]:
    """Return a snapshot's JSON, without the segments of its lists."""
    data = folder.read(snapshot_name(number))
    with naming_damage(folder, number):
        stored = json.loads(data)
        _check_is_readable(stored, folder.url_of(snapshot_name(number)))
    return stored


@contextmanager
def naming_damage(folder: Folder, number: int) -> Iterator[None]:
    try:
        yield
    except FormatVersionError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, pa.ArrowException) as error:
        earlier = f", or open an earlier one with snapshot={number - 1}" if number > 1 else ""
        raise DamagedDatasetError(
            f"The snapshot {folder.url_of(snapshot_name(number))!r} is damaged ({type(error).__name__}: {error}). "
            f"Restore it from a copy{earlier}."
        ) from None


def has_feature(stored: dict[str, Any], feature: str) -> bool:
    return stored["format_version"] > 1 and feature in stored["features"]


def segments_in(stored: dict[str, Any]) -> dict[str, list[Segment]]:
    listed = stored["manifests"] if has_feature(stored, "manifests") else {}
    return {key: [Segment(*segment) for segment in segments] for key, segments in listed.items()}


def _check_is_readable(stored: dict[str, Any], url: str) -> None:
    upgrade, version = "Upgrade with: pip install --upgrade imgparquet", stored["format_version"]
    if version > _LATEST_VERSION:
        raise FormatVersionError(
            f"{url!r} has format version {version}, and this release reads up to version "
            f"{_LATEST_VERSION}. {upgrade}"
        )
    if version > 1 and (unknown := sorted(set(stored["features"]) - _FEATURES)):
        raise FormatVersionError(
            f"{url!r} needs {some_of(unknown)} of format version {version}, which this release lacks. {upgrade}"
        )


def _from_json(folder: Folder, stored: dict[str, Any], number: int) -> Snapshot:
    bare = Snapshot(number, stored["id"], None, Manifest.of([]), stored["operation"], stored["created"])
    if has_feature(stored, "tombstone"):
        return replace(bare, is_tombstone=True)
    segments = segments_in(stored)
    parser_of = {segment: LISTS.get(key, str) for key, listed in segments.items() for segment in listed}
    parts = folder.each(lambda pair: read_segment(folder, *pair), parser_of.items())
    read = dict(zip(parser_of, parts, strict=True))

    def whole(key: str, tail: Any) -> list[Any]:
        if not isinstance(tail, list):
            raise ValueError(f"its {key} are not a list")
        earlier = chain.from_iterable(read[segment] for segment in segments.get(key, ()))
        return [*earlier, *map(LISTS.get(key, str), tail)]

    def with_classes(each: dict[str, Any]) -> dict[str, Any]:
        key = f"classes/{each['name']}"
        return {**each, "classes": whole(key, each["classes"])} if key in segments else each

    schema, partition_by = stored["unischema"], list(stored["partition_by"])
    if schema is not None:
        schema = Unischema(schema["name"], map(field_from_dict, map(with_classes, schema["fields"])))
    fields = schema.fields if schema else {}
    if len(fields.keys() & partition_by) < len(partition_by):
        raise ValueError(f"its schema does not fit the partition columns {some_of(partition_by)}")
    tail = Manifest.from_json(stored["files"], partition_by)
    files = Manifest.joined([*(read[segment] for segment in segments.get("files", ())), tail])
    files.check([fields[key] for key in partition_by])
    if schema is None and files:
        raise ValueError("it has files but no schema")
    builds = whole("builds", stored["builds"])
    snapshot = replace(
        bare,
        schema=schema,
        files=files,
        partition_by=partition_by,
        petastorm=stored["petastorm"],
        builds=builds,
        abandoned=whole("abandoned", stored["abandoned"]),
        lineage=builds[0].id if builds else "",
        salt=builds[0].id if builds else "",
        next_row_id=int(files.file_rows.sum()),
        field_ids={name: index for index, name in enumerate(fields)},
        next_field_id=len(fields),
    )
    if has_feature(stored, "manifests"):
        snapshot = replace(
            snapshot,
            **{key: stored[key] for key in PLAIN_KEYS},
            finished=whole("finished", stored["finished"]),
            deleted_keys=whole("deleted_keys", stored["deleted_keys"]),
            retiring=whole("retiring", stored["retiring"]),
            keeps_history=has_feature(stored, "history"),
            segments=segments,
        )
        _check_version_2(snapshot, stored)
    if len({build.id for build in builds} - set(snapshot.abandoned)) < len(builds):
        raise ValueError("it lists a build twice, or as both committed and abandoned")
    if not snapshot.keeps_history and snapshot.rows != sum(build.rows for build in builds):
        raise ValueError("its files do not hold the rows that its builds wrote")
    return snapshot


def _check_version_2(snapshot: Snapshot, stored: dict[str, Any]) -> None:
    fields = snapshot.schema.fields if snapshot.schema else {}
    numbers = [*snapshot.tags.values(), *(end for first, last in snapshot.ended for end in (first, last))]
    problems = {
        "a key has a value of the wrong type": any(
            type(stored[k]) is not kind for k, kind in PLAIN_KEYS.items()
        ),
        "its files do not hold the rows that it counts": snapshot.rows != stored["rows"],
        "a row's id is not below next_row_id": snapshot.files.runs.sum(axis=1).max(initial=0)
        > snapshot.next_row_id,
        "its field ids are not those of its fields": snapshot.field_ids.keys() != fields.keys(),
        "an added column is not nullable": not all(
            fields[name].nullable for name in {*snapshot.added, *snapshot.optional}
        ),
        "it names a snapshot that cannot exist": not all(
            type(n) is int and 0 < n < snapshot.number for n in numbers
        ),
        "its lineage is not valid": not re.fullmatch(r"[0-9a-f]*", snapshot.lineage),
    }
    if problem := next(filter(problems.get, problems), None):
        raise ValueError(problem)
