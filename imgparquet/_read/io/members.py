"""Several snapshots read as one: their row groups laid end to end, and their columns under one schema."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_128_hexdigest

from imgparquet._images.raster import recycled
from imgparquet._read.io.cells import Allocate
from imgparquet._read.io.columns import Loaded, RowSource, Scalars, equal_neighbours, join_stored
from imgparquet._read.io.loader import RowLoader
from imgparquet._read.io.row_groups import RowGroups
from imgparquet._read.order.tape import bounds_of
from imgparquet._read.threads import Pool, close_pools
from imgparquet._schema.codecs import MixedCodec
from imgparquet._schema.decoding import Column, stack
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import Unischema, UnischemaField, is_scalar

_CONCURRENT_MEMBERS = 4
MEMBER_ID_SHIFT = 48  # a member's number goes above the bits of its rows' ids


@dataclass(frozen=True)
class Member:
    source: RowGroups
    splits: int = 0  # how many led to the view that was given
    constants: Mapping[str, str] = field(default_factory=dict)  # columns that it does not store
    # For each column whose classes it numbers otherwise: what each of its own numbers becomes.
    numbers: Mapping[str, np.ndarray] = field(default_factory=dict)


class Concatenation(RowSource):
    """Stands where a `RowGroups` does. Rows and row groups are numbered through all members' snapshots."""

    def __init__(self, members: Sequence[Member], schema: Unischema) -> None:
        self.members, self.schema = members, schema
        sources = [member.source for member in members]
        self.counts = np.concatenate([source.counts for source in sources])
        self.bounds = bounds_of(self.counts)
        self._first_groups = bounds_of(np.array([len(source.counts) for source in sources]))
        self._first_rows = self.bounds[self._first_groups]
        self.is_local = all(source.is_local for source in sources)
        self.is_worth_mapping = all(source.is_worth_mapping for source in sources)
        self.row_bytes = max(source.row_bytes for source in sources)

    def __reduce__(self) -> tuple[Any, ...]:
        return Concatenation, (self.members, self.schema)

    @cached_property
    def identity(self) -> str:
        members = [
            (
                one.source.snapshot.rows_digest,
                one.constants,
                {name: new.tolist() for name, new in one.numbers.items()},
            )
            for one in self.members
        ]
        return xxh3_128_hexdigest(ascii(members).encode())

    @cached_property
    def resized(self) -> set[str]:
        """The columns whose shape is not the same in all members."""
        fields = (field for member in self.members for field in member.source.schema.fields.values())
        return {own.name for own in fields if own.shape != self.schema.fields.get(own.name, own).shape}

    def members_of(self, rows: Any) -> Any:
        return self._first_rows.searchsorted(rows, side="right") - 1

    def runs(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Cut rows wherever the member changes. Yield its number, and the rows as it numbers them."""
        numbers = self.members_of(rows)
        for run in equal_neighbours(numbers):
            yield int(numbers[run.start]), rows[run] - self._first_rows[numbers[run.start]]

    def by_member(self, rows: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Reorder rows so that each member's are neighbours, and indices into them to match."""
        if (rows[1:] >= rows[:-1]).all():
            return rows, indices
        order = np.argsort(self.members_of(rows).astype(np.min_scalar_type(len(self.members))), kind="stable")
        places = np.empty(len(rows), np.int64)
        places[order] = np.arange(len(rows))
        return rows[order], places[indices]

    def row_ids(self, rows: np.ndarray) -> np.ndarray:
        """Return ids for augmentation, which differ between members even where those are one dataset."""
        return np.concatenate(
            [
                self.members[number].source.row_ids(own) + (number << MEMBER_ID_SHIFT)
                for number, own in self.runs(rows)
            ]
        )

    def partition_of(self, group: int) -> dict[str, Any]:
        number = int(self._first_groups.searchsorted(group, side="right")) - 1
        member = self.members[number]
        values = member.source.partition_of(group - int(self._first_groups[number])) | dict(member.constants)
        return {
            name: renumbered(np.array(value), member.numbers[name]).item()
            if name in member.numbers and value is not None
            else value
            for name, value in values.items()
        }

    def home_of(self, row: int) -> tuple[RowGroups, int]:
        """Return the source that stores a row, and the row's number there."""
        number = int(self.members_of(row))
        return self.members[number].source, row - int(self._first_rows[number])

    def name_row(self, row: int) -> str:
        source, own = self.home_of(row)
        return source.name_row(own)


class MembersLoader:
    """Stands where a `RowLoader` does. It is quickest when the rows of each member are neighbours."""

    def __init__(self, source: Concatenation, columns: Sequence[str], make: Callable[..., RowLoader]) -> None:
        self._source, self._make = source, make
        self._fields = [source.schema.fields[name] for name in columns]
        self._loaders: dict[int, RowLoader] = {}
        self._side_by_side = Pool(0 if source.is_local else _CONCURRENT_MEMBERS)

    @property
    def pools(self) -> list[Pool]:
        return [self._side_by_side, *(pool for one in list(self._loaders.values()) for pool in one.pools)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        close_pools(*self.pools)

    def load(self, rows: np.ndarray) -> Loaded:
        runs = [(self._source.members[n], self._loader(n), own) for n, own in self._source.runs(rows)]
        loads = self._side_by_side.map(lambda run: (run[0], run[1].load(run[2])), runs)
        return Loaded(
            self._source, rows, {field.name: _joined(self._source, field, loads) for field in self._fields}
        )

    def runs(self, rows: np.ndarray, limit: int) -> Iterator[Loaded]:
        """Yield the rows a member at a time, or less where they take much of `limit` bytes."""

        def start(run: tuple[int, Iterator[Loaded]]) -> tuple[int, list[Loaded], Iterator[Loaded]]:
            return run[0], [next(run[1])], run[1]

        runs = [
            (n, self._loader(n).runs(own, limit // _CONCURRENT_MEMBERS)) for n, own in self._source.runs(rows)
        ]
        first, ahead = 0, 0 if self._source.is_local else _CONCURRENT_MEMBERS - 1
        for number, started, rest in self._side_by_side.map_ahead(start, runs, ahead):
            while own := started.pop() if started else next(rest, None):
                loads, stop = [(self._source.members[number], own)], first + len(own.rows)
                columns = {field.name: _joined(self._source, field, loads) for field in self._fields}
                yield Loaded(self._source, rows[first:stop], columns)
                first = stop

    def is_direct(self, row: int) -> bool:
        [(number, own)] = self._source.runs(np.array([row]))
        return self._loader(number).is_direct(int(own[0]))

    def _loader(self, number: int) -> RowLoader:
        if number not in self._loaders:
            member = self._source.members[number]
            stored = [field.name for field in self._fields if field.name not in member.constants]
            self._loaders[number] = self._make(member.source, stored)
        return self._loaders[number]


class MemberCells(NamedTuple):
    field: UnischemaField  # the member's own
    cells: Any
    numbers: np.ndarray | None


class Mixed:
    """A column that members store in different ways. Each part is decoded by its own field."""

    def __init__(self, field: UnischemaField, parts: list[MemberCells], counts: list[int]) -> None:
        self._field, self._parts, self._bounds = field, parts, bounds_of(np.array(counts))

    @classmethod
    def joined(cls, columns: Sequence["Mixed"]) -> "Mixed":
        counts = [count for column in columns for count in np.diff(column._bounds).tolist()]
        return cls(columns[0]._field, [part for column in columns for part in column._parts], counts)

    @property
    def held_bytes(self) -> int:
        return sum(part.cells.held_bytes for part in self._parts)

    def weights(self, indices: np.ndarray | slice) -> np.ndarray:
        return np.concatenate([part.cells.weights(slice(None)) for part in self._parts])[indices]

    def packed(self, indices: np.ndarray) -> tuple[Any, Callable[..., "Mixed"]]:
        """Only a column of one member's run is ever packed."""
        field, count, [(own_field, cells, numbers)] = self._field, len(indices), self._parts
        arguments, make = cells.packed(indices)
        return arguments, lambda *given: Mixed(
            field, [MemberCells(own_field, make(*given), numbers)], [count]
        )

    def by_part(self, indices: np.ndarray) -> Iterator[tuple[MemberCells, np.ndarray, np.ndarray]]:
        """Yield each part that holds any of these cells, their places in `indices`, and its indices of them."""
        numbers = self._bounds.searchsorted(indices, side="right") - 1
        for number in set(numbers.tolist()):
            places = np.flatnonzero(numbers == number)
            yield self._parts[number], places, indices[places] - self._bounds[number]

    def stored(self, indices: np.ndarray) -> list[Any]:
        return scattered([(places, part.cells.stored(own)) for part, places, own in self.by_part(indices)])

    def take(self, indices: np.ndarray, allocate: Allocate | None = None) -> Column:
        field, taken = self._field, [(at, _decoded(part, own)) for part, at, own in self.by_part(indices)]
        is_fixed = None not in field.shape and kind_of(field.numpy_dtype) in "biufc"
        if not is_fixed or any(isinstance(values, list) for _, values in taken):
            return stack(field, scattered(taken))
        column = (allocate or recycled)((len(indices), *field.shape), np.dtype(field.numpy_dtype))  # type: ignore[arg-type]
        for places, values in taken:
            column[places] = values
        return column


def scattered(parts: Sequence[tuple[np.ndarray, Any]]) -> list[Any]:
    """Return one list, from parts of it that each come with their places."""
    whole = [None] * sum(len(places) for places, _ in parts)
    for places, values in parts:
        for place, value in zip(places.tolist(), values, strict=True):
            whole[place] = value
    return whole


def renumbered(labels: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """A label that names no class, such as -1 or a mask's 255, stays as it is."""
    is_named = (labels >= 0) & (labels < len(numbers))
    return np.where(is_named, numbers.astype(labels.dtype).take(labels.astype(np.intp), mode="clip"), labels)


def _decoded(part: MemberCells, indices: np.ndarray) -> Column:
    values, numbers = part.cells.take(indices), part.numbers
    if numbers is None:
        return values
    if isinstance(values, list):
        return [None if value is None else renumbered(value, numbers) for value in values]
    return renumbered(values, numbers)


def _joined(source: Concatenation, field: UnischemaField, loads: list[tuple[Member, Loaded]]) -> Any:
    name = field.name
    if is_scalar(field):
        return join_stored([_scalars(field, member, loaded) for member, loaded in loads])
    parts = [
        MemberCells(member.source.schema.fields[name], loaded.columns[name], member.numbers.get(name))
        for member, loaded in loads
    ]
    if isinstance(field.codec, MixedCodec) or name in source.resized:
        return Mixed(field, parts, [len(loaded.rows) for _, loaded in loads])
    return join_stored([part.cells for part in parts])


def _scalars(field: UnischemaField, member: Member, loaded: Loaded) -> Scalars:
    if field.name in member.constants:
        return Scalars.repeated(field, member.constants[field.name], len(loaded.rows))
    own: Any = loaded.columns[field.name]
    numbers = member.numbers.get(field.name)
    return own if numbers is None else Scalars(renumbered(own.values, numbers), own.nulls)
