"""Deleting what dead builds and interrupted overwrites left behind."""

import math
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from imgparquet._format.commit import commit
from imgparquet._format.deletion import PART, checked_latest, delete_files, own_entries, written_by_builds
from imgparquet._format.operations import Abandon
from imgparquet._format.petastorm_metadata import update_petastorm_metadata
from imgparquet._format.snapshot import Snapshot, latest_snapshot, read_snapshot
from imgparquet._format.workspace import is_settled, new_id, workspaces_in
from imgparquet._fs.election import VOTE
from imgparquet._fs.folder import Entry, Folder
from imgparquet._fs.names import METADATA
from imgparquet.errors import ConflictError, DamagedDatasetError, NotFoundError

# Only names that a build makes are ever deleted.
_REJECTIONS = re.compile(rf"{METADATA}/rejected-([0-9a-f]{{16}})\.jsonl")
_STAGED = re.compile(rf"{METADATA}/build-([0-9a-f]{{16}})/.*")
_DRAFT = re.compile(rf"({METADATA}/)?\.draft-[0-9a-f]{{16}}(/content)?")


@dataclass(frozen=True)
class Vacuumed:
    abandoned: list[str]
    spared: list[str]
    files: list[str]
    bytes: int


def vacuum(folder: Folder, *, idle_seconds: float, dry_run: bool) -> Vacuumed:
    """Abandon the unfinished builds that have been idle for so long, and delete all that no snapshot needs."""
    own = folder.stat()
    if not (own and own.is_folder and folder.entries(METADATA)):
        raise NotFoundError(f"There is no imgparquet dataset or unfinished build at {folder.url_of()!r}.")
    # With no age asked for, the storage's clock plays no part: it may be ahead of ours.
    cutoff = time.time() - idle_seconds if idle_seconds else math.inf
    builds = workspaces_in(folder)
    idle = [build.id for build in builds if build.last_active() <= cutoff]
    after, dead = _abandon(folder, idle, dry_run)

    abandoned, current = set(after.abandoned), set(after.files.paths)
    settled = [build for build in builds if is_settled(build.id, after)]
    settled_ids = {build.id for build in settled}
    entries = own_entries(folder)
    metadata = {entry.name.removeprefix(f"{METADATA}/") for entry in entries if METADATA in entry.name}
    parts, loose, staged = [], [], []
    for entry in entries:
        if match := PART.fullmatch(entry.name):
            if match["build"] in abandoned and entry.name not in current:
                parts.append((match["build"], entry))
        elif match := _REJECTIONS.fullmatch(entry.name):
            if match[1] in abandoned:
                loose.append(entry)
        elif match := VOTE.fullmatch(entry.name.removeprefix(f"{METADATA}/")):
            if match["name"] in metadata:
                loose.append(entry)
        elif match := _STAGED.fullmatch(entry.name):
            if match[1] in settled_ids:
                staged.append(entry)
        elif _DRAFT.fullmatch(entry.name) and entry.modified <= cutoff:
            loose.append(entry)
    loose += _dispensable(folder, after, parts, set(dead))
    if not dry_run:
        folder.sync([METADATA])  # the newest snapshot's writer may have died before it did this
        delete_files(folder, [entry.name for entry in loose])
        if after.petastorm:
            update_petastorm_metadata(folder)
        for build in settled:
            build.remove()
    return Vacuumed(
        abandoned=dead,
        spared=[build.id for build in builds if build.id not in settled_ids],
        files=sorted(entry.name for entry in loose + staged),
        bytes=sum(entry.size for entry in loose + staged),
    )


def _abandon(folder: Folder, idle: list[str], dry_run: bool) -> tuple[Snapshot, list[str]]:
    """Return the vacuum's snapshot, which is committed only if needed, and the builds that it gives up."""
    while True:
        latest = latest_snapshot(folder)
        dead = [build_id for build_id in idle if not is_settled(build_id, latest)]
        operation = Abandon(folder, new_id(), latest, dead)
        if dry_run or not dead:
            return operation.snapshot_after(latest), dead
        with suppress(ConflictError):
            return commit(operation), dead


def _dispensable(
    folder: Folder, after: Snapshot, parts: list[tuple[str, Entry]], dead: set[str]
) -> list[Entry]:
    """Return those of the abandoned builds' data files that may go.

    Of an overwritten build, those are the ones that a snapshot lists: any other is somebody's copy.
    """
    wanted = {build for build, _ in parts} - dead
    overwritten: set[str] = set()
    listed: set[str] = set()
    # Each build made a snapshot, so this step never passes the last one before an overwrite.
    number = after.number - 1 - max(1, len(after.builds))
    while number > 0 and not wanted <= overwritten:
        try:
            snapshot = read_snapshot(folder, number)
        except (NotFoundError, DamagedDatasetError):
            overwritten |= wanted  # any of them may have been, and nothing now says which files were its own
            break
        builds = {record.id for record in snapshot.builds}
        if builds & wanted:
            overwritten |= builds
            listed.update(written_by_builds(snapshot))
        number -= max(1, len(builds))
    if any(entry.name in listed for _, entry in parts):
        checked_latest(folder)
    return [entry for build, entry in parts if build not in overwritten or entry.name in listed]
