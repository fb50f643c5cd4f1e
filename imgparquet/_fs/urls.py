"""From a URL or path to its kind of folder, also where it names a cache, as `simplecache::s3://bucket/train` does."""

import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from imgparquet._fs.folder import EXTRA_OF_PROTOCOL, Folder, StorageOptions, Url
from imgparquet._fs.hdfs import HdfsFolder
from imgparquet._fs.http import HttpFolder
from imgparquet._fs.local import LocalFolder
from imgparquet._fs.names import METADATA
from imgparquet._fs.s3 import S3Folder
from imgparquet.errors import OptionError

_CACHE_PREFIX = re.compile(r"(simplecache|filecache|blockcache|cached)(?:://)?::")


def open_folder(url: Url, storage_options: StorageOptions = None) -> Folder:
    """Return the Folder for a URL or path, without touching storage."""
    text = os.fspath(url) if isinstance(url, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise OptionError(f"Expected a path or URL, not {url!r}.")
    if not isinstance(storage_options, Mapping | None):
        raise OptionError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    local = re.sub(r"^(file|local):(//)?(?=/)|^(file|local)://", "", text)
    if "://" not in local:
        # A URL such as file:///C:/photos has a slash before the drive.
        return LocalFolder.at(local[1:] if local[:1] == "/" and os.path.splitdrive(local[1:])[0] else local)
    text = re.sub(r"(?<=[^:/])/+$", "", text)
    if _CACHE_PREFIX.match(text):
        return CachedFolder(text, storage_options)
    scheme, _, rest = text.partition("://")
    if scheme.lower() in EXTRA_OF_PROTOCOL and "://" not in rest:
        kind = HdfsFolder if EXTRA_OF_PROTOCOL[scheme.lower()] == "hdfs" else S3Folder
        return kind(f"{scheme.lower()}://{rest}", storage_options)
    if scheme in ("http", "https"):
        return HttpFolder(text, storage_options)
    return Folder(text, storage_options)


def _past_the_cache(method: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._stored, method)(*args, **kwargs)


class CachedFolder(Folder):
    """Only data is read through the cache, which drops a write's conditions and never sees a file change."""

    stat = _past_the_cache("stat")
    entries = _past_the_cache("entries")
    walk = _past_the_cache("walk")
    visit = _past_the_cache("visit")
    few_names = _past_the_cache("few_names")
    links = _past_the_cache("links")
    writing = _past_the_cache("writing")
    write = _past_the_cache("write")
    create = _past_the_cache("create")
    create_loosely = _past_the_cache("create_loosely")
    move = _past_the_cache("move")
    copy = _past_the_cache("copy")
    remove = _past_the_cache("remove")
    remove_tree = _past_the_cache("remove_tree")
    remove_if_empty = _past_the_cache("remove_if_empty")
    check_may_delete = _past_the_cache("check_may_delete")
    sync = _past_the_cache("sync")

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        is_metadata = METADATA in name.split("/")
        return self._stored.read(name, start, end) if is_metadata else super().read(name, start, end)

    @property
    def may_hide_names(self) -> bool:  # type: ignore[override]
        return self._stored.may_hide_names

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
