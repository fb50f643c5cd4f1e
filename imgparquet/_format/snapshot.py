"""Snapshots: the JSON files that say what a dataset holds. docs/format.md describes them."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import numpy as np

from imgparquet._format.partitions import names_value
from imgparquet._fs.folder import Folder
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.features import KNOWN_FEATURES, features_of
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._text import some_of
from imgparquet.errors import DamagedDatasetError, FormatVersionError

_LATEST_VERSION = 2
_MAX_COUNT = 2**53
METADATA = "_imgparquet"

_SNAPSHOT_NAME = re.compile(r"snapshot-(\d{6,})\.json")


@dataclass(frozen=True)
class DataFile:
    path: str  # relative to the dataset
    size: int
    row_groups: list[int]  # rows in each
    checksum: str | None = None  # other tools' files have none
    # Text, bool, int or None. These columns are in the path, and not in the file.
    partition: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BuildRecord:
    """What became of one build's inputs: rows + rejected + ignored + filtered were listed."""

    id: str
    fingerprint: str
    rows: int
    rejected: int
    ignored: int
    filtered: int
    notes: list[str]


@dataclass(frozen=True)
class Snapshot:
    number: int  # 0 stands for another tool's dataset, which has no snapshots
    id: str  # the build or vacuum that made it; for another tool's dataset, a digest of its files
    schema: Unischema | None  # None only where a vacuum came before any build had committed
    files: list[DataFile]
    operation: str = "create"
    created: str = ""
    partition_by: list[str] = field(default_factory=list)
    petastorm: bool = False
    builds: list[BuildRecord] = field(default_factory=list)  # those whose rows it holds
    abandoned: list[str] = field(default_factory=list)  # builds that may never commit
    # In a folder with no snapshots: the files that others there call for, each with what is wrong.
    lacks: list[tuple[str, str]] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(sum(file.row_groups) for file in self.files)


def snapshot_name(number: int) -> str:
    return f"{METADATA}/snapshot-{number:06d}.json"


def rejections_name(build_id: str) -> str:
    return f"{METADATA}/rejected-{build_id}.jsonl"


def snapshot_numbers(folder: Folder) -> list[int]:
    matches = (_SNAPSHOT_NAME.fullmatch(entry.name) for entry in folder.entries(METADATA))
    return sorted(int(match[1]) for match in matches if match)


def latest_snapshot(folder: Folder) -> Snapshot | None:
    numbers = snapshot_numbers(folder)
    return read_snapshot(folder, numbers[-1]) if numbers else None


def read_snapshot(folder: Folder, number: int) -> Snapshot:
    name = snapshot_name(number)
    data = folder.read(name)
    try:
        stored = json.loads(data)
        _check_is_readable(stored, folder.url_of(name))
        return _from_json(stored, number)
    except FormatVersionError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        earlier = f", or open an earlier one with snapshot={number - 1}" if number > 1 else ""
        raise DamagedDatasetError(
            f"The snapshot {folder.url_of(name)!r} is damaged ({type(error).__name__}: {error}). "
            f"Restore it from a copy{earlier}."
        ) from None


def create_snapshot(folder: Folder, snapshot: Snapshot) -> bool:
    """Commit a snapshot. Return False if another writer took its number."""
    features = features_of(snapshot.schema) if snapshot.schema else []
    stored = {
        # The oldest version that can hold it, so that earlier releases read all that they can.
        **({"format_version": 2, "features": features} if features else {"format_version": 1}),
        "id": snapshot.id,
        "operation": snapshot.operation,
        "created": snapshot.created,
        "unischema": snapshot.schema and json.loads(snapshot.schema.to_json()),
        "partition_by": snapshot.partition_by,
        "petastorm": snapshot.petastorm,
        "builds": [vars(build) for build in snapshot.builds],
        "abandoned": snapshot.abandoned,
        "files": [vars(file) for file in snapshot.files],
    }
    created = folder.create(snapshot_name(snapshot.number), json.dumps(stored).encode())
    folder.sync([METADATA])
    return created


def read_rejections(folder: Folder, snapshot: Snapshot) -> list[dict[str, str]]:
    rejections = []
    for name in (rejections_name(build.id) for build in snapshot.builds if build.rejected):
        try:
            rejections += [json.loads(line) for line in folder.read(name).splitlines()]
        except ValueError as error:
            raise DamagedDatasetError(
                f"{folder.url_of(name)!r} is damaged ({error}). Restore it from a copy."
            ) from None
    return rejections


