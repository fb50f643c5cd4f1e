"""What can be committed. Each operation makes the next snapshot, and knows which others it cannot follow."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from imgparquet._format.deletion import delete_files, folders_above, wrong_sizes
from imgparquet._format.manifest import DataFile, Manifest
from imgparquet._format.partitions import FolderNames
from imgparquet._format.snapshot import BuildRecord, Snapshot, rejections_name
from imgparquet._format.workspace import Workspace, is_settled, now
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet._schema.unischema import Unischema
from imgparquet._text import some_of
from imgparquet.errors import DamagedDatasetError

START_AFRESH = "Run it again without resume. `imgparquet vacuum` deletes what this attempt left."


@dataclass(frozen=True)
class Operation(ABC):
    """A change to a dataset. `base` is what it read, and a subclass's fields are what it changes."""

    folder: Folder
    id: str  # its snapshot's, by which a second attempt knows that the first has committed
    base: Snapshot | None

    noun: ClassVar[str]  # in messages

    @abstractmethod
    def conflict(self, later: list[Snapshot]) -> str | None:
        """Say why it cannot follow these snapshots, which came after `base`; None if it can."""

    @abstractmethod
    def applied_to(self, previous: Snapshot) -> Snapshot:
        """Return the newest snapshot with this change made, and with the name of the operation."""

    def snapshot_after(self, previous: Snapshot | None) -> Snapshot:
        previous = previous or Snapshot(0, "", None, Manifest.of([]))
        return replace(self.applied_to(previous), number=previous.number + 1, id=self.id, created=now())

    def place_files(self) -> None:  # noqa: B027
        """Make its new files durable under their final names. This must bear repeating."""

    def discard_files(self) -> None:  # noqa: B027
        """Delete its new files, after a conflict."""

    def doubts(self) -> list[str]:
        """Return what to warn of once it has committed."""
        return []


@dataclass(frozen=True)
class Write(Operation):
    """A finished build, whose files wait in the workspace of the same id."""

    schema: Unischema
    partition_by: list[str]
    petastorm: bool
    staged: list[DataFile]
    record: BuildRecord
    rejections: list[tuple[str, str]]

    noun = "build"
    keeps_rows: ClassVar[bool] = False

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.folder, self.id)

    @cached_property
    def files(self) -> Manifest:
        """The staged files under their final names."""
        return Manifest.of(
            replace(file, path=f"{self._names.folder_of(file.partition)}part-{self.id}-{number:05d}.parquet")
            for number, file in enumerate(self.staged)
        )

    def conflict(self, later: list[Snapshot]) -> str | None:
        if rivals := self._rivals([snapshot.operation for snapshot in later]):
            return f"another writer's {'overwrite' if 'overwrite' in rivals else rivals[0]} came first"
        if (previous := later[-1] if later else self.base) and self.id in previous.abandoned:
            return "a vacuum took it for dead and deleted its files"
        return None

    def applied_to(self, previous: Snapshot) -> Snapshot:
        return replace(
            previous,
            operation="create",
            schema=self.schema,
            files=self.files,
            partition_by=self.partition_by,
            petastorm=self.petastorm,
            builds=[self.record],
        )

    def place_files(self) -> None:
        workspace, folder = self.workspace, self.folder
        # While no file has moved, a resume can still write a damaged one again.
        found = {workspace.name(entry.name): entry.size for entry in folder.entries(workspace.name())}
        if cut := [file.path for file in self.staged if found.get(file.path, file.size) != file.size]:
            raise not_whole(
                workspace, cut, "Run it again with resume=True (--resume), which writes them anew."
            )
        paths, sizes = list(self.files.paths), [file.size for file in self.staged]
        moves = list(zip([file.path for file in self.staged], paths, sizes, strict=True))
        if self.rejections:
            lines = (json.dumps({"path": path, "reason": reason}) + "\n" for path, reason in self.rejections)
            data = "".join(lines).encode()
            folder.write(rejections_name(self.id), data)
            paths.append(rejections_name(self.id))
            sizes.append(len(data))
        folder.each(lambda move: folder.move(*move), moves)
        if cut := wrong_sizes(folder, paths, sizes):
            raise not_whole(workspace, cut, START_AFRESH)
        folder.sync([*folders_above(self.files.paths), METADATA, ""])

    def discard_files(self) -> None:
        delete_files(self.folder, [*self.files.paths, rejections_name(self.id)])
        self.workspace.remove()

    def doubts(self) -> list[str]:
        for file in self.staged:  # none is named yet if an earlier attempt has committed
            self._names.folder_of(file.partition)
        return self._names.doubts()

    def _rivals(self, operations: list[str]) -> list[str]:
        return [operation for operation in operations if operation != "vacuum"]

    @cached_property
    def _names(self) -> FolderNames:
        existing = [(file.path, file.partition) for file in self.base.files] if self.base else []
        return FolderNames(existing, keep=self.keeps_rows, petastorm=self.petastorm)


