"""Comparing a build's rows with those already committed, for what no fingerprint can settle."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from imgparquet._digests.captured import contents_digest
from imgparquet._format.deletion import PART
from imgparquet._format.manifest import Manifest
from imgparquet._format.operations import Write
from imgparquet._format.records import BuildRecord
from imgparquet._format.snapshot import Snapshot
from imgparquet._fs.folder import Folder
from imgparquet._read.dataset import Dataset, dataset_of
from imgparquet._text import counted
from imgparquet.errors import NotFoundError

_WINDOW_MB = 32
_PATHS_AT_ONCE = 2**16
_SAMPLED_ROWS = 8
_SEARCHED_ROWS = 64
_SEARCHED_BUILDS = 16


def build_with_same_rows(change: Write, base: Snapshot, records: Sequence[BuildRecord]) -> BuildRecord | None:
    """Return the one of these committed builds whose rows equal the staged ones, if any."""
    folder = change.folder
    staged = replace(
        base, schema=change.schema, partition_by=change.partition_by, files=Manifest.of(change.staged)
    )
    ours = dataset_of(folder, staged)
    try:
        for record in (record for record in records if record.rows == len(ours)):
            theirs = _rows_of_build(folder, base, record)
            if len(theirs) < record.rows:
                continue  # an edit has replaced some of its files, and the rest prove nothing
            starts_alike = _digests(ours, 1) == _digests(theirs, 1)
            if starts_alike and all(map(str.__eq__, _all_digests(ours), _all_digests(theirs))):
                return record
    except NotFoundError:
        pass  # an earlier attempt had found the rows to be new, and has begun to commit them
    return None


def note_on_repeats(folder: Folder, snapshot: Snapshot, *, values_may_vary: bool) -> str | None:
    """Say so if the snapshot's newest build has added rows that earlier ones wrote."""
    *earlier, record = snapshot.builds
    ours = _rows_of_build(folder, snapshot, record)
    path = ours.schema.fields.get("path")
    if path and not path.shape:
        theirs = dataset_of(
            folder, replace(snapshot, files=snapshot.files.where(lambda path: record.id not in path))
        )
        found = _repeated_paths(ours, theirs, values_may_vary)
    else:
        recent = (_rows_of_build(folder, snapshot, build) for build in earlier[-_SEARCHED_BUILDS:])
        found = _repeated_start(ours, recent)
    return found and (
        f"This append repeats rows of {folder.url_of()!r}: {found}. resume=True skips only a build whose inputs "
        "and options are all unchanged, so an input that has grown is added whole. Append only what is new, "
        f'or use mode="overwrite". Snapshot {snapshot.number - 1} holds the dataset as it was.'
    )


def _repeated_paths(ours: Dataset, theirs: Dataset, values_may_vary: bool) -> str | None:
    position_of = {path: position for position, path in enumerate(_paths(ours)) if path is not None}
    shared = {path: position for position, path in enumerate(_paths(theirs)) if path in position_of}
    if not shared:
        return None
    # Two folders may both hold a cat/001.jpg, so the images of a few such rows must agree too.
    arrays = [name for name, field in ours.schema.fields.items() if field.shape] or list(ours.schema.fields)
    ours, theirs = ours.select(arrays), theirs.select(arrays)
    for path in islice(shared, 0, None, max(1, len(shared) // _SAMPLED_ROWS)):
        if values_may_vary or contents_digest(ours[position_of[path]]) == contents_digest(
            theirs[shared[path]]
        ):
            return f"it already held {counted(len(shared), 'path')} of this build, such as {path!r}"
    return None


def _repeated_start(ours: Dataset, builds: Iterator[Dataset]) -> str | None:
    start = _digests(ours, _SEARCHED_ROWS)
    for theirs in builds:
        if set(_digests(theirs, 1)).isdisjoint(start):
            continue
        their_start = _digests(theirs, _SEARCHED_ROWS)
        # New files of a shuffled folder come between the old. Rows that are not distinct could match by chance.
        sample, remaining = their_start[:_SAMPLED_ROWS], iter(start)
        is_interleaved = len(set(sample)) == _SAMPLED_ROWS and all(row in remaining for row in sample)
        if is_interleaved or their_start == start[: len(their_start)]:
            return f"it begins as an earlier build of {counted(len(theirs), 'row')} does"
    return None


def _rows_of_build(folder: Folder, snapshot: Snapshot, record: BuildRecord) -> Dataset:
    files = snapshot.files.where(lambda path: (match := PART.fullmatch(path)) and match["build"] == record.id)
    return dataset_of(folder, replace(snapshot, files=files))


def _paths(ds: Dataset) -> Iterator[str]:
    with ds.select("path").reader(batch_size=_PATHS_AT_ONCE, threads=0) as reader:
        for batch in reader:
            yield from batch["path"]


def _digests(ds: Dataset, count: int) -> list[str]:
    return [contents_digest(ds[position]) for position in range(min(count, len(ds)))]


def _all_digests(ds: Dataset) -> Iterator[str]:
    with ds.reader(window_mb=_WINDOW_MB) as reader:
        yield from map(contents_digest, reader)
