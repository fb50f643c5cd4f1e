"""A snapshot's data files, held as one array for each fact about them."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain, compress
from typing import Any
from urllib.parse import unquote

import numpy as np

from imgparquet._format.partitions import Partition, names_value
from imgparquet._fs.names import METADATA
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField
from imgparquet._text import some_of
from imgparquet.errors import DamagedDatasetError

SIDE = re.compile(rf"{METADATA}/columns/(?P<build>[0-9a-f]{{16}})-\d+\.columns")

_MAX_COUNT = 2**53
_MAX_ROWS = 2**62
_CHECKED_AT_ONCE = 2**10
_ENTRY_KEYS = {"path", "size", "row_groups", "checksum", "partition"}


@dataclass(frozen=True)
class SideFile:
    """Added columns of one data file, in the same row groups."""

    path: str
    size: int
    checksum: str | None
    columns: tuple[str, ...]  # those that count; the file may hold others, since dropped or updated

    @classmethod
    def of(cls, written: "DataFile", columns: Iterable[str]) -> "SideFile":
        return cls(written.path, written.size, written.checksum, tuple(columns))


@dataclass(frozen=True)
class DataFile:
    """One file of a manifest, or one that waits to join it."""

    path: str  # relative to the dataset
    size: int
    row_groups: list[int]  # rows in each
    checksum: str | None = None  # other tools record none
    # Text, bool, int or None. These columns are in the path, and not in the file.
    partition: Partition = field(default_factory=dict)
    # The rows' ids: the first id and the length of each run, end to end. New rows have none yet.
    id_runs: Sequence[int] = ()
    sides: tuple[SideFile, ...] = ()
    side_columns: tuple[str, ...] = ()  # only where this stands for a side file

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DataFile":
        return cls(**{**stored, "sides": _sides_from_json(stored.get("sides", ()))})

    def to_json(self) -> dict[str, Any]:
        stored = {key: value for key, value in vars(self).items() if value or key in _ENTRY_KEYS}
        return stored | ({"sides": [vars(side) for side in self.sides]} if self.sides else {})

    @property
    def row_ids(self) -> np.ndarray:
        firsts, lengths = np.array(self.id_runs, np.int64).reshape(-1, 2).T
        return (firsts - _bounds(lengths)[:-1]).repeat(lengths) + np.arange(lengths.sum())

    def with_ids(self, ids: np.ndarray) -> "DataFile":
        ids = np.asarray(ids, np.int64)
        starts = np.flatnonzero(np.diff(ids, prepend=-2) != 1)
        runs = np.column_stack([ids[starts], np.diff(starts, append=len(ids))])
        return replace(self, id_runs=runs.reshape(-1).tolist())

    def side_of(self, column: str) -> SideFile | None:
        return next((side for side in reversed(self.sides) if column in side.columns), None)

    def side_as_file(self, side: SideFile) -> "DataFile":
        return DataFile(side.path, side.size, self.row_groups, side.checksum, side_columns=side.columns)

    def with_side_files(self) -> list["DataFile"]:
        return [self, *map(self.side_as_file, self.sides)]


@dataclass(frozen=True, eq=False)
class Manifest:
    """Files in the order of their rows. Row groups are numbered through all of them."""

    paths: list[str]
    sizes: np.ndarray
    checksums: list[str | None]
    group_bounds: np.ndarray  # file n has the row groups from group_bounds[n] up to group_bounds[n + 1]
    row_groups: np.ndarray  # rows in each
    partitions: dict[str, list[Any]]  # each partition column's value for each file
    run_bounds: np.ndarray  # as group_bounds, for the runs
    runs: np.ndarray  # the first id and the length of each run of consecutive ids
    sides: list[str]  # as JSON, or empty: a million files open faster if these are parsed only when read

    @classmethod
    def of(cls, files: Iterable[DataFile], first_id: int = 0) -> "Manifest":
        """Rows that have no ids are numbered from `first_id`."""
        return cls._of_entries([file.to_json() for file in files], first_id)

    @classmethod
    def from_json(cls, entries: list[dict[str, Any]], partition_by: Sequence[str]) -> "Manifest":
        """Raise ValueError unless these are the entries of files. Call `check` on the whole manifest."""
        names = set(partition_by)
        for entry in entries:
            if not _is_valid(entry, names):
                raise ValueError(f"the entry for {entry['path']!r} is not valid")
        if sum(sum(entry["row_groups"]) for entry in entries) >= _MAX_ROWS:
            raise ValueError("its files hold more rows than can be counted")
        return cls._of_entries(entries, 0)

    @classmethod
    def _of_entries(cls, entries: list[dict[str, Any]], next_id: int) -> "Manifest":
        groups, runs = [entry["row_groups"] for entry in entries], []
        for entry, rows in zip(entries, map(sum, groups), strict=True):
            runs.append(entry.get("id_runs") or (next_id, rows))
            next_id += rows
        keys = entries[0]["partition"] if entries else ()
        return cls(
            paths=[entry["path"] for entry in entries],
            sizes=np.array([entry["size"] for entry in entries], np.int64),
            checksums=[entry["checksum"] for entry in entries],
            group_bounds=_bounds(np.fromiter(map(len, groups), np.int64)),
            row_groups=np.fromiter(chain.from_iterable(groups), np.int64),
            partitions={key: [entry["partition"][key] for entry in entries] for key in keys},
            run_bounds=_bounds(np.fromiter(map(len, runs), np.int64) // 2),
            runs=np.fromiter(chain.from_iterable(runs), np.int64).reshape(-1, 2),
            sides=[json.dumps(entry["sides"]) if entry.get("sides") else "" for entry in entries],
        )

    @classmethod
    def joined(cls, parts: Iterable["Manifest"]) -> "Manifest":
        parts = [part for part in parts if part]
        if len(parts) < 2:
            return parts[0] if parts else cls.of([])
        return cls(
            paths=[*chain.from_iterable(part.paths for part in parts)],
            sizes=np.concatenate([part.sizes for part in parts]),
            checksums=[*chain.from_iterable(part.checksums for part in parts)],
            group_bounds=_bounds(np.concatenate([np.diff(part.group_bounds) for part in parts])),
            row_groups=np.concatenate([part.row_groups for part in parts]),
            partitions={
                key: [*chain.from_iterable(part.partitions[key] for part in parts)]
                for key in parts[0].partitions
            },
            run_bounds=_bounds(np.concatenate([np.diff(part.run_bounds) for part in parts])),
            runs=np.concatenate([part.runs for part in parts]),
            sides=[*chain.from_iterable(part.sides for part in parts)],
        )

    def check(self, keys: Sequence[UnischemaField]) -> None:
        """Raise ValueError unless these can be all the files of a dataset partitioned by `keys`."""
        if len(set(self.paths)) < len(self):
            repeated = [path for path, count in Counter(self.paths).items() if count > 1]
            raise ValueError(f"it lists {some_of(repeated)} more than once")
        if not self:
            return
        batches = (
            self.paths[start : start + _CHECKED_AT_ONCE] for start in range(0, len(self), _CHECKED_AT_ONCE)
        )
        if not all(_is_inside("/".join(batch)) for batch in batches):
            raise ValueError(
                f"the entry for {next(p for p in self.paths if not _is_inside(p))!r} is not valid"
            )
        counts = (self.sizes, self.row_groups, self.runs[:, 1], np.diff(self.group_bounds))
        if any(each.min(initial=1) <= 0 for each in counts) or self.runs.min(initial=0) < 0:
            raise ValueError("it holds a count that no file can have")
        if not np.array_equal(np.diff(self._run_starts[self.run_bounds]), self.file_rows):
            raise ValueError("its files' rows and their ids differ in number")
        for key in keys:
            _check_partition(key, self)

    @property
    def bytes(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def file_rows(self) -> np.ndarray:
        """The rows in each file."""
        return np.add.reduceat(self.row_groups, self.group_bounds[:-1])

    def side_files(self) -> list[SideFile]:
        return [side for text in self.sides for side in _parsed_sides(text)]

    def row_ids(self, positions: np.ndarray) -> np.ndarray:
        if self._ids_are_positions:
            return positions
        runs = self._run_starts.searchsorted(positions, side="right") - 1
        return self.runs[runs, 0] + (positions - self._run_starts[runs])

    def positions_of(self, ids: np.ndarray) -> np.ndarray:
        """Return where the rows with these ids are, or -1."""
        if not self:
            return np.full(len(ids), -1)
        order = np.argsort(self.runs[:, 0])
        runs = order[self.runs[order, 0].searchsorted(ids, side="right") - 1]
        inside = ids - self.runs[runs, 0]
        return np.where((inside >= 0) & (inside < self.runs[runs, 1]), self._run_starts[runs] + inside, -1)

    def renumbered(self) -> "Manifest":
        """Return the same files with their rows' positions as ids."""
        rows = self.file_rows
        runs = np.column_stack([_bounds(rows)[:-1], rows])
        return replace(self, run_bounds=np.arange(len(self) + 1), runs=runs)

    def locate(self, group: int) -> tuple[DataFile, int]:
        """Return a row group's file, and its number in that file."""
        index = int(self.group_bounds.searchsorted(group, side="right")) - 1
        if index not in self._located:
            self._located[index] = self[index]
        return self._located[index], group - int(self.group_bounds[index])

    def where(self, path_is_wanted: Callable[[str], Any]) -> "Manifest":
        kept = np.array([bool(path_is_wanted(path)) for path in self.paths], bool)
        groups, runs = np.diff(self.group_bounds), np.diff(self.run_bounds)
        return Manifest(
            paths=list(compress(self.paths, kept)),
            sizes=self.sizes[kept],
            checksums=list(compress(self.checksums, kept)),
            group_bounds=_bounds(groups[kept]),
            row_groups=self.row_groups[kept.repeat(groups)],
            partitions={key: list(compress(values, kept)) for key, values in self.partitions.items()},
            run_bounds=_bounds(runs[kept]),
            runs=self.runs[kept.repeat(runs)],
            sides=list(compress(self.sides, kept)),
        )

    def part(self, start: int, stop: int) -> "Manifest":
        groups, runs = self.group_bounds[start : stop + 1], self.run_bounds[start : stop + 1]
        return Manifest(
            paths=self.paths[start:stop],
            sizes=self.sizes[start:stop],
            checksums=self.checksums[start:stop],
            group_bounds=groups - groups[0],
            row_groups=self.row_groups[groups[0] : groups[-1]],
            partitions={key: values[start:stop] for key, values in self.partitions.items()},
            run_bounds=runs - runs[0],
            runs=self.runs[runs[0] : runs[-1]],
            sides=self.sides[start:stop],
        )

    def versions(self) -> list[str]:
        """Return text for each file that differs wherever its entry does, since no name is used twice."""
        return list(map(str.__add__, self.paths, self.sides)) if any(self.sides) else self.paths

    def __add__(self, other: "Manifest") -> "Manifest":
        return Manifest.joined([self, other])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> DataFile:
        row_groups = self.row_groups[self.group_bounds[:-1][index] : self.group_bounds[1:][index]].tolist()
        runs = self.runs[self.run_bounds[:-1][index] : self.run_bounds[1:][index]].reshape(-1).tolist()
        partition = {key: values[index] for key, values in self.partitions.items()}
        size, sides = int(self.sizes[index]), _parsed_sides(self.sides[index])
        return DataFile(self.paths[index], size, row_groups, self.checksums[index], partition, runs, sides)

    def __iter__(self) -> Iterator[DataFile]:
        return map(self.__getitem__, range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def _located(self) -> dict[int, DataFile]:
        """Reading by index asks for a file once for each row."""
        return {}

    @cached_property
    def _run_starts(self) -> np.ndarray:
        return _bounds(self.runs[:, 1])

    @cached_property
    def _ids_are_positions(self) -> bool:
        return np.array_equal(self.runs[:, 0], self._run_starts[:-1])


def _sides_from_json(stored: Iterable[dict[str, Any]]) -> tuple[SideFile, ...]:
    return tuple(SideFile(**{**side, "columns": tuple(side["columns"])}) for side in stored)


def _parsed_sides(text: str) -> tuple[SideFile, ...]:
    if not text:
        return ()
    try:
        sides = _sides_from_json(json.loads(text))
        if all(_is_inside(side.path) and type(side.size) is int and side.size > 0 for side in sides):
            return sides
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise DamagedDatasetError(
        f"A snapshot's list of side files is damaged: {text[:200]!r}. Restore it from a copy."
    )


def _is_inside(path: str) -> bool:
    """Whether a stored path stays in its dataset. A snapshot's paths get deleted, so none may lead out."""
    path = "/" + path.replace("\\", "/") + "/"
    return "//" not in path and "/./" not in path and "/../" not in path


def _bounds(counts: np.ndarray) -> np.ndarray:
    bounds = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=bounds[1:])
    return bounds


