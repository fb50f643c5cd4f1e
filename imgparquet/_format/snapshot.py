"""Snapshots: the JSON files that say what a dataset holds. docs/format.md describes them."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from imgparquet._format.manifest import Manifest
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet._schema.codecs import CODEC_FEATURES
from imgparquet._schema.unischema import Unischema, features_of
from imgparquet._text import some_of
from imgparquet.errors import DamagedDatasetError, FormatVersionError

_LATEST_VERSION = 2
COMMON_METADATA = "_common_metadata"  # Petastorm's

_SNAPSHOT_NAME = re.compile(r"snapshot-(\d{6,})\.json")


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
    number: int
    id: str  # of the operation that made it
    schema: Unischema | None  # None only where a vacuum came before any build had committed
    files: Manifest
    operation: str = "create"
    created: str = ""
    partition_by: list[str] = field(default_factory=list)
    petastorm: bool = False
    builds: list[BuildRecord] = field(default_factory=list)  # those whose rows it holds
    abandoned: list[str] = field(default_factory=list)  # builds that may never commit

    is_foreign: ClassVar[bool] = False

    @property
    def rows(self) -> int:
        return int(self.files.row_groups.sum())

    def row_ids(self, positions: np.ndarray) -> np.ndarray:
        """Return the ids that the rows at these positions keep for life. Splits and augmentation hash them."""
        # Rows are only ever added at the end, so a row's id is its position.
        return positions


@dataclass(frozen=True)
class ForeignSnapshot(Snapshot):
    """What the footers say of a folder that has no snapshots, such as another tool's dataset.

    It is never stored. Its number is 0, its id is a digest of its files, and those have no checksums.
    """

    # The files that others there call for, each with what is wrong.
    lacks: list[tuple[str, str]] = field(default_factory=list)

    is_foreign: ClassVar[bool] = True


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


def history(folder: Folder, count: int) -> list[dict[str, Any]]:
    """Describe the newest `count` snapshots, oldest first."""
    # Each snapshot lists every file, so reading a long history whole would take quadratic time.
    snapshots = folder.each(lambda number: read_snapshot(folder, number), snapshot_numbers(folder)[-count:])
    return [
        {"snapshot": each.number, "operation": each.operation, "created": each.created, "rows": each.rows}
        for each in snapshots
    ]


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
        "files": snapshot.files.to_json(),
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


def _check_is_readable(stored: dict[str, Any], url: str) -> None:
    upgrade, version = "Upgrade with: pip install --upgrade imgparquet", stored["format_version"]
    if version > _LATEST_VERSION:
        raise FormatVersionError(
            f"{url!r} has format version {version}, and this release reads up to version "
            f"{_LATEST_VERSION}. {upgrade}"
        )
    if version > 1 and (unknown := sorted(set(stored["features"]) - CODEC_FEATURES)):
        raise FormatVersionError(
            f"{url!r} needs {some_of(unknown)} of format version {version}, which this release lacks. {upgrade}"
        )


def _from_json(stored: dict[str, Any], number: int) -> Snapshot:
    schema = None if stored["unischema"] is None else Unischema.from_json(json.dumps(stored["unischema"]))
    if schema is None and stored["files"]:
        raise ValueError("it has files but no schema")
    fields, partition_by = schema.fields if schema else {}, list(stored["partition_by"])
    if len(fields.keys() & partition_by) < len(partition_by):
        raise ValueError(f"its schema does not fit the partition columns {some_of(partition_by)}")
    snapshot = Snapshot(
        number=number,
        id=stored["id"],
        schema=schema,
        files=Manifest.from_json(stored["files"], [fields[key] for key in partition_by]),
        operation=stored["operation"],
        created=stored["created"],
        partition_by=partition_by,
        petastorm=stored["petastorm"],
        builds=[BuildRecord(**build) for build in stored["builds"]],
        abandoned=list(stored["abandoned"]),
    )
    _check_builds(snapshot)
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
    if snapshot.rows != sum(build.rows for build in snapshot.builds):
        raise ValueError("its files do not hold the rows that its builds wrote")
