"""Listed files as columns of an Arrow table, which is how a listing reaches the tasks.

Arrays are made from buffers and read from them, because `pa.array` and `to_numpy` import pandas.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa


class File(NamedTuple):
    name: str  # relative to the root; bytes that are not UTF-8 are kept as surrogates
    size: int
    offset: int = 0  # in its archive
    length: int = 0  # of its record in a zip
    method: int = 0  # of its compression in a zip
    stamp: int = 0  # changes with the content: a time, or a zip's CRC


def file_columns(role: str, files: Sequence[File], fields: Sequence[str]) -> dict[str, pa.Array]:
    """Return columns such as "image name" and "image size", for the first few `fields` of each file."""
    # Surrogates pass as they are, so that each name comes back the same under any locale.
    columns = {f"{role} name": bytes_column([file.name.encode("utf-8", "surrogatepass") for file in files])}
    for position, field in enumerate(fields[1:], 1):
        columns[f"{role} {field}"] = number_column(np.array([file[position] for file in files], np.int64))
    return columns


def files_in(table: pa.Table, role: str) -> list[File]:
    numbers = [
        numbers_in(table, name).tolist()
        for f in File._fields[1:]
        if (name := f"{role} {f}") in table.column_names
    ]
    return list(map(File, names_in(table, role), *numbers))


def names_in(table: pa.Table, role: str) -> list[str]:
    column = table[f"{role} name"].combine_chunks()
    _, offsets, cells = column.buffers()
    ends = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    data = cells[ends[0] : ends[-1]].to_pybytes()
    return [
        data[start:end].decode("utf-8", "surrogatepass") for start, end in pairwise((ends - ends[0]).tolist())
    ]


def bytes_column(cells: Sequence[bytes]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, cells)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(cells))]
    return pa.Array.from_buffers(pa.large_binary(), len(cells), buffers)


def number_column(values: np.ndarray) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, data])


def numbers_in(table: pa.Table, name: str) -> np.ndarray:
    return np.from_dlpack(table[name].combine_chunks())


def to_bytes(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def to_name(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def path_of(name: str) -> str:
    r"""Return a name as text that Parquet can hold: a byte that is not UTF-8 is spelled like \xe9."""
    return name if name.isascii() else to_bytes(name).decode("utf-8", "backslashreplace")
