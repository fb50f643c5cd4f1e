"""An edit from start to end: what it will rewrite, running its tasks, and its commit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from imgparquet._build.known import distinct_rows
from imgparquet._build.task import Receipt
from imgparquet._dask.runner import Runner, is_process_local, progress_bar
from imgparquet._dask.tasks import Task
from imgparquet._edit.purge import Purge
from imgparquet._edit.rewrite import EditJob
from imgparquet._edit.values import Assignment
from imgparquet._format.commit import snapshots_after
from imgparquet._format.edits import Edit, commit_edit
from imgparquet._format.manifest import DataFile
from imgparquet._format.petastorm_metadata import check_readable
from imgparquet._format.snapshot import latest_snapshot
from imgparquet._format.workspace import Workspace, new_workspace
from imgparquet._read.dataset import Dataset, dataset_of
from imgparquet._read.views import View
from imgparquet._schema.roles import path_field
from imgparquet._schema.unischema import Unischema
from imgparquet.errors import ConflictError, ImgParquetError, NotFoundError, SchemaError

_HOW_TO_RESUME = "The dataset is as it was, and finished work is kept. To continue, make the same call again."


@dataclass(frozen=True)
class Proposal:
    """What an edit will do, worked out before anything is written. A dry run stops here."""

    name: str  # of the operation, as history lists it
    view: View
    rows: int  # that it deletes or changes
    task: Task | None = None
    parts: Mapping[int, Any] = field(default_factory=dict)  # by the number of the file that a task replaces
    removed: list[int] = field(default_factory=list)  # files that go without a task
    schema: Unischema | None = None  # these three, if they change
    added: list[str] | None = None
    partition_by: list[str] | None = None
    deleted_keys: bytes = b""
    purge: Purge | None = None

    @property
    def touched(self) -> list[int]:
        return sorted([*self.parts, *self.removed])

    @property
    def changes_nothing(self) -> bool:
        return not self.touched and self.schema is None and self.purge is None

    @property
    def replaced_bytes(self) -> int:
        """About how much it rewrites or removes."""
        base, total = self.view.snapshot, 0
        for index in self.touched:
            file, part = base.files[index], self.parts.get(index)
            changed = part.columns.keys() if isinstance(part, Assignment) else None
            if changed and changed <= set(base.added):
                total += sum(side.size for side in file.sides if changed & set(side.columns))
            else:
                total += file.size + sum(side.size for side in file.sides)
        return total

    @property
    def new_classes(self) -> dict[str, list[str]]:
        old, new = self.view.source.schema.fields, self.schema.fields if self.schema else {}
        grown = [field for name, field in new.items() if name in old and field.classes != old[name].classes]
        return {field.name: (field.classes or [])[len(old[field.name].classes or ()) :] for field in grown}

    def examples(self, count: int) -> list[Any]:
        """Return the paths of its first rows, or their numbers."""
        rows = self.view.rows.at(np.arange(min(count, len(self.view.rows))))
        if path := path_field(self.view.source.schema):
            return list(Dataset(View.whole(self.view.only_source)).select(path.name)[rows][path.name])
        return rows.tolist()

    def job(self, workspace: Workspace) -> EditJob:
        base = self.view.snapshot
        return EditJob(
            workspace,
            self.view,
            self.schema or self.view.source.schema,
            base.added if self.added is None else self.added,
            base.partition_by if self.partition_by is None else self.partition_by,
        )

    def edit(self, edit_id: str, written: Mapping[int, list[DataFile]]) -> Edit:
        base = self.view.snapshot
        return Edit(
            self.view.folder,
            edit_id,
            base,
            name=self.name,
            replaced={base.files.paths[index]: written.get(index, []) for index in self.touched},
            schema=self.schema,
            added=self.added,
            partition_by=self.partition_by,
            deleted_keys=self.deleted_keys,
        )

    def check(self) -> None:
        """Fail now if it could never commit."""
        if self.view.snapshot.petastorm and self.schema:
            keys = self.view.snapshot.partition_by if self.partition_by is None else self.partition_by
            check_readable(self.schema, keys)
        edit = self.edit("", {})
        if why := edit.conflict(snapshots_after(edit.folder, edit.base)):
            raise edit.refusal(why)

    def new_workspace(self, **plan: Any) -> Workspace:
        basics = {"edit": self.name, "tasks": len(self.parts), "base": self.view.snapshot.number}
        return new_workspace(self.view.folder, basics | plan)


def carry_out(proposal: Proposal, scheduler: Any, workers: int | None, progress: bool | None) -> Dataset:
    folder = proposal.view.folder
    with Runner(scheduler, workers) as runner:
        if proposal.changes_nothing:
            return dataset_of(folder, latest_snapshot(folder) or proposal.view.snapshot)
        proposal.check()
        workspace = proposal.new_workspace()
        with while_staging(proposal, workspace):
            job, receipts = proposal.job(workspace), {}
            if proposal.task:
                receipts = run_stage(runner, proposal.task, job, proposal.parts, {}, progress)
    return finish(proposal, workspace, {index: receipt.staged for index, receipt in receipts.items()})


def run_stage(
    runner: Runner,
    task: Task,
    job: EditJob,
    parts: Mapping[int, Any],
    done: Mapping[int, Receipt],
    progress: bool | None,
    *,
    only_copies: bool = True,
) -> dict[int, Receipt]:
    """Run a task for each part that is not `done`, and return all their receipts."""
    receipts = {index: done[index] for index in parts if index in done}
    if unwritten := {index: part for index, part in parts.items() if index not in done}:
        runner.check_visible([job.workspace.plan_file])
        with progress_bar(progress, "Writing", "files", total=len(unwritten)) as bar:

            def add(index: int, receipt: Receipt) -> None:
                receipts[index] = receipt
                bar.update()

            in_process = only_copies or is_process_local(job.workspace.folder)
            runner.run(task, job, unwritten, add, prefer_threads=in_process)
    return receipts


def finish(proposal: Proposal, workspace: Workspace, written: Mapping[int, list[DataFile]]) -> Dataset:
    commit = proposal.purge.commit if proposal.purge else commit_edit
    return dataset_of(workspace.folder, commit(proposal.edit(workspace.id, written)))


@contextmanager
def while_staging(proposal: Proposal, workspace: Workspace, *, resumable: bool = False) -> Iterator[None]:
    """A failed edit leaves nothing behind, unless it can be resumed and has finished some work."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        keep = resumable and not isinstance(error, SchemaError | ConflictError)
        with suppress(ImgParquetError):
            keep = keep and bool(workspace.receipts("write"))
            if not keep:
                workspace.remove()
        if isinstance(error, NotFoundError):  # another edit may have retired what this one reads
            proposal.check()
        if keep:
            error.add_note(_HOW_TO_RESUME)
        raise


def rows_by_file(view: View) -> dict[int, int]:
    """Return how many different rows of the view each file holds, by the file's number, if it holds any."""
    counts = np.zeros(len(view.source.counts) + 1, np.int64)
    for group in view.groups:
        counts[group + 1] = len(distinct_rows(view, group))
    in_file = np.diff(counts.cumsum()[view.snapshot.files.group_bounds]).tolist()
    return {index: rows for index, rows in enumerate(in_file) if rows}


def assignments_by_file(view: View, assignment: Assignment) -> dict[int, Assignment]:
    bounds = view.source.bounds[view.snapshot.files.group_bounds]
    holders = np.flatnonzero(np.diff(assignment.rows.searchsorted(bounds))).tolist()
    return {index: assignment.between(*bounds[index : index + 2].tolist()) for index in holders}
