"""Compressed files, which are told by their first bytes and never by their names."""

import bz2
import gzip
import lzma
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

import pyarrow as pa

_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}

# What reading a damaged stream or zip raises. Failures of the storage are among them, so catch those first.
DAMAGE = (
    *(OSError, EOFError, ValueError, OverflowError, NotImplementedError),
    *(struct.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile),
)


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_OPENERS))


def decompressed(file: IO[bytes], head: bytes) -> IO[bytes]:
    """Return a stream of what the file holds, given its first bytes. A plain file is returned as it is."""
    return next((open_(file) for signature, open_ in _OPENERS.items() if head.startswith(signature)), file)
