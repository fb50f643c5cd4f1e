"""`skip_existing`: the keys that a dataset holds or has deleted, and the inputs that it has rejected."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from imgparquet._build.chunk import Chunk, Doubt, Rejection, RowNames
from imgparquet._build.steps import Step, has_map
from imgparquet._digests.fingerprint import digest
from imgparquet._format.keys import KEY_HASH, deleted_hashes, hash_keys
from imgparquet._format.manifest import Manifest
from imgparquet._format.records import stamped_rejections_of
from imgparquet._format.snapshot import Snapshot
from imgparquet._fs.folder import Folder
from imgparquet._read.dataset import dataset_of, view_of
from imgparquet._read.io.loader import RowLoader
from imgparquet._read.views import View
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.encoding import encode_column
from imgparquet._schema.unischema import Unischema, UnischemaField, is_scalar
from imgparquet._text import some_of
from imgparquet.errors import ColumnError

# Gives some inputs' paths a stamp, which changes with their content. It leaves out those that it does not know.
StampsOf = Callable[[Collection[str]], dict[str, str]]
StampsIn = Callable[[Any, Collection[str]], dict[str, str]]  # the same, for the inputs of one slice

_PATH_CHANGED = (
    "a function changed its path, but skip_existing left files out by the paths that they were listed with"
)


@dataclass(frozen=True)
class Known:
    """What an append leaves out. Workers get it too, so it holds only hashes of the keys."""

    field: UnischemaField
    hashed_for: Snapshot  # without its files
    hashes: np.ndarray  # sorted
    # Each earlier rejection, with the stamps of the input's content at the time, where those were recorded.
    rejected: dict[Rejection, set[str | None]]
    steps: Sequence[Step]

    @property
    def column(self) -> str:
        return self.field.name

    def holds(self, values: Any, wheres: Sequence[str] | None = None) -> np.ndarray:
        """Return whether each value is a key that the dataset holds or has deleted."""
        stored = as_stored(self.field, values, wheres or RowNames(range(len(values))))
        found = np.zeros(len(stored), bool)
        if len(self.hashes):
            hashes = np.frombuffer(hash_keys(self.hashed_for, self.column, stored), KEY_HASH)
            nearest = self.hashes.take(self.hashes.searchsorted(hashes), mode="clip")
            found[np.array([key is not None for key in stored], bool)] = nearest == hashes
        return found

    def rejected_before(self, stamps_of: StampsOf) -> set[str]:
        """Return the paths of the inputs that have not changed since they were rejected."""
        lasting = [each for each in self.rejected if not any(step.may_accept(each) for step in self.steps)]
        now = stamps_of({path for path, _ in lasting}) if lasting else {}
        return {each.path for each in lasting if now.get(each.path, "") in self.rejected[each]}

    def is_on_record(self, rejection: Rejection, stamp: str | None) -> bool:
        return not self.rejected.get(rejection, set()).isdisjoint({stamp, None})

    def before_functions(self) -> "Known":
        """Return what a listing may go by. A function may make any column anew, but seldom changes `path`."""
        if self.column == "path" or not has_map(self.steps):
            return self
        return replace(self, hashes=self.hashes[:0])

    def for_tasks(self) -> "Known":
        """Return no more than `holds` needs."""
        return replace(self, rejected={}, steps=())

    def without_keys(self) -> "Known":
        """Return no more than `is_on_record` needs."""
        return replace(self, hashes=self.hashes[:0], steps=())

    def as_last_step(self, *, listed_paths_were_skipped: bool) -> Step:
        may_mislead = listed_paths_were_skipped and self.column == "path" and has_map(self.steps)
        return _SkipKnown(self.for_tasks(), may_mislead)


@dataclass(frozen=True)
class _SkipKnown(Step):
    """The last step of a build, which sees each key as it would be stored."""

    known: Known
    skipped_by_listed_path: bool

    def apply(self, chunk: Chunk) -> Iterable[Chunk]:
        if (keys := chunk.columns.get(self.known.column)) is None:
            return (chunk,)  # which the schema refuses
        is_known = self.known.holds(keys, chunk.wheres)
        new = chunk.take(np.flatnonzero(~is_known).tolist()) if is_known.any() else chunk
        listed = zip(keys, chunk.wheres, strict=True) if self.skipped_by_listed_path else ()
        doubts = [Doubt(where, _PATH_CHANGED) for key, where in listed if key != where]
        return (Chunk(new.columns, new.wheres, doubts=doubts, filtered=int(is_known.sum())),)

    def digest(self) -> str:
        return digest(self.known.column, self.known.hashes)


def known_to(folder: Folder, snapshot: Snapshot, column: str, steps: Sequence[Step]) -> Known:
    whole = view_of(dataset_of(folder, snapshot))
    field = key_field(whole.source.schema, column)
    held = [hash_keys(snapshot, column, values) for _, values in scan_column(whole, column)]
    hashes = np.frombuffer(b"".join([*held, deleted_hashes(folder, snapshot)]), KEY_HASH)
    rejected: dict[Rejection, set[str | None]] = {}
    for entry in stamped_rejections_of(folder, snapshot.builds):
        rejected.setdefault(Rejection(entry["path"], entry["reason"]), set()).add(entry.get("stamp"))
    return Known(field, replace(snapshot, files=Manifest.of([])), np.sort(hashes), rejected, steps)


def marks_of(keys: Iterable[Any]) -> list[int]:
    """Return short hashes, by which an append finds out whether a rival has added the same keys."""
    return [xxh3_64_intdigest(ascii(key).encode()) for key in keys if key is not None]


def same_keys_added(
    folder: Folder, base: Snapshot | None, column: str, marks: set[int], newest: Snapshot
) -> str | None:
    if newest.schema is None or column not in newest.schema.fields:
        return None
    whole = dataset_of(folder, newest)
    since = whole.subset(newest.row_ids(np.arange(newest.rows)) >= (base.next_row_id if base else 0))
    for _, keys in scan_column(view_of(since), column):
        if same := [key for key in keys if not marks.isdisjoint(marks_of([key]))]:
            return f"another writer has added some of the same rows, such as {same[0]!r}"
    return None


def may_be_key(field: UnischemaField) -> bool:
    return is_scalar(field) and kind_of(field.numpy_dtype) in "USiu" and field.classes is None


def key_field(schema: Unischema, column: str) -> UnischemaField:
    if column not in schema.fields or not may_be_key(schema.fields[column]):
        keys = some_of((name for name, field in schema.fields.items() if may_be_key(field)), 20)
        raise ColumnError(
            f"skip_existing needs a column of text or integers that names each row, and {column!r} is none. "
            + (f"Give it one of {keys} (--skip-by)." if keys else "Build the dataset with such a column.")
        )
    return schema.fields[column]


def as_stored(field: UnischemaField, values: Any, wheres: Sequence[str]) -> list[Any]:
    """Return scalars as the plain Python values that their cells would hold."""
    if field.numpy_dtype is np.str_ and set(map(type, values)) <= {str}:
        return list(values)
    return encode_column(replace(field, nullable=True), values, wheres).to_pylist()


def scan_column(view: View, column: str) -> Iterator[tuple[np.ndarray, list[Any]]]:
    """Yield the snapshot's rows that a view shows, each once, with their values in a column of scalars."""
    with RowLoader(view.only_source, [column]) as loader:
        for groups in view.rows.scans(view.groups):
            rows = np.concatenate([distinct_rows(view, group) for group in groups])
            values = loader.load(rows).take(np.arange(len(rows)))[column]
            yield rows, [value.item() if isinstance(value, np.integer) else value for value in values]


def distinct_rows(view: View, group: int) -> np.ndarray:
    rows = view.rows.rows_in(group)
    return rows[np.diff(rows, prepend=-1) > 0]
