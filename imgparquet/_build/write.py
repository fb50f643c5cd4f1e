"""`write_dataset`: plan a build, run it, and commit it."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from imgparquet._build.chunk import Rejection
from imgparquet._build.destination import (
    blueprint_for,
    check_mode,
    declared_fields,
    inherited,
    inspect_destination,
)
from imgparquet._build.failure import while_committing, while_staging
from imgparquet._build.listing import Listing, Request
from imgparquet._build.lost_originals import lost_originals
from imgparquet._build.options import DEFAULT_MAX_REJECTED, DEFAULT_ROW_GROUP_MB, WriteOptions, write_options
from imgparquet._build.resume import Earlier, Fingerprint, Unfinished, find_earlier, fingerprint_of, plan_of
from imgparquet._build.rows import as_source
from imgparquet._build.source import Source, holders_in, list_inputs, parts_of, request_for
from imgparquet._build.split_guard import check_shared_files
from imgparquet._build.stages import finish_files, write_slices
from imgparquet._build.staging import Layout
from imgparquet._build.steps import has_map, join_pipeline
from imgparquet._build.tally import Tally, commonest_reasons
from imgparquet._build.task import Job, check_schema, write_slice
from imgparquet._build.verify import forget_damaged_work
from imgparquet._dask.runner import Runner
from imgparquet._digests.captured import capturing
from imgparquet._format.commit import commit, tidy_up
from imgparquet._format.operations import WRITES, Write
from imgparquet._format.petastorm_metadata import check_readable
from imgparquet._format.snapshot import BuildRecord, Snapshot, latest_snapshot
from imgparquet._format.workspace import new_workspace
from imgparquet._fs.folder import Folder, StorageOptions, Url, open_folder
from imgparquet._images.raster import Revised
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._text import counted
from imgparquet.errors import (
    ImgParquetError,
    ImgParquetWarning,
    SchemaError,
    SourceError,
)

if TYPE_CHECKING:
    from dask.bag import Bag

    from imgparquet._read.dataset import Dataset


@dataclass(frozen=True)
class Outcome:
    snapshot: Snapshot
    record: BuildRecord
    rejections: list[Rejection]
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


def write_dataset(
    source: "Source | Bag | Iterable[Mapping[str, Any]]",
    url: Url,
    schema: Unischema | Sequence[UnischemaField] | None = None,
    *,
    mode: str = "create",
    partition_by: str | Sequence[str] | None = None,
    num_files: int | None = None,
    row_group_mb: float = DEFAULT_ROW_GROUP_MB,
    compression: str | None = None,
    resume: bool = False,
    max_rejected: float = DEFAULT_MAX_REJECTED,
    petastorm: bool = False,
    scheduler: Any = None,
    workers: int | None = None,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> "Dataset":
    """Write rows as a Parquet dataset, whole or not at all, and return it.

    Args:
        source: A Source, a Dask bag of dicts, or an iterable of dicts.
        url: The dataset's folder, on any fsspec filesystem.
        schema: A Unischema, which rows must match key for key; or some fields, with the rest inferred.
        mode: "create", "append" (which creates if need be) or "overwrite".
        partition_by: Columns whose values become `key=value` folders.
        num_files: How many slices to cut the input into. Each is one task and, unpartitioned, one file.
        row_group_mb: The size of a row group before compression.
        compression: "zstd", "lz4", "snappy", "gzip" or "brotli". Compressed arrays lose direct access.
        resume: Continue the same build if it is unfinished, and only warn if it has committed.
        max_rejected: How many inputs may be rejected: a count, or a fraction below 1.
        petastorm: Also write the metadata that Petastorm reads.
        scheduler: "processes", "threads", "sync", a `distributed.Client` or a scheduler's address.
            The default is the active Client, or else all local cores.
        workers: How many local processes or threads to use.
        progress: Whether to show a bar. By default it shows in a terminal or a notebook.
        storage_options: For the destination's filesystem.
    """
    from imgparquet._read.dataset import dataset_of

    options = write_options(
        schema,
        mode=mode,
        partition_by=partition_by,
        num_files=num_files,
        row_group_mb=row_group_mb,
        compression=compression,
        resume=resume,
        max_rejected=max_rejected,
        petastorm=petastorm,
    )
    rows, folder = as_source(source), open_folder(url, storage_options)
    with Runner(scheduler, workers) as runner:
        outcome = run_build(rows, folder, options, runner, progress)
    if outcome.was_committed:
        message = (
            f"Nothing was written: resume=True found this build of {counted(outcome.record.rows, 'row')} already "
            f"committed in {folder.url_of()!r}. Files that your own code reads are not compared; "
            "if those have changed, leave resume out."
        )
        warnings.warn(message, ImgParquetWarning, stacklevel=2)
    for note in outcome.record.notes:
        warnings.warn(note, ImgParquetWarning, stacklevel=2)
    if outcome.rejections:
        count, reasons = counted(len(outcome.rejections), "input"), commonest_reasons(outcome.rejections)
        message = f"Rejected {count}; Dataset.rejected() lists them all.\n{reasons}"
        warnings.warn(message, ImgParquetWarning, stacklevel=2)
    return dataset_of(folder, outcome.snapshot)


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
    with capturing(holders_in(source)) as captured:
        with runner.preparing(write_slice) if origin.lists_many_files else nullcontext():
            listing = list_inputs(source, request)
        fingerprint = fingerprint_of(listing, steps, options, captured)
        earlier = find_earlier(folder, latest, fingerprint) if options.resume else Earlier()
        _warn(earlier.doubts)
        if earlier.committed:
            return _nothing_to_do(folder, earlier.committed)
        base = earlier.unfinished.base if earlier.unfinished else latest
        if not (earlier.lookalikes and options.mode == "create"):  # that waits for the rows
            check_mode(folder, base, options)
        attempt = _Attempt(source, folder, existed, base, request, listing, fingerprint, earlier.unfinished)
        change = _stage(attempt, inherited(base, options), runner, progress)

    if earlier.lookalikes and latest:
        from imgparquet._build.repeats import build_with_same_rows

        same = build_with_same_rows(change, latest, earlier.lookalikes)
        if same:
            change.workspace.remove()
            return _nothing_to_do(folder, same)
        if options.mode == "create":
            change.workspace.remove()
            check_mode(folder, latest, options)
    with while_committing():
        snapshot = commit(change)
    try:
        tidy_up(change.workspace, snapshot)
    except ImgParquetError as error:
        _warn([f"The build is committed, but tidying up failed; `imgparquet vacuum` finishes that. {error}"])
    if options.resume and snapshot.operation == "append":
        _warn(_repeats(source, listing, folder, snapshot))
    return Outcome(snapshot, change.record, [Rejection(*pair) for pair in change.rejections])


def _stage(attempt: _Attempt, options: WriteOptions, runner: Runner, progress: bool | None) -> Write:
    """Write all that a commit needs."""
    source, folder, base, listing = attempt.source, attempt.folder, attempt.base, attempt.listing
    origin, steps = parts_of(source)
    appending = options.mode == "append" and base is not None and base.schema is not None
    declared = declared_fields(options)
    numbered = {name: field.classes for name, field in declared.items() if field.classes}
    pipeline, hints = join_pipeline(listing, steps, numbered)
    blueprint = replace(blueprint_for(options, hints, appending=appending), appending=appending)
    layout = Layout(options.partition_by or [], options.row_group_bytes, options.compression)
    # Said early, so that an overwrite in place can still be stopped. After a map, only the rows can tell.
    if not has_map(steps):
        carried = {name: hint.field for name, hint in hints.items() if hint.field}
        _warn(lost_originals(source, carried | declared, declared, appending=appending), depth=1)
    if attempt.unfinished:
        build = attempt.unfinished.build
        forget_damaged_work(build, runner)
    else:
        build = new_workspace(folder, plan_of(attempt.fingerprint, listing, base))
    grouped = listing.grouped and list(attempt.request.group_by) == layout.partition_by
    job = Job(build, pipeline, blueprint, layout, grouped, options.petastorm)

    with (
        while_staging(build, base, resuming=options.resume, folder_is_new=not attempt.folder_existed),
        origin.explaining_errors(),
        _while_appending(folder) if appending else nullcontext(),
    ):
        light = listing.in_memory and not attempt.request.has_functions
        tally = write_slices(
            job, listing, runner, max_rejected=options.max_rejected, progress=progress, light=light
        )
        change = _change_from(
            job, listing, tally, runner, progress, options.mode, base, str(attempt.fingerprint)
        )
        if has_map(steps):
            _warn(lost_originals(source, change.schema.fields, declared, appending=appending), depth=1)
    return change


def _nothing_to_do(folder: Folder, record: BuildRecord) -> Outcome:
    latest = latest_snapshot(folder)
    assert latest is not None
    return Outcome(latest, record, [], was_committed=True)


def _repeats(source: Source, listing: Listing, folder: Folder, snapshot: Snapshot) -> list[str]:
    from imgparquet._build.repeats import note_on_repeats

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


def _change_from(
    job: Job,
    listing: Listing,
    tally: Tally,
    runner: Runner,
    progress: bool | None,
    mode: str,
    base: Snapshot | None,
    fingerprint: str,
) -> Write:
    receipts, rejections, seen = tally.finish(), tally.rejections(), tally.observation()
    rows, filtered = sum(receipt.rows for receipt in receipts), sum(receipt.filtered for receipt in receipts)
    if not rows:
        job.build.remove()  # there is nothing to resume, so it must not stand in the way of a later build
        fates = f"{filtered:,} inputs were filtered out and {len(rejections):,} rejected"
        why = (
            f"{fates}.\n{commonest_reasons(rejections)}".strip() if filtered or rejections else "it is empty."
        )
        raise SourceError(f"The source gave no rows, so nothing was written: {why}")
    schema = job.blueprint.schema(seen)
    check_schema(schema, job, seen)
    notes = listing.notes + [
        f"A function changed values of {name!r}, so the source's class names were not kept. "
        "To name the classes, declare the field with classes=[...]."
        for name, column in seen.items()
        if column.relabelled and not schema.fields[name].classes
    ]
    notes += tally.doubts() + [
        f"Some files of {name!r} need corrected decoding, which this dataset was not created with, so rewritten "
        "copies were stored: full-size, but without all of their metadata and unused bands. "
        "To store the files themselves, build the whole dataset again."
        for name, column in seen.items()
        if column.revised == Revised.LAYOUT and job.blueprint.appending
    ]
    return WRITES[mode](
        folder=job.build.folder,
        id=job.build.id,
        base=base,
        schema=schema,
        partition_by=job.layout.partition_by,
        petastorm=job.petastorm,
        staged=finish_files(job, receipts, schema, runner, progress),
        record=BuildRecord(
            job.build.id, fingerprint, rows, len(rejections), listing.ignored, filtered, notes
        ),
        rejections=list(rejections),
    )
