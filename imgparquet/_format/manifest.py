"""A snapshot's data files, held as one array for each fact about them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import chain, compress
from typing import Any
from urllib.parse import unquote

import numpy as np

from imgparquet._format.partitions import Partition, names_value
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField
from imgparquet._text import some_of

_MAX_COUNT = 2**53
_MAX_ROWS = 2**63
_ENTRY_KEYS = {"path", "size", "row_groups", "checksum", "partition"}


@dataclass(frozen=True)
class DataFile:
    """One file of a manifest, or one that waits to join it."""

    path: str  # relative to the dataset
    size: int
    row_groups: list[int]  # rows in each
    checksum: str | None = None  # other tools record none
    # Text, bool, int or None. These columns are in the path, and not in the file.
    partition: Partition = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Manifest:
    """Files in the order of their rows. Row groups are numbered through all of them."""

    paths: list[str]
    sizes: np.ndarray
    checksums: list[str | None]
    group_bounds: np.ndarray  # file n has the row groups from group_bounds[n] up to group_bounds[n + 1]
    row_groups: np.ndarray  # rows in each
    partitions: dict[str, list[Any]]  # each partition column's value for each file

    @classmethod
    def of(cls, files: Iterable[DataFile]) -> "Manifest":
        return cls._of_entries([vars(file) for file in files])

    @classmethod
    def from_json(cls, entries: list[dict[str, Any]], keys: Sequence[UnischemaField]) -> "Manifest":
        """Raise ValueError unless these are the entries of files partitioned by `keys`."""
        names = {key.name for key in keys}
        for entry in entries:
            if not _is_valid(entry, names):
                raise ValueError(f"the entry for {entry['path']!r} is not valid")
        if sum(sum(entry["row_groups"]) for entry in entries) >= _MAX_ROWS:
            raise ValueError("its files hold more rows than can be counted")
        files = cls._of_entries(entries)
        if len(set(files.paths)) < len(files):
            repeated = [path for path, count in Counter(files.paths).items() if count > 1]
            raise ValueError(f"it lists {some_of(repeated)} more than once")
        for key in keys if files else ():
            _check_partition(key, files)
        return files

    @classmethod
    def _of_entries(cls, entries: list[dict[str, Any]]) -> "Manifest":
        groups = [entry["row_groups"] for entry in entries]
        keys = entries[0]["partition"] if entries else ()
        return cls(
            paths=[entry["path"] for entry in entries],
            sizes=np.array([entry["size"] for entry in entries], np.int64),
            checksums=[entry["checksum"] for entry in entries],
            group_bounds=_bounds(np.fromiter(map(len, groups), np.int64)),
            row_groups=np.fromiter(chain.from_iterable(groups), np.int64),
            partitions={key: [entry["partition"][key] for entry in entries] for key in keys},
        )

    def to_json(self) -> list[dict[str, Any]]:
        return [vars(file) for file in self]

    @property
    def bytes(self) -> int:
        return int(self.sizes.sum())

    @property
    def file_rows(self) -> np.ndarray:
        """The rows in each file."""
        return np.diff(_bounds(self.row_groups)[self.group_bounds])

    def locate(self, group: int) -> tuple[DataFile, int]:
        """Return a row group's file, and its number in that file."""
        index = int(self.group_bounds.searchsorted(group, side="right")) - 1
        if index not in self._located:
            self._located[index] = self[index]
        return self._located[index], group - int(self.group_bounds[index])

    def where(self, path_is_wanted: Callable[[str], Any]) -> "Manifest":
        kept = np.array([bool(path_is_wanted(path)) for path in self.paths], bool)
        groups = np.diff(self.group_bounds)
        return Manifest(
            paths=list(compress(self.paths, kept)),
            sizes=self.sizes[kept],
            checksums=list(compress(self.checksums, kept)),
            group_bounds=_bounds(groups[kept]),
            row_groups=self.row_groups[kept.repeat(groups)],
            partitions={key: list(compress(values, kept)) for key, values in self.partitions.items()},
        )

    def __add__(self, other: "Manifest") -> "Manifest":
        if not (self and other):
            return self or other
        return Manifest(
            paths=self.paths + other.paths,
            sizes=np.concatenate([self.sizes, other.sizes]),
            checksums=self.checksums + other.checksums,
            group_bounds=np.concatenate([self.group_bounds, other.group_bounds[1:] + self.group_bounds[-1]]),
            row_groups=np.concatenate([self.row_groups, other.row_groups]),
            partitions={key: values + other.partitions[key] for key, values in self.partitions.items()},
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> DataFile:
        row_groups = self.row_groups[self.group_bounds[:-1][index] : self.group_bounds[1:][index]].tolist()
        partition = {key: values[index] for key, values in self.partitions.items()}
        return DataFile(
            self.paths[index], int(self.sizes[index]), row_groups, self.checksums[index], partition
        )

    def __iter__(self) -> Iterator[DataFile]:
        return map(self.__getitem__, range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def _located(self) -> dict[int, DataFile]:
        """Reading by index asks for a file once for each row."""
        return {}


def _is_inside(path: str) -> bool:
    """Whether a stored path stays in its dataset. A snapshot's paths get deleted, so none may lead out."""
    return {"", ".", ".."}.isdisjoint(path.replace("\\", "/").split("/"))


def _bounds(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], counts.cumsum()])


def _is_valid(entry: dict[str, Any], partition_by: set[str]) -> bool:
    counts = [entry["size"], *entry["row_groups"]]
    return (
        entry.keys() == _ENTRY_KEYS
        and _is_inside(entry["path"])
        and len(counts) > 1
        and set(map(type, counts)) == {int}
        and min(counts) > 0
        and max(counts) < _MAX_COUNT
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
