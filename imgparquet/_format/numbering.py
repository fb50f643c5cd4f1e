"""Snapshots' names, and finding the newest without listing them all."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress

from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet._fs.retry import DeniedError
from imgparquet.errors import NotFoundError, StorageError

_NAME = re.compile(r"snapshot-(\d{6,})\.json")
_HINT = f"{METADATA}/recent"  # the number of a recent snapshot
_NAMES_WORTH_LISTING = 64
_HINT_EVERY = 8
_MOST_DOUBLINGS = 25  # a server that has so many answers to any name


def snapshot_name(number: int) -> str:
    return f"{METADATA}/snapshot-{number:06d}.json"


def number_of(name: str) -> int:
    """Return the number of the snapshot with this path, or 0 for any other file."""
    above, _, file = name.rpartition("/")
    return max(_numbers_in([file] if above == METADATA else []), default=0)


def snapshot_numbers(folder: Folder) -> list[int]:
    return _listed_or_tried(folder, lambda: _numbers_in(entry.name for entry in folder.entries(METADATA)))


def newest_number(folder: Folder, known: int = 0) -> int:
    """Return 0 if there is no snapshot. `known` is one that was the newest a moment ago."""
    following = map(snapshot_name, (known + 1, known + 2))  # two, so that one lost snapshot hides no others
    if known >= _NAMES_WORTH_LISTING and not any(folder.each(folder.stat, following)):
        return known

    def listed() -> list[int]:
        names = folder.few_names(METADATA, _NAMES_WORTH_LISTING)
        return _numbers_from_hint(folder) or snapshot_numbers(folder) if names is None else _numbers_in(names)

    return max(_listed_or_tried(folder, listed), default=0)


def leave_hint(folder: Folder, number: int) -> None:
    if number >= _NAMES_WORTH_LISTING - _HINT_EVERY and number % _HINT_EVERY == 0:
        with suppress(StorageError):  # without it, readers list
            folder.write(_HINT, b"%d" % number)


def _listed_or_tried(folder: Folder, listed: Callable[[], list[int]]) -> list[int]:
    """A reader may lack the right to list, and a web server its index pages."""
    try:
        numbers = listed()
    except DeniedError:
        if numbers := _numbers_by_trial(folder):
            return numbers
        raise
    return numbers or (_numbers_by_trial(folder) if folder.may_hide_names else [])


def _numbers_by_trial(folder: Folder) -> list[int]:
    """Numbers have no gaps, since an ended snapshot leaves a tombstone."""

    def is_absent(number: int) -> bool:
        with suppress(DeniedError):  # which is how absence looks to one who may not list
            return folder.stat(snapshot_name(number)) is None
        return True

    beyond = next((2**power for power in range(_MOST_DOUBLINGS) if is_absent(2**power)), 1)
    return list(range(1, bisect_left(range(beyond), True, beyond // 2 + 1, key=is_absent)))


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
