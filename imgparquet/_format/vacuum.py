"""Deleting what dead builds and interrupted commits left behind, and what only ended snapshots needed."""

import errno
import math
import re
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from imgparquet._format.commit import commit
from imgparquet._format.deletion import PART, checked_latest, delete_files, own_entries, written_by_builds
from imgparquet._format.manifest import SIDE
from imgparquet._format.numbering import number_of
from imgparquet._format.operations import Abandon
from imgparquet._format.petastorm_metadata import update_petastorm_metadata
from imgparquet._format.records import KEYS, REJECTIONS
from imgparquet._format.retention import expired, needs_of
from imgparquet._format.retiring import RETIRED, RETIRED_FOLDER, originals_of
from imgparquet._format.segments import MANIFESTS, SEGMENT
from imgparquet._format.snapshot import COMMON_METADATA, Snapshot, latest_snapshot, read_snapshot
from imgparquet._format.snapshot_writer import write_tombstone
from imgparquet._format.workspace import Workspace, is_settled, new_id, workspaces_in
from imgparquet._fs.election import VOTE
from imgparquet._fs.folder import Entry, Folder
from imgparquet._fs.names import METADATA
from imgparquet.errors import (
    ConflictError,
    DamagedDatasetError,
    ImgParquetWarning,
    NotFoundError,
    StorageError,
)

# Only names that a writer of ours makes are ever deleted.
_STAGED = re.compile(rf"{METADATA}/build-([0-9a-f]{{16}})/.*")
_DRAFT = re.compile(rf"({METADATA}/(manifests/|retired/)?|([^/]+=[^/]*/)*)\.draft-[0-9a-f]{{16}}(/content)?")
_TOMBSTONE_BYTES = 256  # at most; any snapshot is larger


@dataclass(frozen=True)
class Vacuumed:
    abandoned: list[str]
    spared: list[str]
    ended: list[int]
    files: list[str]
    bytes: int


def vacuum(
    folder: Folder, *, idle_seconds: float, dry_run: bool, history_seconds: float | None = None
) -> Vacuumed:
    """Abandon the unfinished builds that have been idle for so long, and delete all that no kept snapshot needs."""
    own = folder.stat()
    if not (own and own.is_folder and folder.entries(METADATA)):
        raise NotFoundError(f"There is no imgparquet dataset or unfinished build at {folder.url_of()!r}.")
    cutoff = _cutoff(idle_seconds)
    builds = workspaces_in(folder)
    idle = [build for build in builds if build.last_active() <= cutoff]
    while True:
        latest = latest_snapshot(folder)
        dead = [build.id for build in idle if not is_settled(build.id, latest)]
        ends = []
        if latest and history_seconds is not None:
            # A resume reads the snapshot that its build began on.
            plans = (build.read_plan() or {} for build in builds if build not in idle)
            in_use = min((plan.get("base") or latest.number for plan in plans), default=latest.number)
            ends = expired(folder, latest, _cutoff(history_seconds), in_use)
        operation = Abandon(folder, new_id(), latest, dead, ends)
        if dry_run or not (dead or ends):
            after = operation.applied_to(latest) if latest else operation.snapshot_after(None)
            break
        with suppress(ConflictError):
            after = _commit_on_a_full_disk_too(operation)
            break
    entries = clear_away(folder, after, builds, dead, cutoff, dry_run=dry_run)
    return Vacuumed(
        abandoned=dead,
        spared=[build.id for build in builds if not is_settled(build.id, after)],
        ended=ends,
        files=sorted(entry.name for entry in entries),
        bytes=sum(entry.size for entry in entries),
    )


