"""Checking a dataset's files against what was written."""

from dataclasses import replace
from functools import partial

import pyarrow as pa
from xxhash import xxh3_64

from imgparquet._dask.runner import Runner, progress_bar
from imgparquet._format.deletion import PART, own_entries
from imgparquet._format.footer import SnapshotMismatchError, check_agreement
from imgparquet._format.keys import read_keys
from imgparquet._format.manifest import DataFile, Manifest
from imgparquet._format.parquet_writer import checksum_of
from imgparquet._format.records import rejections_name, rejections_of
from imgparquet._format.retiring import stat_either_name, under_either_name
from imgparquet._format.snapshot import ForeignSnapshot, Snapshot, latest_snapshot
from imgparquet._format.workspace import workspaces_in
from imgparquet._fs.folder import Folder
from imgparquet._fs.ranges import open_parquet
from imgparquet.errors import DamagedDatasetError, NotFoundError, StorageError

_BLOCK_BYTES = 16 * 2**20


def find_damage(folder: Folder, snapshot: Snapshot, runner: Runner) -> list[tuple[str, str]]:
    """Return the path of each damaged or missing file, with what is wrong."""
    folder = folder.uncached()
    problems = list(snapshot.lacks) if isinstance(snapshot, ForeignSnapshot) else _unlisted(folder)
    files = [each for file in snapshot.files for each in file.with_side_files()]
    with progress_bar(None, "Verifying", "files", total=len(files)) as bar:

        def add(index: int, problem: str | None) -> None:
            bar.update()
            if problem:
                problems.append((files[index].path, problem))

        runner.check_visible([folder])
        shared = (folder, replace(snapshot, files=Manifest.of([])))
        runner.run(_verify_file, shared, dict(enumerate(files)), add, prefer_threads=True)
    for record in snapshot.builds:
        try:
            if len(rejections_of(folder, [record])) != record.rejected:
                problems.append((rejections_name(record.id), "incomplete"))
        except (NotFoundError, DamagedDatasetError) as error:
            problems.append(
                (rejections_name(record.id), "missing" if isinstance(error, OSError) else "damaged")
            )
    for keys in snapshot.deleted_keys:
        try:
            read_keys(folder, keys)
        except DamagedDatasetError:
            problems.append((keys.path, "missing or damaged"))
    return sorted(problems)


def _unlisted(folder: Folder) -> list[tuple[str, str]]:
    """Return the data files that the newest snapshot does not account for."""
    # In this order, a build that runs meanwhile is found either unfinished or committed.
    parts = [match for entry in own_entries(folder) if (match := PART.fullmatch(entry.name))]
    unfinished = {build.id for build in workspaces_in(folder)}
    latest = latest_snapshot(folder)
    assert latest is not None
    listed, excused = {*latest.files.paths, *latest.retiring}, unfinished | set(latest.abandoned)
    return [
        (match[0], "is not in the newest snapshot, so a later one is missing or this one was edited")
        for match in parts
        if match[0] not in listed
        and match["build"] not in excused
        and match[0].count("/") == len(latest.partition_by)
    ]


def read_checksum(folder: Folder, path: str, size: int) -> str:
    digest = xxh3_64()
    for start in range(0, size, _BLOCK_BYTES):
        end = min(size, start + _BLOCK_BYTES)
        digest.update(under_either_name(path, partial(folder.read, start=start, end=end)))
    return checksum_of(digest)


def _verify_file(dataset: tuple[Folder, Snapshot], _index: int, file: DataFile) -> str | None:
    folder, snapshot = dataset
    entry = stat_either_name(folder, file.path)
    if entry is None:
        return "missing"
    if entry.size != file.size:
        return f"has {entry.size:,} bytes, but {file.size:,} were written"
    if not snapshot.is_foreign and read_checksum(folder, file.path, file.size) != file.checksum:
        return "its checksum differs from the one written"
    try:
        parquet = under_either_name(file.path, lambda name: open_parquet(folder, name, file.size))
        doubts = check_agreement(snapshot, file, parquet.metadata)
        if snapshot.is_foreign:
            for number, rows in enumerate(file.row_groups):
                if len(parquet.read_row_group(number)) != rows:
                    return "its row counts differ from its footer's"
    except SnapshotMismatchError as error:
        return str(error)
    except StorageError:
        raise
    except (pa.ArrowException, OSError) as error:
        return f"is not readable as Parquet ({error})"
    return "; ".join(doubts) or None
