"""`add_columns` and `drop_columns`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from imgparquet._build.inference import unify
from imgparquet._build.resume import forget_damaged_work
from imgparquet._build.source import column_names
from imgparquet._build.stages import receipts_of
from imgparquet._build.task import Receipt
from imgparquet._check import whole_number
from imgparquet._dask.runner import Runner
from imgparquet._digests.captured import Captured, capturing
from imgparquet._digests.fingerprint import digest, function_digest
from imgparquet._edit.new_cells import (
    FunctionJob,
    compute_values,
    new_fields,
    settle_values,
    write_values,
)
from imgparquet._edit.proposal import (
    Proposal,
    assignments_by_file,
    carry_out,
    finish,
    rows_by_file,
    run_stage,
    while_staging,
)
from imgparquet._edit.rewrite import copy_file, with_side
from imgparquet._edit.target import editable_view
from imgparquet._edit.values import no_type, values_for_new_columns
from imgparquet._format.manifest import DataFile
from imgparquet._format.snapshot import latest_snapshot
from imgparquet._format.workspace import Workspace, is_settled, workspaces_in
from imgparquet._read.dataset import Dataset
from imgparquet._read.views import View
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._text import some_of
from imgparquet.errors import ColumnError, ImgParquetWarning, OptionError, SchemaError


def add_columns(
    ds: Dataset,
    values: Any,
    *,
    on: str | None = None,
    batch_size: int = 256,
    scheduler: Any = None,
    workers: int | None = None,
    progress: bool | None = None,
) -> Dataset:
    """Add columns without rewriting the data files, and return the whole dataset with them.

    `values` maps each new column to one value, or to one for each row of `ds`. With `on`, it is a table as `join`
    takes. It may also be a function from a batch of `ds` to a dict of arrays. Dask runs that, and after a
    failure the same call continues where it stopped. Rows that get no value get null.
    """
    view, batch_size = editable_view(ds, "add_columns"), whole_number("batch_size", batch_size, 1)
    with Runner(scheduler, workers) as runner:
        if callable(values) and on is None:
            return _add_computed(view, values, batch_size, runner, progress)
        assignment, fields = values_for_new_columns(ds, values, on)
        parts = assignments_by_file(view, assignment)
        proposal = _with_fields(Proposal("add_columns", view, len(assignment.rows), parts=parts), fields)
        proposal.check()
        workspace = proposal.new_workspace()
        with while_staging(proposal, workspace):
            receipts = run_stage(runner, write_values, proposal.job(workspace), parts, {}, progress)
            written = _settled(proposal, workspace, receipts, fields, runner, progress)
    return finish(proposal, workspace, written)


def drop_columns(
    ds: Dataset,
    names: str | Sequence[str],
    *,
    scheduler: Any = None,
    workers: int | None = None,
    progress: bool | None = None,
) -> Dataset:
    """Drop columns, and return the dataset without them. Those that the data files hold make it rewrite them all."""
    return carry_out(propose_drop(ds, names), scheduler, workers, progress)


def propose_drop(ds: Dataset, names: str | Sequence[str]) -> Proposal:
    view, dropped = editable_view(ds, "drop_columns"), column_names(names, "drop_columns")
    base, schema = view.snapshot, view.source.schema
    if unknown := [name for name in dropped if name not in schema.fields]:
        raise ColumnError(
            f"There is no column {unknown[0]!r} to drop. The columns are {some_of(schema.fields, 20)}."
        )
    if sum(rows_by_file(view).values()) < base.rows:
        raise OptionError(
            "drop_columns takes a column out of every row, so it needs the whole dataset, and not a view of "
            f"{len(view.rows):,} of its {base.rows:,} rows."
        )
    kept = [field for field in schema.fields.values() if field.name not in dropped]
    if all(field.name in (*base.partition_by, *base.added) for field in kept):
        advice = "Keep one."
        if set(base.added) - set(dropped):
            advice = "Compact the dataset first, so that they hold its added columns."
        raise SchemaError(f"Dropping {some_of(dropped)} would leave the data files no column. {advice}")
    rewrites = any(name not in base.added for name in dropped)
    partition_by = [name for name in base.partition_by if name not in dropped]
    return Proposal(
        "drop_columns",
        view,
        base.rows,
        copy_file,
        dict.fromkeys(range(len(base.files)) if rewrites else ()),
        schema=Unischema(schema.name, kept),
        added=[name for name in base.added if name not in dropped],
        partition_by=None if partition_by == base.partition_by else partition_by,
    )


def _add_computed(
    view: View, function: Callable[..., Any], batch_size: int, runner: Runner, progress: bool | None
) -> Dataset:
    counts = rows_by_file(view)
    if not counts:
        raise OptionError(
            "add_columns has no row to call the function on, so it cannot tell the new columns."
        )
    # Until the function has run, any change of the schema will do to find what stands in the way.
    unknown = UnischemaField(f"column_{view.snapshot.id}", bool, (), nullable=True)
    proposal = Proposal("add_columns", view, sum(counts.values()), parts=dict.fromkeys(counts))
    trial = _with_fields(proposal, [unknown])
    trial.check()
    with capturing({"the function": function}) as captured:
        workspace = _workspace_for(proposal, function, batch_size, captured, runner)
        with while_staging(trial, workspace, resumable=True):
            job = FunctionJob(**vars(proposal.job(workspace)), function=function, batch_size=batch_size)
            done = receipts_of(workspace, "write")
            receipts = run_stage(
                runner, compute_values, job, proposal.parts, done, progress, only_copies=False
            )
            seen = reduce(unify, (own for index in sorted(receipts) for _, own in receipts[index].files))
            if untyped := [name for name, column in seen.items() if column.dtype is None]:
                raise no_type(untyped[0])
            fields = new_fields(seen)
            proposal = _with_fields(proposal, fields)
            proposal.check()
            written = _settled(proposal, workspace, receipts, fields, runner, progress)
    return finish(proposal, workspace, written)


def _workspace_for(
    proposal: Proposal, function: Callable[..., Any], batch_size: int, captured: Captured, runner: Runner
) -> Workspace:
    """Return the workspace in which the same call has begun on the same rows, or else a new one."""
    view, folder = proposal.view, proposal.view.folder
    files = [(file.path, [side.path for side in file.sides]) for file in view.snapshot.files]
    inputs = digest(files, view.source.schema.to_json(), view.digest, batch_size)
    code = digest(function_digest(function), captured.digests)
    workspaces, latest = workspaces_in(folder), latest_snapshot(folder)
    plans = [(each, each.read_plan() or {}) for each in workspaces if not is_settled(each.id, latest)]
    begun = [(each, plan.get("code")) for each, plan in plans if plan.get("inputs") == inputs]
    same = [each for each, its_code in begun if its_code == code]
    if not same:
        if any(each.receipts("write") for each, _ in begun):
            _warn(
                f"The unfinished add_columns in {folder.url_of()!r} is not continued, because the function or what "
                "it holds has changed since. This call starts afresh, and `imgparquet vacuum` removes the other."
            )
        return proposal.new_workspace(inputs=inputs, code=code)
    workspace = max(same, key=lambda each: len(each.receipts("write")))
    if captured.unseen:
        _warn(
            f"add_columns continues an unfinished call, though it cannot look into {' or '.join(captured.unseen)}. "
            "If anything there has changed, run `imgparquet vacuum --older-than 0` and add the columns anew."
        )
    forget_damaged_work(workspace, runner)
    return workspace


def _with_fields(proposal: Proposal, fields: list[UnischemaField]) -> Proposal:
    base, schema = proposal.view.snapshot, proposal.view.source.schema
    names = [field.name for field in fields]
    return replace(
        proposal,
        schema=Unischema(schema.name, [*schema.fields.values(), *fields]),
        # Petastorm knows no side files, so every data file takes the columns at once.
        added=[] if base.petastorm else [*base.added, *names],
        parts=dict.fromkeys(range(len(base.files))) if base.petastorm else proposal.parts,
    )


def _settled(
    proposal: Proposal,
    workspace: Workspace,
    receipts: Mapping[int, Receipt],
    fields: list[UnischemaField],
    runner: Runner,
    progress: bool | None,
) -> dict[int, list[DataFile]]:
    """Return what takes each file's place. Staged cells that have the final schema become a side file as they are.

    Only a function's cells come with what was seen in them; given values were written in that schema.
    """
    job, written, unsettled = proposal.job(workspace), {}, {}
    for index in proposal.parts:
        pieces = receipts[index].files if index in receipts else []
        if job.added and len(pieces) == 1 and (not pieces[0][1] or new_fields(pieces[0][1]) == fields):
            written[index] = [with_side(job.file(index), pieces[0][0].file, fields)]
        else:
            unsettled[index] = [staged.file for staged, _ in pieces]
    done = receipts_of(workspace, "regroup") if unsettled else {}
    settled = run_stage(runner, settle_values, job, unsettled, done, progress)
    return written | {index: receipt.staged for index, receipt in settled.items()}


def _warn(message: str) -> None:
    warnings.warn(message, ImgParquetWarning, stacklevel=5)
