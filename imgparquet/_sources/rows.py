"""Rows that a user made: a Dask bag, a list, or any iterable of dicts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain, starmap
from typing import Any

from imgparquet._build.chunk import Chunk, NamedRow, weight_of
from imgparquet._build.source import (
    MAX_SLICE_BYTES,
    Listing,
    Origin,
    Request,
    Source,
    computing,
    numbered_partitions,
)
from imgparquet._check import is_instance
from imgparquet._digests.captured import details_of_lists
from imgparquet._digests.fingerprint import digest
from imgparquet._format.workspace import new_id
from imgparquet._read.dataset import Dataset
from imgparquet._schema.original import own_copy
from imgparquet._sources.dataset import from_dataset
from imgparquet._sources.frames import frame_origin
from imgparquet.errors import SourceError

_SECONDS_PER_ROW = 5e-6


def as_source(rows: Any) -> Source:
    """Return anything that `write_dataset` takes as a Source."""
    if isinstance(rows, Source):
        return rows
    if is_instance(rows, "dask.bag", "Bag"):
        return Source(_Bag(rows))
    if isinstance(rows, Dataset):
        return from_dataset(rows)
    if is_instance(rows, "pandas", "DataFrame") or is_instance(rows, "dask.dataframe", "DataFrame"):
        return Source(frame_origin(rows))
    if isinstance(rows, str | os.PathLike):
        raise SourceError(
            f"The source is a path. To read the images in it, pass from_images({os.fspath(rows)!r})."
        )
    if isinstance(rows, Mapping) or hasattr(rows, "columns"):
        raise SourceError("The source holds columns, where rows are needed. Pass from_arrays(**columns).")
    if not isinstance(rows, Iterable):
        raise SourceError(
            f"The source must be a Source, a Dask bag, a DataFrame or an iterable of dicts, not {type(rows).__name__}."
        )
    return Source(_Dicts(rows))


@dataclass(frozen=True)
class _Bag(Origin):
    bag: Any

    def list(self, request: Request) -> Listing:
        bag = self.bag.repartition(npartitions=request.num_slices) if request.num_slices else self.bag
        return Listing(numbered_partitions(bag), _read_partition, {"inputs": self.bag.name})

    def holders(self) -> dict[str, Any]:
        # A bag's name covers neither the code of an imported function nor the globals that it uses.
        return {"the bag": dict(self.bag.dask)}

    def explaining_errors(self) -> AbstractContextManager[None]:
        return computing("the bag")


@dataclass(frozen=True)
class _Dicts(Origin):
    rows: Iterable[Any]

    def list(self, request: Request) -> Listing:
        if not isinstance(self.rows, Sequence) and not request.num_slices:
            # What an iterator holds is unknown until it is used up, so it never matches an earlier build.
            slices: Iterable[Any] = _slices_as_they_come(self.rows)
            return Listing(
                slices, iter, {"inputs": new_id()}, is_recognizable=False, in_turn=True, in_memory=True
            )
        rows = [values for _, values in _numbered(self.rows, 0, copy=not isinstance(self.rows, Sequence))]
        size = len(rows) and len(rows) * weight_of(rows[0].values())
        cuts = request.cut(len(rows), seconds=len(rows) * _SECONDS_PER_ROW, output_bytes=size)
        slices = [(cut.start, rows[cut.start : cut.stop]) for cut in cuts]
        try:
            inputs = digest(rows)
        except (ValueError, TypeError, RuntimeError, OSError):
            inputs = new_id()  # a value cannot be read, and the task that meets it will name its row
        lists = [
            value for row in rows for value in row.values() if isinstance(value, (list, tuple, memoryview))
        ]
        sizes = [len(cut) for cut in cuts]
        return Listing(slices, _read_list, {"inputs": inputs}, sizes, details_of_lists(lists), in_memory=True)


def _read_partition(part: tuple[int, Iterable[Any]]) -> Iterator[Chunk]:
    return starmap(Chunk.of_row, _numbered(part[1], 0, place=f" of partition {part[0]}"))


def _read_list(part: tuple[int, Iterable[Any]]) -> Iterator[Chunk]:
    return starmap(Chunk.of_row, _numbered(part[1], part[0]))


def _numbered(rows: Iterable[Any], start: int, *, place: str = "", copy: bool = False) -> Iterator[NamedRow]:
    for number, values in enumerate(rows, start):
        if not isinstance(values, Mapping):
            raise SourceError(f"Each row must be a dict, but row {number}{place} is {type(values).__name__}.")
        yield NamedRow(
            f"row {number}{place}",
            {name: own_copy(value) if copy else value for name, value in values.items()},
        )


def _slices_as_they_come(rows: Iterable[Any]) -> Iterator[Iterator[Chunk]]:
    # Copied, because a generator may fill the same array again before the rows are encoded.
    remaining = _numbered(rows, 0, copy=True)

    def one_slice(first: NamedRow) -> Iterator[Chunk]:
        size = 0
        for row in chain([first], remaining):
            yield Chunk.of_row(*row)
            size += weight_of(row.values.values())
            if size >= MAX_SLICE_BYTES:
                return

    return (one_slice(first) for first in remaining)
