"""Erasing rows from history: which snapshots must end, and what else still names the rows."""

import json
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from imgparquet._build.known import scan_column
from imgparquet._edit.target import newest_of
from imgparquet._format.edits import Edit, PurgingEdit, commit_edit
from imgparquet._format.records import REJECTIONS
from imgparquet._format.retention import kept_numbers
from imgparquet._format.snapshot import Snapshot, read_snapshot, why_gone
from imgparquet._format.vacuum import clear_away
from imgparquet._format.workspace import is_settled, workspaces_in
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet._read.dataset import Dataset, dataset_of, view_of
from imgparquet._read.views import View
from imgparquet._text import counted, printable, some_of
from imgparquet.errors import ConflictError, DamagedDatasetError, ImgParquetError, ImgParquetWarning

_WORD = re.compile(r"\w+")
_STRUCK = json.dumps({"path": "(purged)", "reason": "This entry named a row that was purged."}).encode()


class _Paths:
    """The purged rows' paths, which notes and rejections may quote."""

    def __init__(self, paths: Collection[str]) -> None:
        self.all = set(paths)
        # A text is searched only for the paths whose longest word it has.
        self._by_word: dict[str, list[str]] = defaultdict(list)
        for spelling in {
            each for path in paths if path for each in (path, repr(path)[1:-1], printable(path))
        }:
            self._by_word[max(_WORD.findall(spelling), key=len, default="")].append(spelling)

    def are_in(self, text: str) -> bool:
        candidates = (path for word in {"", *_WORD.findall(text)} for path in self._by_word.get(word, ()))
        return any(
            path in text and re.search(rf"(?<!\w){re.escape(path)}(?!\w)", text) for path in candidates
        )


@dataclass(frozen=True)
class Purge:
    view: View  # those of the rows that the newest snapshot still holds
    ended: list[int]
    paths: _Paths
    doubts: list[str]

    def commit(self, edit: Edit) -> Snapshot:
        """Commit the delete of `view`, and erase all that is left of the rows."""
        folder, base = edit.folder, edit.base
        # The paths cannot be kept for a vacuum to finish this with, so it comes first. It changes no row.
        _scrub_rejections(folder, self.paths)
        workspaces = workspaces_in(folder)
        dead = [each.id for each in workspaces if each.id != edit.id and not is_settled(each.id, base)]
        notes = frozenset(note for build in base.builds for note in build.notes if self.paths.are_in(note))
        snapshot = commit_edit(PurgingEdit(**vars(edit), ends=self.ended, dead=dead, struck_notes=notes))
        try:
            clear_away(folder, snapshot, workspaces, dead, math.inf)
        except (ImgParquetError, KeyboardInterrupt) as error:
            error.add_note(
                "The rows are deleted, but their bytes may still be in the folder. "
                "`imgparquet vacuum` finishes the purge."
            )
            raise
        for doubt in self.doubts:
            warnings.warn(doubt, ImgParquetWarning, stacklevel=2)
        return snapshot


