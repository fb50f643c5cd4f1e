"""Finding the build that `resume=True` continues, and how much of its work still stands."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from imgparquet._build.known import Known
from imgparquet._build.plan import WriteOptions
from imgparquet._build.source import Listing
from imgparquet._build.steps import Step
from imgparquet._build.task import Receipt
from imgparquet._dask.runner import Runner
from imgparquet._digests.captured import Captured
from imgparquet._digests.fingerprint import digest
from imgparquet._format.commit import snapshots_after, tidy_up
from imgparquet._format.deletion import own_entries
from imgparquet._format.operations import START_AFRESH, not_whole
from imgparquet._format.records import BuildRecord
from imgparquet._format.snapshot import Snapshot, read_snapshot
from imgparquet._format.verify import read_checksum
from imgparquet._format.workspace import Workspace, is_settled, workspaces_in
from imgparquet._fs.folder import Folder
from imgparquet.errors import ConflictError, NotFoundError

_PLAN_VERSION = 1


@dataclass(frozen=True)
class Fingerprint:
    """Digests by name, so that a message can say which of them changed."""

    # What certainly makes another build. It is all that the first release recorded, so it must not change.
    main: dict[str, str]
    # What may make another build, or may be only a counter or a time: the contents of users' objects.
    details: dict[str, str]
    slices: str
    captured: Captured
    is_recognizable: bool

    def __str__(self) -> str:
        return "-".join([digest(self.main), *([digest(self.details)] if self.details else [])])


class Unfinished(NamedTuple):
    workspace: Workspace
    base: Snapshot | None


@dataclass
class Earlier:
    """What the destination holds of a build."""

    committed: BuildRecord | None = None
    unfinished: Unfinished | None = None
    # Committed builds that differ in their details alone. Only their rows can tell whether this is one of them.
    lookalikes: list[BuildRecord] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def fingerprint_of(
    listing: Listing, steps: Sequence[Step], options: WriteOptions, captured: Captured, known: Known | None
) -> Fingerprint:
    main = {
        **listing.fingerprint,
        "functions and joins": digest([step.digest() for step in steps]),
        "schema": digest(options.schema and options.schema.to_json(), options.complete),
        "mode": options.mode,
        "partition_by": digest(options.partition_by),
        "num_files": str(options.num_files),
        "row_group_mb": str(options.row_group_bytes),
        "compression": str(options.compression),
        "petastorm": str(options.petastorm),
    }
    if known:
        main["the rows that skip_existing leaves out"] = digest(known.column, known.hashes)
    details = listing.details | captured.digests
    return Fingerprint(main, details, digest(listing.sizes), captured, listing.is_recognizable)


def plan_of(fingerprint: Fingerprint, listing: Listing, base: Snapshot | None) -> dict[str, object]:
    """Return what a new build records for a later resume."""
    return {
        "format_version": _PLAN_VERSION,
        "fingerprint": fingerprint.main,
        "details": fingerprint.details,
        "slices": fingerprint.slices,
        "tasks": listing.sizes and len(listing.sizes),
        "base": base.number if base else 0,
    }


def find_earlier(folder: Folder, latest: Snapshot | None, fingerprint: Fingerprint) -> Earlier:
    """Return the same build if it is unfinished or has committed, or else what comes near it."""
    records, main = latest.builds if latest else [], digest(fingerprint.main)
    # A record without details is the first release's.
    committed = [r for r in records if r.fingerprint == str(fingerprint)] or [
        r for r in records if r.fingerprint == main
    ]
    unfinished: list[tuple[Unfinished, dict[str, Any]]] = []
    similar: list[dict[str, Any]] = []
    others: list[dict[str, Any]] = []
    for workspace in workspaces_in(folder):
        plan, settled = workspace.read_plan(), is_settled(workspace.id, latest)
        if plan is None:
            if settled:
                workspace.remove()  # a crash came while its folder was being deleted
            continue
        if "edit" in plan:
            continue
        wanted = {
            "format_version": _PLAN_VERSION,
            "fingerprint": fingerprint.main,
            "slices": fingerprint.slices,
        }
        if any(plan.get(key) != value for key, value in wanted.items()):
            others += [plan] if not settled and _holds_work(workspace, plan, records) else []
            continue
        base = _base_of(workspace, plan)
        is_same = plan.get("details", fingerprint.details) == fingerprint.details
        if ours := committed_snapshot(workspace, base):
            tidy_up(workspace, ours)
            if is_same:
                return Earlier(ours.builds[-1], doubts=_doubts(fingerprint, "details" in plan, done=True))
        elif settled:
            continue
        elif not is_same:
            similar += [plan] if _holds_work(workspace, plan, records) else []
        # If the same rows were committed after this build began, finishing it would add them twice.
        elif all(record in (base.builds if base else ()) for record in committed):
            unfinished.append((Unfinished(workspace, base), plan))

    lookalikes = [record for record in records if record.fingerprint.startswith(f"{main}-")]
    if unfinished:
        if len(unfinished) > 1:
            unfinished.sort(key=lambda pair: len(pair[0].workspace.receipts("write")))
        furthest, plan = unfinished[-1]
        doubts = _doubts(fingerprint, "details" in plan, done=False)
        # Unless it was a deliberate repeat, it may itself be a run that was to be compared with these.
        return Earlier(None, furthest, [] if committed else lookalikes, doubts)
    if committed:
        has_details = committed[-1].fingerprint == str(fingerprint)
        return Earlier(committed[-1], doubts=_doubts(fingerprint, has_details, done=True))
    if similar:
        changes = min((_changes(plan["details"], fingerprint.details) for plan in similar), key=len)
        doubt = (
            f"The unfinished build in {folder.url_of()!r} is not resumed, because the code or contents of "
            f"{' and '.join(changes)} have changed since. This build starts afresh, and `imgparquet vacuum` "
            "removes the other."
        )
        return Earlier(lookalikes=lookalikes, doubts=[doubt])
    if others and not fingerprint.is_recognizable:
        raise ConflictError(
            f"Cannot resume the unfinished build in {folder.url_of()!r}, because there is no telling whether an "
            "iterator holds the same rows. Leave resume out to start afresh; a list or a Source can be resumed."
        )
    if others and not lookalikes:
        changes = min((_changes(plan.get("fingerprint", {}), fingerprint.main) for plan in others), key=len)
        raise ConflictError(
            f"Cannot resume the unfinished build in {folder.url_of()!r}, because these have changed since: "
            f"{', '.join(changes) or 'the release of imgparquet'}. "
            "Undo the change, or leave resume out to start afresh."
        )
    return Earlier(lookalikes=lookalikes)


def committed_snapshot(workspace: Workspace, base: Snapshot | None) -> Snapshot | None:
    return next(
        (snapshot for snapshot in snapshots_after(workspace.folder, base) if snapshot.id == workspace.id),
        None,
    )


def _base_of(workspace: Workspace, plan: dict[str, Any]) -> Snapshot | None:
    return read_snapshot(workspace.folder, plan["base"]) if plan.get("base") else None


def _holds_work(workspace: Workspace, plan: dict[str, Any], records: Sequence[BuildRecord]) -> bool:
    """Whether starting afresh could waste anything: not if the build found no rows, or was done again."""
    main = digest(plan.get("fingerprint"))
    if repeats := [record for record in records if record.fingerprint.startswith(main)]:
        base = _base_of(workspace, plan)
        if any(record not in (base.builds if base else ()) for record in repeats):
            return False
    receipts = workspace.receipts("write").values()
    return not receipts or any(receipt.get("files", True) for receipt in receipts)


def _doubts(fingerprint: Fingerprint, has_details: bool, *, done: bool) -> list[str]:
    """Return what to say where a build matches as far as the fingerprint can tell, which is not all the way."""
    if not has_details and fingerprint.captured.has_objects:
        blind_spot = f"an earlier release recorded only part of {' and '.join(fingerprint.captured.digests)}"
    elif fingerprint.captured.unseen:
        blind_spot = f"it cannot look into {' or '.join(fingerprint.captured.unseen)}"
    else:
        return []
    return [
        f"resume=True cannot tell for certain that this is the build that {'committed' if done else 'was begun'} "
        f"earlier: {blind_spot}. It is taken to be the same. If anything there has changed, build without resume."
    ]


def _changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


def forget_damaged_work(workspace: Workspace, runner: Runner) -> None:
    """Drop the receipts of the tasks whose files are not as they wrote them, so that those run again."""
    written = {
        f"{stage}-{index}": Receipt.from_json(stored).files_in(workspace)
        for stage in ("write", "regroup")
        for index, stored in workspace.receipts(stage).items()
    }
    files = [file for task in written.values() for file in task]
    found = _checksums(workspace, [file.path for file in files], runner)
    lost = {file.path: file.checksum for file in files if found[file.path] != file.checksum}
    if not lost:
        return
    named = (entry.name for entry in own_entries(workspace.folder) if f"{workspace.id}-" in entry.name)
    if placed := list(named):
        # The commit has begun. Another process may be finishing it, so no file can be replaced any more.
        moved = set(_checksums(workspace, placed, runner).values())
        if damaged := [path for path, checksum in lost.items() if checksum not in moved]:
            raise not_whole(workspace, damaged, START_AFRESH)
        return
    tasks = [task for task in written if any(file.path in lost for file in written[task])]
    if any(task.startswith("write") for task in tasks):
        # What was regrouped goes first, since it may hold rows of those tasks.
        tasks = [task for task in written if task.startswith("regroup")] + tasks
    for task in tasks:
        workspace.drop_receipt(task)


def _checksums(workspace: Workspace, paths: list[str], runner: Runner) -> dict[str, str | None]:
    if not paths:
        return {}
    runner.check_visible([workspace.plan_file])
    found = runner.map(_checksum_if_there, workspace.folder.uncached(), paths, prefer_threads=True)
    return dict(zip(paths, found, strict=True))


def _checksum_if_there(folder: Folder, _index: int, path: str) -> str | None:
    with suppress(NotFoundError):
        if entry := folder.stat(path):
            return read_checksum(folder, path, entry.size)
    return None
