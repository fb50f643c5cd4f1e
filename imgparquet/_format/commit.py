"""The commit: move a build's files into place, then create the next snapshot if nobody else has."""

import json
import warnings
from dataclasses import dataclass, replace
from typing import Any

from imgparquet._format.deletion import delete_files, delete_replaced, folders_above, wrong_sizes
from imgparquet._format.partitions import FolderNames, folder_name
from imgparquet._format.snapshot import (
    METADATA,
    BuildRecord,
    DataFile,
    Snapshot,
    create_snapshot,
    latest_snapshot,
    read_snapshot,
    rejections_name,
    snapshot_numbers,
)
from imgparquet._format.workspace import Workspace, now, workspaces_in
from imgparquet._fs.folder import Folder
from imgparquet._schema.unischema import Unischema
from imgparquet._text import some_of
from imgparquet.errors import ConflictError, DamagedDatasetError, ImgParquetWarning, NotFoundError

START_AFRESH = "Run it again without resume. `imgparquet vacuum` deletes what this attempt left."


@dataclass(frozen=True)
class Change:
    """What a finished build wants to publish."""

    build: Workspace
    mode: str
    base: Snapshot | None  # the newest snapshot when the build started
    schema: Unischema
    partition_by: list[str]
    petastorm: bool
    staged: list[DataFile]
    record: BuildRecord
    rejections: list[tuple[str, str]]


def commit(change: Change) -> Snapshot:
    """Publish a build, and return the snapshot that did it. Calling this again after any failure is safe.

    ConflictError means that the build did not commit and never will; its files are then deleted.
    After any other error the outcome is unknown, and nothing is deleted.
    """
    existing = [(file.path, file.partition) for file in change.base.files] if change.base else []
    names = FolderNames(existing, keep=change.mode == "append", petastorm=change.petastorm)
    files = [
        replace(file, path=f"{names.folder_of(file.partition)}part-{change.build.id}-{number:05d}.parquet")
        for number, file in enumerate(change.staged)
    ]
    snapshot = _publish(change, files)
    for doubt in names.doubts():
        warnings.warn(doubt, ImgParquetWarning, stacklevel=2)
    return snapshot


def _publish(change: Change, files: list[DataFile]) -> Snapshot:
    folder = change.build.folder
    later: list[Snapshot] = []
    placed = False
    while True:
        later += snapshots_after(folder, later[-1] if later else change.base)
        if ours := next((snapshot for snapshot in later if snapshot.id == change.build.id), None):
            return ours
        try:
            snapshot = _next_snapshot(change, files, later)
        except ConflictError:
            delete_files(folder, [*(file.path for file in files), rejections_name(change.build.id)])
            change.build.remove()
            raise
        try:
            if not placed:
                _place_files(change, files)
                placed = True
            if create_snapshot(folder, snapshot):
                return snapshot
        except (NotFoundError, DamagedDatasetError):
            # A vacuum may have taken this build's files; its snapshot then says so.
            if not snapshots_after(folder, later[-1] if later else change.base):
                raise


def tidy_up(build: Workspace, snapshot: Snapshot) -> None:
    """Do what follows a build's commit. The build's folder goes last, so that a resume can finish this."""
    folder = build.folder
    folder.sync([METADATA])  # the process that committed may have died before it did this
    previous = None
    if snapshot.operation == "overwrite" and snapshot.number > 1:
        previous = read_snapshot(folder, snapshot.number - 1)
        _finish_earlier_overwrite(folder, previous)
        rejections = [rejections_name(record.id) for record in previous.builds if record.rejected]
        delete_replaced(folder, previous, rejections)
    if snapshot.petastorm or (previous and previous.petastorm):
        update_petastorm_metadata(folder)
    build.remove()


def _finish_earlier_overwrite(folder: Folder, replaced: Snapshot) -> None:
    """If the overwrite before this one died while deleting, the files that it replaced are still there."""
    if not replaced.builds or (earlier := Workspace(folder, replaced.builds[0].id)) not in workspaces_in(
        folder
    ):
        return
    for number in range(replaced.number, 0, -1):
        if (snapshot := read_snapshot(folder, number)).id == earlier.id:
            tidy_up(earlier, snapshot)
            return


