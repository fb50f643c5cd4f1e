"""NumPy's `.npy` and `.npz` formats. A header is made and parsed once per dtype and shape."""

import io
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy_format


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    length: int


@lru_cache(maxsize=4096)
def make_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    stream = io.BytesIO()
    description = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(stream, description)
    return stream.getvalue()


def header_of(cell: memoryview) -> NpyHeader:
    """Parse a cell's header. Raises ValueError if it has none, or if its values are pickled."""
    length_end = 10 if cell[6:7] == b"\x01" else 12
    return _parse_header(bytes(cell[: length_end + int.from_bytes(cell[8:length_end], "little")]))


def load_npy(cell: memoryview) -> np.ndarray:
    shape, fortran_order, dtype, length = _checked_header(cell, len(cell))
    return np.ndarray(shape, dtype, cell[length:], order="F" if fortran_order else "C").copy()


def load_npz(cell: memoryview) -> np.ndarray:
    with np.load(io.BytesIO(cell), allow_pickle=False) as archive:
        try:
            return np.asarray(archive["arr"], order="C")
        except MemoryError:
            # NumPy allocates whatever the header asks for, so a damaged one ends here too.
            with archive.zip.open("arr.npy") as member:
                _checked_header(memoryview(member.read(2**16)), archive.zip.getinfo("arr.npy").file_size)
            raise


def save_npz(array: np.ndarray) -> bytes:
    stream = io.BytesIO()
    np.savez_compressed(stream, arr=array)
    return stream.getvalue()


def _checked_header(start: memoryview, size: int) -> NpyHeader:
    header = header_of(start)
    if size - header.length != prod(header.shape) * header.dtype.itemsize:
        raise ValueError(f"{size - header.length:,} bytes cannot be {header.dtype} {header.shape}")
    return header


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> NpyHeader:
    stream = io.BytesIO(header)
    is_first_version = npy_format.read_magic(stream) == (1, 0)
    read = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
    shape, fortran_order, dtype = read(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    return NpyHeader(shape, fortran_order, dtype, len(header))
