"""The commit: create an operation's snapshot if nobody else has taken its number, and tidy up afterwards."""

import warnings
from contextlib import suppress

from imgparquet._format.deletion import delete_replaced
from imgparquet._format.numbering import newest_number
from imgparquet._format.operations import Operation
from imgparquet._format.petastorm_metadata import update_petastorm_metadata
from imgparquet._format.records import rejections_name
from imgparquet._format.retiring import finish_retiring, retire
from imgparquet._format.snapshot import COMMON_METADATA, Snapshot, read_snapshot
from imgparquet._format.snapshot_writer import create_snapshot
from imgparquet._format.workspace import Workspace, workspaces_in
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet._text import some_of
from imgparquet.errors import DamagedDatasetError, ImgParquetWarning, NotFoundError


def commit(operation: Operation) -> Snapshot:
    """Publish an operation, and return its snapshot. Calling this again after any failure is safe.

    ConflictError means that it did not commit and never will; its files are then deleted.
    After any other error the outcome is unknown, and nothing is deleted.
    """
    snapshot = _publish(operation)
    for doubt in operation.doubts():
        warnings.warn(doubt, ImgParquetWarning, stacklevel=2)
    return snapshot


def _publish(operation: Operation) -> Snapshot:
    folder, previous = operation.folder, operation.base
    later: list[Snapshot] = []
    placed = False
    while True:
        later += snapshots_after(folder, previous)
        previous = later[-1] if later else previous
        if ours := next((snapshot for snapshot in later if snapshot.id == operation.id), None):
            return ours
        if why := operation.conflict(later):
            operation.discard_files()
            raise operation.refusal(why)
        try:
            if not placed:
                operation.place_files()
                placed = True
            snapshot = retire(
                folder, previous, operation.snapshot_after(previous), keep=operation.keeps_replaced
            )
            if created := create_snapshot(folder, snapshot, previous, operation.spread):
                return created
        except (NotFoundError, DamagedDatasetError):
            # A vacuum may have taken this operation's files; its snapshot then says so.
            if not snapshots_after(folder, previous):
                raise


def tidy_up(workspace: Workspace, snapshot: Snapshot) -> None:
    """Do what follows a commit. The workspace goes last, so that a resume can finish this."""
    folder = workspace.folder
    folder.sync([METADATA])  # the process that committed may have died before it did this
    previous = None
    if snapshot.keeps_history:
        if left := finish_retiring(folder, snapshot):
            warnings.warn(
                f"The replaced files {some_of(left)} of {folder.url_of()!r} lie behind a link, so they were not "
                "deleted. Tools that read every Parquet file see their rows until you remove them.",
                ImgParquetWarning,
                stacklevel=2,
            )
    elif snapshot.operation == "overwrite" and snapshot.number > 1:
        previous = read_snapshot(folder, snapshot.number - 1)
        _finish_earlier_overwrite(folder, previous)
        rejections = [rejections_name(record.id) for record in previous.builds if record.rejected]
        delete_replaced(folder, previous, rejections)
    replaces_all = snapshot.keeps_history and snapshot.operation in ("overwrite", "restore")
    was_for_petastorm = (previous and previous.petastorm) or (replaces_all and folder.stat(COMMON_METADATA))
    if snapshot.petastorm or was_for_petastorm:
        update_petastorm_metadata(folder)
    workspace.remove()


def _finish_earlier_overwrite(folder: Folder, replaced: Snapshot) -> None:
    """If the overwrite before this one died while deleting, the files that it replaced are still there."""
    earlier = Workspace(folder, replaced.builds[0].id) if replaced.builds else None
    if earlier is None or earlier not in workspaces_in(folder):
        return
    for number in range(replaced.number, 0, -1):
        if (snapshot := read_snapshot(folder, number)).id == earlier.id:
            tidy_up(earlier, snapshot)
            return


def snapshots_after(folder: Folder, known: Snapshot | None) -> list[Snapshot]:
    later, last = [], known.number if known else 0
    for number in range(last + 1, newest_number(folder, last) + 1):
        with suppress(NotFoundError):  # somebody has deleted it
            later.append(read_snapshot(folder, number))
    if later and later[-1].is_tombstone:  # what ended it was committed just now
        later += snapshots_after(folder, later[-1])
    return later
