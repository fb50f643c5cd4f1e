"""Finding a snapshot by its number or tag, and describing them all."""

import warnings
from collections import defaultdict
from contextlib import suppress
from typing import Any

from imgparquet._format.numbering import snapshot_numbers
from imgparquet._format.snapshot import (
    Snapshot,
    has_feature,
    latest_snapshot,
    naming_damage,
    read_snapshot,
    read_stored,
    why_gone,
)
from imgparquet._fs.folder import Folder
from imgparquet._text import some_of
from imgparquet.errors import DamagedDatasetError, ImgParquetWarning, NotFoundError


def find_snapshot(folder: Folder, wanted: int | str | None, newest: int) -> Snapshot:
    """Return the snapshot with this number or tag, or for None the `newest`, if its rows can be read."""
    url = folder.url_of()
    if wanted is None or isinstance(wanted, str):
        latest = read_snapshot(folder, newest)
        if latest.is_tombstone:  # a later one was committed just now
            latest = latest_snapshot(folder) or latest
        if wanted is None or latest.tags.get(wanted) == latest.number:
            return latest
        if wanted not in latest.tags:
            tags = f"Its tags are {some_of(latest.tags, 20)}." if latest.tags else "It has no tags."
            advice = f" For a number, pass snapshot={wanted}." if wanted.isdecimal() else ""
            raise NotFoundError(f"{url!r} has no tag {wanted!r}. {tags}{advice}")
        return _earlier(folder, latest.tags[wanted], latest)
    return _earlier(folder, wanted, _newest_sound(folder, newest, wanted) if 0 < wanted < newest else None)


def history_of(folder: Folder, count: int | None = None) -> list[dict[str, Any]]:
    """Describe the snapshots that have not been ended, or those among the newest `count`, oldest first."""
    numbers = snapshot_numbers(folder)[-(count or 0) :]
    if not numbers:
        return []
    latest, tags = _newest_sound(folder, numbers[-1], numbers[0] - 1), defaultdict(list)
    for name, number in sorted(latest.tags.items()) if latest else ():
        tags[number].append(name)

    def described(number: int) -> dict[str, Any] | None:
        stored = read_stored(folder, number)
        with naming_damage(folder, number):
            if has_feature(stored, "tombstone"):
                return None
            is_counted = has_feature(stored, "manifests")
            return {
                "snapshot": number,
                "operation": stored["operation"],
                "created": stored["created"],
                "rows": stored["rows"] if is_counted else sum(build["rows"] for build in stored["builds"]),
                "tags": tags.get(number, []),
            }

    def describe(number: int) -> dict[str, Any] | None:
        try:
            return described(number)
        except DamagedDatasetError as error:
            warnings.warn(str(error), ImgParquetWarning, stacklevel=1)
            return None

    kept = [number for number in numbers if not (latest and latest.has_ended(number))]
    return [entry for entry in folder.each(describe, kept) if entry]


def _earlier(folder: Folder, number: int, latest: Snapshot | None) -> Snapshot:
    url = folder.url_of()
    try:
        snapshot = read_snapshot(folder, number)
    except NotFoundError:
        numbers = snapshot_numbers(folder)
        raise NotFoundError(
            f"{url!r} has no snapshot {number}. Its snapshots are {numbers[0]} to {numbers[-1]}."
        ) from None
    if why := why_gone(snapshot, latest or snapshot):
        raise NotFoundError(
            f"Snapshot {number} of {url!r} cannot be read: {why}. Leave snapshot out to read the newest."
        )
    return snapshot


def _newest_sound(folder: Folder, newest: int, above: int) -> Snapshot | None:
    """An earlier snapshot is what people open when the newest is damaged."""
    for number in range(newest, above, -1):
        with suppress(DamagedDatasetError, NotFoundError):
            return read_snapshot(folder, number)
    return None
