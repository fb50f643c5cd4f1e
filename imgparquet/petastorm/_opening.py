"""From Petastorm's ways to name storage to a Dataset."""

import os
import posixpath
from itertools import takewhile
from typing import Any

from imgparquet._check import whole_number
from imgparquet._fs.folder import Folder, StorageOptions, open_folder
from imgparquet._interop.opening import foreign_snapshot
from imgparquet._read.dataset import Dataset, open_cache, open_dataset
from imgparquet._read.io.store import Store
from imgparquet._read.views import View
from imgparquet.errors import OptionError, UnsupportedError

_NO_CACHE_LIMIT = 2**50


def open_urls(
    given: Any,
    storage_options: StorageOptions,
    filesystem: Any,
    cache_type: str | None,
    cache_location: Any,
    cache_size_limit: int | None,
) -> Dataset:
    """Open a URL, or a list of files and folders as one dataset."""
    urls = list(given) if isinstance(given, list | tuple) else [given]
    if not urls:
        raise OptionError("The list of URLs is empty. Give at least one.")
    if filesystem is not None:
        if not hasattr(filesystem, "unstrip_protocol"):
            raise UnsupportedError(
                "filesystem= takes only an fsspec filesystem. Pass storage_options instead."
            )
        urls = [filesystem.unstrip_protocol(os.fspath(url)) for url in urls]
        storage_options = filesystem.storage_options
    if cache_type not in (None, "null", "local-disk"):
        raise OptionError(f"cache_type must be 'null' or 'local-disk', not {cache_type!r}.")
    if cache_type == "local-disk" and cache_location is None:
        raise OptionError("cache_type='local-disk' needs a folder in cache_location.")
    cache_dir = cache_location if cache_type == "local-disk" else None
    limit = whole_number("cache_size_limit", cache_size_limit or _NO_CACHE_LIMIT, 1)

    folders = [open_folder(url, storage_options) for url in urls]
    if len(urls) == 1 and (urls[0] is given or _is_folder(folders[0])):
        return open_dataset(
            urls[0], cache_dir=cache_dir, cache_mb=limit / 2**20, storage_options=storage_options
        )
    root = open_folder(_common_root(folders), storage_options)
    snapshot = foreign_snapshot(root, [folder.url.removeprefix(root.url).lstrip("/") for folder in folders])
    return Dataset(View.whole(Store(root, snapshot, cache_dir and open_cache(cache_dir, limit))))


def _is_folder(folder: Folder) -> bool:
    entry = folder.stat()
    return entry is not None and entry.is_folder


def _common_root(folders: list[Folder]) -> str:
    """Return the folder above them all, and above the `key=value` folders at its end, which are columns."""
    parts = [posixpath.dirname(folder.url).split("/") for folder in folders]
    common = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*parts, strict=False))]
    while common and "=" in common[-1]:
        common.pop()
    if len(common) < (1 if folders[0].local_path() else 3):
        raise OptionError(
            f"All URLs of a list must be on one host or in one bucket, but {folders[0].url_of()!r} is not "
            "with all the others. Make a reader for each."
        )
    return "/".join(common) or "/"
