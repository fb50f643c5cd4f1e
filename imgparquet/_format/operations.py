"""What can be committed. Each operation makes the next snapshot, and knows which others it cannot follow."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count
from typing import ClassVar

from imgparquet._format.deletion import delete_files, folders_above, wrong_sizes
from imgparquet._format.manifest import DataFile, Manifest
from imgparquet._format.partitions import FolderNames
from imgparquet._format.records import BuildRecord, rejections_name
from imgparquet._format.segments import Spread
from imgparquet._format.snapshot import Snapshot
from imgparquet._format.workspace import Workspace, is_settled, now
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet._schema.unischema import Unischema
from imgparquet._text import some_of
from imgparquet.errors import ConflictError, DamagedDatasetError

_MOVES_PER_TASK = 128
_Move = tuple[str, str, int]  # from, to, and the size

START_AFRESH = "Run it again without resume. `imgparquet vacuum` deletes what this attempt left."


@dataclass(frozen=True)
class Operation(ABC):
    """A change to a dataset. `base` is what it read, and a subclass's fields are what it changes."""

    folder: Folder
    id: str  # its snapshot's, by which a second attempt knows that the first has committed
    base: Snapshot | None
    # Given to an operation of many files, so that tasks place them and write their manifests.
    spread: Spread | None = field(default=None, kw_only=True)

    noun: ClassVar[str]  # in messages
    keeps_replaced: ClassVar[bool] = (
        True  # whether the files that it replaces are retired, where history is kept
    )

    @abstractmethod
    def conflict(self, later: list[Snapshot]) -> str | None:
        """Say why it cannot follow these snapshots, which came after `base`; None if it can."""

    @abstractmethod
    def applied_to(self, previous: Snapshot) -> Snapshot:
        """Return the newest snapshot with this change made, and with the name of the operation."""

    def snapshot_after(self, previous: Snapshot | None) -> Snapshot:
        previous = previous or Snapshot(0, "", None, Manifest.of([]))
        snapshot = self.applied_to(previous)
        known, fresh = snapshot.field_ids, count(snapshot.next_field_id)
        names = snapshot.schema.fields if snapshot.schema else ()
        return replace(
            snapshot,
            number=previous.number + 1,
            id=self.id,
            created=now(),
            field_ids={name: known[name] if name in known else next(fresh) for name in names},
            next_field_id=next(fresh),
            retiring=[],
        )

    def refusal(self, why: str) -> ConflictError:
        return ConflictError(
            f"This {self.noun} of {self.folder.url_of()!r} was not committed, because {why}. "
            + ("Run it again" if self.noun == "build" else "Open the dataset and run it again")
            + " if it is still wanted."
        )

    def place_files(self) -> None:  # noqa: B027
        """Make its new files durable under their final names. This must bear repeating."""

    def discard_files(self) -> None:  # noqa: B027
        """Delete its new files, after a conflict."""

    def doubts(self) -> list[str]:
        """Return what to warn of once it has committed."""
        return []

    def _abandonment(self, newest: Snapshot | None) -> str | None:
        if newest and self.id in newest.abandoned:
            return "a vacuum took it for dead and deleted its files"
        return None


