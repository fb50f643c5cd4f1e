"""Snapshots' names, and finding the newest without listing them all."""

import re
from collections.abc import Iterable
from contextlib import suppress

from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet.errors import NotFoundError, StorageError

_NAME = re.compile(r"snapshot-(\d{6,})\.json")
_HINT = f"{METADATA}/recent"  # the number of a recent snapshot
_NAMES_WORTH_LISTING = 64
_HINT_EVERY = 8


def snapshot_name(number: int) -> str:
    return f"{METADATA}/snapshot-{number:06d}.json"


def number_of(name: str) -> int:
    """Return the number of the snapshot with this path, or 0 for any other file."""
    above, _, file = name.rpartition("/")
    return max(_numbers_in([file] if above == METADATA else []), default=0)


def snapshot_numbers(folder: Folder) -> list[int]:
    return _numbers_in(entry.name for entry in folder.entries(METADATA))


def newest_number(folder: Folder) -> int:
    """Return 0 if there is no snapshot."""
    names = folder.few_names(METADATA, _NAMES_WORTH_LISTING)
    numbers = _numbers_from_hint(folder) or snapshot_numbers(folder) if names is None else _numbers_in(names)
    return max(numbers, default=0)


def leave_hint(folder: Folder, number: int) -> None:
    if number >= _NAMES_WORTH_LISTING - _HINT_EVERY and number % _HINT_EVERY == 0:
        with suppress(StorageError):  # without it, readers list
            folder.write(_HINT, b"%d" % number)


def _numbers_in(names: Iterable[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_NAME.fullmatch, names) if match)


def _numbers_from_hint(folder: Folder) -> list[int]:
    """Return the numbers from the hinted one on, or none if the hint is missing, wrong or far behind."""
    try:
        first = int(folder.read(_HINT))
    except (NotFoundError, ValueError):
        return []
    # Two numbers past where the next hint is due, so that one lost snapshot does not hide those after it.
    numbers = range(first, first + _HINT_EVERY + 2)
    entries = folder.each(folder.stat, map(snapshot_name, numbers))
    found = [number for number, entry in zip(numbers, entries, strict=True) if entry]
    return found if found == list(numbers[: len(found)]) and len(found) <= _HINT_EVERY else []
