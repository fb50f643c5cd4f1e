"""Signs that a folder with no snapshots holds only a part of a dataset."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from imgparquet._format.footer import ROW_GROUPS_KEY, UNISCHEMA_KEY
from imgparquet._format.snapshot import COMMON_METADATA, Snapshot, latest_snapshot
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet._fs.urls import open_folder
from imgparquet._interop.survey import Survey, read_footer
from imgparquet.errors import DamagedDatasetError, StorageError

Problems = list[tuple[str, str]]

_NUMBERED_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})[^/]*")
_SEPARATORS = re.escape(f"/{os.sep}")
_LAST_PARTITION = re.compile(rf"(.+)[{_SEPARATORS}]([^{_SEPARATORS}=]+=[^{_SEPARATORS}]*)", re.DOTALL)


def find_gaps(survey: Survey, name: str, paths: Sequence[str]) -> Problems:
    """Return what the folder `name` lacks, as paths with what is wrong. `paths` are its data files."""
    folder = survey.folder.child(name)
    if survey.metadata[UNISCHEMA_KEY]:
        return _against_snapshot(folder, set(paths))
    listed = _listed_by_petastorm(folder) | _listed_by_summary(folder)
    missing = [(path, "is missing") for path in sorted(listed - set(paths))]
    return missing + missing_shards(paths)


def snapshot_above(folder: Folder) -> tuple[Snapshot | None, str]:
    """If this is one partition of a dataset, return its snapshot, and the partition's path in it."""
    prefix = ""
    with suppress(StorageError):  # the folders above may be closed to this user
        while not (snapshot := latest_snapshot(folder)) and (match := _LAST_PARTITION.fullmatch(folder.url)):
            folder, prefix = open_folder(match[1], folder.options), f"{match[2]}/{prefix}"
        return snapshot, prefix
    return None, prefix


def _against_snapshot(folder: Folder, paths: set[str]) -> Problems:
    """The files are ours."""
    snapshot, prefix = snapshot_above(folder)
    if snapshot:
        listed = {path.removeprefix(prefix) for path in snapshot.files.paths if path.startswith(prefix)}
        missing = [(path, "is missing") for path in sorted(listed - paths)]
        return missing + [(path, "is not in the newest snapshot") for path in sorted(paths - listed)]
    return [(METADATA, "is missing, and only it can tell whether these files of imgparquet's are all there")]


def _listed_by_petastorm(folder: Folder) -> set[str]:
    with suppress(ValueError, KeyError, AttributeError):
        counts = json.loads(_footer(folder, COMMON_METADATA).metadata[ROW_GROUPS_KEY])
        return {path for path, row_groups in counts.items() if row_groups}
    return set()


def _listed_by_summary(folder: Folder) -> set[str]:
    """Dask, pyarrow and older Spark can copy every file's footer into `_metadata`."""
    summary = _footer(folder, "_metadata")
    groups = map(summary.row_group, range(summary.num_row_groups)) if summary else ()
    return {group.column(0).file_path for group in groups if group.num_rows} - {""}


def _footer(folder: Folder, name: str) -> Any:
    entry = folder.stat(name)
    if entry and entry.size and not entry.is_folder:
        with suppress(DamagedDatasetError):
            return read_footer(folder, entry)[0]
    return None


def missing_shards(paths: Sequence[str]) -> Problems:
    numbers: dict[tuple[str, int], set[str]] = defaultdict(set)
    for match in filter(None, map(_NUMBERED_SHARD.fullmatch, paths)):
        numbers[match["stem"], int(match["count"])].add(match["number"])
    return [
        (f"{stem}-*-of-{count:05d}", f"is missing {count - len(found):,} of its {count:,} files")
        for (stem, count), found in sorted(numbers.items())
        if len(found) < count
    ]
