"""A window's rows in their order of delivery: in memory, or in a temporary file if they outgrow their budget.

A window has a fixed number of rows, since the order depends on it, so its real size can be anything.
"""

import pickle
import threading
import warnings
import weakref
from collections.abc import Iterable
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from imgparquet._fs.retry import temporary_file_error
from imgparquet._read.io.columns import Loaded
from imgparquet.errors import ImgParquetWarning

_SECTIONS_PER_LIMIT = 4
_SECTIONS_KEPT = 2
_LEAST_BLOCK_BYTES = 2**16


class HeldRows(NamedTuple):
    loaded: Loaded
    delivery: np.ndarray

    def between(self, start: int, stop: int) -> tuple[Loaded, np.ndarray]:
        """Return what holds these turns of the delivery, and their indices in it."""
        return self.loaded, self.delivery[start:stop]


def hold(runs: Iterable[Loaded], rows: int, delivery: np.ndarray, limit: int) -> "HeldRows | SpilledRows":
    """Take so many rows, run by run, and keep no more of them in memory than `limit` bytes and the last run."""
    held: list[Loaded] = []
    spilled = None
    for run in runs:
        held.append(run)
        rows -= len(run.rows)
        del run
        if spilled or (rows and sum(one.held_bytes for one in held) > limit):
            spilled = spilled or SpilledRows(delivery, limit)
            while held:
                spilled.add(held.pop(0))
    return spilled.finished() if spilled else HeldRows(Loaded.joined(held), delivery)


class _Block(NamedTuple):
    turns: np.ndarray  # ascending
    place: tuple[int, int] | pa.Buffer  # an offset and a length in the file, or else the bytes themselves
    size: int  # before compression
    unpack: Any


class SpilledRows:
    """An external sort. Each run is written in its order of delivery, as compressed blocks.

    The delivery is then cut into sections of equal bytes, each of which is a few blocks from every run.
    """

    def __init__(self, delivery: np.ndarray, limit: int) -> None:
        self._turns = np.argsort(delivery, kind="stable")
        self._indices = delivery[self._turns]
        self._weights = np.zeros(len(delivery), np.int64)
        self._section_bytes, self._added = max(1, limit // _SECTIONS_PER_LIMIT), 0
        self._blocks: list[_Block] = []
        self._sections: dict[int, tuple[Loaded, np.ndarray]] = {}
        self._unpacked: dict[int, Loaded] = {}
        self._file: IO[bytes] | None = None
        self._can_write, self._lock = True, threading.Lock()

    def add(self, run: Loaded) -> None:
        first, self._added = self._added, self._added + len(run.rows)
        part = slice(*self._indices.searchsorted([first, self._added]))
        if not (count := part.stop - part.start):
            return
        order = np.argsort(self._turns[part])
        turns, indices = self._turns[part][order], self._indices[part][order] - first
        self._weights[turns] = weights = run.row_weights()[indices]
        # A block is about the run's share of a section, so a section reads little that is not its own.
        block_bytes = max(_LEAST_BLOCK_BYTES, self._section_bytes * count // len(self._turns))
        for start, stop in pairwise(_edges(weights, block_bytes).tolist()):
            packed, unpack = run.packed(indices[start:stop])
            data = pickle.dumps(packed, pickle.HIGHEST_PROTOCOL)
            place = self._write(pa.compress(data, "lz4"))
            self._blocks.append(_Block(turns[start:stop], place, len(data), unpack))

    def finished(self) -> "SpilledRows":
        self._edges = _edges(self._weights, self._section_bytes)
        self._firsts, self._lasts = np.array([block.turns[[0, -1]] for block in self._blocks]).T
        del self._turns, self._indices, self._weights
        return self

    def between(self, start: int, stop: int) -> tuple[Loaded, np.ndarray]:
        number = int(self._edges.searchsorted(start, side="right")) - 1
        first, end = self._edges[number : number + 2].tolist()
        with self._lock:
            if stop > end:
                return self._load(start, stop)
            if number not in self._sections:
                if len(self._sections) == _SECTIONS_KEPT:
                    del self._sections[min(self._sections)]
                self._sections[number] = self._load(first, end)
            loaded, indices = self._sections[number]
        return loaded, indices[start - first : stop - first]

    def _load(self, start: int, stop: int) -> tuple[Loaded, np.ndarray]:
        # A block that reaches past the rows loaded last is still there.
        known = self._unpacked
        self._unpacked = {
            n: known.get(n) or self._read(self._blocks[n]) for n in self._blocks_of(start, stop)
        }
        turns = np.concatenate([self._blocks[number].turns for number in self._unpacked])
        order = np.argsort(turns)
        first = int(turns[order].searchsorted(start))
        return Loaded.joined(list(self._unpacked.values())), order[first : first + stop - start]

    def _blocks_of(self, start: int, stop: int) -> list[int]:
        return np.flatnonzero((self._firsts < stop) & (self._lasts >= start)).tolist()

    def _write(self, data: pa.Buffer) -> tuple[int, int] | pa.Buffer:
        from tempfile import TemporaryFile

        try:
            if self._can_write:
                if self._file is None:
                    # It has no name, so nobody else can put a pickle there, and a killed process leaves nothing.
                    self._file = TemporaryFile(buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                offset, written = self._file.tell(), 0
                while written < len(data):
                    written += self._file.write(data[written:])
                return offset, written
        except OSError as error:
            self._can_write = False
            message = f"{temporary_file_error(error)} Until then, readers hold more than their window_mb."
            warnings.warn(message, ImgParquetWarning, stacklevel=1)
        return data

    def _read(self, block: _Block) -> Loaded:
        data = block.place
        if isinstance(data, tuple):
            assert self._file is not None
            self._file.seek(data[0])
            data = self._file.read(data[1])
        return block.unpack(pickle.loads(pa.decompress(data, block.size, "lz4")))


def _edges(weights: np.ndarray, size: int) -> np.ndarray:
    """Cut rows into stretches of about `size` bytes. Return where each starts, and where the last ends."""
    stretches = (np.cumsum(weights) - weights) // size
    return np.flatnonzero(np.diff(stretches, prepend=-1, append=-1))
