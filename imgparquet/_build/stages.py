"""A started build's two stages, as the client sees them: write the slices, then regroup what needs it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from imgparquet._build.chunk import TOTAL
from imgparquet._build.inference import Observation, Seen, unify
from imgparquet._build.known import Known, same_keys_added
from imgparquet._build.regroup import (
    RegroupJob,
    Rewrite,
    check_partition_count,
    plan_files,
    regroup_files,
    rewrite_tasks,
)
from imgparquet._build.rejections import HELD_BY_THE_CLIENT, Rejections
from imgparquet._build.source import Listing
from imgparquet._build.task import Job, Key, Receipt, SpooledSlice, check_schema, write_slice
from imgparquet._dask.runner import Runner, is_process_local, progress_bar
from imgparquet._format.manifest import DataFile
from imgparquet._format.operations import WRITES, Append, Write
from imgparquet._format.records import BuildRecord
from imgparquet._format.snapshot import Snapshot
from imgparquet._format.workspace import Workspace
from imgparquet._images.raster import Revised
from imgparquet._schema.unischema import Unischema
from imgparquet._text import printable
from imgparquet.errors import SourceError, TooManyRejectedError

_PLACED_BY_THE_CLIENT = 256
_SPOOLED_AT_ONCE_BYTES = 32 * 2**20


class Tally:
    def __init__(self, job: Job, listing: Listing, max_rejected: float, bar: tqdm) -> None:
        self._job = job
        self._listing = listing
        self._max_rejected = max_rejected
        self._bar = bar
        self._receipts: dict[int, Receipt] = {}
        self.rejections = Rejections.of(listing.rejections)
        self.rejections.add(listing.stored_rejections)
        self._seen: Observation = {}
        self._keys: set[Key] = set()
        self._inputs = (
            None if listing.sizes is None else sum(listing.sizes) + len(self.rejections) + listing.filtered
        )
        self._check_rejections(self._inputs)

    def add(self, index: int, receipt: Receipt) -> None:
        """Count a receipt, and fail as soon as the build is sure to."""
        self._receipts[index] = replace(receipt, rejections=Rejections())
        self.rejections.add(receipt.rejections)
        self.rejections.holding(HELD_BY_THE_CLIENT, self._job.workspace)
        self._bar.update(inputs_of(self._listing, index, receipt))
        for staged, seen in receipt.files:
            self._seen = unify(self._seen, seen)
            self._keys.update(staged.keys)
        check_partition_count(self._job, len(self._keys))
        self._check_rejections(self._inputs)

    def finish(self) -> list[Receipt]:
        """Return the receipts in the order of their slices."""
        receipts = [self._receipts[index] for index in sorted(self._receipts)]
        self._check_rejections(
            self._inputs or len(self.rejections) + sum(r.rows + r.filtered for r in receipts)
        )
        return receipts

    def observation(self) -> Observation:
        # In the order of the slices, so that the schema does not depend on which task finished first.
        return reduce(unify, (seen for receipt in self.finish() for _, seen in receipt.files), {})

    def doubts(self) -> list[str]:
        """Return a note for each reason to doubt some rows."""
        examples: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for receipt in self.finish():
            for reason, (path, count) in receipt.doubts.items():
                examples.setdefault(reason, path)
                counts[reason] += count
        return [
            f"{reason.replace(TOTAL, f'{count:,}')}, such as one in {examples[reason]!r}."
            if TOTAL in reason
            else printable(f"{examples[reason]}{f' and {count - 1:,} more' if count > 1 else ''}: {reason}.")
            for reason, count in counts.items()
        ]

    def _check_rejections(self, inputs: int | None) -> None:
        limit = self._max_rejected
        if 0 < limit < 1:
            if inputs is None:
                return
            limit = round(limit * inputs, 6)
        if len(self.rejections) > limit:
            among = f" of {inputs:,}" if inputs else ""
            raise TooManyRejectedError(
                f"{len(self.rejections):,}{among} inputs were rejected, which is more than max_rejected="
                f"{self._max_rejected} allows, so nothing was committed.\n{self.rejections.commonest_reasons()}\n"
                "Mend the inputs, or raise max_rejected (--max-rejected) to build without them."
            )


def inputs_of(listing: Listing, index: int, receipt: Receipt) -> int:
    return (
        listing.sizes[index] if listing.sizes else receipt.rows + len(receipt.rejections) + receipt.filtered
    )


def write_slices(
    job: Job, listing: Listing, runner: Runner, *, max_rejected: float, progress: bool | None, light: bool
) -> Tally:
    """Run the write tasks that have no receipt yet. `light` work is too little to be worth other processes."""
    done = receipts_of(job.workspace, "write")
    total = sum(listing.sizes) if listing.sizes else None
    initial = sum(inputs_of(listing, index, receipt) for index, receipt in done.items())
    with progress_bar(progress, "Writing", "rows", total=total) as bar:
        tally = Tally(job, listing, max_rejected, bar)
        for index, receipt in done.items():
            tally.add(index, receipt)
        bar.initial = initial  # rows from before a resume must not count towards the rate
        unwritten = ((index, part) for index, part in enumerate(listing.slices) if index not in done)
        if listing.in_turn:
            for index, part in unwritten:
                tally.add(index, write_slice(job, index, part))
        else:
            runner.check_visible([job.workspace.plan_file, *listing.needs])
            in_process = light or any(map(is_process_local, [job.workspace.folder, *listing.needs]))
            runner.run(
                write_slice, job, _spool(job.workspace, unwritten), tally.add, prefer_threads=in_process
            )
    return tally


def finish(
    job: Job,
    listing: Listing,
    tally: Tally,
    runner: Runner,
    progress: bool | None,
    mode: str,
    base: Snapshot | None,
    fingerprint: str,
    known: Known | None,
) -> Write:
    """Run the second stage, and return what to commit."""
    receipts, rejections, seen = tally.finish(), tally.rejections, tally.observation()
    rows = sum(receipt.rows for receipt in receipts)
    filtered = listing.filtered + sum(receipt.filtered for receipt in receipts)
    if not rows and not known:
        job.workspace.remove()  # there is nothing to resume, so it must not stand in the way of a later build
        fates = f"{filtered:,} inputs were filtered out and {len(rejections):,} rejected"
        why = (
            f"{fates}.\n{rejections.commonest_reasons()}".strip()
            if filtered or rejections
            else "it is empty."
        )
        raise SourceError(f"The source gave no rows, so nothing was written: {why}")
    seen = seen or dict.fromkeys(job.blueprint.declared, Seen(""))  # nothing is new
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
    staged = _regroup(job, receipts, schema, runner, progress)
    change = WRITES[mode](
        folder=job.workspace.folder,
        id=job.workspace.id,
        base=base,
        schema=schema,
        partition_by=job.layout.partition_by,
        petastorm=job.petastorm,
        staged=staged,
        record=BuildRecord(
            job.workspace.id, fingerprint, rows, len(rejections), listing.ignored, filtered, notes
        ),
        rejections=rejections.as_file(job.workspace, runner),
        spread=partial(runner.map, prefer_threads=True) if len(staged) > _PLACED_BY_THE_CLIENT else None,
    )
    if isinstance(change, Append) and job.skip_by is not None:
        marks = {mark for receipt in receipts for mark in receipt.key_marks}
        return replace(change, clash=partial(same_keys_added, change.folder, base, job.skip_by, marks))
    return change


def _regroup(
    job: Job, receipts: list[Receipt], schema: Unischema, runner: Runner, progress: bool | None
) -> list[DataFile]:
    """Return the staged files to publish, each with one partition and the final schema."""
    planned = plan_files(job, receipts, schema)
    tasks = rewrite_tasks(planned)
    done = receipts_of(job.workspace, "regroup") if tasks else {}
    if unwritten := {index: task for index, task in enumerate(tasks) if index not in done}:
        with progress_bar(progress, "Regrouping", "tasks", total=len(unwritten)) as bar:

            def add(index: int, receipt: Receipt) -> None:
                done[index] = receipt
                bar.update()

            regroup_job = RegroupJob(job.workspace, schema, job.layout)
            runner.run(regroup_files, regroup_job, unwritten, add, prefer_threads=True)
    rewritten = (staged.file for index in sorted(done) for staged, _ in done[index].files)
    return [next(rewritten) if isinstance(entry, Rewrite) else entry for entry in planned]


def receipts_of(workspace: Workspace, stage: str) -> dict[int, Receipt]:
    return {index: Receipt.from_json(stored) for index, stored in workspace.receipts(stage).items()}


def _spool(workspace: Workspace, slices: Iterable[tuple[int, Any]]) -> dict[int, Any]:
    """Move tables to storage, so that neither the task graph nor the scheduler holds them."""

    def spool_one(numbered: tuple[int, Any]) -> tuple[int, Any]:
        index, part = numbered
        if not isinstance(part, pa.Table):
            return index, part
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, part.schema) as writer:
            writer.write_table(part)
        name = workspace.name(f"slice-{index}.arrow")
        workspace.folder.write(name, sink.getvalue().to_pybytes())
        return index, SpooledSlice(name)

    parts: dict[int, Any] = {}
    waiting, waiting_bytes = [], 0
    for index, part in slices:
        waiting.append((index, part))
        waiting_bytes += part.nbytes if isinstance(part, pa.Table) else 0
        if waiting_bytes >= _SPOOLED_AT_ONCE_BYTES:
            parts.update(workspace.folder.each(spool_one, waiting))
            waiting, waiting_bytes = [], 0
    return parts | dict(workspace.folder.each(spool_one, waiting))
