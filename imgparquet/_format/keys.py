"""Salted hashes of deleted rows' keys, by which `skip_existing` knows a row that the dataset no longer holds."""

from collections.abc import Iterable
from hashlib import blake2b
from itertools import compress
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from imgparquet._format.records import KeyFile
from imgparquet._format.snapshot import Snapshot
from imgparquet._fs.folder import Folder
from imgparquet.errors import DamagedDatasetError, NotFoundError

KEY_HASH = np.dtype("S16")


def hash_keys(base: Snapshot, column: str, values: Iterable[Any]) -> bytes:
    """Return the hashes end to end, for an edit of `base`. Values are text, bytes or integers; None is left out."""
    begun = blake2b(f"{base.salt}\0{column}\0".encode(errors="surrogatepass"), digest_size=KEY_HASH.itemsize)

    def hashed(value: Any) -> bytes:
        digest = begun.copy()
        digest.update(
            b"\0" + (value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass"))
        )
        return digest.digest()

    return b"".join(hashed(value) for value in values if value is not None)


def deleted_hashes(folder: Folder, snapshot: Snapshot) -> bytes:
    """Return the hashes of all the keys that it remembers, end to end."""
    files = [file for file in snapshot.deleted_keys if not file.forgotten]
    return b"".join(folder.each(lambda file: read_keys(folder, file), files))


def deleted_among(folder: Folder, snapshot: Snapshot, column: str, keys: list[str]) -> set[str]:
    hashes = np.frombuffer(hash_keys(snapshot, column, keys), KEY_HASH)
    return set(compress(keys, np.isin(hashes, np.frombuffer(deleted_hashes(folder, snapshot), KEY_HASH))))


def keys_to_store(hashes: bytes) -> bytes:
    """Sort them, so that their order says nothing."""
    return np.unique(np.frombuffer(hashes, KEY_HASH)).tobytes()


def read_keys(folder: Folder, file: KeyFile) -> bytes:
    try:
        if xxh3_64_hexdigest(data := folder.read(file.path)) == file.checksum:
            return data
    except NotFoundError:
        pass
    raise DamagedDatasetError(
        f"{folder.url_of(file.path)!r}, which says what rows were deleted, is missing or damaged. "
        "Restore it from a copy."
    )
