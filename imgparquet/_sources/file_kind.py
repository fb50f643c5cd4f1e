"""Telling IDX and LIBSVM files from other inputs, for the command line."""

import re
from typing import Literal

from imgparquet._fs.folder import StorageOptions, Url
from imgparquet._fs.urls import open_folder
from imgparquet._sources.idx import starts_like_idx
from imgparquet._sources.libsvm_text import starts_like_libsvm
from imgparquet._sources.pieces import InputFiles

_PACKED = r"(\.(gz|bz2|xz))?$"
_IDX_NAME = re.compile(rf"(\.idx|[-._]idx\d[-._][a-z]+){_PACKED}", re.IGNORECASE)
_LIBSVM_NAME = re.compile(rf"\.(libsvm|svmlight|svm){_PACKED}", re.IGNORECASE)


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
