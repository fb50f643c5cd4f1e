"""Storing a snapshot, in the oldest format version that can hold it."""

import json
from dataclasses import replace
from typing import Any

from imgparquet._format.numbering import leave_hint, snapshot_name
from imgparquet._format.segments import Segment, SegmentWriter, Spread
from imgparquet._format.snapshot import LISTS, PLAIN_KEYS, Snapshot, read_snapshot
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet._schema.unischema import features_of, field_to_dict
from imgparquet.errors import DamagedDatasetError

# Without manifests each snapshot repeats the last, so this bounds its size times the number of its builds.
_OVERSIZED_BYTES = 2**22
_LEAST_ENTRY_BYTES = 128


def create_snapshot(
    folder: Folder, snapshot: Snapshot, previous: Snapshot | None, spread: Spread | None = None
) -> Snapshot | None:
    """Commit a snapshot, and return it as it was stored. Return None if another writer took its number."""
    data = _without_manifests(snapshot)
    if data is None:
        writer = SegmentWriter(folder, snapshot.number, spread)
        snapshot, data = _with_manifests(snapshot, previous, writer)
        writer.save()
    created = folder.create(snapshot_name(snapshot.number), data)
    folder.sync([METADATA])
    if not created:
        return None
    leave_hint(folder, snapshot.number)
    return snapshot


def write_tombstone(folder: Folder, number: int) -> None:
    """Replace a snapshot by a file that holds its number, and all that slow writers and readers' states ask of it."""
    try:
        snapshot = read_snapshot(folder, number)
        if snapshot.is_tombstone:
            return
        kept = {key: getattr(snapshot, key) for key in ("id", "operation", "created", "rows_digest")}
    except DamagedDatasetError:
        kept = dict.fromkeys(("id", "operation", "created", "rows_digest"), "")
    folder.write(
        snapshot_name(number), json.dumps({"format_version": 2, "features": ["tombstone"], **kept}).encode()
    )


def _head(snapshot: Snapshot, features: list[str]) -> dict[str, Any]:
    features = [*(features_of(snapshot.schema) if snapshot.schema else []), *features]
    schema = snapshot.schema
    return {
        # The oldest version that can hold it, so that earlier releases read all that they can.
        **({"format_version": 2, "features": features} if features else {"format_version": 1}),
        "id": snapshot.id,
        "operation": snapshot.operation,
        "created": snapshot.created,
        "unischema": schema
        and {"name": schema.name, "fields": [*map(field_to_dict, schema.fields.values())]},
        "partition_by": snapshot.partition_by,
        "petastorm": snapshot.petastorm,
    }


def _without_manifests(snapshot: Snapshot) -> bytes | None:
    """Return None if the snapshot needs manifests."""
    most = _OVERSIZED_BYTES // max(1, len(snapshot.builds))
    needs_manifests = snapshot.segments is not None or snapshot.keeps_history or snapshot.ended
    if needs_manifests or len(snapshot.files) * _LEAST_ENTRY_BYTES > most:
        return None
    stored = {
        **_head(snapshot, []),
        "builds": [build.to_json() for build in snapshot.builds],
        "abandoned": snapshot.abandoned,
        "files": [replace(file, id_runs=()).to_json() for file in snapshot.files],
    }
    data = json.dumps(stored).encode()
    return data if len(data) <= most else None


def _with_manifests(
    snapshot: Snapshot, previous: Snapshot | None, writer: SegmentWriter
) -> tuple[Snapshot, bytes]:
    stored = _head(snapshot, ["manifests", *["history"] * snapshot.keeps_history])
    stored |= {"rows": snapshot.rows} | {key: getattr(snapshot, key) for key in PLAIN_KEYS}
    before, reusable = (_lists(previous), previous.segments or {}) if previous else ({}, {})
    segments: dict[str, list[Segment]] = {}
    tails = {}
    for key, entries in _lists(snapshot).items():
        cut, tails[key] = writer.cut(entries, before.get(key, []), reusable.get(key, ()))
        segments |= {key: cut} if cut else {}
    for each in stored["unischema"]["fields"] if snapshot.schema else ():
        each["classes"] = tails.pop(f"classes/{each['name']}", None)
    data = json.dumps({**stored, "manifests": segments, **tails}, separators=(",", ":"))
    return replace(snapshot, segments=segments), data.encode()


def _lists(snapshot: Snapshot) -> dict[str, Any]:
    fields = snapshot.schema.fields.values() if snapshot.schema else ()
    classes = {f"classes/{each.name}": each.classes for each in fields if each.classes is not None}
    return {key: getattr(snapshot, key) for key in ("files", *LISTS)} | classes
