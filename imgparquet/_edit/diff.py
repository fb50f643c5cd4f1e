"""`diff`: which rows came, went and changed between two snapshots, matched by their ids."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from imgparquet._format.manifest import DataFile
from imgparquet._read.dataset import Dataset, checked_dataset, view_of
from imgparquet._read.io.columns import Scalars, equal_neighbours
from imgparquet._read.order.tape import bounds_of
from imgparquet._read.views import View
from imgparquet._schema.unischema import UnischemaField


def diff(old: Dataset, new: Dataset) -> dict[str, Dataset]:
    """Return views of the rows `added` and `changed`, as `new` has them, and `deleted`, as `old` had them.

    A row has changed if any stored value differs. A column that one side lacks counts as null there.
    """
    before, after = view_of(checked_dataset(old, "diff")), view_of(checked_dataset(new, "diff"))
    added, changed = {}, {}
    for group, rows, earlier in _matched(after, before):
        added[group], differs = np.packbits(earlier < 0), np.zeros(len(rows), bool)
        if (shared := earlier >= 0).any():
            differs[shared] = _differences(before, earlier[shared], after, rows[shared])
        changed[group] = np.packbits(differs)
    deleted = {group: np.packbits(later < 0) for group, _, later in _matched(before, after)}
    parts = {"added": (after, added), "deleted": (before, deleted), "changed": (after, changed)}
    return {
        name: Dataset(replace(view, rows=view.rows.keeping(masks))) for name, (view, masks) in parts.items()
    }


def _matched(view: View, other: View) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each row group with the view's rows in it, and where the other view's snapshot has each, or -1."""
    ours, theirs = view.snapshot, other.snapshot
    is_related = (ours.lineage or ours.id) == (theirs.lineage or theirs.id)
    for groups in view.rows.scans(view.groups):
        rows = np.concatenate([view.rows.rows_in(group) for group in groups])
        found = theirs.positions_of(ours.row_ids(rows)) if is_related else np.full(len(rows), -1)
        present = np.flatnonzero(found >= 0)
        their_groups = other.source.groups_of(found[present])
        for part in equal_neighbours(their_groups):
            is_shown = np.isin(found[present[part]], other.rows.rows_in(int(their_groups[part.start])))
            found[present[part][~is_shown]] = -1
        edges = bounds_of(view.rows.counts[groups])[1:-1]
        yield from zip(groups, np.split(rows, edges), np.split(found, edges), strict=True)


def _differences(old: View, old_rows: np.ndarray, new: View, new_rows: np.ndarray) -> np.ndarray:
    """Compare the rows of one new row group, reading only the columns whose files are not the same."""
    differs = np.zeros(len(new_rows), bool)
    new_file = new.only_source.locate(int(new.source.groups_of(new_rows[0])))[0]
    old_groups = old.source.groups_of(old_rows)
    for part in equal_neighbours(old_groups):
        old_file = old.only_source.locate(int(old_groups[part.start]))[0]
        for name in _compared_columns(old, new):
            before, after = (view.source.schema.fields.get(name) for view in (old, new))
            is_alike = before is not None and after is not None and _mean_the_same(before, after)
            if not (is_alike and _origin(old, old_file, name) == _origin(new, new_file, name)):
                pairs = zip(
                    _values(old, before, old_rows[part]), _values(new, after, new_rows[part]), strict=True
                )
                differs[part] |= np.fromiter((a != b and (a == a or b == b) for a, b in pairs), bool)
    return differs


def _compared_columns(old: View, new: View) -> list[str]:
    """Leave out those that a `select` has, on either side."""
    names = dict.fromkeys([*old.columns, *new.columns])
    return [
        n
        for n in names
        if all(n in view.columns or n not in view.source.schema.fields for view in (old, new))
    ]


def _mean_the_same(before: UnischemaField, after: UnischemaField) -> bool:
    return before.classes is after.classes or all(map(str.__eq__, before.classes or (), after.classes or ()))


def _origin(view: View, file: DataFile, name: str) -> Any:
    if name in file.partition:
        return ("partition", file.partition[name])
    holder = file.side_of(name) if name in view.snapshot.added else file
    return holder and (holder.checksum, list(file.id_runs))


def _values(view: View, field: UnischemaField | None, rows: np.ndarray) -> list[Any]:
    """Return scalars, with a class's name for its number, or undecoded cells."""
    if field is None:
        return [None] * len(rows)
    loaded, indices = View.whole(view.only_source).load([field.name], rows)
    column = loaded.columns[field.name]
    if not isinstance(column, Scalars):
        return [bytes(cell) if isinstance(cell, memoryview) else cell for cell in column.stored(indices)]
    values, nulls = column.values[indices].tolist(), column.null_mask()[indices].tolist()
    if classes := field.classes:
        values = [classes[value] if 0 <= value < len(classes) else value for value in values]
    return [None if is_null else value for value, is_null in zip(values, nulls, strict=True)]
