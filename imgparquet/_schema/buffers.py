"""Between Arrow's arrays and NumPy's or Python's values, by their buffers.

`pa.array` and `to_numpy` import pandas where it is installed, which takes longer than a reader's whole start.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa


def number_column(values: np.ndarray) -> pa.Array:
    """Return an array's numbers end to end."""
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [None, data])


def bytes_column(cells: Sequence[bytes]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, cells)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(cells))]
    return pa.Array.from_buffers(pa.large_binary(), len(cells), buffers)


def numbers_in(table: pa.Table, name: str) -> np.ndarray:
    return np.from_dlpack(table[name].combine_chunks())


def cells_in(cells: pa.ChunkedArray) -> Iterator[bytes]:
    """Yield what `bytes_column` was given."""
    column = cells.combine_chunks()
    _, offsets, buffer = column.buffers()
    ends = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    data = buffer[ends[0] : ends[-1]].to_pybytes()
    return (data[start:end] for start, end in pairwise((ends - ends[0]).tolist()))
