"""Finding the files that a glob matches, on any filesystem."""

import re
from collections.abc import Iterable
from itertools import takewhile

from imgparquet._fs.folder import Entry, Folder
from imgparquet._fs.urls import open_folder
from imgparquet._fs.walking import TreeWalk, Unlisted
from imgparquet.errors import OptionError

_WILDCARD = re.compile(r"[*?[]")


def has_wildcard(place: Folder) -> bool:
    return _WILDCARD.search(place.url) is not None


def matches_of(pattern: Folder) -> tuple[Folder, list[Entry]]:
    """Return the folder above the first wildcard, and the matching files, named relative to it."""
    walk = walk_of(pattern)
    return walk.folder, sorted(walk.files())


def walk_of(pattern: Folder) -> TreeWalk:
    parts = pattern.url.split("/")
    first = next(index for index, part in enumerate(parts) if _WILDCARD.search(part))
    base = open_folder("/".join(parts[:first]) + "/", pattern.options)
    # A folder that really has brackets in its name is that folder.
    while first < len(parts) - 1 and "*" not in parts[first] and base.stat(parts[first]):
        base = base.child(parts[first])
        first += 1
    if part := next((part for part in takewhile("**".__ne__, parts[first:]) if "**" in part), None):
        raise OptionError(f"In a glob, ** must stand alone, as in 'photos/**/*.jpg'; found {part!r}.")
    return TreeWalk(base, [Unlisted.under("", parts[first:])])


def files_in(base: Folder, entry: Entry) -> Iterable[Entry]:
    return (_under(entry, inner) for inner in base.walk(entry.name)) if entry.is_folder else (entry,)


def _under(folder: Entry, entry: Entry) -> Entry:
    return entry._replace(name=f"{folder.name}/{entry.name}") if folder.name else entry
