"""A training dataset and its splits are several datasets over the same files, so a write to one harms the others."""

import os

from imgparquet._format.partitions import SPLIT_COLUMN
from imgparquet._format.snapshot import Snapshot, latest_snapshot
from imgparquet._fs.folder import Folder, open_folder
from imgparquet.errors import AlreadyExistsError

_SPLIT_FOLDER = f"{SPLIT_COLUMN}="
_ADVICE = "Call create_training_dataset with a new version, or write to another folder."


def check_shared_files(folder: Folder, latest: Snapshot | None, mode: str) -> list[str]:
    """Refuse to delete files that another dataset lists. Return a warning for a write that only adds some."""
    if _has_splits(latest):
        what = "a training dataset that shares its files with its splits"
    elif _has_splits(_snapshot_above_split(folder)):
        what = "inside a training dataset whose splits share their files with the whole"
    else:
        return []
    if latest and mode != "append":
        raise AlreadyExistsError(f"{folder.url_of()!r} is {what}, so it cannot be replaced. {_ADVICE}")
    return [f"{folder.url_of()!r} is {what}. After this write, the whole and its splits disagree. {_ADVICE}"]


def _snapshot_above_split(folder: Folder) -> Snapshot | None:
    local = folder.local_path()
    above, found, _ = (os.path.realpath(local) if local else folder.url).rpartition(_SPLIT_FOLDER)
    if not (found and above.endswith(("/", os.sep))):
        return None
    return latest_snapshot(open_folder(above, folder.options))


def _has_splits(snapshot: Snapshot | None) -> bool:
    if snapshot is None or SPLIT_COLUMN in snapshot.partition_by:
        return False
    return any(path.startswith(_SPLIT_FOLDER) for path in snapshot.files.paths)
