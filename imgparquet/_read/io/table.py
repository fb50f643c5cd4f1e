"""Rows that have been fetched, and the batches that are decoded from them."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from imgparquet._read.io.cells import Allocate, recycled
from imgparquet._read.io.columns import Stored
from imgparquet._read.io.store import Store
from imgparquet._schema.decoding import Column
from imgparquet.errors import DamagedDatasetError

Batch = dict[str, Column]
Row = dict[str, Any]
# Says where a column of that name should go.
Places = Callable[[str], Allocate | None]


def anywhere(name: str) -> None:
    return None


class Table:
    """Slot i of each column holds row `rows[i]` of the snapshot."""

    def __init__(self, store: Store, rows: np.ndarray, columns: dict[str, Stored]) -> None:
        self.store, self.rows, self.columns = store, rows, columns

    def only(self, names: Iterable[str]) -> "Table":
        return Table(self.store, self.rows, {name: self.columns[name] for name in names})

    def take(self, slots: np.ndarray, places: Places = anywhere) -> Batch:
        try:
            return {name: column.take(slots, places(name)) for name, column in self.columns.items()}
        except DamagedDatasetError as error:
            if len(slots) == 1:
                raise self.store.damaged_row(int(self.rows[slots[0]]), error) from error
            # Find the row, to name it.
            for slot in slots.reshape(-1, 1):
                self.take(slot)
            raise


def runs_of(values: np.ndarray) -> list[slice]:
    """Return the stretches of equal neighbours."""
    edges = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return [slice(*pair) for pair in pairwise([0, *edges, len(values)])] if len(values) else []


def rows_of(batch: Batch) -> list[Row]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


class Bundle:
    """A batch that threads make in pieces. Its large columns are allocated once, and filled in place."""

    def __init__(self, rows: int, allocate: Allocate | None) -> None:
        self.rows, self._allocate = rows, allocate or recycled
        self._whole: dict[str, np.ndarray] = {}
        self._parts: dict[str, list[np.ndarray]] = {}
        self._lock = threading.Lock()

    def places(self, first: int) -> Places:
        """Return the places of the piece that starts at this row."""
        return lambda name: partial(self._part, name, first)

    def join(self, pieces: Sequence[Batch]) -> Batch:
        return {name: self._join(name, [piece[name] for piece in pieces]) for name in pieces[0]}

    def _part(self, name: str, first: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        with self._lock:
            if name not in self._whole:
                self._whole[name], self._parts[name] = self._allocate((self.rows, *shape[1:]), dtype), []
            self._parts[name].append(part := self._whole[name][first : first + shape[0]])
        return part

    def _join(self, name: str, parts: list[Any]) -> Column:
        if name in self._whole and {*map(id, parts)} <= {*map(id, self._parts[name])}:
            return self._whole[name]
        if len(parts) == 1:
            return parts[0]
        if any(isinstance(part, list) or part.shape[1:] != parts[0].shape[1:] for part in parts):
            return list(chain.from_iterable(parts))
        return np.concatenate(parts)
