"""A build from start to end: look at the destination, list, run the stages, commit, and clear up after a failure."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace

from imgparquet._build.known import Known, known_to
from imgparquet._build.plan import (
    WriteOptions,
    blueprint_for,
    check_mode,
    check_shared_files,
    declared_fields,
    inherited,
    inspect_destination,
    lost_originals,
)
from imgparquet._build.rejections import Rejections
from imgparquet._build.repeats import build_with_same_rows, note_on_repeats
from imgparquet._build.resume import (
    Earlier,
    Fingerprint,
    Unfinished,
    committed_snapshot,
    find_earlier,
    fingerprint_of,
    forget_damaged_work,
    plan_of,
)
from imgparquet._build.scratch import scratch_in
from imgparquet._build.source import Listing, Request, Source, holders_in, list_inputs, parts_of, request_for
from imgparquet._build.stages import finish, write_slices
from imgparquet._build.steps import has_map, join_pipeline
from imgparquet._build.task import FileLayout, Job, build_is_gone, write_slice
from imgparquet._dask.runner import Runner
from imgparquet._digests.captured import capturing
from imgparquet._format.commit import commit, tidy_up
from imgparquet._format.operations import START_AFRESH, Write
from imgparquet._format.petastorm_metadata import check_readable
from imgparquet._format.records import BuildRecord
from imgparquet._format.snapshot import Snapshot, latest_snapshot
from imgparquet._format.workspace import Workspace, new_workspace
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet.errors import (
    ConflictError,
    ImgParquetError,
    ImgParquetWarning,
    NotFoundError,
    SchemaError,
)

_HOW_TO_RESUME = "Finished work is kept. To continue, run the same build with resume=True (--resume)."


@dataclass(frozen=True)
class Outcome:
    snapshot: Snapshot
    record: BuildRecord
    rejections: Rejections
    was_committed: bool = False  # by an earlier call


@dataclass(frozen=True)
class _Attempt:
    source: Source
    folder: Folder
    folder_existed: bool
    base: Snapshot | None
    request: Request
    listing: Listing
    fingerprint: Fingerprint
    unfinished: Unfinished | None
    known: Known | None


def run_build(
    source: Source, folder: Folder, options: WriteOptions, runner: Runner, progress: bool | None
) -> Outcome:
    existed = folder.stat() is not None
    latest = inspect_destination(folder)
    _warn(check_shared_files(folder, latest, options.mode))
    if not options.resume:
        check_mode(folder, latest, options)
    if options.petastorm and options.schema:
        check_readable(
            options.schema, [name for name in options.partition_by or () if name in options.schema.fields]
        )

    origin, steps = parts_of(source)
    keys = options.partition_by or (latest.partition_by if latest and options.mode == "append" else [])
    request = request_for(steps, options.num_files, keys)
    known = None
    if options.skip_by is not None and latest and latest.schema:
        known = known_to(folder, latest, options.skip_by, steps)
        request = replace(request, known=known.before_functions())
    with (
        capturing(holders_in(source)) as captured,
        scratch_in(folder, runner, progress, is_new=not existed) as scratch,
    ):
        with runner.preparing(write_slice) if origin.lists_many_files else nullcontext():
            listing = list_inputs(source, replace(request, scratch=scratch))
        listing = _without_old_rejections(listing, known) if known else listing
        has_no_rows = listing.sizes is not None and not sum(listing.sizes)
        if known and has_no_rows and not (listing.rejections or listing.stored_rejections):
            record = BuildRecord("", "", 0, 0, listing.ignored, listing.filtered, listing.notes)
            return _nothing_new(folder, record)
        fingerprint = fingerprint_of(listing, steps, options, captured, known)
        earlier = find_earlier(folder, latest, fingerprint) if options.resume else Earlier()
        _warn(earlier.doubts)
        if earlier.committed:
            return _nothing_to_do(folder, earlier.committed)
        base = earlier.unfinished.base if earlier.unfinished else latest
        if not (earlier.lookalikes and options.mode == "create"):  # that waits for the rows
            check_mode(folder, base, options)
        attempt = _Attempt(
            source, folder, existed, base, request, listing, fingerprint, earlier.unfinished, known
        )
        change, rejections = _stage(attempt, inherited(base, options), runner, progress)

    if not change.staged and not change.rejections:
        change.workspace.remove()
        return _nothing_new(folder, change.record)
    if earlier.lookalikes and latest and not known:
        same = build_with_same_rows(change, latest, earlier.lookalikes)
        if same:
            change.workspace.remove()
            return _nothing_to_do(folder, same)
        if options.mode == "create":
            change.workspace.remove()
            check_mode(folder, latest, options)
    with _while_committing():
        snapshot = commit(change)
    try:
        tidy_up(change.workspace, snapshot)
    except ImgParquetError as error:
        _warn([f"The build is committed, but tidying up failed; `imgparquet vacuum` finishes that. {error}"])
    if options.resume and not known and snapshot.operation == "append":
        _warn(_repeats(source, listing, folder, snapshot))
    return Outcome(snapshot, change.record, rejections)


def _stage(
    attempt: _Attempt, options: WriteOptions, runner: Runner, progress: bool | None
) -> tuple[Write, Rejections]:
    """Write all that a commit needs."""
    source, folder, base, listing = attempt.source, attempt.folder, attempt.base, attempt.listing
    origin, steps = parts_of(source)
    appending = options.mode == "append" and base is not None and base.schema is not None
    declared = declared_fields(options)
    numbered = {name: field.classes for name, field in declared.items() if field.classes}
    pipeline, hints = join_pipeline(listing.read, listing.hints, steps, numbered)
    if attempt.known:
        pipeline.steps.append(attempt.known.as_last_step(listed_paths_were_skipped=listing.filtered > 0))
    added, optional = (base.added, base.optional) if base and appending else ([], [])
    blueprint = replace(
        blueprint_for(options, hints, appending=appending), appending=appending, optional=optional
    )
    layout = FileLayout(options.partition_by or [], options.row_group_bytes, options.compression, added)
    # Said early, so that an overwrite in place can still be stopped. After a map, only the rows can tell.
    if not has_map(steps):
        carried = {name: hint.field for name, hint in hints.items() if hint.field}
        _warn(lost_originals(source, carried | declared, declared, appending=appending), depth=1)
    if attempt.unfinished:
        workspace = attempt.unfinished.workspace
        forget_damaged_work(workspace, runner)
    else:
        workspace = new_workspace(folder, plan_of(attempt.fingerprint, listing, base))
    grouped = listing.grouped and list(attempt.request.group_by) == layout.partition_by
    known = attempt.known and attempt.known.without_keys()
    job = Job(
        workspace,
        pipeline,
        blueprint,
        layout,
        grouped,
        options.petastorm,
        options.skip_by,
        listing.stamps_in,
        known,
    )

    with (
        _while_staging(workspace, base, resuming=options.resume, folder_is_new=not attempt.folder_existed),
        origin.explaining_errors(),
        _while_appending(folder) if appending else nullcontext(),
    ):
        light = listing.in_memory and not attempt.request.has_functions
        tally = write_slices(
            job, listing, runner, max_rejected=options.max_rejected, progress=progress, light=light
        )
        change = finish(
            job, listing, tally, runner, progress, options.mode, base, str(attempt.fingerprint), attempt.known
        )
        if has_map(steps):
            _warn(lost_originals(source, change.schema.fields, declared, appending=appending), depth=1)
    return change, tally.rejections


def _nothing_to_do(folder: Folder, record: BuildRecord) -> Outcome:
    latest = latest_snapshot(folder)
    assert latest is not None
    return Outcome(latest, record, Rejections(), was_committed=True)


def _nothing_new(folder: Folder, record: BuildRecord) -> Outcome:
    return replace(_nothing_to_do(folder, record), was_committed=False)


def _without_old_rejections(listing: Listing, known: Known) -> Listing:
    """What a listing rejects again, for the reason that it did before, is not news."""
    new = [each for each in listing.rejections if not known.is_on_record(each, None)]
    return replace(listing, rejections=new, filtered=listing.filtered + len(listing.rejections) - len(new))


def _repeats(source: Source, listing: Listing, folder: Folder, snapshot: Snapshot) -> list[str]:
    try:
        note = note_on_repeats(folder, snapshot, values_may_vary=has_map(parts_of(source)[1]))
    except ImgParquetError as error:
        note = f"The build is committed, but could not be checked for rows that it repeats. {error}"
    if not note and not listing.is_recognizable:
        note = (
            "resume=True cannot tell one iterator from another, so its rows were appended, as they will be "
            "on every run. Pass a list or a Source instead."
        )
    return [note] if note else []


def _warn(messages: Iterable[str], *, depth: int = 0) -> None:
    """Warn at the call of `write_dataset`, from `depth` calls below `run_build`."""
    for message in messages:
        warnings.warn(message, ImgParquetWarning, stacklevel=4 + depth)


@contextmanager
def _while_appending(folder: Folder) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        error.add_note(
            f"An append cannot change the schema of {folder.url_of()!r}. "
            "Use the labels, size and color that it was built with, or build a new dataset."
        )
        raise


@contextmanager
def _while_staging(
    workspace: Workspace, base: Snapshot | None, *, resuming: bool, folder_is_new: bool
) -> Iterator[None]:
    """A failed build leaves nothing after bad input, and its finished work after a fault or Ctrl-C."""
    try:
        yield
    except Exception as error:
        is_fault = any(isinstance(cause, OSError | MemoryError) for cause in (error, error.__cause__))
        # Someone who asked to resume keeps their work, unless the rows themselves can never be committed.
        keep = is_fault or (resuming and not isinstance(error, SchemaError))
        vanished = committed = False
        with suppress(ImgParquetError):
            vanished = workspace.plan_file.stat() is None
            keep = keep and not vanished and bool(workspace.receipts("write"))
            committed = not keep and committed_snapshot(workspace, base) is not None
            if not keep and not committed:
                workspace.remove()
                for name in (METADATA, "") if folder_is_new else (METADATA,):
                    workspace.folder.remove_if_empty(name)
        if committed:
            raise ConflictError(
                f"Another process resumed this build of {workspace.folder.url_of()!r} and has committed it. "
                "All its rows are there, so there is nothing left to do."
            ) from error
        if vanished and is_fault:
            raise build_is_gone(workspace) from error
        if keep:
            error.add_note(_HOW_TO_RESUME)
        raise
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(_HOW_TO_RESUME)
        raise


@contextmanager
def _while_committing() -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        error.add_note(f"A file of this build was deleted, so it cannot commit. {START_AFRESH}")
        raise
    except (OSError, KeyboardInterrupt) as error:
        error.add_note(f"The build may or may not have committed. {_HOW_TO_RESUME}")
        raise
