"""URLs that begin with one of fsspec's caches, such as `simplecache::s3://bucket/train`."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from imgparquet._format.snapshot import METADATA
from imgparquet._fs.folder import Folder, open_folder

CACHE_PREFIX = re.compile(r"(simplecache|filecache|blockcache|cached)(?:://)?::")


def _past_the_cache(method: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._stored, method)(*args, **kwargs)


class CachedFolder(Folder):
    """Only data is read through the cache, which drops a write's conditions and never sees a file change."""

    stat = _past_the_cache("stat")
    entries = _past_the_cache("entries")
    walk = _past_the_cache("walk")
    links = _past_the_cache("links")
    writing = _past_the_cache("writing")
    write = _past_the_cache("write")
    create = _past_the_cache("create")
    create_loosely = _past_the_cache("create_loosely")
    move = _past_the_cache("move")
    remove = _past_the_cache("remove")
    remove_tree = _past_the_cache("remove_tree")
    remove_if_empty = _past_the_cache("remove_if_empty")
    sync = _past_the_cache("sync")

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        is_metadata = METADATA in name.split("/")
        return self._stored.read(name, start, end) if is_metadata else super().read(name, start, end)

    def uncached(self) -> Folder:
        return self._stored.uncached()

    @cached_property
    def _stored(self) -> Folder:
        # As in fsspec, a link of a chain takes the options under its protocol's name.
        url = self.url.partition("::")[2]
        options = self.options.get("target_options") or {}
        if "::" in url:
            protocols = {link.partition("://")[0] for link in url.split("::")}
            return open_folder(url, options | {k: v for k, v in self.options.items() if k in protocols})
        return open_folder(url, options | self.options.get(url.partition("://")[0], {}))
