"""Finding the files that a glob matches, on any filesystem."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from imgparquet._fs.folder import Entry, Folder
from imgparquet._fs.urls import open_folder
from imgparquet.errors import OptionError

_WILDCARD = re.compile(r"[*?[]")


def has_wildcard(place: Folder) -> bool:
    return _WILDCARD.search(place.url) is not None


def matches_of(pattern: Folder) -> tuple[Folder, list[Entry]]:
    """Return the folder above the first wildcard, and the matching files, named relative to it."""
    parts = pattern.url.split("/")
    first = next(index for index, part in enumerate(parts) if _WILDCARD.search(part))
    base = open_folder("/".join(parts[:first]) + "/", pattern.options)
    # A folder that really has brackets in its name is that folder.
    while first < len(parts) - 1 and "*" not in parts[first] and base.stat(parts[first]):
        base = base.child(parts[first])
        first += 1
    return base, list(_matches(base, parts[first:]))


def _matches(base: Folder, parts: list[str]) -> Iterator[Entry]:
    """Go down one level per part, so that only `**` lists a whole tree. A matching folder is taken whole."""
    level = [Entry("", True, 0, 0)]
    for depth, part in enumerate(parts):
        folders = [entry for entry in level if entry.is_folder]
        if part == "**":
            from fsspec.utils import glob_translate

            rest = re.compile(glob_translate("/".join(parts[depth:])))
            for folder in folders:
                yield from (_under(folder, e) for e in base.walk(folder.name) if rest.match(e.name))
            return
        if "**" in part:
            raise OptionError(f"In a glob, ** must stand alone, as in 'photos/**/*.jpg'; found {part!r}.")
        listed = zip(folders, base.each(lambda folder: base.entries(folder.name), folders), strict=True)
        level = [
            _under(folder, entry)
            for folder, entries in listed
            for entry in entries
            if entry.name == part or fnmatchcase(entry.name, part)
        ]
    for entry in level:
        yield from files_in(base, entry)


def files_in(base: Folder, entry: Entry) -> Iterable[Entry]:
    return (_under(entry, inner) for inner in base.walk(entry.name)) if entry.is_folder else (entry,)


def _under(folder: Entry, entry: Entry) -> Entry:
    return entry._replace(name=f"{folder.name}/{entry.name}") if folder.name else entry
