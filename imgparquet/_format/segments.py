"""A snapshot's long lists, kept in immutable files that later snapshots use again.

A list is its segments end to end, and then a short tail that the snapshot holds itself. Small segments are merged
as they gather, so a list of n entries has about log n of them, and each entry is written about log n times.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow._parquet import ParquetReader  # see _read/io/layout.py
from xxhash import xxh3_64_hexdigest

from imgparquet._format.manifest import Manifest
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet._schema.buffers import bytes_column, number_column

MANIFESTS = f"{METADATA}/manifests"
# Only the snapshot of that number can be the first to use it, which tells a vacuum when nobody else will.
SEGMENT = re.compile(r"(?P<snapshot>\d{6,})-(?P<checksum>[0-9a-f]{16})\.(manifest|list)")

# Runs task(shared, index, part) for each part, and returns the results, as `Runner.map` does.
Spread = Callable[[Callable[..., Any], Any, list[Any]], list[Any]]

_TAIL_BYTES = 1500
_MERGED_AT_ONCE = 4
_MOST_ENTRIES = 2**14  # so that an edit of one file rewrites only so many entries
_REMEMBERED_BYTES = 2**17
_INTEGERS = pa.large_list(pa.int64())
_MANIFEST_SCHEMA = pa.schema(
    [
        ("path", pa.large_string()),
        ("size", pa.int64()),
        ("checksum", pa.large_string()),
        ("row_groups", _INTEGERS),
        ("id_runs", _INTEGERS),
        ("partition", pa.large_string()),
        ("sides", pa.large_string()),
    ]
)


class Segment(NamedTuple):
    name: str
    length: int

    @property
    def path(self) -> str:
        return f"{MANIFESTS}/{self.name}"


class _Stretch(NamedTuple):
    start: int
    length: int
    segment: Segment | None = None  # None if it has yet to be written


class SegmentWriter:
    """Cuts the lists of one new snapshot into segments. `save` writes those that are new."""

    def __init__(self, folder: Folder, number: int, spread: Spread | None = None) -> None:
        self._folder, self._number, self._spread = folder, number, spread
        self._new: dict[str, bytes] = {}

    def cut(self, entries: Any, before: Any, segments: Sequence[Segment]) -> tuple[list[Segment], list[Any]]:
        """Return the segments and the tail's JSON. `before` is the last snapshot's list, with its `segments`."""
        stretches = _reused(_identities(entries), _identities(before), segments)
        done = sum(stretch.length for stretch in stretches)
        tail = _as_json(_part(entries, done, min(len(entries), done + _TAIL_BYTES // 2)))
        if len(json.dumps(tail)) > _TAIL_BYTES:
            stretches, tail = _merged([*stretches, _Stretch(done, len(entries) - done)]), []
        cut = []
        for start, length, segment in stretches:
            if segment:
                cut.append(segment)
                continue
            firsts = range(start, start + length, _MOST_ENTRIES)
            parts = [_part(entries, first, min(first + _MOST_ENTRIES, start + length)) for first in firsts]
            if self._spread and isinstance(entries, Manifest):
                cut += self._spread(manifest_task, (self._folder, self._number), parts)
            else:
                cut += map(self.add, parts)
        return cut, tail

    def save(self) -> None:
        if self._new:
            folder = self._folder
            folder.each(lambda path: folder.write(path, self._new[path]), self._new)
            folder.sync([MANIFESTS, METADATA])

    def add(self, entries: Any) -> Segment:
        if isinstance(entries, Manifest):
            data, ending = _manifest_bytes(entries), "manifest"
        else:
            data, ending = json.dumps(_as_json(entries)).encode(), "list"
        segment = Segment(f"{self._number:06d}-{xxh3_64_hexdigest(data)}.{ending}", len(entries))
        self._new[segment.path] = data
        return segment


def manifest_task(shared: tuple[Folder, int], _index: int, files: Manifest) -> Segment:
    writer = SegmentWriter(*shared)
    segment = writer.add(files)
    writer.save()
    return segment


def read_segment(folder: Folder, segment: Segment, parse: Callable[[Any], Any] = str) -> Any:
    """Return a Manifest, or a list's entries through `parse`. Raise ValueError if the file is not as written."""
    if not (match := SEGMENT.fullmatch(segment.name)):
        raise ValueError(f"{segment.name!r} is not a manifest's name")
    data = folder.read(segment.path)
    if xxh3_64_hexdigest(data) != match["checksum"]:
        raise ValueError(f"the checksum of {segment.path!r} differs from the one written")
    entries = (_remembered if len(data) <= _REMEMBERED_BYTES else _parsed)(data, parse)
    if len(entries) != segment.length:
        raise ValueError(f"{segment.path!r} has {len(entries):,} entries instead of {segment.length!r}")
    return entries


