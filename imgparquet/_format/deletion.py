"""Which files in a dataset's folder are its own, and deleting them.

A snapshot is only text that anyone can edit, and a folder can hold links, backups and users' files.
"""

import re
import warnings
from collections.abc import Iterable
from functools import cache

from imgparquet._format.snapshot import Snapshot, latest_snapshot
from imgparquet._fs.folder import Entry, Folder, as_text
from imgparquet._fs.names import METADATA
from imgparquet._text import some_of
from imgparquet.errors import DamagedDatasetError, ImgParquetWarning

PART = re.compile(r"(?:[^/]+=[^/]*/)*part-(?P<build>[0-9a-f]{16})-\d+\.parquet")


def own_entries(folder: Folder) -> list[Entry]:
    """List the files where builds write: not behind a link, and not in another dataset inside this one."""
    if folder.is_object_store:
        found = list(folder.walk())
        inner = {entry.name.partition(f"/{METADATA}/")[0] for entry in found if f"/{METADATA}/" in entry.name}
        return [entry for entry in found if inner.isdisjoint(folders_above([entry.name]))]

    def files_and_folders(name: str) -> list[Entry]:
        entries = [entry._replace(name=as_text(entry.name)) for entry in folder.entries(name)]
        if name and any(entry.name == METADATA for entry in entries):
            return []
        links = folder.links(name) if any(entry.is_folder for entry in entries) else set()
        return [
            entry._replace(name=f"{name}/{entry.name}".lstrip("/"))
            for entry in entries
            if not entry.is_folder
            or (entry.name not in links and ("=" in entry.name or (name or entry.name).startswith(METADATA)))
        ]

    found, level = [], [""]
    while level:
        listed = [entry for entries in folder.each(files_and_folders, level) for entry in entries]
        found += [entry for entry in listed if not entry.is_folder]
        level = [entry.name for entry in listed if entry.is_folder]
    return found


def written_by_builds(snapshot: Snapshot) -> list[str]:
    """Return those of a snapshot's paths that its builds could have given to a file."""
    builds = {record.id for record in snapshot.builds}
    return [
        path
        for path in snapshot.files.paths
        if (match := PART.fullmatch(path))
        and match["build"] in builds
        and path.count("/") == len(snapshot.partition_by)
    ]


def delete_replaced(folder: Folder, replaced: Snapshot, others: list[str]) -> None:
    """Delete an overwritten snapshot's data files, and the `others` that went with them."""
    current = set(checked_latest(folder).files.paths)
    deleted = delete_files(folder, [n for n in [*written_by_builds(replaced), *others] if n not in current])
    if left := sorted(set(replaced.files.paths) - current - set(deleted)):
        warnings.warn(
            f"The overwrite of {folder.url_of()!r} did not delete {some_of(left)}, which the old snapshot lists: "
            "only files that a build named are deleted, and none behind a link. "
            "Tools that read every Parquet file may still see them, so remove those that you do not need.",
            ImgParquetWarning,
            stacklevel=2,
        )


def checked_latest(folder: Folder) -> Snapshot:
    """Return the newest snapshot once it is durable and its files are whole, so that older ones may go."""
    checked = None
    while (latest := latest_snapshot(folder)) and latest.number != checked:
        if not (unsound := wrong_sizes(folder, latest.files.paths, latest.files.sizes)):
            folder.sync([METADATA])
            return latest
        checked = latest.number  # another overwrite may have taken its files meanwhile
    raise DamagedDatasetError(
        f"The files that an overwrite of {folder.url_of()!r} replaced are kept, since the new ones are not whole. "
        "`imgparquet verify` names those: restore them from a copy, or overwrite the dataset again."
        + (f" The first is {unsound[0]!r}." if checked else "")
    )


def wrong_sizes(folder: Folder, paths: list[str], sizes: Iterable[int]) -> list[str]:
    """Return the paths of the files that are missing, or not of the size that was written."""
    entries = folder.each(folder.stat, paths)
    return [
        path
        for path, size, entry in zip(paths, sizes, entries, strict=True)
        if not entry or entry.size != size
    ]


def delete_files(folder: Folder, names: list[str]) -> list[str]:
    """Delete the files that lie behind no link, and the folders that this empties. Return those files."""
    links_in = cache(folder.links)

    def is_link(name: str) -> bool:
        parent, _, child = name.rpartition("/")
        return child in links_in(parent)

    names = [name for name in names if not any(map(is_link, reversed(folders_above([name]))))]
    folder.each(folder.remove, names)
    for name in folders_above(names):
        folder.remove_if_empty(name)
    return names


def folders_above(names: Iterable[str]) -> list[str]:
    """Return the folders that hold these files, innermost first."""
    return sorted(
        {name[:end] for name in names for end, char in enumerate(name) if char == "/"}, reverse=True
    )
