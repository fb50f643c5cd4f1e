"""What may be edited, and where a dataset or a URL lies."""

import os
import re
from contextlib import suppress
from typing import Any

from imgparquet._format.snapshot import Snapshot, latest_snapshot, read_stored
from imgparquet._fs.folder import Folder, StorageOptions
from imgparquet._fs.urls import open_folder
from imgparquet._read.dataset import Dataset, checked_dataset, view_of
from imgparquet._read.views import View
from imgparquet.errors import ConflictError, NotFoundError, OptionError, StorageError

_IN_A_STORE = re.compile(
    r"(?P<store>.*/)data/(?P<name>[^/]+)-v(?P<version>\d+)-[0-9a-f]+(/dataset_split=[^/]*)?/?"
)


def editable_view(ds: Any, taker: str) -> View:
    if isinstance(ds, dict):
        raise OptionError(
            f"{taker} takes a Dataset, and indexing one gives a dict of values. "
            "For a view of some rows, use ds.subset(indices) or ds.where(filters)."
        )
    view = view_of(checked_dataset(ds, taker))
    folder, snapshot = view.folder, view.snapshot
    copy = "write_dataset(from_dataset(ds, keep_encoded=True), url)"
    if snapshot.is_foreign:
        raise OptionError(
            f"{taker} cannot change {folder.url_of()!r}: it has no snapshots, so it is another tool's dataset or "
            f"only a part of one of imgparquet's. Open the whole dataset, or make a copy with {copy} and edit that."
        )
    if _is_in_a_store(folder):
        raise OptionError(
            f"{taker} cannot change {folder.url_of()!r}: it belongs to a feature store, whose versions never change. "
            f"Make a copy with {copy} and edit that, or create a new version from a view."
        )
    with suppress(NotFoundError):
        if read_stored(folder, snapshot.number).get("id") == snapshot.id:
            return view
    raise ConflictError(
        f"{folder.url_of()!r} no longer holds the dataset that was opened there, so {taker} changed nothing. "
        "Open it again."
    )


def newest_of(folder: Folder) -> Snapshot:
    latest = latest_snapshot(folder)
    if latest is None:
        raise NotFoundError(f"There is no imgparquet dataset at {folder.url_of()!r}.")
    return latest


def folder_of(ds: Any, taker: str, storage_options: StorageOptions) -> Folder:
    """Take a Dataset or a URL."""
    if isinstance(ds, str | os.PathLike):
        return open_folder(ds, storage_options)
    if not isinstance(ds, Dataset):
        raise OptionError(f"{taker} takes a Dataset or a URL, not {type(ds).__name__}.")
    if storage_options:
        raise OptionError("storage_options goes with a URL. A Dataset has those that it was opened with.")
    return view_of(ds).folder


def _is_in_a_store(folder: Folder) -> bool:
    local = folder.local_path()
    url = os.path.realpath(local).replace(os.sep, "/") if local else folder.url
    if not (match := _IN_A_STORE.fullmatch(url)):
        return False
    store = open_folder(match["store"], folder.options)
    with suppress(StorageError):  # the folders above may be closed to this user
        kinds = ("feature_groups", "training_datasets")
        return any(store.stat(f"{kind}/{match['name']}/v{match['version']}.json") for kind in kinds)
    return True