class Create(Write):
    """The first rows. Any other writer that comes first wins."""

    def conflict(self, later: list[Snapshot]) -> str | None:
        return "the dataset exists" if self.base and self.base.schema else super().conflict(later)


class Overwrite(Write):
    """Rows in place of those that it read, so any other writer that comes first wins."""

    def applied_to(self, previous: Snapshot) -> Snapshot:
        created = super().applied_to(previous)
        if previous.schema is None:
            return created
        replaced = [record.id for record in previous.builds]
        return replace(created, operation="overwrite", abandoned=previous.abandoned + replaced)


class Append(Write):
    """Rows after whichever are there. It read only the schema and the partitioning, which must still fit."""

    keeps_rows = True

    def conflict(self, later: list[Snapshot]) -> str | None:
        if why := super().conflict(later):
            return why
        previous = later[-1] if later else self.base
        if previous is None or previous.schema is None:
            return None
        if previous.partition_by != self.partition_by or not _agreed_schema(previous.schema, self.schema):
            return "another writer committed a different schema, partitioning or class numbers first"
        return None

    def applied_to(self, previous: Snapshot) -> Snapshot:
        if previous.schema is None:
            return super().applied_to(previous)
        return replace(
            previous,
            operation="append",
            schema=_agreed_schema(previous.schema, self.schema),
            files=previous.files + self.files,
            petastorm=previous.petastorm or self.petastorm,
            builds=[*previous.builds, self.record],
        )

    def _rivals(self, operations: list[str]) -> list[str]:
        return [operation for operation in operations if operation == "overwrite"]


WRITES: dict[str, type[Write]] = {"create": Create, "append": Append, "overwrite": Overwrite}


@dataclass(frozen=True)
class Abandon(Operation):
    """A vacuum's snapshot. Once it exists, the dead builds cannot commit, so their files are safe to delete."""

    dead: list[str]

    noun = "vacuum"

    def conflict(self, later: list[Snapshot]) -> str | None:
        if later and any(is_settled(build_id, later[-1]) for build_id in self.dead):
            return "a build that it took for dead has been committed or abandoned since"
        return None

    def applied_to(self, previous: Snapshot) -> Snapshot:
        return replace(previous, operation="vacuum", abandoned=previous.abandoned + self.dead)


def not_whole(workspace: Workspace, paths: list[str], advice: str) -> DamagedDatasetError:
    return DamagedDatasetError(
        f"This build of {workspace.folder.url_of()!r} was not committed, and the dataset is as it was, because "
        f"some of its files are not as it wrote them: {some_of(paths, 3)}. {advice}"
    )


def _agreed_schema(theirs: Unischema, ours: Unischema) -> Unischema | None:
    """Return the schema for both writers' rows: the same fields, where one's classes extend the other's."""
    if theirs.fields.keys() != ours.fields.keys():
        return None
    fields = []
    for name, their_field in theirs.fields.items():
        short, long = sorted((their_field, ours.fields[name]), key=lambda field: len(field.classes or ()))
        if short != replace(long, classes=short.classes and (long.classes or [])[: len(short.classes)]):
            return None
        fields.append(long)
    return Unischema(theirs.name, fields)