def _parsed(data: bytes, parse: Callable[[Any], Any]) -> Any:
    return _parsed_manifest(data) if data.startswith(b"PAR1") else tuple(map(parse, json.loads(data)))


# A process that appends again and again meets the same segments each time.
_remembered = lru_cache(maxsize=64)(_parsed)


def _identities(entries: Any) -> list[Any]:
    return entries.versions() if isinstance(entries, Manifest) else entries


def _part(entries: Any, start: int, stop: int) -> Any:
    return entries.part(start, stop) if isinstance(entries, Manifest) else entries[start:stop]


def _as_json(entries: Any) -> list[Any]:
    return [entry if isinstance(entry, str) else entry.to_json() for entry in entries]


def _reused(entries: list[Any], before: list[Any], segments: Sequence[Segment]) -> list[_Stretch]:
    """Return the earlier segments that are still whole in `entries`, and the stretches before each."""
    stretches, done, offset = [], 0, 0
    for segment in segments:
        held = before[offset : offset + segment.length]
        offset += segment.length
        try:
            start = entries.index(held[0], done)
        except ValueError:
            continue
        if entries[start : start + len(held)] == held:
            stretches += [_Stretch(done, start - done)] * (start > done) + [
                _Stretch(start, len(held), segment)
            ]
            done = start + len(held)
    return stretches


def _merged(stretches: list[_Stretch]) -> list[_Stretch]:
    while len(last := stretches[-_MERGED_AT_ONCE:]) == _MERGED_AT_ONCE:
        total = sum(stretch.length for stretch in last)
        if total > _MOST_ENTRIES or 3 * last[0].length > total:
            break
        stretches[-_MERGED_AT_ONCE:] = [_Stretch(last[0].start, total)]
    return stretches


def _manifest_bytes(files: Manifest) -> bytes:
    import pyarrow.parquet as pq

    def integers(values: np.ndarray) -> pa.Array:
        return number_column(values.astype(np.int64, copy=False))

    def texts(values: Sequence[str | None]) -> pa.Array:
        return bytes_column([(value or "").encode() for value in values]).view(pa.large_string())

    partitions = ({key: values[n] for key, values in files.partitions.items()} for n in range(len(files)))
    columns = [
        texts(files.paths),
        integers(files.sizes),
        texts(files.checksums),
        pa.LargeListArray.from_arrays(integers(files.group_bounds), integers(files.row_groups)),
        pa.LargeListArray.from_arrays(integers(files.run_bounds * 2), integers(files.runs)),
        texts([json.dumps(partition) for partition in partitions]),
        texts(files.sides),
    ]
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_arrays(columns, schema=_MANIFEST_SCHEMA),
        sink,
        compression="zstd",
        use_dictionary=["partition"],
        write_statistics=False,
        store_schema=False,
    )
    return sink.getvalue().to_pybytes()


def _parsed_manifest(data: bytes) -> Manifest:
    reader = ParquetReader()
    reader.open(pa.BufferReader(data))
    table = reader.read_all(use_threads=False)

    def column(name: str) -> Any:
        return table[name].chunk(0) if table[name].num_chunks == 1 else table[name].combine_chunks()

    def repetitive(name: str) -> list[str]:
        """Most often all files have the same text here, and then share one string."""
        texts = column(name)
        is_constant = texts[1:].equals(texts[:-1])
        return [texts[0].as_py()] * len(texts) if is_constant else texts.to_pylist()

    def integers(array: pa.Array, dtype: type = np.int64) -> np.ndarray:
        if array.type != pa.from_numpy_dtype(dtype) or array.null_count:
            raise ValueError(f"a manifest has a column of {array.type}, or nulls")
        return np.frombuffer(array.buffers()[1], dtype)[array.offset :][: len(array)].astype(
            np.int64, copy=False
        )

    groups, runs, texts = column("row_groups"), column("id_runs"), repetitive("partition")
    partitions = {text: json.loads(text) for text in set(texts)}
    return Manifest(
        paths=column("path").to_pylist(),
        sizes=integers(column("size")),
        checksums=column("checksum").to_pylist(),
        group_bounds=integers(groups.offsets, np.int32),
        row_groups=integers(groups.values),
        partitions={key: [partitions[text][key] for text in texts] for key in partitions[texts[0]]},
        run_bounds=integers(runs.offsets, np.int32) // 2,
        runs=integers(runs.values).reshape(-1, 2),
        sides=repetitive("sides"),
    )