def is_inside(path: str) -> bool:
    """Whether a stored path stays in its dataset. A snapshot's paths get deleted, so none may lead out."""
    return all(part not in ("", ".", "..") for part in re.split(r"[/\\]", path))


def _check_is_readable(stored: dict[str, Any], url: str) -> None:
    upgrade, version = "Upgrade with: pip install --upgrade imgparquet", stored["format_version"]
    if version > _LATEST_VERSION:
        raise FormatVersionError(
            f"{url!r} has format version {version}, and this release reads up to version "
            f"{_LATEST_VERSION}. {upgrade}"
        )
    if version > 1 and (unknown := sorted(set(stored["features"]) - KNOWN_FEATURES)):
        raise FormatVersionError(
            f"{url!r} needs {some_of(unknown)} of format version {version}, which this release lacks. {upgrade}"
        )


def _from_json(stored: dict[str, Any], number: int) -> Snapshot:
    unischema = stored["unischema"]
    snapshot = Snapshot(
        number=number,
        id=stored["id"],
        schema=None if unischema is None else Unischema.from_json(json.dumps(unischema)),
        files=[DataFile(**file) for file in stored["files"]],
        operation=stored["operation"],
        created=stored["created"],
        partition_by=list(stored["partition_by"]),
        petastorm=stored["petastorm"],
        builds=[BuildRecord(**build) for build in stored["builds"]],
        abandoned=list(stored["abandoned"]),
    )
    _check_builds(snapshot)
    _check_files(snapshot)
    return snapshot


def _check_builds(snapshot: Snapshot) -> None:
    ids = [build.id for build in snapshot.builds]
    if not all(re.fullmatch(r"[0-9a-f]+", build_id) for build_id in [*ids, *snapshot.abandoned]):
        raise ValueError("a build's id is not valid")
    if len(set(ids) - set(snapshot.abandoned)) < len(ids):
        raise ValueError("it lists a build twice, or as both committed and abandoned")
    for build in snapshot.builds:
        counts = (build.rows, build.rejected, build.ignored, build.filtered)
        if not all(type(n) is int and n >= 0 for n in counts) or not isinstance(build.notes, list):
            raise ValueError(f"the entry for the build {build.id} is not valid")


def _check_files(snapshot: Snapshot) -> None:
    if snapshot.schema is None and snapshot.files:
        raise ValueError("it has files but no schema")
    fields = snapshot.schema.fields if snapshot.schema else {}
    keys = set(snapshot.partition_by)
    if len(keys & fields.keys()) < len(snapshot.partition_by):
        raise ValueError(f"its schema does not fit the partition columns {some_of(snapshot.partition_by)}")
    for file in snapshot.files:
        are_counts = all(type(n) is int and 0 < n < _MAX_COUNT for n in (file.size, *file.row_groups))
        if not (is_inside(file.path) and are_counts and file.row_groups and file.partition.keys() == keys):
            raise ValueError(f"the entry for {file.path!r} is not valid")
    for path, partition in {(f.path.rpartition("/")[0], (*f.partition.items(),)) for f in snapshot.files}:
        folders = {unquote(name.partition("=")[0]): name for name in path.split("/")}
        for key, value in partition:
            if not _fits(fields[key], value) or (key in folders and not names_value(folders[key], value)):
                raise ValueError(f"{key}={value!r} does not fit the folder {path!r} and the schema")
    if repeated := [path for path, count in Counter(f.path for f in snapshot.files).items() if count > 1]:
        raise ValueError(f"it lists {some_of(repeated)} more than once")
    if snapshot.rows != sum(build.rows for build in snapshot.builds):
        raise ValueError("its files do not hold the rows that its builds wrote")


def _fits(key: UnischemaField, value: Any) -> bool:
    if value is None:
        return key.nullable
    kind = kind_of(key.numpy_dtype)
    if kind in "iu" and isinstance(value, int):
        limits = np.iinfo(key.numpy_dtype)
        return limits.min <= value <= limits.max and not key.shape
    return type(value) is {"b": bool, "U": str}.get(kind) and not key.shape
