"""Moving replaced data files out of other tools' sight, while history and running readers still need them.

A file is linked or copied before the commit, and its original is deleted after, so one of its two names always works.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from imgparquet._format.deletion import PART, delete_files
from imgparquet._format.snapshot import Snapshot
from imgparquet._fs.folder import Entry, Folder
from imgparquet._fs.names import METADATA
from imgparquet.errors import NotFoundError, StorageError

T = TypeVar("T")

RETIRED_FOLDER = f"{METADATA}/retired"
RETIRED = re.compile(rf"{RETIRED_FOLDER}/part-(?P<build>[0-9a-f]{{16}})-\d+\.retired")


def retired_name(path: str) -> str:
    return f"{RETIRED_FOLDER}/{path.rpartition('/')[2].removesuffix('.parquet')}.retired"


def under_either_name(path: str, call: Callable[[str], T]) -> T:
    """Return `call(path)`, or the same for the file's retired name once it has left the other."""
    try:
        return call(path)
    except NotFoundError:
        if PART.fullmatch(path):
            with suppress(NotFoundError):
                return call(retired_name(path))
        raise


def stat_either_name(folder: Folder, path: str) -> Entry | None:
    return folder.stat(path) or (folder.stat(retired_name(path)) if PART.fullmatch(path) else None)


def retire(folder: Folder, previous: Snapshot | None, snapshot: Snapshot, *, keep: bool) -> Snapshot:
    """Before a commit: finish the last one's retiring, and with `keep`, copy the files that this one replaces."""
    if previous is None or not snapshot.keeps_history:
        return snapshot
    unfinished = _try_to_finish(folder, previous)
    is_extended = snapshot.files.paths[: len(previous.files)] == previous.files.paths
    replaced = [] if is_extended else _own(previous.files.paths, besides=snapshot.files.paths)

    def copy(path: str) -> None:
        # A missing file cannot be kept, and replacing it is how a damaged dataset is mended.
        if entry := folder.stat(path):
            folder.copy(path, retired_name(path), entry.size)

    if keep and replaced:
        folder.each(copy, replaced)
        if folder.stat(RETIRED_FOLDER):
            folder.sync([RETIRED_FOLDER, METADATA])
    return replace(snapshot, retiring=unfinished + replaced)


def finish_retiring(folder: Folder, snapshot: Snapshot) -> list[str]:
    """After a commit: delete the originals. Return those that lie behind a link, and so stay."""
    names = originals_of(snapshot)
    return sorted(set(names) - set(delete_files(folder, names)))


def originals_of(snapshot: Snapshot) -> list[str]:
    return _own(snapshot.retiring, besides=snapshot.files.paths) if snapshot.retiring else []


def _try_to_finish(folder: Folder, previous: Snapshot) -> list[str]:
    """Return what is left to a later commit. Windows deletes no file that a reader has open."""
    if not previous.retiring:
        return []
    folder.sync([METADATA])  # its writer may have died before it did this
    try:
        finish_retiring(folder, previous)
    except StorageError:
        return [path for path in originals_of(previous) if folder.stat(path)]
    return []


def _own(paths: Iterable[str], besides: Iterable[str]) -> list[str]:
    """A snapshot is only text, so nothing is touched that a writer of ours could not have named."""
    others = set(besides)
    return [path for path in paths if path not in others and PART.fullmatch(path) and "\\" not in path]
