"""A started build's stages: write the slices, regroup what needs it, and say what to commit."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from imgparquet._build.listing import Listing
from imgparquet._build.regroup import RegroupJob, Rewrite, plan_files, rewrite_files, rewrite_tasks
from imgparquet._build.tally import Tally, inputs_of
from imgparquet._build.task import Job, Receipt, SpooledSlice, write_slice
from imgparquet._dask.runner import Runner, is_process_local, progress_bar
from imgparquet._format.manifest import DataFile
from imgparquet._format.workspace import Workspace
from imgparquet._schema.unischema import Unischema

_SPOOLED_AT_ONCE_BYTES = 32 * 2**20


def write_slices(
    job: Job, listing: Listing, runner: Runner, *, max_rejected: float, progress: bool | None, light: bool
) -> Tally:
    """Run the write tasks that have no receipt yet. `light` work is too little to be worth other processes."""
    done = _receipts(job.build, "write")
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
            runner.check_visible([job.build.plan_file, *listing.needs])
            in_process = light or any(map(is_process_local, [job.build.folder, *listing.needs]))
            runner.run(write_slice, job, _spool(job.build, unwritten), tally.add, prefer_threads=in_process)
    return tally


def finish_files(
    job: Job, receipts: list[Receipt], schema: Unischema, runner: Runner, progress: bool | None
) -> list[DataFile]:
    """Return the staged files to publish, each with one partition and the final schema."""
    planned = plan_files(job, receipts, schema)
    tasks = rewrite_tasks(planned)
    done = _receipts(job.build, "regroup") if tasks else {}
    if unwritten := {index: task for index, task in enumerate(tasks) if index not in done}:
        with progress_bar(progress, "Regrouping", "tasks", total=len(unwritten)) as bar:

            def add(index: int, receipt: Receipt) -> None:
                done[index] = receipt
                bar.update()

            regroup_job = RegroupJob(job.build, schema, job.layout)
            runner.run(rewrite_files, regroup_job, unwritten, add, prefer_threads=True)
    rewritten = (staged.file for index in sorted(done) for staged, _ in done[index].files)
    return [next(rewritten) if isinstance(entry, Rewrite) else entry for entry in planned]


def _receipts(build: Workspace, stage: str) -> dict[int, Receipt]:
    return {index: Receipt.from_json(stored) for index, stored in build.receipts(stage).items()}


def _spool(build: Workspace, slices: Iterable[tuple[int, Any]]) -> dict[int, Any]:
    """Move tables to storage, so that neither the task graph nor the scheduler holds them."""

    def spool_one(numbered: tuple[int, Any]) -> tuple[int, Any]:
        index, part = numbered
        if not isinstance(part, pa.Table):
            return index, part
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, part.schema) as writer:
            writer.write_table(part)
        name = build.name(f"slice-{index}.arrow")
        build.folder.write(name, sink.getvalue().to_pybytes())
        return index, SpooledSlice(name)

    parts: dict[int, Any] = {}
    waiting, waiting_bytes = [], 0
    for index, part in slices:
        waiting.append((index, part))
        waiting_bytes += part.nbytes if isinstance(part, pa.Table) else 0
        if waiting_bytes >= _SPOOLED_AT_ONCE_BYTES:
            parts.update(build.folder.each(spool_one, waiting))
            waiting, waiting_bytes = [], 0
    return parts | dict(build.folder.each(spool_one, waiting))
