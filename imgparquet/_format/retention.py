"""Which snapshots history keeps, and which files those need."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from typing import Any

from imgparquet._format.finding import history_of
from imgparquet._format.manifest import Manifest
from imgparquet._format.numbering import snapshot_numbers
from imgparquet._format.records import BuildRecord, KeyFile, rejections_name
from imgparquet._format.retiring import retired_name
from imgparquet._format.segments import read_segment
from imgparquet._format.snapshot import Snapshot, has_feature, naming_damage, read_stored, segments_in
from imgparquet._fs.folder import Folder
from imgparquet.errors import DamagedDatasetError, NotFoundError


def kept_numbers(folder: Folder, latest: Snapshot) -> list[int]:
    """Return the snapshots up to `latest` that have not been ended."""
    return [n for n in snapshot_numbers(folder) if n <= latest.number and not latest.has_ended(n)]


def expired(folder: Folder, latest: Snapshot, cutoff: float, not_from: int) -> list[int]:
    """Return the untagged snapshots below `not_from` that were superseded by the time `cutoff`."""
    entries = [entry for entry in history_of(folder) if entry["snapshot"] <= latest.number]
    tagged, found, is_news = set(latest.tags.values()), [], False
    for entry, following in pairwise(entries):
        number = entry["snapshot"]
        if number in tagged or number >= not_from:
            continue
        # The very next one superseded it, even if only its tombstone is left.
        created = following["created"]
        if following["snapshot"] > number + 1:
            with suppress(NotFoundError, DamagedDatasetError):
                created = read_stored(folder, number + 1).get("created") or created
        with naming_damage(folder, following["snapshot"]):
            if datetime.fromisoformat(created).timestamp() <= cutoff:
                found.append(number)
                is_news |= following["operation"] != "vacuum" or following["snapshot"] < latest.number
    # Else each vacuum would commit a snapshot only to end the last one's.
    return found if is_news else []


def needs_of(folder: Folder, latest: Snapshot) -> set[str] | None:
    """Return the retired copies, side files, manifests, keys and rejections that the kept snapshots name.

    Return None if a later purge or vacuum is at work, since the snapshots after `latest` then count too.
    """
    needs: set[str] = set()
    for number in {*kept_numbers(folder, latest), latest.number}:
        stored = read_stored(folder, number)
        with naming_damage(folder, number):
            if has_feature(stored, "tombstone"):
                return None
            for key, entries in _unseen_lists(folder, stored, needs):
                if key == "files":
                    # A current file's too: a failed edit may have left a copy, and the next counts on it.
                    needs.update(map(retired_name, entries.paths))
                    needs.update(side.path for side in entries.side_files())
                elif key == "builds":
                    needs.update(rejections_name(BuildRecord(**each).id) for each in entries)
                else:
                    needs.update(KeyFile(**each).path for each in entries)
    return needs


def _unseen_lists(folder: Folder, stored: dict[str, Any], seen: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield the parts of the lists that name files. Snapshots share most segments, so each is read only once."""
    yield "files", Manifest.from_json(stored["files"], stored["partition_by"])
    yield "builds", stored["builds"]
    yield "deleted_keys", stored.get("deleted_keys", [])
    for key, segments in segments_in(stored).items():
        for segment in (segment for segment in segments if segment.path not in seen):
            seen.add(segment.path)
            if key in ("files", "builds", "deleted_keys"):
                yield key, read_segment(folder, segment, dict)