def update_petastorm_metadata(folder: Folder) -> None:
    from imgparquet._interop.petastorm_metadata import remove_petastorm_metadata, write_petastorm_metadata

    # It is one file, replaced by each writer in turn, so the last to write it must have seen the newest snapshot.
    described = None
    while (latest := latest_snapshot(folder)) and latest.number != described:
        if latest.petastorm:
            write_petastorm_metadata(folder, latest)
        else:
            remove_petastorm_metadata(folder)
        described = latest.number


def snapshots_after(folder: Folder, known: Snapshot | None) -> list[Snapshot]:
    after = known.number if known else 0
    return [read_snapshot(folder, number) for number in snapshot_numbers(folder) if number > after]


def partition_folder(partition: dict[str, Any]) -> str:
    return "".join(f"{folder_name(key, value)}/" for key, value in partition.items())


def _next_snapshot(change: Change, files: list[DataFile], later: list[Snapshot]) -> Snapshot:
    previous = later[-1] if later else change.base
    abandoned = previous.abandoned if previous else []
    rivals = [snapshot.operation for snapshot in later if snapshot.operation != "vacuum"]
    if rivals and (change.mode != "append" or "overwrite" in rivals):
        raise _lost(
            change, f"another writer's {'overwrite' if 'overwrite' in rivals else rivals[0]} came first"
        )
    if change.build.id in abandoned:
        raise _lost(change, "a vacuum took it for dead and deleted its files")
    snapshot = Snapshot(
        number=previous.number + 1 if previous else 1,
        id=change.build.id,
        schema=change.schema,
        files=files,
        operation="create",
        created=now(),
        partition_by=change.partition_by,
        petastorm=change.petastorm,
        builds=[change.record],
        abandoned=abandoned,
    )
    if previous is None or previous.schema is None:
        return snapshot
    if change.mode == "overwrite":
        return replace(snapshot, operation="overwrite", abandoned=abandoned + [b.id for b in previous.builds])
    schema = _agreed_schema(previous.schema, change.schema)
    if schema is None or previous.partition_by != change.partition_by:
        raise _lost(
            change, "another writer committed a different schema, partitioning or class numbers first"
        )
    return replace(
        snapshot,
        operation="append",
        schema=schema,
        files=previous.files + files,
        petastorm=previous.petastorm or change.petastorm,
        builds=[*previous.builds, change.record],
    )


def _agreed_schema(theirs: Unischema, ours: Unischema) -> Unischema | None:
    """Return the schema for both writers' rows: the same fields, where one's classes extend the other's."""
    if theirs.fields.keys() != ours.fields.keys():
        return None
    fields = []
    for name, their_field in theirs.fields.items():
        short, long = sorted((their_field, ours.fields[name]), key=lambda field: len(field.classes or ()))
        if short != replace(long, classes=short.classes and (long.classes or [])[: len(short.classes)]):
            return None
        fields.append(long)
    return Unischema(theirs.name, fields)


def _place_files(change: Change, files: list[DataFile]) -> None:
    """Move the files to their final names, check them there, and make them durable."""
    build, folder = change.build, change.build.folder
    # While no file has moved, a resume can still write a damaged one again.
    sizes = {build.name(entry.name): entry.size for entry in folder.entries(build.name())}
    if cut := [file.path for file in change.staged if sizes.get(file.path, file.size) != file.size]:
        raise not_whole(build, cut, "Run it again with resume=True (--resume), which writes them anew.")
    written = list(files)
    if change.rejections:
        lines = (json.dumps({"path": path, "reason": reason}) + "\n" for path, reason in change.rejections)
        data = "".join(lines).encode()
        folder.write(rejections_name(build.id), data)
        written.append(DataFile(rejections_name(build.id), len(data), []))
    moves = [(staged.path, file.path, file.size) for staged, file in zip(change.staged, files, strict=True)]
    folder.each(lambda move: folder.move(*move), moves)
    if cut := wrong_sizes(folder, written):
        raise not_whole(build, cut, START_AFRESH)
    folder.sync([*folders_above(file.path for file in files), METADATA, ""])


def not_whole(build: Workspace, paths: list[str], advice: str) -> DamagedDatasetError:
    return DamagedDatasetError(
        f"This build of {build.folder.url_of()!r} was not committed, and the dataset is as it was, because some "
        f"of its files are not as it wrote them: {some_of(paths, 3)}. {advice}"
    )


def _lost(change: Change, why: str) -> ConflictError:
    url = change.build.folder.url_of()
    return ConflictError(
        f"This build of {url!r} was not committed, because {why}. Run it again if it is still wanted."
    )