def clear_away(
    folder: Folder,
    after: Snapshot,
    builds: list[Workspace],
    dead: list[str],
    cutoff: float,
    *,
    dry_run: bool = False,
) -> list[Entry]:
    """Finish whatever the commits up to `after` left undone, and return the files that this deletes."""
    abandoned, current, originals = set(after.abandoned), set(after.files.paths), set(originals_of(after))
    settled = [build for build in builds if is_settled(build.id, after)]
    settled_ids = {build.id for build in settled}
    entries = own_entries(folder)
    metadata = {entry.name.removeprefix(f"{METADATA}/") for entry in entries if METADATA in entry.name}
    parts, loose, staged, ended = [], [], [], []
    for entry in entries:
        if entry.name in originals:
            loose.append(entry)
        elif match := PART.fullmatch(entry.name):
            if match["build"] in abandoned and entry.name not in current:
                parts.append((match["build"], entry))
        elif _writer_of(entry.name) in abandoned:
            loose.append(entry)
        elif match := VOTE.fullmatch(entry.name.removeprefix(f"{METADATA}/")):
            if match["name"] in metadata:
                loose.append(entry)
        elif match := _STAGED.fullmatch(entry.name):
            if match[1] in settled_ids:
                staged.append(entry)
        elif _DRAFT.fullmatch(entry.name):
            # Only a writer with a workspace copies data files, and such a copy may hold purged rows.
            is_copy = entry.name.startswith(RETIRED_FOLDER) or "=" in entry.name
            if entry.modified <= cutoff or (is_copy and len(settled) == len(builds)):
                loose.append(entry)
        elif after.has_ended(number := number_of(entry.name)) and entry.size > _TOMBSTONE_BYTES:
            ended.append(number)
    loose += _dispensable(folder, after, parts, set(dead), settled_ids)
    unneeded = _unneeded_by_history(folder, after, entries)
    if not dry_run:
        folder.sync([METADATA])  # the newest snapshot's writer may have died before it did this
        delete_files(folder, [entry.name for entry in loose])
        if after.petastorm or (after.keeps_history and folder.stat(COMMON_METADATA)):
            update_petastorm_metadata(folder)
        for build in settled:
            build.remove()
        folder.each(partial(write_tombstone, folder), ended)
        folder.sync([METADATA] if ended else [])
        folder.each(folder.remove, [entry.name for entry in unneeded])
    return loose + staged + unneeded


def _writer_of(name: str) -> str | None:
    """Return the id of the build or edit that wrote a retired file, a side file, keys or rejections."""
    matches = (pattern.fullmatch(name) for pattern in (RETIRED, SIDE, KEYS, REJECTIONS))
    return next((match["build"] for match in matches if match), None)


def _cutoff(seconds: float) -> float:
    # With no age asked for, the storage's clock plays no part: it may be ahead of ours.
    return time.time() - seconds if seconds else math.inf


def _commit_on_a_full_disk_too(operation: Abandon) -> Snapshot:
    try:
        return commit(operation)
    except StorageError as error:
        if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT) or not operation.dead:
            raise
    # Staged files can go before the commit: without them, a build that is alive after all cannot commit.
    folder = operation.folder
    for workspace in (Workspace(folder, build_id) for build_id in operation.dead):
        names = [entry.name for entry in folder.entries(workspace.name()) if not entry.is_folder]
        folder.each(folder.remove, [workspace.name(name) for name in names if name != "plan.json"])
    return commit(operation)


def _unneeded_by_history(folder: Folder, after: Snapshot, entries: list[Entry]) -> list[Entry]:
    """Return the files that were committed, and that no kept snapshot needs."""
    has_manifests = any(entry.name.startswith(MANIFESTS) for entry in entries)
    if after.schema is None or not (after.ended or has_manifests or after.keeps_history):
        return []
    try:
        needs = needs_of(folder, after)
    except (DamagedDatasetError, NotFoundError) as error:
        message = (
            f"Files that only history may need were kept, since a snapshot cannot say which it needs. {error}"
        )
        warnings.warn(message, ImgParquetWarning, stacklevel=2)
        return []
    if needs is None:
        return []
    committed = {*after.finished, *(build.id for build in after.builds)}

    def was_committed(name: str) -> bool:
        """A writer that has yet to commit names its files after itself, or after a snapshot that is to come."""
        if name.startswith(MANIFESTS) and (match := SEGMENT.fullmatch(name.removeprefix(f"{MANIFESTS}/"))):
            return int(match["snapshot"]) <= after.number
        return _writer_of(name) in committed

    return [entry for entry in entries if entry.name not in needs and was_committed(entry.name)]


def _dispensable(
    folder: Folder, after: Snapshot, parts: list[tuple[str, Entry]], dead: set[str], in_workspaces: set[str]
) -> list[Entry]:
    """Return those of the abandoned builds' data files that may go.

    Of an overwritten build, those are the ones that a snapshot lists: any other is somebody's copy.
    """
    wanted = {build for build, _ in parts} - dead
    overwritten: set[str] = set()
    listed: set[str] = set()
    # Each build made a snapshot, so this step never passes the last one before an overwrite.
    number = after.number - max(1, len(after.builds))
    while number > 0 and not wanted <= overwritten:
        try:
            snapshot = read_snapshot(folder, number)
        except (NotFoundError, DamagedDatasetError):
            snapshot = None
        if snapshot is None or snapshot.is_tombstone:
            # Any that has lost its workspace may have been, and nothing now says which files were its own.
            overwritten |= wanted - in_workspaces
            break
        builds = {record.id for record in snapshot.builds}
        if builds & wanted:
            overwritten |= builds
            listed.update(written_by_builds(snapshot))
        number -= max(1, len(builds))
    if any(entry.name in listed for _, entry in parts):
        checked_latest(folder)
    return [entry for build, entry in parts if build not in overwritten or entry.name in listed]
