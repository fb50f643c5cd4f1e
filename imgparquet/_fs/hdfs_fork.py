"""Keeping hdfs-native from hanging a forked process, such as a DataLoader's worker.

A fork does not copy the driver's threads. In the child, any request waits for them forever, and so does
freeing a client, which fsspec does as soon as the child starts, whatever that child is for.
"""

import os
import sys
from typing import Any

from imgparquet.errors import StorageError

_DRIVER = "hdfs_native.fsspec"

_never_freed: set[Any] = set()
_driver_was_inherited = False


def refuse_if_forked(url: str) -> None:
    if _driver_was_inherited:
        raise StorageError(
            f"Could not open {url!r}: the HDFS driver does not work in a process forked after its first use. "
            'Start workers another way, as with DataLoader(..., multiprocessing_context="spawn").'
        )


def _hold_clients() -> None:
    if base := getattr(sys.modules.get(_DRIVER), "HdfsFileSystem", None):
        _never_freed.update(
            fs.client for kind in (base, *base.__subclasses__()) for fs in list(kind._cache.values())
        )


def _note_inheritance() -> None:
    global _driver_was_inherited
    _driver_was_inherited = _DRIVER in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_clients, after_in_child=_note_inheritance)
