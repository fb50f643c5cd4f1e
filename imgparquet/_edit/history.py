"""`history`, `tag` and `restore`."""

from contextlib import suppress
from typing import Any

from imgparquet._check import flag, text
from imgparquet._edit.target import editable_view, folder_of, newest_of
from imgparquet._format.commit import commit
from imgparquet._format.edits import Restore, Tag, commit_edit
from imgparquet._format.finding import history_of
from imgparquet._format.retention import kept_numbers
from imgparquet._format.snapshot import Snapshot, read_stored, why_gone
from imgparquet._format.workspace import new_id, new_workspace
from imgparquet._fs.folder import Folder, StorageOptions, Url
from imgparquet._read.dataset import Dataset, dataset_of, open_dataset
from imgparquet._read.views import View
from imgparquet._text import INTEGER, counted, some_of
from imgparquet.errors import (
    AlreadyExistsError,
    DamagedDatasetError,
    ImgParquetError,
    NotFoundError,
    OptionError,
)

_LONGEST_TAG = 200


def history(ds: Dataset | Url, *, storage_options: StorageOptions = None) -> list[dict[str, Any]]:
    """Return the snapshots, oldest first, as dicts with `snapshot`, `operation`, `created`, `rows` and `tags`.

    Those that a purge or a vacuum has ended are left out. Another tool's dataset has none.
    """
    folder = folder_of(ds, "history", storage_options)
    if not isinstance(ds, Dataset):
        # Listed without opening it, since this is how people look for a snapshot that is not damaged.
        if (own := folder.stat()) and own.is_folder and (snapshots := history_of(folder)):
            return snapshots
        ds = open_dataset(ds, storage_options=storage_options)
    return history_of(folder) if ds.snapshot else []


def tag(ds: Dataset, name: str, *, remove: bool = False) -> Dataset:
    """Name the snapshot that `ds` shows, and return the dataset's newest.

    `open_dataset(url, snapshot=name)` opens it, and overwrites and vacuums keep it. `remove=True` frees the name.
    """
    return commit_tag(plan_tag(ds, name, remove))


def commit_tag(planned: Tag) -> Dataset:
    is_done = planned.target is not None and planned.base.tags.get(planned.name) == planned.target.number
    return dataset_of(planned.folder, planned.base if is_done else commit(planned))


def plan_tag(ds: Any, name: Any, remove: Any) -> Tag:
    view, name = editable_view(ds, "tag"), text("name", name)
    folder, latest = view.folder, newest_of(view.folder)
    if flag("remove", remove):
        if name not in latest.tags:
            tags = f"Its tags are {some_of(latest.tags, 20)}." if latest.tags else "It has no tags."
            raise NotFoundError(f"{folder.url_of()!r} has no tag {name!r}. {tags}")
        return Tag(folder, new_id(), latest, name, None)
    is_plain = name.isprintable() and name == name.strip() and not INTEGER.fullmatch(name)
    if not (is_plain and 0 < len(name) <= _LONGEST_TAG):
        raise OptionError(
            f"{name[:_LONGEST_TAG]!r} cannot be a tag. Use up to {_LONGEST_TAG} printable characters, with no space "
            "at either end, and more than digits, which would stand for a snapshot's number: 'v1', say."
        )
    target = _whole_snapshot(view, latest, "tag")
    if latest.tags.get(name, target.number) != target.number:
        raise AlreadyExistsError(
            f"The tag {name!r} already names snapshot {latest.tags[name]} of {folder.url_of()!r}. "
            "Choose another name, or first free this one with remove=True (--remove)."
        )
    return Tag(folder, new_id(), latest, name, target)


def restore(ds: Dataset) -> Dataset:
    """Make the rows and columns of the snapshot that `ds` shows current again, as a new snapshot."""
    view = editable_view(ds, "restore")
    folder, latest = view.folder, newest_of(view.folder)
    target = _whole_snapshot(view, latest, "restore")
    if target.number == latest.number:
        return dataset_of(folder, latest)
    counts = _furthest_counts(folder, target, latest)
    workspace = new_workspace(folder, {"edit": "restore", "tasks": 0, "base": latest.number})
    operation = Restore(folder, workspace.id, latest, target, *counts)
    try:
        return dataset_of(folder, commit_edit(operation))
    except (DamagedDatasetError, NotFoundError):  # these come only before the commit
        with suppress(ImgParquetError):
            if newest_of(folder).number == latest.number:
                operation.discard_files()
        raise


def _whole_snapshot(view: View, latest: Snapshot, taker: str) -> Snapshot:
    snapshot = view.snapshot
    if len(view.rows) != snapshot.rows or len(view.columns) != len(view.source.schema.fields):
        raise OptionError(
            f"{taker} takes a whole snapshot, but this view has {counted(len(view.rows), 'row')} of {snapshot.rows:,} "
            f"and {counted(len(view.columns), 'column')} of {len(view.source.schema.fields)}. "
            f"Pass open_dataset(url, snapshot={snapshot.number})."
        )
    if why := why_gone(snapshot, latest):
        raise NotFoundError(f"Snapshot {snapshot.number} of {view.folder.url_of()!r} cannot be read: {why}.")
    return snapshot


def _furthest_counts(folder: Folder, target: Snapshot, latest: Snapshot) -> tuple[int, int]:
    """Return the next row id and field id that no kept snapshot of the target's lineage has used."""
    if latest.lineage == target.lineage:
        return latest.next_row_id, latest.next_field_id
    rows, fields = target.next_row_id, target.next_field_id
    later = [number for number in kept_numbers(folder, latest) if number > target.number]
    for stored in folder.each(lambda number: read_stored(folder, number), later):
        if stored.get("lineage") == target.lineage:
            rows, fields = max(rows, stored["next_row_id"]), max(fields, stored["next_field_id"])
        elif "lineage" not in stored:  # appends from before it kept history
            rows = max(rows, sum(build["rows"] for build in stored.get("builds", ())))
    return rows, fields