def _is_valid(entry: dict[str, Any], partition_by: set[str]) -> bool:
    runs = entry.get("id_runs", ())
    numbers = [entry["size"], *entry["row_groups"], *runs]
    return (
        _ENTRY_KEYS <= entry.keys() <= {*_ENTRY_KEYS, "id_runs", "sides"}
        and set(map(type, numbers)) == {int}
        and min(numbers) >= 0
        and max(numbers) < _MAX_COUNT
        and len(runs) % 2 == 0
        and entry["partition"].keys() == partition_by
    )


def _check_partition(key: UnischemaField, files: Manifest) -> None:
    folders = (path.rpartition("/")[0] for path in files.paths)
    for folder, value in set(zip(folders, files.partitions[key.name], strict=True)):
        name = {unquote(name.partition("=")[0]): name for name in folder.split("/")}.get(key.name)
        if not _fits(key, value) or (name and not names_value(name, value)):
            raise ValueError(f"{key.name}={value!r} does not fit the folder {folder!r} and the schema")


def _fits(key: UnischemaField, value: Any) -> bool:
    if value is None:
        return key.nullable
    kind = kind_of(key.numpy_dtype)
    if kind in "iu" and isinstance(value, int):
        limits = np.iinfo(key.numpy_dtype)
        return limits.min <= value <= limits.max and not key.shape
    return type(value) is {"b": bool, "U": str}.get(kind) and not key.shape