@dataclass(frozen=True)
class StagingOperation(Operation):
    """An operation whose new files wait in the workspace of the same id."""

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.folder, self.id)

    @cached_property
    def named(self) -> list[DataFile]:
        """Its files under their final names."""
        parts, sides, inside = count(), count(), self.workspace.name() + "/"

        def final(file: DataFile) -> DataFile:
            named_sides = tuple(
                replace(side, path=f"{METADATA}/columns/{self.id}-{next(sides):05d}.columns")
                if side.path.startswith(inside)
                else side
                for side in file.sides
            )
            path = file.path
            if path.startswith(inside):
                path = f"{self._names.folder_of(file.partition)}part-{self.id}-{next(parts):05d}.parquet"
            return replace(file, path=path, sides=named_sides)

        return [final(file) for file in self._staged()]

    def place_files(self) -> None:
        workspace, folder, moves = self.workspace, self.folder, self._moves()
        is_build, small = self.noun == "build", self._small_files()
        shares = [moves[start : start + _MOVES_PER_TASK] for start in range(0, len(moves), _MOVES_PER_TASK)]
        # While no file has moved, a resume can still write a damaged one again.
        if self.spread:
            cut = [*chain.from_iterable(self.spread(check_staged, folder, shares))]
        else:
            found = {workspace.name(entry.name): entry.size for entry in folder.entries(workspace.name())}
            cut = [path for path, _, size in moves if found.get(path, size) != size]
        if cut:
            resume = "Run it again with resume=True (--resume), which writes them anew."
            raise not_whole(workspace, cut, resume if is_build else "Run it again.")
        for name, content in small.items():
            if isinstance(content, bytes):
                folder.write(name, content)
            elif wrong_sizes(folder, [name], [content.size]):  # an earlier attempt may have placed its own
                folder.move(content.path, name, content.size)
        sizes = [len(content) if isinstance(content, bytes) else content.size for content in small.values()]
        placed = (
            self.spread(place_staged, folder, shares) if self.spread else [place_staged(folder, 0, moves)]
        )
        if cut := [*chain.from_iterable(placed), *wrong_sizes(folder, list(small), sizes)]:
            raise not_whole(workspace, cut, START_AFRESH if is_build else "Run it again.")
        folder.sync(dict.fromkeys([*folders_above(small), METADATA, ""]))

    def discard_files(self) -> None:
        delete_files(self.folder, [*(target for _, target, _ in self._moves()), *self._small_files()])
        self.workspace.remove()

    def doubts(self) -> list[str]:
        self._moves()  # no file is named yet if an earlier attempt has committed
        return self._names.doubts()

    @abstractmethod
    def _staged(self) -> list[DataFile]: ...

    @abstractmethod
    def _small_files(self) -> Mapping[str, bytes | DataFile]:
        """Return its other files by their final names: the content, or the staged file."""

    @abstractmethod
    def _folder_names(self) -> FolderNames: ...

    @cached_property
    def _names(self) -> FolderNames:
        return self._folder_names()

    def _moves(self) -> list[_Move]:
        return [
            (staged.path, named.path, staged.size)
            for pair in zip(self._staged(), self.named, strict=True)
            for staged, named in zip(*map(DataFile.with_side_files, pair), strict=True)
            if staged.path != named.path
        ]


@dataclass(frozen=True)
class Write(StagingOperation):
    """A finished build."""

    schema: Unischema
    partition_by: list[str]
    petastorm: bool
    staged: list[DataFile]
    record: BuildRecord
    rejections: bytes | DataFile  # their list, or the staged file that holds it

    noun = "build"
    keeps_rows: ClassVar[bool] = False

    def conflict(self, later: list[Snapshot]) -> str | None:
        rivals = {snapshot.operation for snapshot in later} - {"vacuum", "tag"}
        if self.keeps_rows:
            rivals &= {"overwrite", "restore", "purge"}
        return came_first(later, rivals) or self._abandonment(later[-1] if later else self.base)

    def applied_to(self, previous: Snapshot) -> Snapshot:
        return replace(
            previous,
            operation="create",
            schema=self.schema,
            files=Manifest.of(self.named),
            partition_by=self.partition_by,
            petastorm=self.petastorm,
            builds=[self.record],
            lineage=self.id,
            next_row_id=self.record.rows,
            field_ids={},
            next_field_id=0,
            added=[],
            optional=[],
            salt=previous.salt if previous.keeps_history else self.id,
        )

    def _staged(self) -> list[DataFile]:
        return self.staged

    def _small_files(self) -> Mapping[str, bytes | DataFile]:
        return {rejections_name(self.id): self.rejections} if self.rejections else {}

    def _folder_names(self) -> FolderNames:
        files = self.base.files if self.base else Manifest.of([])
        return FolderNames.beside(files, keep=self.keeps_rows, petastorm=self.petastorm)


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
        if not previous.keeps_history:
            return replace(created, operation="overwrite", abandoned=previous.abandoned + replaced)
        purged = [replace(file, forgotten=True) for file in previous.deleted_keys if file.purged]
        return replace(
            created, operation="overwrite", finished=previous.finished + replaced, deleted_keys=purged
        )


