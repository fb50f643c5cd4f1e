"""Whether a reader's state, saved on one snapshot, can go on in another."""

from contextlib import suppress
from dataclasses import replace

from imgparquet._format.snapshot import has_feature, read_snapshot, read_stored
from imgparquet._read.io.row_groups import RowGroups
from imgparquet._read.views import View
from imgparquet.errors import DamagedDatasetError, NotFoundError


def has_same_rows(view: View, number: int, snapshot_id: str) -> bool:
    """Whether that snapshot had the row ids and row groups that the view's has, which are all that an order uses."""
    if not isinstance(view.source, RowGroups) or view.snapshot.is_foreign or number < 1:
        return False
    with suppress(NotFoundError, DamagedDatasetError):
        stored = read_stored(view.folder, number)
        if stored.get("id") == snapshot_id:
            is_ended = has_feature(stored, "tombstone")
            digest = stored.get("rows_digest") if is_ended else read_snapshot(view.folder, number).rows_digest
            return digest == view.snapshot.rows_digest
    return False


def was_same_view(view: View, digest: str) -> bool:
    """Whether the view had this digest before some of its columns were added."""
    added = [name for name in view.columns if any(name in each.snapshot.optional for each in view.sources)]
    earlier = (tuple(c for c in view.columns if c not in added[count:]) for count in range(len(added)))
    return any(replace(view, columns=columns).digest == digest for columns in earlier)
