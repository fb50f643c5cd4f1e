"""`delete_rows` and `update_rows`."""

from dataclasses import replace
from typing import Any

from imgparquet._build.chunk import evened
from imgparquet._build.known import may_be_key, scan_column
from imgparquet._check import flag
from imgparquet._edit.proposal import Proposal, assignments_by_file, carry_out, rows_by_file
from imgparquet._edit.purge import plan_purge
from imgparquet._edit.rewrite import delete_from_file, update_file
from imgparquet._edit.target import editable_view
from imgparquet._edit.values import values_for_update
from imgparquet._format.keys import hash_keys
from imgparquet._read.dataset import Dataset, view_of
from imgparquet._read.views import View
from imgparquet._schema.encoding import encode_column
from imgparquet._schema.unischema import Unischema


def delete_rows(
    view: Dataset,
    *,
    purge: bool = False,
    scheduler: Any = None,
    workers: int | None = None,
    progress: bool | None = None,
) -> Dataset:
    """Delete a view's rows from its dataset, and return the dataset without them.

    Only the files that hold those rows are rewritten. Earlier snapshots keep the rows, unless `purge` erases
    them there too, which ends those snapshots. An append with `skip_existing` does not bring them back.
    """
    return carry_out(propose_delete(view, purge), scheduler, workers, progress)


def update_rows(
    view: Dataset,
    values: Any,
    *,
    on: str | None = None,
    scheduler: Any = None,
    workers: int | None = None,
    progress: bool | None = None,
) -> Dataset:
    """Change values in a view's rows, and return the whole dataset with the change.

    `values` maps a column to one value, or to one for each row of the view. With `on`, it is a table as `join`
    takes, in which each key names one row of the view. A class name stands for its number, and a new name
    becomes the last class.
    """
    return carry_out(propose_update(view, values, on), scheduler, workers, progress)


def propose_delete(ds: Dataset, purge: bool) -> Proposal:
    view = editable_view(ds, "delete_rows")
    if not flag("purge", purge, takes_numbers=False) or not len(view.rows):
        return replace(_without_rows(view), deleted_keys=_hashed_keys(view))
    plan, rows = plan_purge(view), sum(rows_by_file(view).values())
    return replace(
        _without_rows(plan.view), name="purge", rows=rows, deleted_keys=_hashed_keys(view), purge=plan
    )


def propose_update(ds: Dataset, values: Any, on: str | None) -> Proposal:
    view = editable_view(ds, "update_rows")
    assignment, fields = values_for_update(ds, values, on)
    old = view.source.schema
    new = Unischema(old.name, ({**old.fields} | {field.name: field for field in fields}).values())
    parts = assignments_by_file(view, assignment)
    schema = new if parts and new != old else None
    if on is not None:
        view = view_of(Dataset(View.whole(view.only_source)).subset(assignment.rows))
    return Proposal("update", view, len(assignment.rows), update_file, parts, schema=schema)


def check_values(proposal: Proposal) -> None:
    """Encode an update's values, as its tasks would, so that a dry run finds those that do not fit."""
    fields = (proposal.schema or proposal.view.source.schema).fields
    for assignment in proposal.parts.values():
        for name in assignment.columns:
            for chunk in evened(assignment.chunks(name)):
                encode_column(fields[name], chunk.columns[name], chunk.wheres)


def _without_rows(view: View) -> Proposal:
    counts, file_rows = rows_by_file(view), view.snapshot.files.file_rows
    emptied = [index for index, rows in counts.items() if rows == file_rows[index]]
    parts = dict.fromkeys(sorted(counts.keys() - emptied))
    return Proposal("delete", view, sum(counts.values()), delete_from_file, parts, emptied)


def _hashed_keys(view: View) -> bytes:
    """Any column may be the one that `skip_existing` names later."""
    columns = [name for name, field in view.source.schema.fields.items() if may_be_key(field)]
    return b"".join(
        hash_keys(view.snapshot, name, list(dict.fromkeys(values)))
        for name in columns
        for _, values in scan_column(view, name)
    )
