"""The one unit that a build moves: some rows as columns, with an account of the inputs that gave none."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from imgparquet._schema.original import remembered_bytes
from imgparquet._schema.values import with_masked_as_none

CHUNK_ROWS = 4096
CHUNK_BYTES = 4 * 2**20
# In the reason of a doubt that may come up several times in a row, this stands for the total.
TOTAL = "{total}"

# An array whose first axis is the rows, or a list of anything that a row may hold, such as encoded cells.
Values = np.ndarray | list[Any]


class Rejection(NamedTuple):
    path: str
    reason: str


class Doubt(NamedTuple):
    """A row was written, but may not hold what was meant. Rows with one reason share a warning."""

    path: str
    reason: str


class NamedRow(NamedTuple):
    """One row of a chunk, for users' functions and whatever else works row by row."""

    where: str
    values: dict[str, Any]


@dataclass(frozen=True)
class RowNames(Sequence[str]):
    """Names such as "row 12", made only when a message needs one."""

    numbers: Sequence[int]
    prefix: str = "row "
    suffix: str = ""

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, numbers=self.numbers[index])
        return f"{self.prefix}{self.numbers[index]}{self.suffix}"


@dataclass(slots=True)
class Chunk:
    columns: dict[str, Values]
    wheres: Sequence[str]  # names each row in errors and rejections: a relative path, or "row 12"
    rejections: Sequence[Rejection] = ()
    doubts: Sequence[Doubt] = ()
    filtered: int = 0
    relabelled: Sequence[str] = ()  # columns whose labels a function changed, so class names may be untrue

    @classmethod
    def of_row(cls, where: str, values: Mapping[str, Any]) -> "Chunk":
        return cls({name: [value] for name, value in with_masked_as_none(dict(values)).items()}, (where,))

    @classmethod
    def of_columns(cls, columns: Mapping[str, Any], wheres: Sequence[str]) -> "Chunk":
        """Take any arrays and sequences. Only a plain array, whose rows are all alike, stays an array."""
        return cls({name: _plain(values) for name, values in columns.items()}, wheres)

    def __len__(self) -> int:
        return len(self.wheres)

    def rows(self) -> Iterator[NamedRow]:
        for number, where in enumerate(self.wheres):
            yield NamedRow(where, {name: values[number] for name, values in self.columns.items()})

    def part(self, rows: slice) -> "Chunk":
        """Return these rows, without the account."""
        return Chunk({name: values[rows] for name, values in self.columns.items()}, self.wheres[rows])

    def take(self, numbers: list[int]) -> "Chunk":
        columns = {
            name: values[numbers] if isinstance(values, np.ndarray) else [values[n] for n in numbers]
            for name, values in self.columns.items()
        }
        return Chunk(columns, [self.wheres[n] for n in numbers])


def evened(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield the same rows a few megabytes at a time: single rows are gathered, and large chunks are cut."""
    held: list[Chunk] = []
    size = 0
    for chunk in chunks:
        if held and (len(chunk) > 1 or chunk.columns.keys() != held[0].columns.keys()):
            yield _joined(held)
            held, size = [], 0
        if len(chunk) > 1:
            yield from _cut(chunk)
            continue
        held.append(chunk)
        size += weight_of(values[0] for values in chunk.columns.values())
        if len(held) >= CHUNK_ROWS or size >= CHUNK_BYTES:
            yield _joined(held)
            held, size = [], 0
    if held:
        yield _joined(held)


def weight_of(values: Iterable[Any]) -> int:
    """Return roughly how many bytes the values hold."""
    return sum(map(_weight, values))


def _plain(values: Any) -> Values:
    if type(values) is np.ndarray and values.dtype.kind not in "OT":
        return values
    return [with_masked_as_none({"": value})[""] for value in values]


def _joined(rows: list[Chunk]) -> Chunk:
    columns: dict[str, Values] = {name: [row.columns[name][0] for row in rows] for name in rows[0].columns}
    return Chunk(columns, [row.wheres[0] for row in rows])


def _cut(chunk: Chunk) -> Iterator[Chunk]:
    for start in range(0, len(chunk), CHUNK_ROWS):
        part = chunk.part(slice(start, start + CHUNK_ROWS))
        weights = np.zeros(len(part), np.int64)
        for values in part.columns.values():
            weights += _weights(values)
        # A row belongs to the stretch of bytes in which it starts.
        ends = np.flatnonzero(np.diff((np.cumsum(weights) - weights) // CHUNK_BYTES, append=-1)) + 1
        for first, end in zip([0, *ends.tolist()], ends.tolist(), strict=False):
            yield part.part(slice(first, end))


def _weights(values: Values) -> int | np.ndarray:
    if isinstance(values, np.ndarray):
        return values[:1].nbytes
    return np.fromiter(map(len if set(map(type, values)) == {str} else _weight, values), np.int64)


def _weight(value: Any) -> int:
    if type(value) is np.ndarray:
        return value.nbytes
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | tuple):
        return len(value) and len(value) * _weight(value[0])
    # A PIL image has no nbytes, and nor has a number.
    size = getattr(value, "nbytes", 0) or 4 * getattr(value, "width", 1) * getattr(value, "height", 2)
    return size + remembered_bytes(value)
