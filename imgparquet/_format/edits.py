"""Operations on rows that are already committed: edits, tags and restores."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property

from xxhash import xxh3_64_hexdigest

from imgparquet._format.commit import commit, tidy_up
from imgparquet._format.deletion import delete_files, folders_above, wrong_sizes
from imgparquet._format.keys import keys_to_store
from imgparquet._format.manifest import DataFile, Manifest
from imgparquet._format.operations import Operation, StagingOperation, agreed_schema, came_first, with_ended
from imgparquet._format.partitions import FolderNames
from imgparquet._format.records import KeyFile
from imgparquet._format.retiring import under_either_name
from imgparquet._format.snapshot import Snapshot, why_gone
from imgparquet._format.workspace import Workspace
from imgparquet._schema.unischema import Unischema
from imgparquet.errors import DamagedDatasetError, ImgParquetError, ImgParquetWarning

_CHANGE_NOTHING = ("tag", "vacuum")


@dataclass(frozen=True)
class Edit(StagingOperation):
    """Some files in place of others. Those inside its workspace are staged, and the rest are the dataset's."""

    base: Snapshot
    name: str
    replaced: dict[str, list[DataFile]]  # what takes each file's place
    schema: Unischema | None = None
    added: list[str] | None = None
    deleted_keys: bytes = b""
    partition_by: list[str] | None = None

    noun = "edit"

    def conflict(self, later: list[Snapshot]) -> str | None:
        base, newest = self.base, later[-1] if later else self.base
        if why := came_first(later, ("overwrite", "restore", "purge")) or self._abandonment(newest):
            return why
        if newest.lineage != base.lineage:
            return "the dataset has been replaced"
        if not later:
            return None
        ours, theirs = base.files.versions(), newest.files.versions()
        touched = {
            version for path, version in zip(base.files.paths, ours, strict=True) if path in self.replaced
        }
        if not touched <= set(theirs):
            return "another edit has changed some of the same files since this dataset was opened"
        if (newest.field_ids, newest.added) != (base.field_ids, base.added):
            return "another edit has changed the columns since this dataset was opened"
        if self._changes_columns and ours != theirs:
            return "it changes the columns, and another writer has changed the rows since this dataset was opened"
        if not self._schema_after(newest):
            return "another writer gave new classes other numbers first"
        return None

    def applied_to(self, previous: Snapshot) -> Snapshot:
        files, parts, done = previous.files, [], 0
        for index in (index for index, path in enumerate(files.paths) if path in self.replaced):
            parts += [files.part(done, index), Manifest.of(self._placed[files.paths[index]])]
            done = index + 1
        files = Manifest.joined([*parts, files.part(done, len(files))])
        if not set(previous.added) <= set(self._added):
            files = Manifest.of(map(self._without_dead_sides, files))
        schema = self._schema_after(previous)
        assert schema is not None
        return replace(
            previous,
            operation=self.name,
            schema=schema,
            files=files,
            partition_by=previous.partition_by if self.partition_by is None else self.partition_by,
            optional=[
                name for name in schema.fields if name in previous.optional or name not in previous.field_ids
            ],
            added=self._added,
            finished=[*previous.finished, self.id],
            deleted_keys=previous.deleted_keys + self._key_files,
            keeps_history=True,
        )

    @property
    def _added(self) -> list[str]:
        return self.base.added if self.added is None else self.added

    @property
    def _changes_columns(self) -> bool:
        before, after = self.base.schema, self.schema or self.base.schema
        assert before and after
        return self._added != self.base.added or _forms(before) != _forms(after)

    def _schema_after(self, previous: Snapshot) -> Unischema | None:
        ours = self.schema or self.base.schema
        assert ours and previous.schema
        if previous.schema == self.base.schema:
            return ours
        return None if self._changes_columns else agreed_schema(previous.schema, ours)

    def _without_dead_sides(self, file: DataFile) -> DataFile:
        """Keep each added column in the one side file that counts for it, and no file that holds none."""
        sides = []
        for side in file.sides:
            if live := tuple(c for c in side.columns if c in self._added and file.side_of(c) is side):
                sides.append(replace(side, columns=live))
        return replace(file, sides=tuple(sides))

    def _staged(self) -> list[DataFile]:
        files = [self._without_dead_sides(file) for files in self.replaced.values() for file in files]
        assert all(sum(file.id_runs[1::2]) == sum(file.row_groups) for file in files)
        return files

    @cached_property
    def _placed(self) -> dict[str, list[DataFile]]:
        named = iter(self.named)
        return {path: [next(named) for _ in files] for path, files in self.replaced.items()}

    @cached_property
    def _keys(self) -> bytes:
        return keys_to_store(self.deleted_keys)

    @property
    def _key_files(self) -> list[KeyFile]:
        file = KeyFile(self.id, xxh3_64_hexdigest(self._keys), self.name == "purge")
        return [file] if self._keys else []

    def _small_files(self) -> dict[str, bytes]:
        return {file.path: self._keys for file in self._key_files}

    def _folder_names(self) -> FolderNames:
        keep = self.partition_by in (None, self.base.partition_by)
        return FolderNames.beside(self.base.files, keep=keep, petastorm=self.base.petastorm)