def plan_purge(view: View) -> Purge:
    folder, opened = view.folder, view.snapshot
    latest, ids, paths = newest_of(folder), _ids_of(view), _Paths(_paths_of(view))
    positions = latest.positions_of(ids) if latest.lineage == opened.lineage else ids[:0]
    newest = dataset_of(folder, latest)
    live = newest.subset(np.sort(positions[positions >= 0]))
    doomed = _other_rows_with(paths, folder, latest)
    doomed[opened.lineage].append(ids)

    ended = []
    unsearched = set()  # the lineages in which the same images could not be looked for by their paths
    for number, snapshot in _kept(folder, latest):
        if (
            snapshot is None
            or any(paths.are_in(note) for build in snapshot.builds for note in build.notes)
            or any((snapshot.positions_of(each) >= 0).any() for each in doomed[snapshot.lineage])
        ):
            ended.append(number)
        elif not (why_gone(snapshot, latest) or (paths.all and _has_paths(snapshot))):
            unsearched.add(snapshot.lineage)
    if tags := sorted(name for name, number in latest.tags.items() if number in ended):
        raise ConflictError(
            f"Nothing was purged from {folder.url_of()!r}, because the rows are held by {counted(len(tags), 'tag')}: "
            f"{some_of(tags, 20)}. Free each with tag(ds, name, remove=True) (`imgparquet tag --remove`) first."
        )
    doubts = []
    if unsearched - {opened.lineage}:
        doubts.append(
            f"{folder.url_of()!r} also keeps snapshots from the other side of an overwrite, and without a `path` "
            "column there is no telling whether they hold the same rows. Purge those too, or end old snapshots "
            "with `imgparquet vacuum --keep-history 0`."
        )
    if twins := len(_ids_with(paths, newest)) - len(_ids_with(paths, live)):
        doubts.append(
            f"{folder.url_of()!r} still holds {counted(twins, 'row')} with the path of a purged one. "
            "If those are the same images, purge them too."
        )
    return Purge(view_of(live), ended, paths, doubts)


def _kept(folder: Folder, latest: Snapshot) -> Iterator[tuple[int, Snapshot | None]]:
    """Yield None for a damaged snapshot, which may hold anything."""
    for number in kept_numbers(folder, latest):
        try:
            snapshot = read_snapshot(folder, number)
        except DamagedDatasetError:
            snapshot = None
        yield number, snapshot


def _ids_of(view: View) -> np.ndarray:
    rows = [view.rows.rows_in(group) for group in view.groups]
    return np.unique(view.snapshot.row_ids(np.concatenate([np.zeros(0, np.int64), *rows])))


def _has_paths(snapshot: Snapshot) -> bool:
    field = snapshot.schema.fields.get("path") if snapshot.schema else None
    return field is not None and field.numpy_dtype is np.str_ and not field.shape


def _paths_of(view: View) -> set[str]:
    if not _has_paths(view.snapshot):
        return set()
    return {str(path) for _, paths in scan_column(view, "path") for path in paths if path is not None}


def _ids_with(paths: _Paths, ds: Dataset) -> np.ndarray:
    """Return the ids of the rows that have one of these paths."""
    if not (paths.all and len(ds) and _has_paths(view_of(ds).snapshot)):
        return np.zeros(0, np.int64)
    return _ids_of(view_of(ds.where([("path", "in", paths.all)])))


def _other_rows_with(paths: _Paths, folder: Folder, latest: Snapshot) -> dict[str, list[np.ndarray]]:
    """An image that was deleted or overwritten, and then added again, has had other ids. Return them by lineage."""
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    seen = set(latest.files.paths)
    for _, snapshot in _kept(folder, latest) if paths.all else ():
        if snapshot is None or why_gone(snapshot, latest) or not _has_paths(snapshot):
            continue
        unseen = replace(snapshot, files=snapshot.files.where(lambda path: path not in seen))
        seen.update(unseen.files.paths)
        ids = _ids_with(paths, dataset_of(folder, unseen))
        if snapshot.lineage == latest.lineage:
            ids = ids[latest.positions_of(ids) < 0]  # a current row goes only if the view shows it
        if len(ids):
            found[snapshot.lineage].append(ids)
    return found


def _scrub_rejections(folder: Folder, paths: _Paths) -> None:
    def names_a_path(line: bytes) -> bool:
        try:
            return any(paths.are_in(value) for value in json.loads(line).values() if isinstance(value, str))
        except (ValueError, AttributeError):
            return paths.are_in(line.decode(errors="replace"))

    names = (f"{METADATA}/{entry.name}" for entry in folder.entries(METADATA)) if paths.all else ()
    for name in filter(REJECTIONS.fullmatch, names):
        lines = folder.read(name).splitlines()
        if (scrubbed := [_STRUCK if names_a_path(line) else line for line in lines]) != lines:
            folder.write(name, b"".join(line + b"\n" for line in scrubbed))
