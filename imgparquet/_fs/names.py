"""What a file's name says: whether it is an image, whether it is hidden, and whether it is a user's."""

import re
from functools import lru_cache

from imgparquet._images.options import IMAGE_EXTENSIONS

METADATA = "_imgparquet"  # the folder of a dataset's own records
ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)

# Where operating systems and file servers keep thumbnails, snapshots and deleted files.
_KEPT_AT_THE_TOP = {
    *("__macosx", "lost+found", "$recycle.bin", "system volume information"),
    *("@eadir", "@recycle", "@recently-snapshot", "#recycle", "#snapshot", "~snapshot"),
}
_SYSTEM_FOLDERS = _KEPT_AT_THE_TOP | {
    *("network trash folder", "temporary items", "_vti_cnf", "~snapshtable"),
    *("@tmp", "@sharebin", "@sharesnap", "@__thumb", "@transcode"),
}
# What filesystems and file managers leave in a folder that its user takes for empty.
_HOUSEKEEPING = _KEPT_AT_THE_TOP | {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}


def has_image_extension(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_EXTENSIONS


def is_image(name: str) -> bool:
    folder, _, file = name.rpartition("/")
    return has_image_extension(file) and not file.startswith(".") and not _is_hidden_folder(folder)


def is_archive(name: str) -> bool:
    return ARCHIVE_SUFFIX.search(name[-8:]) is not None and not name.rpartition("/")[2].startswith(".")


def is_hidden(name: str) -> bool:
    """Whether this, or a folder above it, starts with a dot or belongs to the system."""
    return "/." in "/" + name or not _SYSTEM_FOLDERS.isdisjoint(name.lower().split("/"))


_is_hidden_folder = lru_cache(maxsize=4096)(is_hidden)  # asked once for each of its files


def is_housekeeping(name: str) -> bool:
    # Some tools read a Parquet file even if its name is hidden. "._" holds macOS's attributes of another file.
    is_dotted = name.startswith("._") or (name.startswith(".") and not name.lower().endswith(".parquet"))
    return is_dotted or name.lower() in _HOUSEKEEPING
