"""HDFS and its ViewFs, through hdfs-native. Every use of that driver's and fsspec's private names is in this file."""

import json
import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from imgparquet._fs.folder import Folder, draft_beside
from imgparquet.errors import NotFoundError, StorageError

_DRIVER = "hdfs_native.fsspec"


class HdfsFolder(Folder):
    """Goes through hdfs-native, which needs no JVM. A rename is HDFS's only create-if-absent."""

    def _connect(self) -> tuple[Any, str]:
        _refuse_if_forked(self.url_of())
        driver = _hdfs_driver(self.protocol)
        authority, _, path = self.url.partition("://")[2].partition("/")
        address = driver._get_kwargs_from_urls(f"hdfs://{authority}/")
        # Hadoop's settings are text, whatever they stand for.
        settings = {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in self.options.items()
        }
        if address["port"]:
            # The driver would wait three minutes for a failover, and this URL names a single NameNode.
            settings.setdefault("dfs.client.failover.max.attempts", "0")
        return driver(**{**address, **settings}), f"/{path}"

    def write(self, name: str, data: bytes) -> None:
        self._call("write", name, lambda path: self.fs.mv(self._draft(path, data), path, overwrite=True))

    def links(self, name: str = "") -> set[str]:
        return set()

    def remove_tree(self, name: str) -> None:
        with suppress(NotFoundError):
            self._call("delete", name, lambda path: self.fs.rm(path, recursive=True))

    def remove_if_empty(self, name: str) -> None:
        with suppress(Exception):
            self.fs.rmdir(self.path_of(name))

    def _draft(self, path: str, data: bytes) -> str:
        draft = draft_beside(path)
        self.fs.pipe_file(draft, data)
        return draft

    def _can_create_once(self, name: str) -> bool:
        return True

    def _create(self, path: str, data: bytes) -> bool:
        draft = self._draft(path, data)
        try:
            self.fs.mv(draft, path)
        except FileExistsError:
            self.fs.rm(draft)
            return False
        return True

    def _copy(self, source: str, target: str, size: int) -> None:
        from shutil import copyfileobj

        def copy(path: str) -> None:
            # The driver's own copy makes its draft in another folder.
            draft = draft_beside(self._with_parent(self.path_of(target)))
            with self.fs.open(path, "rb") as original, self.fs.open(draft, "wb") as file:
                copyfileobj(original, file, 2**23)
            self.fs.mv(draft, self.path_of(target), overwrite=True)

        self._call("copy", source, copy)

    def _move(self, source: str, target: str, size: int) -> None:
        self._call("move", source, lambda path: self.fs.mv(path, self._with_parent(self.path_of(target))))


@cache  # fsspec shares connections per class
def _hdfs_driver(scheme: str = "hdfs") -> Any:
    from hdfs_native.fsspec import HdfsFileSystem

    class LiteralPaths(HdfsFileSystem):
        protocol = scheme  # its class for viewfs differs in nothing else

        # The driver parses paths as URLs, which cuts names at "#" and "?".
        @classmethod
        def _strip_protocol(cls, path: str) -> str:
            return path

    return LiteralPaths


# A fork does not copy the driver's threads. In the child, any request waits for them forever, and so does
# freeing a client, which fsspec does as soon as the child starts, whatever that child is for.
_never_freed: set[Any] = set()
_driver_was_inherited = False


def _refuse_if_forked(url: str) -> None:
    if _driver_was_inherited:
        raise StorageError(
            f"Could not open {url!r}: the HDFS driver does not work in a process forked after its first use. "
            'Start workers another way, as with DataLoader(..., multiprocessing_context="spawn").'
        )


def _hold_clients() -> None:
    if base := getattr(sys.modules.get(_DRIVER), "BaseFileSystem", None):
        kinds = [kind for driver in base.__subclasses__() for kind in (driver, *driver.__subclasses__())]
        _never_freed.update(fs.client for kind in kinds for fs in list(kind._cache.values()))


def _note_inheritance() -> None:
    global _driver_was_inherited
    _driver_was_inherited = _DRIVER in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_clients, after_in_child=_note_inheritance)
