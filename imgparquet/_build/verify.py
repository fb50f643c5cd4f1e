"""Checking files against what was written: a dataset's, and those of a build that is resumed."""

from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
from xxhash import xxh3_64

from imgparquet._build.task import Receipt
from imgparquet._dask.runner import Runner, progress_bar
from imgparquet._format.agreement import SnapshotMismatchError, check_agreement
from imgparquet._format.deletion import PART, own_entries
from imgparquet._format.manifest import DataFile, Manifest
from imgparquet._format.operations import START_AFRESH, not_whole
from imgparquet._format.parquet_writer import checksum_of
from imgparquet._format.snapshot import (
    ForeignSnapshot,
    Snapshot,
    latest_snapshot,
    read_rejections,
    rejections_name,
)
from imgparquet._format.workspace import Workspace, workspaces_in
from imgparquet._fs.folder import Folder
from imgparquet._fs.ranges import open_parquet
from imgparquet.errors import DamagedDatasetError, NotFoundError, StorageError

_BLOCK_BYTES = 16 * 2**20


def find_damage(folder: Folder, snapshot: Snapshot, runner: Runner) -> list[tuple[str, str]]:
    """Return the path of each damaged or missing file, with what is wrong."""
    folder = folder.uncached()
    problems = list(snapshot.lacks) if isinstance(snapshot, ForeignSnapshot) else _unlisted(folder)
    with progress_bar(None, "Verifying", "files", total=len(snapshot.files)) as bar:

        def add(index: int, problem: str | None) -> None:
            bar.update()
            if problem:
                problems.append((snapshot.files.paths[index], problem))

        runner.check_visible([folder])
        shared = (folder, replace(snapshot, files=Manifest.of([])))
        runner.run(_check_file, shared, dict(enumerate(snapshot.files)), add, prefer_threads=True)
    for record in snapshot.builds:
        try:
            if len(read_rejections(folder, replace(snapshot, builds=[record]))) != record.rejected:
                problems.append((rejections_name(record.id), "incomplete"))
        except (NotFoundError, DamagedDatasetError) as error:
            problems.append(
                (rejections_name(record.id), "missing" if isinstance(error, OSError) else "damaged")
            )
    return sorted(problems)


def forget_damaged_work(build: Workspace, runner: Runner) -> None:
    """Drop the receipts of the tasks whose files are not as they wrote them, so that those run again."""
    written = {
        f"{stage}-{index}": [staged.file for staged, _ in Receipt.from_json(stored).files]
        for stage in ("write", "regroup")
        for index, stored in build.receipts(stage).items()
    }
    files = [file for task in written.values() for file in task]
    found = _checksums(build, [file.path for file in files], runner)
    lost = {file.path: file.checksum for file in files if found[file.path] != file.checksum}
    if not lost:
        return
    matches = (PART.fullmatch(entry.name) for entry in own_entries(build.folder))
    if placed := [match[0] for match in matches if match and match["build"] == build.id]:
        # The commit has begun. Another process may be finishing it, so no file can be replaced any more.
        moved = set(_checksums(build, placed, runner).values())
        if damaged := [path for path, checksum in lost.items() if checksum not in moved]:
            raise not_whole(build, damaged, START_AFRESH)
        return
    tasks = [task for task in written if any(file.path in lost for file in written[task])]
    if any(task.startswith("write") for task in tasks):
        # What was regrouped goes first, since it may hold rows of those tasks.
        tasks = [task for task in written if task.startswith("regroup")] + tasks
    for task in tasks:
        build.drop_receipt(task)


def _unlisted(folder: Folder) -> list[tuple[str, str]]:
    """Return the data files that the newest snapshot does not account for."""
    # In this order, a build that runs meanwhile is found either unfinished or committed.
    parts = [match for entry in own_entries(folder) if (match := PART.fullmatch(entry.name))]
    unfinished = {build.id for build in workspaces_in(folder)}
    latest = latest_snapshot(folder)
    assert latest is not None
    listed, excused = set(latest.files.paths), unfinished | set(latest.abandoned)
    return [
        (match[0], "is not in the newest snapshot, so a later one is missing or this one was edited")
        for match in parts
        if match[0] not in listed
        and match["build"] not in excused
        and match[0].count("/") == len(latest.partition_by)
    ]


def _checksums(build: Workspace, paths: list[str], runner: Runner) -> dict[str, str | None]:
    found: dict[int, str | None] = {}
    if paths:
        runner.check_visible([build.plan_file])
        folder = build.folder.uncached()
        runner.run(_checksum_if_there, folder, dict(enumerate(paths)), found.__setitem__, prefer_threads=True)
    return {path: found[index] for index, path in enumerate(paths)}


def _checksum_if_there(folder: Folder, _index: int, path: str) -> str | None:
    with suppress(NotFoundError):
        if entry := folder.stat(path):
            return _checksum(folder, path, entry.size)
    return None


def _checksum(folder: Folder, path: str, size: int) -> str:
    digest = xxh3_64()
    for start in range(0, size, _BLOCK_BYTES):
        digest.update(folder.read(path, start, min(size, start + _BLOCK_BYTES)))
    return checksum_of(digest)


def _check_file(dataset: tuple[Folder, Snapshot], _index: int, file: DataFile) -> str | None:
    folder, snapshot = dataset
    entry = folder.stat(file.path)
    if entry is None:
        return "missing"
    if entry.size != file.size:
        return f"has {entry.size:,} bytes, but {file.size:,} were written"
    if file.checksum and _checksum(folder, file.path, file.size) != file.checksum:
        return "its checksum differs from the one written"
    try:
        parquet = open_parquet(folder, file.path, file.size)
        doubts = check_agreement(snapshot, file, parquet.metadata)
        if not file.checksum:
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
