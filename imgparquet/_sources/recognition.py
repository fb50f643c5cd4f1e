"""Telling datasets, shards, IDX and LIBSVM files from plain images, for the command line."""

import re
from contextlib import suppress
from itertools import chain, islice
from typing import Literal

from imgparquet._fs.folder import Folder, StorageOptions, Url
from imgparquet._fs.names import METADATA, has_image_extension, is_hidden
from imgparquet._fs.urls import open_folder
from imgparquet._sources.idx import starts_like_idx
from imgparquet._sources.libsvm_text import starts_like_libsvm
from imgparquet._sources.pieces import InputFiles
from imgparquet._sources.shards.samples import windows_of
from imgparquet._sources.shards.webdataset import BRACES, SHARD_NAME, find_shards
from imgparquet.errors import NotFoundError, SourceError

_COMPANIONS = {"cls", "txt", "json"}
_TELLING_SAMPLES = 16
_PACKED = r"(\.(gz|bz2|xz))?$"
_IDX_NAME = re.compile(rf"(\.idx|[-._]idx\d[-._][a-z]+){_PACKED}", re.IGNORECASE)
_LIBSVM_NAME = re.compile(rf"\.(libsvm|svmlight|svm){_PACKED}", re.IGNORECASE)


def is_dataset(folder: Folder) -> bool:
    """Whether this is Parquet data, and not images that have a Parquet file of labels beside them."""
    own = folder.stat()
    if own is None or not own.is_folder:
        return own is not None and folder.url.lower().endswith(".parquet")
    entries = folder.entries()
    if any(entry.name in (METADATA, "_common_metadata") for entry in entries):
        return True
    visible = [entry for entry in entries if not entry.name.startswith("_") and not is_hidden(entry.name)]
    folders = [entry.name for entry in visible if entry.is_folder]
    files = [entry.name for entry in visible if not entry.is_folder]
    if any(map(has_image_extension, files)):
        return False
    if folders:
        return all("=" in name or name == "data" for name in folders) and is_dataset(folder.child(folders[0]))
    return any(name.lower().endswith(".parquet") for name in files)


def are_shards(src: str, place: Folder) -> bool:
    """A brace pattern is, and so is a folder of tars. Other tars have to show it by their members."""
    entry = place.stat()
    if entry is None or not entry.is_folder:
        if not (SHARD_NAME.search(src) or SHARD_NAME.search(src.partition("?")[0])):
            return False
        return bool(entry is None and BRACES.search(src)) or _starts_with_samples(place)
    visible = [e for e in place.entries() if not is_hidden(e.name) and e.name != "_tmp"]  # img2dataset's
    if any(e.is_folder or has_image_extension(e.name) for e in visible):
        return False
    has_tables = any(e.name.endswith(".parquet") for e in visible)
    return any(SHARD_NAME.search(e.name) for e in visible) and (not has_tables or _starts_with_samples(place))


def _starts_with_samples(place: Folder) -> bool:
    """Whether most of the first images stand next to a label, a caption or JSON, as WebDataset needs them."""
    with suppress(NotFoundError, SourceError):  # the source of images explains it
        shards, _ = find_shards([place])
        samples = list(islice(chain.from_iterable(windows_of(shards[0], 0)), _TELLING_SAMPLES))
        paired = sum(len(members) > 1 and not _COMPANIONS.isdisjoint(members) for _, members in samples)
        return 2 * paired > len(samples)
    return False


def file_kind(url: Url, storage_options: StorageOptions = None) -> Literal["idx", "libsvm"] | None:
    """Go by content, since files such as `a9a` have no extension.

    Failing that, go by name, so that a damaged file gets its own parser's message.
    """
    place = open_folder(url, storage_options)
    entry = place.stat()
    if entry is None:
        return None
    if not entry.is_folder:
        head = next(InputFiles([(place, entry)]).blocks(0), b"")
        if starts_like_idx(head):
            return "idx"
        if starts_like_libsvm(head):
            return "libsvm"
        if _IDX_NAME.search(place.url):
            return "idx"
    return "libsvm" if _LIBSVM_NAME.search(place.url) else None