@dataclass(frozen=True)
class Append(Write):
    """Rows after whichever are there. It read only the schema and the partitioning, which must still fit."""

    # Given the newest snapshot, says which of the keys that this build found absent have been added since.
    clash: Callable[[Snapshot], str | None] | None = None

    keeps_rows = True

    def conflict(self, later: list[Snapshot]) -> str | None:
        if why := super().conflict(later):
            return why
        base, previous = self.base, later[-1] if later else self.base
        if previous is None or previous.schema is None:
            return None
        had_columns = base is not None and base.schema is not None
        if previous.added != (base.added if base else []) or (
            base and had_columns and previous.field_ids != base.field_ids
        ):
            return "an edit changed the columns first"
        if previous.partition_by != self.partition_by or not agreed_schema(previous.schema, self.schema):
            return "another writer committed a different schema, partitioning or class numbers first"
        return self.clash(previous) if later and self.clash else None

    def applied_to(self, previous: Snapshot) -> Snapshot:
        if previous.schema is None:
            return super().applied_to(previous)
        return replace(
            previous,
            operation="append",
            schema=agreed_schema(previous.schema, self.schema),
            files=previous.files + Manifest.of(self.named, previous.next_row_id),
            next_row_id=previous.next_row_id + self.record.rows,
            petastorm=previous.petastorm or self.petastorm,
            builds=[*previous.builds, self.record],
        )


WRITES: dict[str, type[Write]] = {"create": Create, "append": Append, "overwrite": Overwrite}


@dataclass(frozen=True)
class Abandon(Operation):
    """A vacuum's snapshot. Once it exists, nothing can come to need the dead builds' or ended snapshots' files."""

    dead: list[str]
    ends: list[int] = field(default_factory=list)

    noun = "vacuum"

    def conflict(self, later: list[Snapshot]) -> str | None:
        if later and any(is_settled(build_id, later[-1]) for build_id in self.dead):
            return "a build that it took for dead has been committed or abandoned since"
        if later and not set(self.ends).isdisjoint(later[-1].tags.values()):
            return "a snapshot that it was to end has been tagged since"
        return None

    def applied_to(self, previous: Snapshot) -> Snapshot:
        ended = with_ended(previous.ended, self.ends)
        return replace(previous, operation="vacuum", abandoned=previous.abandoned + self.dead, ended=ended)


def check_staged(folder: Folder, _index: int, moves: list[_Move]) -> list[str]:
    """Return the files that are still staged, and not whole."""
    entries = folder.each(folder.stat, [path for path, _, _ in moves])
    return [
        path for (path, _, size), entry in zip(moves, entries, strict=True) if entry and entry.size != size
    ]


def place_staged(folder: Folder, _index: int, moves: list[_Move]) -> list[str]:
    """Return the files that have not arrived whole."""
    sizes = {target: size for _, target, size in moves}
    folder.each(lambda move: folder.move(*move), moves)
    cut = wrong_sizes(folder, list(sizes), sizes.values())
    folder.sync([] if cut else folders_above(sizes))
    return cut


def came_first(later: Iterable[Snapshot], rivals: Collection[str]) -> str | None:
    found = [snapshot.operation for snapshot in later if snapshot.operation in rivals]
    return (
        f"another writer's {'overwrite' if 'overwrite' in found else found[0]} came first" if found else None
    )


def with_ended(runs: Sequence[list[int]], numbers: Iterable[int]) -> list[list[int]]:
    joined: list[list[int]] = []
    for first, last in sorted([*runs, *([number, number] for number in numbers)]):
        if joined and first <= joined[-1][1] + 1:
            joined[-1][1] = max(last, joined[-1][1])
        else:
            joined.append([first, last])
    return joined


def not_whole(workspace: Workspace, paths: list[str], advice: str) -> DamagedDatasetError:
    return DamagedDatasetError(
        f"This write to {workspace.folder.url_of()!r} was not committed, and the dataset is as it was, because "
        f"some of its files are not as it wrote them: {some_of(paths, 3)}. {advice}"
    )


def agreed_schema(theirs: Unischema, ours: Unischema) -> Unischema | None:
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
