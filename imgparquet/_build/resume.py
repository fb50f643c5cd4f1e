"""Finding the build that `resume=True` continues."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from imgparquet._build.listing import Listing
from imgparquet._build.options import WriteOptions
from imgparquet._build.steps import Step
from imgparquet._digests.captured import Captured
from imgparquet._digests.fingerprint import digest
from imgparquet._format.commit import snapshots_after, tidy_up
from imgparquet._format.snapshot import BuildRecord, Snapshot, read_snapshot
from imgparquet._format.workspace import Workspace, is_settled, workspaces_in
from imgparquet._fs.folder import Folder
from imgparquet.errors import ConflictError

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
    build: Workspace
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
    listing: Listing, steps: Sequence[Step], options: WriteOptions, captured: Captured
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
    for build in workspaces_in(folder):
        plan, settled = build.read_plan(), is_settled(build.id, latest)
        if plan is None:
            if settled:
                build.remove()  # a crash came while its folder was being deleted
            continue
        wanted = {
            "format_version": _PLAN_VERSION,
            "fingerprint": fingerprint.main,
            "slices": fingerprint.slices,
        }
        if any(plan.get(key) != value for key, value in wanted.items()):
            others += [plan] if not settled and _holds_work(build, plan, records) else []
            continue
        base = _base_of(build, plan)
        is_same = plan.get("details", fingerprint.details) == fingerprint.details
        if ours := committed_snapshot(build, base):
            tidy_up(build, ours)
            if is_same:
                return Earlier(ours.builds[-1], doubts=_doubts(fingerprint, "details" in plan, done=True))
        elif settled:
            continue
        elif not is_same:
            similar += [plan] if _holds_work(build, plan, records) else []
        # If the same rows were committed after this build began, finishing it would add them twice.
        elif all(record in (base.builds if base else ()) for record in committed):
            unfinished.append((Unfinished(build, base), plan))

    lookalikes = [record for record in records if record.fingerprint.startswith(f"{main}-")]
    if unfinished:
        if len(unfinished) > 1:
            unfinished.sort(key=lambda pair: len(pair[0].build.receipts("write")))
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


def committed_snapshot(build: Workspace, base: Snapshot | None) -> Snapshot | None:
    return next(
        (snapshot for snapshot in snapshots_after(build.folder, base) if snapshot.id == build.id), None
    )


def _base_of(build: Workspace, plan: dict[str, Any]) -> Snapshot | None:
    return read_snapshot(build.folder, plan["base"]) if plan.get("base") else None


def _holds_work(build: Workspace, plan: dict[str, Any], records: Sequence[BuildRecord]) -> bool:
    """Whether starting afresh could waste anything: not if the build found no rows, or was done again."""
    main = digest(plan.get("fingerprint"))
    if repeats := [record for record in records if record.fingerprint.startswith(main)]:
        base = _base_of(build, plan)
        if any(record not in (base.builds if base else ()) for record in repeats):
            return False
    receipts = build.receipts("write").values()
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