@dataclass(frozen=True)
class PurgingEdit(Edit):
    """A delete that also ends the snapshots that held the rows, and every unfinished build and edit."""

    ends: list[int] = field(default_factory=list)
    dead: list[str] = field(default_factory=list)
    struck_notes: frozenset[str] = frozenset()

    noun = "purge"
    keeps_replaced = False

    def conflict(self, later: list[Snapshot]) -> str | None:
        # Even a tag's snapshot holds the rows, and it is not among those that this one ends.
        if later:
            return f"another writer's {later[0].operation} came first"
        return super().conflict(later)

    def applied_to(self, previous: Snapshot) -> Snapshot:
        builds = [
            replace(build, notes=[note for note in build.notes if note not in self.struck_notes])
            for build in previous.builds
        ]
        return replace(
            super().applied_to(previous),
            builds=builds,
            abandoned=previous.abandoned + self.dead,
            ended=with_ended(previous.ended, self.ends),
        )


@dataclass(frozen=True)
class Tag(Operation):
    """Gives a name to `target`, or with None frees it."""

    base: Snapshot
    name: str
    target: Snapshot | None

    noun = "tag"

    def conflict(self, later: list[Snapshot]) -> str | None:
        if not later:
            return None
        if later[-1].tags.get(self.name) != self.base.tags.get(self.name):
            return f"another writer has changed the tag {self.name!r} meanwhile"
        return _loss_of(self.target, later[-1]) if self.target else None

    def applied_to(self, previous: Snapshot) -> Snapshot:
        tags = {name: number for name, number in previous.tags.items() if name != self.name}
        tags |= {self.name: self.target.number} if self.target else {}
        return replace(previous, operation="tag", tags=tags, keeps_history=True)


@dataclass(frozen=True)
class Restore(Operation):
    """An earlier snapshot's rows. A name that has left the dataset never returns, so those files are copied."""

    base: Snapshot
    target: Snapshot
    # As far as the target's lineage has counted since, so that no id is given twice.
    next_row_id: int
    next_field_id: int

    noun = "restore"

    def conflict(self, later: list[Snapshot]) -> str | None:
        if rival := next((each for each in later if each.operation not in _CHANGE_NOTHING), None):
            return f"another writer's {rival.operation} came first"
        newest = later[-1] if later else self.base
        return self._abandonment(newest) or _loss_of(self.target, newest)

    def applied_to(self, previous: Snapshot) -> Snapshot:
        target, kept = self.target, {build.id for build in self.target.builds}
        purged = [replace(file, forgotten=False) for file in previous.deleted_keys if file.purged]
        return replace(
            previous,
            operation="restore",
            schema=target.schema,
            files=replace(target.files, paths=[self._copies.get(path, path) for path in target.files.paths]),
            partition_by=target.partition_by,
            petastorm=target.petastorm,
            builds=target.builds,
            finished=[*previous.finished, *(b.id for b in previous.builds if b.id not in kept), self.id],
            lineage=target.lineage,
            next_row_id=self.next_row_id,
            field_ids=target.field_ids,
            next_field_id=self.next_field_id,
            added=target.added,
            optional=target.optional,
            deleted_keys=[file for file in target.deleted_keys if not file.purged] + purged,
            keeps_history=True,
        )

    def place_files(self) -> None:
        folder, files = self.folder, self.target.files
        sizes = dict(zip(files.paths, files.sizes.tolist(), strict=True))

        def copy(path: str) -> None:
            def from_name(name: str) -> None:
                if (entry := folder.stat(name)) and entry.size != sizes[path]:
                    raise self._damaged(name)
                folder.copy(name, self._copies[path], sizes[path])

            under_either_name(path, from_name)

        folder.each(copy, self._copies)
        sides = files.side_files()
        if cut := wrong_sizes(folder, [side.path for side in sides], [side.size for side in sides]):
            raise self._damaged(cut[0])
        folder.sync([*folders_above(self._copies.values()), ""])

    def discard_files(self) -> None:
        delete_files(self.folder, list(self._copies.values()))
        Workspace(self.folder, self.id).remove()

    def _damaged(self, name: str) -> DamagedDatasetError:
        return DamagedDatasetError(
            f"Snapshot {self.target.number} was not restored, because {self.folder.url_of(name)!r} is missing or "
            "not of the size that was written. Restore that file from a copy."
        )

    @cached_property
    def _copies(self) -> dict[str, str]:
        live = set(self.base.files.paths)
        return {
            path: f"{path[: path.rfind('/') + 1]}part-{self.id}-{number:05d}.parquet"
            for number, path in enumerate(path for path in self.target.files.paths if path not in live)
        }


def commit_edit(edit: Edit | Restore) -> Snapshot:
    try:
        snapshot = commit(edit)
        try:
            tidy_up(Workspace(edit.folder, edit.id), snapshot)
        except ImgParquetError as error:
            warnings.warn(
                f"The {edit.noun} is committed, but tidying up failed, so tools that read every Parquet file may "
                f"see old rows too. `imgparquet vacuum` finishes that. {error}",
                ImgParquetWarning,
                stacklevel=3,
            )
    except (OSError, KeyboardInterrupt) as error:
        error.add_note(
            f"The {edit.noun} may or may not have committed: `imgparquet history` says which, "
            "and `imgparquet vacuum` deletes what it left."
        )
        raise
    return snapshot


def _loss_of(target: Snapshot, newest: Snapshot) -> str | None:
    why = why_gone(target, newest)
    return why and f"snapshot {target.number} can no longer be read: {why}"


def _forms(schema: Unischema) -> list[object]:
    return [replace(each, classes=None) for each in schema.fields.values()]
